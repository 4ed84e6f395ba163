"""Records of chats, as the messages that a template takes."""

import json
from contextlib import suppress
from itertools import chain, cycle
from typing import Any, NamedTuple

from onward import InputError
from onward.errors import abridge
from onward.recipes.chat_template import EXTRAS, Message, decoded

ROLES = ("system", "developer", "user", "assistant", "tool", "ipython", "function")
SPEAKERS = {"human": "user", "gpt": "assistant", "observation": "tool"}  # ShareGPT's names
TURNS = ("messages", "conversations", "conversation")
FORMS = (
    'Give "messages", a list of {"role": ..., "content": ...}, or "prompt" and "completion", '
    'or ShareGPT\'s "conversations", or Alpaca\'s "instruction" and "output".'
)


class Conversation(NamedTuple):
    """One record. Replies before the message `first` belong to the prompt. `options` go to the template."""

    messages: list[Message]
    first: int
    options: dict[str, Any]


def conversation(record: dict[str, Any], place: str) -> Conversation:
    """A table has None wherever a row lacks a field, and CSV has an empty text, so those count as absent."""
    record = {
        name: each
        for name, each in _present(record).items()
        if each != "" or name in ("prompt", "completion")
    }
    first = 0
    names = TURNS[:1] if record.get("prompt") and "completion" in record else TURNS
    if field := next((name for name in names if name in record), None):
        messages = _messages(record[field], field, place)
    elif "prompt" in record and "completion" in record and (record["prompt"] or "instruction" not in record):
        prompt, completion = _sides(record["prompt"], record["completion"])
        messages = _messages(prompt, "prompt", place)
        first = len(messages)
        messages += _messages(completion, "completion", place)
    elif "instruction" in record or ("input" in record and "output" in record):
        messages = _alpaca(record, place)
    else:
        raise InputError(f"{place} has {abridge(map(repr, record)) or 'no fields'}, and is no chat. {FORMS}")
    if record.get("system") and all(each["role"] not in ("system", "developer") for each in messages):
        messages.insert(0, _message({"role": "system", "content": record["system"]}, f'{place}: "system"'))
        first += 1
    options = _decoded(record.get("chat_template_kwargs", {}), dict, "chat_template_kwargs", place)
    if tools := _decoded(record.get("tools", []), list, "tools", place):
        options = {**options, "tools": tools}
    return Conversation(messages, first, options)


def _present(value: Any) -> Any:
    return (
        {name: each for name, each in value.items() if each is not None} if isinstance(value, dict) else value
    )


def _decoded(value: Any, kind: type, field: str, place: str) -> Any:
    """Tables often hold nested values as JSON text."""
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except ValueError:
        value = None
    if not isinstance(value, kind):
        raise InputError(
            f'{place}: "{field}" is not a {kind.__name__}. {FORMS if kind is list else "Make it one."}'
        )
    return value


def _sides(prompt: Any, completion: Any) -> list[Any]:
    """Each as a list of turns. A text is a turn's content, unless both are turns as CSV holds them."""
    with suppress(TypeError, ValueError):
        match json.loads(prompt), json.loads(completion):
            case [[{"role": _}, *_], [{"role": _}, *_]] as both:
                return list(both)
    sides = {"user": prompt, "assistant": completion}
    return [
        [{"role": role, "content": each}] if isinstance(each, str) else each for role, each in sides.items()
    ]


def turns_of(value: Any, role: str, field: str, place: str) -> list[Message]:
    """A text is one turn of `role`, unless it holds turns as CSV does."""
    with suppress(TypeError, ValueError):
        match json.loads(value):
            case [{"role": _} | {"from": _}, *_] as turns:
                value = turns
    if not isinstance(value, list):
        value = [value if isinstance(value, dict) else {"role": role, "content": value}]
    return _messages(value, field, place)


def _alpaca(record: dict[str, Any], place: str) -> list[Message]:
    texts = {name: record[name] for name in ("instruction", "input", "output") if name in record}
    for name, text in texts.items():
        _message({"role": "user", "content": text}, f'{place}: "{name}"')
    history = _decoded(record.get("history", []), list, "history", place)
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise InputError(f'{place}: "history" is not a list of pairs. Write each as ["question", "reply"].')
    reply = [texts.pop("output")] if "output" in texts else []
    contents = [*chain(*history), "\n\n".join(texts.values()), *reply]
    turns = [{"role": role, "content": each} for role, each in zip(cycle(["user", "assistant"]), contents)]
    return _messages(turns, "history", place)


def _from_sharegpt(turn: dict[str, Any], place: str) -> Message:
    rest = {name: each for name, each in turn.items() if name not in ("from", "value")}
    speaker = str(turn["from"]).strip().lower()
    if speaker != "function_call":
        return dict(_present({**rest, "role": SPEAKERS.get(speaker, speaker), "content": turn.get("value")}))
    calls = decoded(turn.get("value"))
    calls = calls if isinstance(calls, list) else [calls]
    if not all(isinstance(call, dict) and "name" in call for call in calls):
        raise InputError(f'{place} is no call. Write its value as {{"name": "...", "arguments": {{...}}}}.')
    return {
        **rest,
        "role": "assistant",
        "tool_calls": [{"type": "function", "function": each} for each in calls],
    }


def _messages(value: Any, field: str, place: str) -> list[Message]:
    if not (listed := _decoded(value, list, field, place)):
        raise InputError(f'{place}: "{field}" is empty. Fill it, or remove the record.')
    return [
        _message(each, f'{place}: message {number} of "{field}"') for number, each in enumerate(listed, 1)
    ]


def _message(given: Any, place: str) -> Message:
    message = _present(given)
    if isinstance(message, dict) and "from" in message and "role" not in message:
        message = _from_sharegpt(message, place)
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise InputError(f'{place} has no role. Write it as {{"role": "user", "content": "..."}}.')
    # A template may drop a turn whose role it does not know, and a misspelt reply would not be trained.
    if (role := message["role"].strip().lower()) not in ROLES:
        raise InputError(f"{place} has the role {message['role']!r}. Write system, user, assistant or tool.")
    if role == "assistant" and message.get("weight", 1) not in (0, 1):
        raise InputError(f"{place} has the weight {message['weight']!r}. Write 1 to train on it, or else 0.")
    content = message.get("content", "" if any(message.get(name) for name in EXTRAS) else None)
    if isinstance(content, list) and all(isinstance(each, dict) for each in content):
        texts = [part.get("text") for part in content]
        content = "".join(texts) if all(isinstance(text, str) for text in texts) else None
    if not isinstance(content, str):
        raise InputError(f'{place} has no text as its "content". Give it a string.')
    if not isinstance(message.get("tool_calls", []), list):
        message["tool_calls"] = _decoded(message["tool_calls"] or [], list, "tool_calls", place)
    # Templates ask whether a turn has this field, and a table gives it to every turn.
    message = {name: each for name, each in message.items() if name != "tool_calls" or each}
    try:
        content.encode()
    except UnicodeError:
        raise InputError(f"{place} has half of a character, as when an emoji is cut. Remove that.") from None
    return {**message, "role": role, "content": content}
