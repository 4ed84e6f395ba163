"""From records of chats to their ids, and which of those the loss covers."""

import json
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from onward import InputError
from onward.recipes.chat_template import EXTRAS, Message, Row, Template, TemplateError, decoded, with_calls
from onward.recipes.lm.conversations import Conversation, conversation
from onward.recipes.text_files import Record

BATCH = 1 << 18  # characters that are tokenized together, each of which takes hundreds of bytes meanwhile


class Chat(NamedTuple):
    """A conversation's ids, and which of them the loss covers."""

    ids: NDArray[np.int32]
    scored: NDArray[np.bool_]


class Tokenized(NamedTuple):
    """A record. It has a chat for each of its template's rows that has reply tokens within the context."""

    place: str
    key: int  # a hash of its messages
    chats: list[Chat]
    length: int | None  # up to the end of its last reply; None if it is too long to be measured


class Reader:
    """Tokenizes as much of each record as the context holds."""

    def __init__(self, template: Template, context: int) -> None:
        self._template = template
        self._backend = template.tokenizer.backend  # type: ignore[union-attr]
        self._context = context
        self._closers: set[int] = set()
        self.example: list[Message] = []  # the opening of the first conversation that has one

    def stops(self) -> list[int]:
        """The ids that end a reply. One that also ends its reasoning would stop the model before its answer."""
        stops = self._closers - set(map(self._backend.token_to_id, self._template.pauses))
        with suppress(TemplateError):  # it may take no chat without the records' options
            stops.update(self._template.stops())
        return sorted(stops)

    def read(self, records: Iterable[Record]) -> Iterator[Tokenized]:
        batch: list[tuple[Tokenized, list[Row]]] = []
        size = 0
        for record, place in records:
            chat = conversation(record, place)
            try:
                rows, whole = self._rows(chat)
            except TemplateError as error:
                raise InputError(f"{place}: {error}") from None
            batch.append((Tokenized(place, _key(chat), [], 0 if whole else None), rows))
            size += sum(len(row.text) for row in rows)
            if size > BATCH:
                yield from self._tokenized(batch)
                batch = []
                size = 0
        yield from self._tokenized(batch)

    def _rows(self, chat: Conversation) -> tuple[list[Row], bool]:
        """Of a very long conversation, only a beginning that more than fills the context. Says if they are whole."""
        turns = [turn for turn, message in enumerate(chat.messages) if message["role"] == "assistant"]
        if not self.example and turns:
            self.example = chat.messages[: turns[0]]
        turns = [turn for turn in turns if turn >= chat.first and _is_trained(chat.messages[turn])]
        reach = 32768 + 8 * self._context
        while True:
            messages = _beginning(chat.messages, reach)
            rows = self._template.rows(
                messages, chat.options, [turn for turn in turns if turn < len(messages)]
            )
            long = [row.text for row in rows if len(row.text) > reach]
            if unread := any(turn >= len(messages) for turn in turns):
                long.append(
                    self._template.render(self._template.fitted(messages, chat.options), chat.options)
                )
            # Tokens near a cut may differ from those of the whole text.
            if all(len(self._backend.encode(text[:reach])) > self._context + 256 for text in long):
                whole = not unread and all(row.replies[-1].stop <= reach for row in rows)
                return [Row(text[:reach], replies) for text, replies in rows], whole
            reach *= 2

    def _tokenized(self, batch: list[tuple[Tokenized, list[Row]]]) -> Iterator[Tokenized]:
        texts = [row.text for _, rows in batch for row in rows]
        # The template writes any start token itself.
        encodings = iter(self._backend.encode_batch(texts, add_special_tokens=False))
        for record, rows in batch:
            longest = 0
            for row in rows:
                ids, scored = self._scored(row, next(encodings))
                # What follows the last reply teaches nothing.
                length = int(np.flatnonzero(scored).max(initial=0))
                longest = max(longest, length)
                kept = slice(self._context + 1 if record.length is None else min(length, self._context) + 1)
                if scored[kept].any():
                    record.chats.append(Chat(ids[kept].copy(), scored[kept].copy()))
            yield record if record.length is None else record._replace(length=longest)

    def _scored(self, row: Row, encoding: Any) -> Chat:
        ids = np.array(encoding.ids, np.int32)
        starts, stops = np.array(encoding.offsets).reshape(-1, 2).T
        scored = np.zeros(len(ids), bool)
        for reply in row.replies:
            # A token that begins in the heading counts, unless it takes only white space from the reply.
            solid = reply.stop - len(row.text[reply.start : reply.stop].lstrip())
            solid = solid if reply.stop <= len(row.text) else reply.start
            inside = (starts >= reply.start) & (stops > reply.start)
            scored |= (inside | (stops > solid)) & (starts < reply.stop)
            closing = ids[(stops > reply.closing) & (starts < reply.stop)]
            self._closers.update(
                closing.tolist() if len(closing) == 1 and reply.stop <= len(row.text) else ()
            )
        scored[:1] = False
        return Chat(ids, scored)


def _is_trained(message: Message) -> bool:
    """An empty reply would teach the model to say nothing."""
    said = message["content"].strip() or any(message.get(name) for name in EXTRAS)
    return bool(said) and message.get("weight", 1) != 0


def _beginning(messages: list[Message], reach: int) -> list[Message]:
    """Those within about `reach` characters, and on to a question, so that they are rendered as earlier turns."""
    sizes = accumulate(256 + len(message["content"]) for message in messages)
    last = next((turn for turn, size in enumerate(sizes) if size > reach), len(messages))
    asked = (
        turn for turn, message in enumerate(messages[last : 2 * last + 2], last) if message["role"] == "user"
    )
    return messages[: next(asked, last + 1) + 1]


def _key(chat: Conversation) -> int:
    said = [with_calls(message, "arguments", decoded) for message in chat.messages]
    parts = [[each["role"], each["content"].strip(), *map(each.get, EXTRAS)] for each in said]
    return zlib.crc32(json.dumps(parts, sort_keys=True, default=str).encode())
