"""A model's own chat template, and which tokens of a rendered conversation the assistant writes.

Few templates mark the replies themselves, and many render a turn differently once another follows it. So the
replies are found by rendering the conversation again with a marker in place of a reply.
"""

import json
import re
from bisect import bisect_left
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from datetime import date
from functools import cached_property
from typing import Any, NamedTuple

from onward import InputError
from onward.recipes.checks import hf_extra
from onward.recipes.tokenizers import Pretrained, Slow, Tokenizer, as_transformers

Message = dict[str, Any]
# Digits survive any filter on the content, and templates have no such text of their own.
MARKER = "@7305719{}9175037@"
MARKERS = re.compile(MARKER.format(r"\d+"))
REASONING = ("reasoning_content", "reasoning", "thinking")
# Fields of a reply that a template renders besides its content.
EXTRAS = ("tool_calls", "function_call", *REASONING)
HELLO = [{"role": "user", "content": "Hello"}]
THOUGHT = dict.fromkeys(REASONING, MARKER.format(1))
# Such as </think> and [THINK], at which a template may cut a reply.
TAG = re.compile(r"(<[^<>\s]+>|\[/?[A-Z_]+\])")
CLOCK = re.compile(r"\A\{%- macro strftime_now\(format\) %\}.*?\{% endmacro %\}\{\{ '' \}\}")
DAY = date(2024, 7, 26)  # what Llama 3's templates print where they have no clock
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


class Row(NamedTuple):
    """A rendered conversation, and the replies in it that are trained."""

    text: str
    replies: list[Reply]


def dated(template: str, day: date) -> str:
    """The template with a clock of its own that stands at `day`, so that transformers too renders it alike."""
    template = CLOCK.sub("", template)
    if "strftime_now" not in template:
        return template
    codes = sorted(set(re.findall(r"%-?[aAbBcCdDeFgGHIjklmMpRSTuUVwWxXyYzZ]", template)))
    filled = "".join(f" | replace('{code}', '{day.strftime(code)}')" for code in codes)
    return "{%- macro strftime_now(format) %}{{ format" + filled + " }}{% endmacro %}{{ '' }}" + template


def set_date(tokenizer: Pretrained, day: date, *, replace: bool) -> None:
    """Stop the clock of each of its templates. With `replace`, also that of one which stands already."""
    for name, text in tokenizer.files.items():
        if name.endswith(".jinja") and (replace or not CLOCK.match(text)):
            tokenizer.files[name] = dated(text, day)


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
            return str(
                self._loaded.apply_chat_template(
                    messages, tokenize=False, add_generation_prompt=prompt, **options
                )
            )
        except self._errors as error:
            raise TemplateError(f"The chat template refuses it: {str(error).rstrip('.')}.") from None

    def prompt(self, messages: list[Message], options: Mapping[str, Any] | None = None) -> list[int]:
        """The ids up to where the assistant's next reply begins."""
        options = options or {}
        text = self.render(self.fitted(messages, options), options, prompt=True)
        return self.tokenizer.encode(text, add_special_tokens=False)

    def ending(self) -> str:
        """What ends a plain reply."""
        ((text, (reply,)),) = self.rows([*HELLO, {"role": "assistant", "content": "Hello"}], {}, [1])
        return text[reply.closing : reply.stop]

    def stops(self) -> list[int]:
        """The ids at which a reply is over."""
        if self.tokenizer.stops:
            return list(self.tokenizer.stops)
        ids = self.tokenizer.encode(self.ending(), add_special_tokens=False)
        return ids if len(ids) == 1 else []

    def _around_reply(self, **more: str) -> list[str]:
        """The text before, between and after the parts of a last reply. Empty if the template refuses it."""
        reply = {"role": "assistant", "content": MARKER.format(0), **more}
        with suppress(TemplateError):
            return MARKERS.split(self.render(self.fitted([*HELLO, reply], {}), {}))
        return []

    @cached_property
    def pauses(self) -> set[str]:
        """The tokens after which a reply goes on, from its reasoning to its answer."""
        return set(self._special.findall("".join(self._around_reply(**THOUGHT)[1:-1])))

    @cached_property
    def _heading(self) -> tuple[str, str]:
        """The generation prompt, and what the model writes after it to choose an answer over reasoning or a call."""
        plain = "".join(self._around_reply()[:1])
        # An empty block of reasoning is the template's doing, and no choice.
        if "".join(plain.split()) == "".join("".join(self._around_reply(**THOUGHT)[:-1]).split()):
            return "", ""
        with suppress(TemplateError):
            question = self.render(self.fitted(HELLO, {}), {})
            prompt = self.render(self.fitted(HELLO, {}), {}, prompt=True)
            if self.pauses and prompt.startswith(question) and plain.startswith(prompt):
                return prompt.removeprefix(question), plain.removeprefix(prompt)
        return "", ""

    @cached_property
    def _needs_parts(self) -> bool:
        """Some templates of models that also read images take no string as a content."""
        with suppress(TemplateError):
            if MARKERS.search(self.render([{"role": "user", "content": MARKER.format(0)}], {})):
                return False
        with suppress(TemplateError):
            return bool(MARKERS.search(self.render([_marked({"role": "user", "content": []}, 0)], {})))
        return False

    def fitted(self, messages: list[Message], options: Mapping[str, Any]) -> list[Message]:
        """The messages in the form that this template takes, which must not depend on how they were saved."""
        if self._needs_parts:
            messages = [{**each, "content": [{"type": "text", "text": text_of(each)}]} for each in messages]
        if not any(each.get("tool_calls") for each in messages):
            return messages
        objects = _with_arguments(messages, decoded)
        # Most templates take a call's arguments as an object, and some as text.
        for form in (objects, _with_arguments(objects, _encoded)):
            with suppress(TemplateError):
                text = self.render(_with_arguments(form, _marked_arguments), options)
                # In single quotes, an object was printed as Python prints it.
                if MARKER.format(0) in text and f"'{MARKER.format(0)}'" not in text:
                    return form
        return objects

    def rows(self, messages: list[Message], options: Mapping[str, Any], turns: Collection[int]) -> list[Row]:
        """The conversation as text, and where the replies at `turns` are.

        A template may drop part of a reply, such as its reasoning, once another turn follows. Such a reply is
        trained in a further row, which ends with it.
        """
        messages = self.fitted(messages, options)
        rows = []
        while turns:
            row, faults = self._row(messages, options, sorted(turns))
            if len(messages) - 1 in faults:
                raise faults[len(messages) - 1]
            rows += [row] if row.replies else []
            turns = faults.keys()
            messages = messages[: max(turns, default=0) + 1]
        return rows

    def _row(
        self, messages: list[Message], options: Mapping[str, Any], turns: list[int]
    ) -> tuple[Row, dict[int, TemplateError]]:
        """With those of `turns` that it shows whole, and what is wrong with each of the others."""
        text = self.render(messages, options)
        self._refuse_lost_turns(text, messages, options)
        faults = {}
        if (spans := self._by_contents(text, messages, options)) is None:
            spans = {}
            faults = self._losses(messages, options, turns)
        replies = []
        for turn in (turn for turn in turns if turn not in faults):
            try:
                start, stop, limit = spans.get(turn) or self._by_prefixes(text, messages, turn, options)
            except TemplateError as error:
                faults[turn] = error
                continue
            if limit == len(text) and not text[stop:].strip():
                text += self._opening_of_next_turn(options, messages[turn])
                limit = len(text)
            heading, choice = self._heading
            if choice and choice.startswith(chosen := text[:start].rpartition(heading)[2]):
                start -= len(chosen)
            replies.append(Reply(start, *self._closing(text, stop, limit, options)))
        return Row(text, replies), faults

    def _closing(self, text: str, stop: int, limit: int, options: Mapping[str, Any]) -> tuple[int, int]:
        """Where the end-of-turn token is, of a reply whose own text ends at `stop`."""
        found = self._special.search(text, stop, limit)
        # Further on, it would belong to the next turn's heading.
        if found and len(text[stop : found.start()].split()) < 2:
            # A token that closes the reasoning too may be followed by the one that closes the turn.
            further = self._special.match(text, found.end(), limit) if found.group() in self.pauses else None
            both = further and self._after_reply(options).startswith(found.group() + further.group())
            return further.span() if further and both else found.span()
        # Without a token for the purpose, the turn ends as it does at the end of a conversation.
        closing = self._after_reply(options)
        closing = shared_start(closing.rstrip() or closing, text[stop:limit])
        if not closing:
            raise TemplateError(
                "The chat template puts nothing after a reply, so the model could not learn to stop. "
                "Set data.template to one that writes {{ eos_token }} there."
            )
        return stop, stop + len(closing)

    def _losses(
        self, messages: list[Message], options: Mapping[str, Any], turns: list[int]
    ) -> dict[int, TemplateError]:
        """The replies of which the template leaves out a part."""
        parts: list[tuple[int, str]] = []

        def marked(turn: int) -> Message:
            def mark(name: str) -> str:
                parts.append((turn, name))
                return MARKER.format(len(parts) - 1)

            return _marked_throughout(messages[turn], mark)

        probe = [marked(turn) if turn in turns else each for turn, each in enumerate(messages)]
        shown = set(MARKERS.findall(self.render(probe, options)))
        return {
            turn: TemplateError(
                f"The chat template leaves out the {name} of message {turn + 1}, so that would not be trained. "
                "Set data.template to a template that keeps it, or take it out of the record."
            )
            for number, (turn, name) in enumerate(parts)
            if MARKER.format(number) not in shown
        }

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
        self, text: str, messages: list[Message], options: Mapping[str, Any]
    ) -> dict[int, tuple[int, int, int]] | None:
        """The start and stop of each reply, and the start of the next, if each is its content and no more."""
        turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        if any(messages[turn].get(name) for turn in turns for name in EXTRAS):
            return None
        marked = [_marked(each, 0) if each["role"] == "assistant" else each for each in messages]
        between = MARKERS.split(self.render(marked, options))
        if len(between) != len(turns) + 1 or not text.startswith(between[0]):
            return None
        spans = {}
        start = len(between[0])
        for turn, following in zip(turns, between[1:], strict=True):
            content = text_of(messages[turn])
            forms = content, content.strip(), content.lstrip("\n"), content.lstrip(), content.rstrip()
            form = next((each for each in forms if text.startswith(each + following, start)), None)
            if form is None:
                return None
            spans[turn] = start, start + len(form), start + len(form) + len(following)
            start = spans[turn][2]
        return spans if start == len(text) else None

    def _by_prefixes(
        self, text: str, messages: list[Message], turn: int, options: Mapping[str, Any]
    ) -> tuple[int, int, int]:
        """For a reply with reasoning or calls of tools, or one whose content the template rewrites."""
        earlier = messages[:turn]
        later = messages[turn + 1 :]
        plain = [*earlier, _marked(messages[turn], turn)]
        followed = True
        try:
            parts = MARKERS.split(self.render([*plain, *later], options))
        except TemplateError:  # a tool's result may need the call before it
            followed = False
            parts = MARKERS.split(self.render(plain, options))
        start = len(shared_start(parts[0], text))
        if start < len(parts[0]) and turn:
            # The turn begins unlike a plain one, so all that follows the generation prompt is the model's.
            prompt = self.render(earlier, options, prompt=True)
            start = len(prompt) if text.startswith(prompt) else start
        start = min([start, *(each.start() for each in self._special.finditer(text) if each.end() > start)])

        ending = self._after_reply(options)
        alone = self.render(messages[: turn + 1], options)
        stop = -1
        if followed and text.endswith(parts[-1]):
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

    def _after_reply(self, options: Mapping[str, Any], *later: str) -> str:
        """What the template writes between a reply and a turn of the role `later`, or the end."""
        messages = [{"role": role, "content": MARKER.format(0)} for role in ("user", "assistant", *later)]
        parts = MARKERS.split(self.render(self.fitted(messages, options), options))
        return parts[2] if len(parts) > 2 else ""

    def _opening_of_next_turn(self, options: Mapping[str, Any], reply: Message) -> str:
        """Some templates close no turn. Their models stop by writing the token that opens the next."""
        if self._after_reply(options).strip():
            return ""
        role = "tool" if reply.get("tool_calls") else "user"
        found = self._special.match(self._after_reply(options, role).lstrip())
        return found.group() if found else ""


def text_of(message: Message) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def decoded(arguments: Any) -> Any:
    """OpenAI's format has a call's arguments as JSON text."""
    with suppress(ValueError):
        return json.loads(arguments.strip() or "{}") if isinstance(arguments, str) else arguments
    return arguments


def _encoded(arguments: Any) -> str:
    return json.dumps(arguments, ensure_ascii=False) if isinstance(arguments, dict) else arguments


def _with_arguments(messages: list[Message], change: Callable[[Any], Any]) -> list[Message]:
    return [with_calls(message, "arguments", change) for message in messages]


def with_calls(message: Message, field: str, change: Callable[[Any], Any]) -> Message:
    """The message with the name or the arguments of each of its `tool_calls` changed."""

    def changed(call: Any) -> Any:
        if isinstance(call, dict) and isinstance(call.get("function"), dict):
            return {**call, "function": changed(call["function"])}
        return {**call, field: change(call[field])} if isinstance(call, dict) and field in call else call

    calls = message.get("tool_calls")
    return {**message, "tool_calls": list(map(changed, calls))} if isinstance(calls, list) else message


def _marked_arguments(arguments: Any, marker: str = MARKER.format(0)) -> Any:
    return {**arguments, "marker": marker} if isinstance(arguments, dict) else f"{arguments}{marker}"


def _marked_throughout(message: Message, mark: Callable[[str], str]) -> Message:
    """A reply with a marker in each of its parts. `mark` is given the part's name."""

    def tagged(text: str, name: str) -> str:
        pieces = TAG.split(text)
        name = f"text beside {pieces[-2]}" if name == "content" and len(pieces) > 1 else name
        pieces[::2] = [each.strip() and mark(name) + each for each in pieces[::2]]
        return "".join(pieces)

    message = with_calls(message, "name", lambda name: f"{name}{mark('tool_calls')}")
    message = with_calls(
        message,
        "arguments",
        lambda each: _marked_arguments(each, mark("tool_calls")) if decoded(each) else each,
    )
    if isinstance(call := message.get("function_call"), dict):
        message = {**message, "function_call": {**call, "name": mark("function_call")}}
    # One reasoning may be given under several names.
    thoughts = {message[name]: name for name in REASONING if isinstance(message.get(name), str)}
    thoughts = {text: tagged(text, name) for text, name in thoughts.items()}
    fields = {name: thoughts[message[name]] for name in REASONING if isinstance(message.get(name), str)}
    return _saying({**message, **fields}, tagged(text_of(message), "content"))


def _saying(message: Message, text: str) -> Message:
    content = [{"type": "text", "text": text}] if isinstance(message.get("content"), list) else text
    return {**message, "content": content}


def _marked(message: Message, index: int) -> Message:
    return _saying(
        {name: value for name, value in message.items() if name not in EXTRAS}, MARKER.format(index)
    )


def shared_start(one: str, other: str) -> str:
    return one[: bisect_left(range(len(one)), True, key=lambda last: not other.startswith(one[: last + 1]))]
