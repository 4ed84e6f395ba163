"""The records of language data as prompts, for `onward predict` and the logged model."""

import os
from collections.abc import Callable, Container, Iterator, Mapping
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from onward import InputError
from onward.recipes import tokenizers
from onward.recipes.chat_template import EXTRAS
from onward.recipes.generation import Prompt, Prompter, verbatim
from onward.recipes.lm.conversations import TURNS, Conversation, conversation
from onward.recipes.text_files import TextFiles

FIELDS = (*TURNS, "prompt", "instruction", "text")
SETTING = ("system", "tools", "chat_template_kwargs")
PACKED = (
    "This set has several documents in a row, so they cannot each have a prediction. "
    "Name their file instead, with data=prompts data.path=FILE."
)


class Record(NamedTuple):
    """What a model is to continue or reply to. `number` counts from 0, among all records of its files."""

    given: str | Conversation
    place: str
    number: int = 0
    reference: str | None = None

    def encoded(self, prompter: Prompter) -> Prompt:
        try:
            given = self.given
            return prompter(given) if isinstance(given, str) else prompter(given.messages, given.options)
        except InputError as error:
            raise InputError(f"{self.place}: {error}") from None


class Prompts:
    """Each sample is the ids of one prompt. None is held: each process reads on from where it was."""

    def __init__(self, name: str, read: Callable[[], Iterator[Record]], prompter: Prompter) -> None:
        self._name = name
        self._read = read
        self._prompter = prompter
        self._cursors: dict[tuple[int, str], tuple[int, Iterator[Record]]] = {}
        self._length = 0
        self._longest = 0, ""
        for record in read():  # a fault in the last must not wait for hours of generation
            self._longest = max(self._longest, (len(record.encoded(prompter).ids), record.place))
            self._length += 1
        if not self._length:
            raise InputError(f"{name} is empty. Name a file that has prompts in it.")
        self.fingerprint = self._length  # or samples would be read for one, out of order

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_cursors": {}}

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Tensor:
        return torch.tensor(self._record(range(self._length)[index], "ids").encoded(self._prompter).ids)

    def __getitems__(self, indices: list[int]) -> dict[str, Any]:
        """Each batch names the longest prompt of all, so that the first can be refused for it."""
        prompts = [self._record(index, "ids").encoded(self._prompter) for index in indices]
        ids = [torch.tensor(each.ids) for each in prompts]
        return {"prompts": ids, "stops": [each.stops for each in prompts], "longest": self._longest}

    @staticmethod
    def collate(fetched: Any) -> Any:
        return fetched if isinstance(fetched, dict) else {"prompts": fetched}

    def prediction_columns(self, indices: list[int]) -> dict[str, list[Any]]:
        records = [self._record(index, "columns") for index in indices]
        columns: dict[str, list[Any]] = {"index": [each.number for each in records]}
        if records[0].reference is None:
            given = [each.given for each in records]
            texts = [each if isinstance(each, str) else each.messages[-1]["content"] for each in given]
            return {**columns, "prompt": texts}
        prompter = self._prompter
        texts = [verbatim(prompter.tokenizer, each.encoded(prompter).ids) for each in records]
        return {**columns, "prompt": texts, "reference": [each.reference for each in records]}

    def _record(self, index: int, use: str) -> Record:
        """The loader is ahead of the rows that are written, and a forked worker must not move its parent's file."""
        key = os.getpid(), use
        if key not in self._cursors or self._cursors[key][0] > index:
            self._cursors[key] = 0, self._read()
        position, records = self._cursors[key]
        self._cursors[key] = index + 1, records
        record = next(islice(records, index - position, None), None)
        if record is None or (index + 1 == self._length and next(records, None)):
            raise InputError(
                f"{self._name} changed while it was being read. Start again once it is complete."
            )
        return record


def question(
    record: Mapping[str, Any], place: str, chat: bool, field: str | None = None, *, plain: bool = False
) -> str | Conversation:
    """A record as `data=chat` reads it, without a last reply. A bare text is a question only if `chat`.

    With `plain`, a text stays one whatever else the record has.
    """
    names = [field] if field else FIELDS if chat else ("prompt", "text", *FIELDS)
    if (name := next((each for each in names if record.get(each)), None)) is None:
        raise InputError(
            f'{place} has no "{field or "prompt"}". Set data.field to the one that holds the prompt.'
        )
    value = record[name]
    setting = {each: record[each] for each in SETTING if record.get(each)}
    if name in TURNS or (name == "instruction" and not field):
        read = conversation({**record, "prompt": None, **dict.fromkeys(TURNS), name: value}, place)
    elif isinstance(value, str) and (plain or not (chat or setting)):
        return value
    else:
        read = conversation({**setting, "prompt": value, "completion": value}, place)
        read = read._replace(messages=read.messages[: read.first])
    if plain:
        raise InputError(f"{place} is a conversation, which needs the template. Leave out data.chat=false.")
    answered = len(read.messages) > 1 and read.messages[-1]["role"] == "assistant"
    return read._replace(messages=read.messages[:-1]) if answered else read


def each_record(files: TextFiles, unit: str | None, *, whole: bool) -> Iterator[tuple[Any, str]]:
    """Each record, or each `unit` of plain text, with its place."""
    for file in files.files:
        if files.has_records(file):
            yield from files.records_in(file)
        else:
            texts = enumerate(files.documents_in(file, unit, whole=whole), 1)
            yield from ((text, f"Prompt {number} of {file}") for number, text in texts)


def _documents(files: TextFiles, unit: str | None, chosen: Container[int] | None) -> Iterator[Record]:
    before = 0
    for number, (record, place) in enumerate(each_record(files, unit, whole=False)):
        text = record if isinstance(record, str) else record[files.field]
        if chosen is None or before in chosen:
            yield Record(text, place, number)
        before += bool(text.strip())


def of_documents(
    files: TextFiles, unit: str | None, tokenizer: tokenizers.Tokenizer, chosen: Container[int] | None = None
) -> Prompts:
    """Each document whole, to be continued. `chosen` counts those that are not blank, as training does."""
    return Prompts(files.name, partial(_documents, files, unit, chosen), Prompter(tokenizer, chat=False))


def of_packs() -> NoReturn:
    raise InputError(PACKED)


def _chats(files: TextFiles, prompter: Prompter, numbers: Container[int]) -> Iterator[Record]:
    listed = (each for file in files.files for each in files.records_in(file))
    for number, (record, place) in enumerate(listed):
        if number not in numbers:
            continue
        messages, first, options = chat = conversation(record, place)
        turns = [turn for turn in range(first, len(messages)) if messages[turn]["role"] == "assistant"]
        if not turns:
            yield Record(chat, place, number, "")
            continue
        reference = messages[turns[-1]]["content"]
        if any(messages[turns[-1]].get(name) for name in EXTRAS):
            text, (reply,) = prompter.template.rows(messages[: turns[-1] + 1], options, turns[-1:])[0]
            reference = text[reply.start : reply.closing]
        yield Record(Conversation(messages[: turns[-1]], first, options), place, number, reference)


def of_chats(files: TextFiles, tokenizer: tokenizers.Tokenizer, numbers: Container[int]) -> Prompts:
    """Each conversation up to its last reply, of the records that have these `numbers`."""
    prompter = Prompter(tokenizer, chat=True)
    return Prompts(files.name, partial(_chats, files, prompter, numbers), prompter)
