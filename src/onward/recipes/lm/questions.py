"""`data=questions`: prompts to learn from by reward, each with the record that a reward function is given."""

import json
import zlib
from collections.abc import Container, Iterator, Sequence
from functools import partial
from typing import Any

from onward import Data, InputError
from onward.recipes.chat_template import DAY, set_date
from onward.recipes.checks import Count, Fraction, checked
from onward.recipes.conversations import conversation
from onward.recipes.files import open_sets
from onward.recipes.generation import Prompt, Prompter
from onward.recipes.huggingface import data_tokenizer
from onward.recipes.lm.chat import CONTEXT, read_template
from onward.recipes.lm.chat_tokens import hold_out, key_of
from onward.recipes.prompts import Prompts, Query, question
from onward.recipes.text_files import RECORDS, TextFiles
from onward.recipes.tokenizers import as_transformers

Asked = tuple[Prompt, Query]


class Questions(list[Asked]):
    """Each sample is a prompt, and the query that it was made from."""

    prompts: Any  # the same, for `onward predict`

    @property
    def fingerprint(self) -> int:
        """Of the whole records, since a reward may read any field."""
        found = 0
        for prompt, query in self:
            found = zlib.crc32(json.dumps([prompt.ids, query.record], default=str).encode(), found)
        return found


def collate(samples: list[Asked]) -> dict[str, list[Asked]]:
    return {"questions": samples}


def _queries(files: TextFiles, ask: Any, numbers: Container[int] | None = None) -> Iterator[Query]:
    for number, (record, place) in enumerate(files.records()):
        if numbers is None or number in numbers:
            yield Query(ask(record, place), place, number, record=record)


def _keys(queries: list[Query]) -> dict[int, int]:
    """A chat has the hash that `data=chat` gives it, so that what was fine-tuned on is not validated on here.

    Those of one prompt share the largest of theirs, which is the last to be held out.
    """
    asked = [key_of(query.messages) for query in queries]
    largest: dict[int, int] = {}
    for prompt, query in zip(asked, queries, strict=True):
        try:
            key = key_of(conversation(dict(query.record or {}), query.place).messages)
        except InputError:  # it is a question alone
            key = prompt
        largest[prompt] = max(key, largest.get(prompt, 0))
    return {query.number: largest[prompt] for prompt, query in zip(asked, queries, strict=True)}


@checked("data")
def questions(
    path: str | None = None,
    tokenizer: str | None = None,
    field: str | None = None,
    chat: bool | None = None,
    context: Count = CONTEXT,
    val_fraction: Fraction = 0.1,
    val_path: str | None = None,
    test_path: str | None = None,
    split: str | None = None,
    template: str | None = None,
    encoding: str | None = None,
    tokenizer_json: str | None = None,
    special_tokens: Sequence[str] = (),
    keep: Sequence[str] | str = (),
) -> Data:
    loaded = data_tokenizer(tokenizer, tokenizer_json, special_tokens)
    if template is not None:
        loaded.files["chat_template.jinja"] = read_template(template)
        loaded.stops = []
    set_date(loaded, DAY, replace=False)
    loaded.split = loaded.split or "messages"
    loaded.chat = bool(as_transformers(loaded).chat_template) if chat is None else chat
    prompter = Prompter(loaded)
    ask = partial(question, chat=loaded.chat, field=field, plain=chat is False)
    sets = open_sets(path, val_path, test_path, split, encoding, field="", suffixes=RECORDS)
    read: dict[str, Questions] = {}
    for key, files in sets.items():
        read[key] = Questions((each.encoded(prompter), each) for each in _queries(files, ask))
        if not read[key]:
            raise files.empty("questions")
    length, place = max((len(prompt.ids), query.place) for each in read.values() for prompt, query in each)
    if length > context:
        raise InputError(
            f"{place} has {length:,} tokens, and data.context is {context}. Raise it, or cut that."
        )
    if "val_path" not in read and val_fraction:
        every = read["path"]
        if not (held := hold_out(_keys([query for _, query in every]), val_fraction)):
            raise InputError("data.path has too few questions to split. Set data.val_fraction=0.")
        read["val_path"] = Questions(each for each in every if each[1].number in held)
        read["path"] = Questions(each for each in every if each[1].number not in held)
    for key, found in read.items():
        chosen = partial(_queries, ask=ask, numbers={query.number for _, query in found})
        found.prompts = partial(Prompts, sets.get(key, sets["path"]), chosen, prompter, keep)
    first, query = read["path"][0]
    loaded.stops = list(first.stops or loaded.stops)
    info = {"vocab_size": len(loaded), "tokenizer": loaded, "packed": False, "longest": (length, place)}
    info |= {} if isinstance(query.given, str) else {"example": query.messages}
    return Data(read["path"], read.get("val_path"), test=read.get("test_path"), collate=collate, info=info)
