"""Records of chats, as the messages that a template takes."""

import json
from typing import Any, NamedTuple

from onward import InputError
from onward.errors import abridge
from onward.recipes.chat_template import EXTRAS, Message

ROLES = ("system", "developer", "user", "assistant", "tool", "ipython", "function")
FORMS = 'Give "messages", a list of {"role": ..., "content": ...}, or else "prompt" and "completion".'


class Conversation(NamedTuple):
    """One record. Replies before the message `first` belong to the prompt. `options` go to the template."""

    messages: list[Message]
    first: int
    options: dict[str, Any]


def conversation(record: dict[str, Any], place: str) -> Conversation:
    """A table has None wherever a row lacks a field, so None counts as absent."""
    record = _present(record)
    if "messages" in record:
        messages = _messages(record["messages"], "messages", place)
        first = 0
    elif "prompt" in record and "completion" in record:
        messages = _side(record["prompt"], "prompt", "user", place)
        first = len(messages)
        messages += _side(record["completion"], "completion", "assistant", place)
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


def _side(value: Any, field: str, role: str, place: str) -> list[Message]:
    return _messages([{"role": role, "content": value}] if isinstance(value, str) else value, field, place)


def _messages(value: Any, field: str, place: str) -> list[Message]:
    if not (listed := _decoded(value, list, field, place)):
        raise InputError(f'{place}: "{field}" is empty. Fill it, or remove the record.')
    return [
        _message(each, f'{place}: message {number} of "{field}"') for number, each in enumerate(listed, 1)
    ]


def _message(given: Any, place: str) -> Message:
    message = _present(given)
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
    try:
        content.encode()
    except UnicodeError:
        raise InputError(f"{place} has half of a character, as when an emoji is cut. Remove that.") from None
    return {**message, "role": role, "content": content}
