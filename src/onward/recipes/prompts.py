"""`data=prompts`, and any language data as `onward predict` sees it: a prompt for each record, and a row of text."""

import json
import os
import sys
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from onward import Data, InputError
from onward.errors import suggest
from onward.recipes import generation
from onward.recipes.chat_template import EXTRAS
from onward.recipes.checks import checked, pair
from onward.recipes.conversations import TURNS, Conversation, conversation
from onward.recipes.decoding import can_generate
from onward.recipes.files import Found
from onward.recipes.generation import Prompt, Prompter, verbatim
from onward.recipes.rewards import Answered, any_case, listed
from onward.recipes.text_files import RECORDS, TextFiles, changed
from onward.recipes.tokenizers import Tokenizer, from_json
from onward.recipes.windows import PADDING

FIELDS = (*TURNS, "prompt", "instruction", "text", "question", "problem")
SETTING = ("system", "tools", "chat_template_kwargs")
WRITTEN = ("index", "sample", "text", "finish_reason")  # columns that no record's can replace
PACKED = (
    "This set has several documents in a row, so they cannot each have a prediction. "
    "Name their file instead, with data=prompts data.path=FILE."
)


class Query(NamedTuple):
    """What a model is to continue or reply to. `number` counts from 0, among all records of its files."""

    given: str | Conversation
    place: str
    number: int = 0
    reference: str | None = None
    record: Mapping[str, Any] | None = None  # as its file has it; None for plain text

    def encoded(self, prompter: Prompter) -> Prompt:
        try:
            given = self.given
            return prompter(given) if isinstance(given, str) else prompter(given.messages, given.options)
        except InputError as error:
            raise InputError(f"{self.place}: {error}") from None

    def answered(self) -> Answered:
        record = Answered({"text": self.given} if self.record is None else self.record)
        record.reference = self.reference
        return record

    def with_reply(self, text: str) -> list[dict[str, Any]]:
        """As `data=chat` reads it, to train on that reply alone."""
        turns = [{**each, "weight": 0} if each["role"] == "assistant" else each for each in self.messages]
        return [*turns, {"role": "assistant", "content": text}]

    @property
    def messages(self) -> list[dict[str, Any]]:
        given = self.given
        return [{"role": "user", "content": given}] if isinstance(given, str) else given.messages

    @property
    def options(self) -> dict[str, Any]:
        return {} if isinstance(self.given, str) else self.given.options


class Draws(NamedTuple):
    """How many continuations of each prompt are drawn, and how."""

    samples: int
    temperature: float
    seed: int


class Prompts:
    """Each sample is the ids of one prompt. None is held: each process reads on from where it was."""

    def __init__(
        self,
        files: TextFiles,
        read: Callable[[TextFiles], Iterator[Query]],
        prompter: Prompter,
        keep: Any = (),
    ) -> None:
        self._name = files.name
        self._read = partial(read, files)
        self._prompter = prompter
        self._cursors: dict[tuple[int, str], tuple[int, Iterator[Query]]] = {}
        self._length = 0
        self._longest = 0, ""
        self._keep = list(map(str, listed(keep)))
        self._has_options = False
        fields: set[str] = set()
        for query in self._read():  # a fault in the last must not wait for hours of generation
            self._longest = max(self._longest, (len(query.encoded(prompter).ids), query.place))
            self._length += 1
            self._has_options |= bool(query.options)
            fields.update(query.record or () if self._keep else ())
        if not self._length:
            raise files.empty("prompts")
        for name in self._keep:
            if name in WRITTEN:
                raise InputError(
                    f"predict writes the column {name} itself. Leave it out of data.keep, or rename it."
                )
            if name not in fields:
                raise InputError(
                    f"data.keep has {name}, a column that {files.name} lacks. {suggest(name, fields)}"
                )
        self.fingerprint = self._length  # or samples would be read for one, out of order

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_cursors": {}}

    def hold(self) -> "Prompts":
        """In memory from now on, so that a change to the files does not reach them."""
        self._read = partial(iter, list(self._read()))
        return self

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Tensor:
        return torch.tensor(self._query(range(self._length)[index], "ids").encoded(self._prompter).ids)

    def __getitems__(self, indices: list[int]) -> dict[str, Any]:
        """Each batch names the longest prompt of all, so that the first can be refused for it."""
        queries = [self._query(index, "ids") for index in indices]
        prompts = [each.encoded(self._prompter) for each in queries]
        ids = [torch.tensor(each.ids) for each in prompts]
        stops = [each.stops for each in prompts]
        about = {"longest": self._longest, "keep": self._keep, "has_options": self._has_options}
        return {"prompts": ids, "stops": stops, "queries": queries, **about}

    @staticmethod
    def collate(fetched: Any) -> Any:
        return fetched if isinstance(fetched, dict) else {"prompts": fetched}

    def prediction_columns(self, indices: list[int]) -> dict[str, list[Any]]:
        read = {index: self._query(index, "columns") for index in dict.fromkeys(indices)}
        queries = [read[index] for index in indices]
        columns: dict[str, list[Any]] = {"index": [each.number for each in queries]}
        if queries[0].reference is None:
            return {**columns, "prompt": [each.messages[-1]["content"] for each in queries]}
        prompter = self._prompter
        texts = [verbatim(prompter.tokenizer, each.encoded(prompter).ids) for each in queries]
        return {**columns, "prompt": texts, "reference": [each.reference for each in queries]}

    def _query(self, index: int, use: str) -> Query:
        """The loader is ahead of the rows that are written, and a forked worker must not move its parent's file."""
        key = os.getpid(), use
        if key not in self._cursors or self._cursors[key][0] > index:
            self._cursors[key] = 0, self._read()
        position, queries = self._cursors[key]
        self._cursors[key] = index + 1, queries
        query = next(islice(queries, index - position, None), None)
        if query is None or (index + 1 == self._length and next(queries, None)):
            raise changed(self._name)
        return query


def question(
    record: Mapping[str, Any], place: str, chat: bool, field: str | None = None, *, plain: bool = False
) -> str | Conversation:
    """A record as `data=chat` reads it, without a last reply. A bare text is a question only if `chat`.

    With `plain`, a text stays one whatever else the record has.
    """
    record = any_case(record)
    names = [field] if field else FIELDS if chat else ("prompt", "text", *FIELDS)
    if (name := next((each for each in names if record.get(each)), None)) is None:
        raise InputError(
            f'{place} has no "{field or "prompt"}". Set data.field to the one that holds the prompt.'
        )
    if name == "text" and not field and (other := next(filter(record.get, FIELDS[-2:]), None)):
        raise InputError(
            f'{place} has both "text" and "{other}". Set data.field to the one that is the prompt.'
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


def _entries(files: TextFiles, *, whole: bool) -> Iterator[tuple[Any, str]]:
    """Each record, or each unit of plain text, with its place."""
    for file in files.files:
        if file.kind in RECORDS:
            yield from files.records_in(file)
        else:
            texts = enumerate(files.documents_in(file, whole=whole), 1)
            yield from ((text, f"Prompt {number} of {file.path}") for number, text in texts)


def _questions(files: TextFiles, ask: Callable[..., str | Conversation]) -> Iterator[Query]:
    for number, (record, place) in enumerate(_entries(files, whole=True)):
        if isinstance(record, str):
            yield Query(record, place, number)
        else:
            yield Query(ask(record, place), place, number, record=record)


@checked("data")
def prompts(
    path: str | None = None,
    field: str | None = None,
    document: str = "line",
    encoding: str | None = None,
    tokenizer_json: str | None = None,
    split: str | None = None,
    chat: bool | None = None,
    keep: Sequence[str] | str = (),
) -> Data:
    if tokenizer_json is None:
        raise InputError(
            "data=prompts needs a trained language model: onward predict RUN OUT data=prompts ..."
        )
    found = Found("data.path", path, field=field or "prompt").whole(split)
    files = TextFiles("data.path", path, found, encoding, field or "prompt", document)
    prompter = Prompter(from_json(tokenizer_json), chat)
    ask = partial(question, chat=prompter.chat, field=field, plain=chat is False)
    dataset = Prompts(files, partial(_questions, ask=ask), prompter, keep)
    return Data(dataset, test=dataset, collate=dataset.collate, info={"tokenizer": prompter.tokenizer})


def _documents(files: TextFiles, chosen: Container[int] | None) -> Iterator[Query]:
    before = 0
    for number, (record, place) in enumerate(_entries(files, whole=False)):
        text = record if isinstance(record, str) else record[files.field]
        if chosen is None or before in chosen:
            yield Query(text, place, number, record=None if isinstance(record, str) else record)
        before += bool(text.strip())


def of_documents(files: TextFiles, tokenizer: Tokenizer, chosen: Container[int] | None = None) -> Prompts:
    """Each document whole, to be continued. `chosen` counts those that are not blank, as training does."""
    return Prompts(files, partial(_documents, chosen=chosen), Prompter(tokenizer, chat=False))


def of_packs() -> NoReturn:
    raise InputError(PACKED)


def _chats(files: TextFiles, prompter: Prompter, numbers: Container[int]) -> Iterator[Query]:
    for number, (record, place) in enumerate(files.records()):
        if number not in numbers:
            continue
        messages, first, options = chat = conversation(record, place)
        turns = [turn for turn in range(first, len(messages)) if messages[turn]["role"] == "assistant"]
        if not turns:
            yield Query(chat, place, number, "", record)
            continue
        reference = messages[turns[-1]]["content"]
        if any(messages[turns[-1]].get(name) for name in EXTRAS):
            text, (reply,) = prompter.template.rows(messages[: turns[-1] + 1], options, turns[-1:])[0]
            reference = text[reply.start : reply.closing]
        yield Query(Conversation(messages[: turns[-1]], first, options), place, number, reference, record)


def of_chats(
    files: TextFiles, tokenizer: Tokenizer, numbers: Container[int], keep: Any = (), only: Container[int] = ()
) -> Prompts:
    """Each conversation up to its last reply, of the records that have these `numbers`, or `only` some."""
    prompter = Prompter(tokenizer, chat=True)
    return Prompts(files, partial(_chats, prompter=prompter, numbers=only or numbers), prompter, keep)


def predict(
    model: nn.Module,
    batch: Any,
    tokenizer: Any,
    info: Mapping[str, Any],
    tokens: int | None,
    draws: Draws | None = None,
) -> dict[str, list[Any]]:
    """The columns for a batch of `Prompts`, or of rows of tokens."""
    context = info.get("context")
    found: dict[str, list[Any]] = {}
    if isinstance(batch, Mapping) and "prompts" in batch:
        lengths = list(map(len, batch["prompts"]))
        ids = [each.tolist() for each in torch.cat(batch["prompts"]).cpu().split(lengths)]  # in one wait
        prompts = list(map(Prompt, ids, batch.get("stops") or [None] * len(ids)))
    else:
        prompts, found = _of_rows(batch, tokenizer)
    longest = max(len(each.ids) for each in prompts), "A sample"
    length, place = longest if found else batch.get("longest", longest)
    generation.require_fit(
        model, context, length, place, chat=any(each.stops is not None for each in prompts)
    )
    vocabulary = tokenizer or range(info.get("vocab_size") or sys.maxsize)
    queries = [] if found else batch.get("queries", [])
    options: dict[str, Any] = {"tokens": tokens, "context": context}
    if draws:
        count = len(prompts)
        options |= {"temperature": draws.temperature, "batch_size": max(count, draws.samples)}
        keys = [each.number for each in queries] or [each.ids for each in prompts]
        seeded = zip(prompts, keys, strict=True)
        prompts = [
            each for prompt, key in seeded for each in prompt.repeated(draws.samples, (draws.seed, key))
        ]
        queries = [each for each in queries for _ in range(draws.samples)]
        found = {
            name: [each for each in column for _ in range(draws.samples)] for name, column in found.items()
        }
        found["sample"] = list(range(draws.samples)) * count
    with generation.as_served(model):
        drawn = generation.complete_all(model, vocabulary, prompts, **options)
    if tokenizer is None:
        found["tokens"] = [each.ids for each in drawn]
    else:
        found["text"] = [each.text for each in drawn]
    if can_generate(model) or generation.ends_of(tokenizer, None):  # or only the length ends one
        found["finish_reason"] = [each.finish_reason for each in drawn]
    if queries and draws:
        found["messages"] = list(map(Query.with_reply, queries, found["text"]))
        if batch["has_options"]:
            found["chat_template_kwargs"] = [json.dumps(each.options, default=str) for each in queries]
    for name in batch["keep"] if queries else ():
        values = [(each.record or {}).get(name) for each in queries]
        found[name] = json.loads(json.dumps(values, default=str))  # a table may have dates
    return found


def _of_rows(batch: Any, tokenizer: Any) -> tuple[list[Prompt], dict[str, list[Any]]]:
    """For data that has only its tokens."""
    listed = isinstance(batch, tuple | list)
    inputs, targets = pair("next_token", batch[:2] if listed else batch)
    if listed and len(batch) == 3 and (((batch[2] == 0).cumsum(1) > 1) & (targets != PADDING)).any():
        raise InputError(PACKED)
    chat = generation.is_chat(tokenizer)
    cuts = [_split_row(*row, chat=chat) for row in zip(inputs, targets, strict=True)]
    prompts = [Prompt(ids, () if chat else None) for ids, _ in cuts]
    found = {"prompt": [verbatim(tokenizer, ids) if tokenizer else ids for ids, _ in cuts]}
    if chat:
        ends = generation.ends_of(tokenizer, None)
        replies = [ids[:-1] if ids[-1] in ends else ids for _, ids in cuts]
        found["reference"] = [verbatim(tokenizer, ids) for ids in replies]
    return prompts, found


def _split_row(inputs: Tensor, targets: Tensor, *, chat: bool) -> tuple[list[int], list[int]]:
    """A row's inputs without their padding; or of a chat, those before its last reply, and that reply."""
    scored = (targets != PADDING).tolist()
    end = max((place + 1 for place, counts in enumerate(scored) if counts), default=len(scored))
    start = end - 1
    while chat and start and scored[start - 1]:
        start -= 1
    return inputs[: start + 1].tolist(), targets[start:end].clamp(min=0).tolist()
