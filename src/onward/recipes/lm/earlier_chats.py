"""Runs of earlier releases split their chats by a hash of the tokens, so keeping a split takes those tokens."""

import json
import unicodedata
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from onward.recipes.chat_template import Message, Row, Template, TemplateError, decoded, with_calls


class EarlierTemplate(Template):
    """Composes accents, takes what the template makes of a reply, and passes over a chat that it refuses."""

    pauses: set[str] = set()  # noqa: RUF012
    _heading = "", ""

    def render(self, messages: list[Message], options: Mapping[str, Any], prompt: bool = False) -> str:
        return unicodedata.normalize("NFC", super().render(messages, options, prompt))

    def fitted(self, messages: list[Message], options: Mapping[str, Any]) -> list[Message]:
        text = self.render(messages, options)

        def unquoted(arguments: Any) -> Any:
            quoted = unicodedata.normalize("NFC", json.dumps(arguments, ensure_ascii=False, default=str))
            return decoded(arguments) if quoted in text else arguments

        composed = [{**each, "content": unicodedata.normalize("NFC", each["content"])} for each in messages]
        return [with_calls(each, "arguments", unquoted) for each in composed]

    def rows(self, messages: list[Message], options: Mapping[str, Any], turns: Collection[int]) -> list[Row]:
        with suppress(TemplateError):
            return super().rows(messages, options, turns)[:1]
        return []

    def _losses(self, *_: Any) -> dict[int, TemplateError]:
        return {}

    def _opening_of_next_turn(self, options: Mapping[str, Any], reply: Message) -> str:
        return super()._opening_of_next_turn(options, {})
