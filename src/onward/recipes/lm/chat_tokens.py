"""From records of chats to samples: their ids, which of those the loss covers, and the packs that hold them."""

import copy
import json
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from onward import InputError
from onward.recipes.chat_template import EXTRAS, Message, Row, Template, TemplateError, decoded, with_calls
from onward.recipes.conversations import Conversation, conversation
from onward.recipes.lm.packing import best_fit
from onward.recipes.text_files import Record, in_batches
from onward.recipes.windows import PADDING, digest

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
        rendered = (self._rendered(*record) for record in records)
        for batch in in_batches(rendered, lambda each: sum(len(row.text) for row in each[1]), BATCH):
            yield from self._tokenized(batch)

    def _rendered(self, record: dict[str, Any], place: str) -> tuple[Tokenized, list[Row]]:
        chat = conversation(record, place)
        try:
            rows, whole = self._rows(chat)
        except TemplateError as error:
            raise InputError(f"{place}: {error}") from None
        return Tokenized(place, key_of(chat.messages), [], 0 if whole else None), rows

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


def key_of(messages: list[Message]) -> int:
    said = [with_calls(message, "arguments", decoded) for message in messages]
    parts = [[each["role"], each["content"].strip(), *map(each.get, EXTRAS)] for each in said]
    return zlib.crc32(json.dumps(parts, sort_keys=True, default=str).encode())


class Chats:
    """Each sample is `(inputs, targets, positions)`, for one conversation or for a pack of them."""

    prompts: Callable[..., Any]  # its conversations, for `onward predict`
    numbers: list[int]  # of each chat's record, in its files

    def __init__(self, chats: Sequence[Chat], context: int, pack: bool) -> None:
        lengths = [len(chat.ids) - 1 for chat in chats]
        self.packs = [[index] for index in range(len(chats))]
        if pack:
            # Best fit gives the longest first, but `eval.batches` reads only the first few.
            self.packs = sorted(map(sorted, best_fit(lengths, context)))
        self.tokens = sum(lengths)
        self._ids = np.concatenate([chat.ids for chat in chats])
        self._scored = np.concatenate([chat.scored for chat in chats])
        self._bounds = np.cumsum([0, *(length + 1 for length in lengths)])

    @cached_property
    def fingerprint(self) -> str:
        return digest(self._ids, self._scored, self._bounds, np.concatenate(self.packs))

    def unpacked(self) -> "Chats":
        """For prediction: a sample for each conversation, in their order."""
        alone = copy.copy(self)
        alone.packs = [[index] for index in range(len(self._bounds) - 1)]
        return alone

    def scored_prompts(self) -> Any:
        """For `task.scores`: without the records that the loss leaves out."""
        return self.prompts(only=set(self.numbers))

    def prediction_columns(self, indices: list[int]) -> dict[str, list[int]]:
        return {"index": [self.numbers[self.packs[index][0]] for index in indices]}

    def __len__(self) -> int:
        return len(self.packs)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor, Tensor]:
        spans = [np.arange(self._bounds[each], self._bounds[each + 1] - 1) for each in self.packs[index]]
        places = np.concatenate(spans)
        targets = np.where(self._scored[places + 1], self._ids[places + 1], PADDING)
        positions = np.concatenate([span - span[0] for span in spans])
        return torch.tensor(self._ids[places]).long(), torch.tensor(targets).long(), torch.tensor(positions)


def hold_out(hashes: Mapping[int, int], fraction: float) -> set[int]:
    """Records by a hash of each, so that a sorted file gives a fair sample, and copies stay on one side."""
    if len(hashes) < 2 or not fraction:
        return set()
    ranked = sorted(hashes.values())
    limit = ranked[min(max(1, round(fraction * len(ranked))), len(ranked) - 1)]
    limit = limit if limit > ranked[0] else next((each for each in ranked if each > limit), 0)
    if not limit:  # all are copies of one
        return set(list(hashes)[-max(1, int(fraction * len(ranked))) :])
    return {index for index, each in hashes.items() if each < limit}
