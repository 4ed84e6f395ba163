"""`data=prompts`: texts for a trained language model to continue or reply to, with `onward predict`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from onward import Data, InputError
from onward.recipes import generation, tokenizers
from onward.recipes.lm.conversations import conversation
from onward.recipes.text_files import TextFiles, check_document, has_records

Prompt = str | list[dict[str, Any]]


class Prompts:
    """Each sample is the ids of one prompt."""

    def __init__(self, given: list[tuple[Prompt, str]], tokenizer: tokenizers.Tokenizer) -> None:
        """`given` are the prompts, each with its place in its file."""
        encode = generation.prompt_encoder(tokenizer)
        self._texts = [each if isinstance(each, str) else each[-1]["content"] for each, _ in given]
        self._ids = []
        for prompt, place in given:
            try:
                self._ids.append(torch.tensor(encode(prompt)))
            except InputError as error:
                raise InputError(f"{place}: {error}") from None

    def __len__(self) -> int:
        return len(self._ids)

    def __getitem__(self, index: int) -> Tensor:
        return self._ids[index]

    def prediction_columns(self, indices: list[int]) -> dict[str, list[str]]:
        return {"prompt": [self._texts[index] for index in indices]}


def collate(samples: list[Tensor]) -> dict[str, list[Tensor]]:
    return {"prompts": samples}


def _read(files: TextFiles, file: Path, document: str) -> Iterator[tuple[Prompt, str]]:
    if not has_records(file):
        texts = enumerate(files.documents_in(file, document), 1)
        yield from ((text, f"Prompt {number} of {file}") for number, text in texts)
        return
    for record, place in files.records_in(file):
        prompt = next((record[name] for name in (files.field, "messages", "text") if record.get(name)), None)
        if prompt is None:
            raise InputError(
                f'{place} has no "{files.field}". Set data.field to the one that holds the prompt.'
            )
        if not isinstance(prompt, str):
            prompt = conversation({**record, "messages": prompt}, place).messages
            prompt = prompt[:-1] if len(prompt) > 1 and prompt[-1]["role"] == "assistant" else prompt
        yield prompt, place


def prompts(
    path: str | None = None,
    field: str = "prompt",
    document: str = "line",
    encoding: str | None = None,
    tokenizer_json: str | None = None,
) -> Data:
    if tokenizer_json is None:
        raise InputError(
            "data=prompts needs a trained language model: onward predict RUN OUT data=prompts ..."
        )
    check_document("data.document", document)
    files = TextFiles("data.path", path, encoding, field)
    given = [each for file in files.files for each in _read(files, file, document)]
    if not given:
        raise InputError(f"{files.name} is empty. Name a file that has prompts in it.")
    tokenizer = tokenizers.from_json(tokenizer_json)
    dataset = Prompts(given, tokenizer)
    return Data(dataset, test=dataset, collate=collate, info={"tokenizer": tokenizer})
