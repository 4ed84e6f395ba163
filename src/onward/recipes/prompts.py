"""`data=prompts`: texts for a trained language model to continue or reply to, with `onward predict`."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from onward import Data, InputError
from onward.recipes import tokenizers
from onward.recipes.checks import flag
from onward.recipes.generation import Prompter
from onward.recipes.lm.prompting import Prompts, Record, each_record, question
from onward.recipes.lm.records import TEXTS, find_data
from onward.recipes.text_files import TextFiles, check_document


def _questions(files: TextFiles, unit: str | None, ask: Callable[..., Any]) -> Iterator[Record]:
    for number, (record, place) in enumerate(each_record(files, unit, whole=True)):
        yield Record(record if isinstance(record, str) else ask(record, place), place, number)


def prompts(
    path: str | None = None,
    field: str | None = None,
    document: str = "line",
    encoding: str | None = None,
    tokenizer_json: str | None = None,
    split: str | None = None,
    chat: bool | None = None,
) -> Data:
    if tokenizer_json is None:
        raise InputError(
            "data=prompts needs a trained language model: onward predict RUN OUT data=prompts ..."
        )
    check_document("data.document", document)
    found = find_data("data.path", path, TEXTS, split, field or "prompt")
    files = TextFiles("data.path", path, encoding, field or "prompt", found)
    tokenizer = tokenizers.from_json(tokenizer_json)
    prompter = Prompter(tokenizer, None if chat is None else flag("data.chat", chat))
    ask = partial(question, chat=prompter.chat, field=field, plain=chat is False)
    dataset = Prompts(files.name, partial(_questions, files, document, ask), prompter)
    return Data(dataset, test=dataset, collate=dataset.collate, info={"tokenizer": tokenizer})
