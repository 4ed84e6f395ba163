"""A model's own chat template, and which tokens of a rendered conversation the assistant writes.

Few templates mark the replies themselves, and many render a turn differently once another follows it. So the
replies are found by rendering the conversation again with a marker in place of a reply.
"""

import json
import re
import unicodedata
from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from itertools import takewhile
from typing import Any, NamedTuple

from onward import InputError
from onward.recipes.checks import hf_extra
from onward.recipes.tokenizers import Pretrained, Slow, Tokenizer, as_transformers

Message = dict[str, Any]
# Digits survive any filter on the content, and templates have no such text of their own.
MARKER = "@7305719{}9175037@"
MARKERS = re.compile(MARKER.format(r"\d+"))
# Fields of a reply that a template renders besides its content.
EXTRAS = ("tool_calls", "function_call", "reasoning_content", "reasoning", "thinking")
NO_TEMPLATE = (
    "The tokenizer has no chat template. Use the model's instruction-tuned version, or set data.template "
    "to a .jinja file or to a model that has one."
)


class TemplateError(InputError):
    """The template does not take a conversation. The reader adds where that is."""


class Reply(NamedTuple):
    """Characters of a rendered conversation. `closing` is where its end-of-turn token begins."""

    start: int
    closing: int
    stop: int


class Template:
    """Owns a tokenizer's chat template."""

    def __init__(self, tokenizer: Tokenizer, loaded: Any = None) -> None:
        """`loaded` is `as_transformers(tokenizer)`, if that is at hand."""
        if not isinstance(tokenizer, Pretrained | Slow):
            raise InputError(NO_TEMPLATE)
        self.tokenizer = tokenizer
        self._loaded = as_transformers(tokenizer) if loaded is None else loaded
        if not self._loaded.chat_template:
            raise InputError(NO_TEMPLATE)
        self._errors = hf_extra("jinja2").TemplateError, TypeError, ValueError, LookupError
        added = [
            token.content for token in self._loaded.added_tokens_decoder.values() if token.content.strip()
        ]
        self._special = re.compile("|".join(map(re.escape, sorted(added, key=len, reverse=True))) or "(?!)")

    def render(self, messages: list[Message], options: Mapping[str, Any], prompt: bool = False) -> str:
        try:
            text = self._loaded.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=prompt, **options
            )
        except self._errors as error:
            raise TemplateError(f"The chat template refuses it: {str(error).rstrip('.')}.") from None
        return unicodedata.normalize("NFC", text)

    def prompt(self, messages: list[Message]) -> list[int]:
        """The ids up to where the assistant's next reply begins."""
        return self.tokenizer.encode(self.render(messages, {}, prompt=True), add_special_tokens=False)

    def ending(self) -> str:
        """What ends a plain reply."""
        messages = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hello"}]
        text, (reply,) = self.replies(messages, {})
        return text[reply.closing : reply.stop]

    def stops(self) -> list[int]:
        """The ids at which a reply is over."""
        if self.tokenizer.stops:
            return list(self.tokenizer.stops)
        ids = self.tokenizer.encode(self.ending(), add_special_tokens=False)
        return ids if len(ids) == 1 else []

    def replies(self, messages: list[Message], options: Mapping[str, Any]) -> tuple[str, list[Reply]]:
        """The conversation as text, and where each of the assistant's turns is."""
        text = self.render(messages, options)
        if (unquoted := [_unquoted(each, text) for each in messages]) != messages:
            messages = unquoted
            text = self.render(messages, options)
        self._refuse_lost_turns(text, messages, options)
        turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        if not turns:
            return text, []
        spans = self._by_contents(text, messages, turns, options)
        spans = spans or [self._by_prefixes(text, messages, turn, options) for turn in turns]
        replies = []
        for start, stop, limit in spans:
            if limit == len(text) and not text[stop:].strip():
                text += self._opening_of_next_turn(options)
                limit = len(text)
            if found := self._special.search(text, stop, limit):
                # Further on, it would belong to the next turn's heading.
                found = found if len(text[stop : found.start()].split()) < 2 else None
            if found:
                replies.append(Reply(start, *found.span()))
                continue
            # Without a token for the purpose, the turn ends as it does at the end of a conversation.
            closing = self._after_reply(options, followed=False)
            closing = shared_start(closing.rstrip() or closing, text[stop:limit])
            if not closing:
                raise TemplateError(
                    "The chat template puts nothing after a reply, so the model could not learn to stop. "
                    "Set data.template to one that writes {{ eos_token }} there."
                )
            replies.append(Reply(start, stop, stop + len(closing)))
        return text, replies

    def _refuse_lost_turns(self, text: str, messages: list[Message], options: Mapping[str, Any]) -> None:
        """Many templates pass over a role that they do not know."""
        for index, message in enumerate(messages):
            if message["role"] == "assistant" or text_of(message).strip() in text:
                continue
            if text == self.render([*messages[:index], _marked(message, 0), *messages[index + 1 :]], options):
                raise TemplateError(
                    f"The chat template leaves out message {index + 1}, whose role is {message['role']}. "
                    "Give it a role that the template has, or set data.template to another template."
                )

    def _by_contents(
        self, text: str, messages: list[Message], turns: list[int], options: Mapping[str, Any]
    ) -> list[tuple[int, int, int]] | None:
        """The start and stop of each reply, and the start of the next, if each is its content and no more."""
        if any(messages[turn].get(name) for turn in turns for name in EXTRAS):
            return None
        marked = [_marked(each, index) if index in turns else each for index, each in enumerate(messages)]
        between = MARKERS.split(self.render(marked, options))
        if len(between) != len(turns) + 1 or not text.startswith(between[0]):
            return None
        spans = []
        start = len(between[0])
        for turn, following in zip(turns, between[1:], strict=True):
            content = unicodedata.normalize("NFC", text_of(messages[turn]))
            forms = content, content.strip(), content.lstrip("\n"), content.lstrip(), content.rstrip()
            form = next((each for each in forms if text.startswith(each + following, start)), None)
            if form is None:
                return None
            spans.append((start, start + len(form), start + len(form) + len(following)))
            start = spans[-1][2]
        return spans if start == len(text) else None

    def _by_prefixes(
        self, text: str, messages: list[Message], turn: int, options: Mapping[str, Any]
    ) -> tuple[int, int, int]:
        """For a reply with reasoning or calls of tools, or one whose content the template rewrites."""
        earlier = messages[:turn]
        later = messages[turn + 1 :]
        for calls in ("tool_calls", "function_call"):
            uncalled = {name: value for name, value in messages[turn].items() if name != calls}
            if messages[turn].get(calls) and text == self.render([*earlier, uncalled, *later], options):
                raise TemplateError(
                    f"The chat template leaves out the {calls} of message {turn + 1}. "
                    f"Write the call into its content, or set data.template to a template that has {calls}."
                )
        parts = MARKERS.split(self.render([*earlier, _marked(messages[turn], turn), *later], options))
        start = len(shared_start(parts[0], text))
        if start < len(parts[0]) and turn:
            # The turn begins unlike a plain one, so all that follows the generation prompt is the model's.
            prompt = self.render(earlier, options, prompt=True)
            start = len(prompt) if text.startswith(prompt) else start
        start = min([start, *(each.start() for each in self._special.finditer(text) if each.end() > start)])

        ending = self._after_reply(options, followed=False)
        alone = self.render(messages[: turn + 1], options)
        stop = -1
        if text.endswith(parts[-1]):
            stop = len(text) - len(parts[-1])
        elif text.startswith(alone.rstrip()):  # a call of a tool may end in another token than a reply does
            stop = max((each.start() for each in self._special.finditer(alone, start)), default=-1)
        elif token := self._special.search(ending):
            stop = text.find(token.group(), start)

        # The reply must lie between the contents of its neighbours.
        before = (
            self.render([*earlier[:-1], _marked(earlier[-1], 0), *messages[turn:]], options) if turn else ""
        )
        after = (
            self.render([*messages[: turn + 1], _marked(later[0], 0), *later[1:]], options) if later else text
        )
        least = len(text) - len(shared_start(before[::-1], text[::-1])) if turn and before != text else 0
        if len(parts) != 2 or not least <= start <= stop <= len(shared_start(after, text)):
            raise TemplateError(
                f"The chat template does not show where the reply in message {turn + 1} is. "
                "Write that message as plain content, or set data.template to another template."
            )
        return start, stop, len(text)

    def _after_reply(self, options: Mapping[str, Any], followed: bool) -> str:
        """What the template writes between a reply and the next question, or the end."""
        roles = ["user", "assistant", "user"][: 2 + followed]
        messages = [{"role": role, "content": MARKER.format(0)} for role in roles]
        parts = MARKERS.split(self.render(messages, options))
        return parts[2] if len(parts) > 2 else ""

    def _opening_of_next_turn(self, options: Mapping[str, Any]) -> str:
        """Some templates close no turn. Their models stop by writing the token that opens the user's."""
        if self._after_reply(options, followed=False).strip():
            return ""
        found = self._special.match(self._after_reply(options, followed=True).lstrip())
        return found.group() if found else ""


def text_of(message: Message) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def _unquoted(message: Message, text: str) -> Message:
    """OpenAI's format has a call's arguments as JSON text. Some templates need that, and others quote it again."""
    if not isinstance(message.get("tool_calls"), list):
        return message
    calls = deepcopy(message["tool_calls"])
    for call in calls:
        function = call.get("function", call) if isinstance(call, dict) else None
        if isinstance(function, dict) and isinstance(arguments := function.get("arguments"), str):
            quoted = unicodedata.normalize("NFC", json.dumps(arguments, ensure_ascii=False))
            if quoted in text:
                with suppress(ValueError):
                    function["arguments"] = json.loads(arguments)
    return {**message, "tool_calls": calls}


def _marked(message: Message, index: int) -> Message:
    marker = MARKER.format(index)
    content = [{"type": "text", "text": marker}] if isinstance(message.get("content"), list) else marker
    return {**{name: value for name, value in message.items() if name not in EXTRAS}, "content": content}


def shared_start(one: str, other: str) -> str:
    return "".join(
        pair[0] for pair in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))
    )
