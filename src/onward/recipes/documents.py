"""`data=documents`: records or paragraphs under a pretrained tokenizer, in padded batches."""

import sys
from array import array
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from onward import Data, InputError
from onward.recipes.checks import number, whole
from onward.recipes.huggingface import pretrained_tokenizer
from onward.recipes.lm.prompting import Prompts, of_documents
from onward.recipes.lm.records import text_sets
from onward.recipes.lm.tokenizing import encode
from onward.recipes.orders import Bucketed
from onward.recipes.text_files import TextFiles, check_document
from onward.recipes.tokenizers import Pretrained, from_json
from onward.recipes.windows import PADDING, digest


class Documents:
    """Each sample is the ids of one document, or of a part of one that is longer than the context."""

    def __init__(
        self, tokens: NDArray[Any], bounds: NDArray[np.int64], prompts: Callable[..., Prompts]
    ) -> None:
        self.tokens = tokens
        self.bounds = bounds
        self.prompts = prompts

    def split(self, cut: int) -> tuple["Documents", "Documents"]:
        """The samples before `cut`, and the rest. As a prompt, a document that is cut in two is on both sides."""
        owners = np.cumsum(np.append(False, self.bounds[1:, 0] == self.bounds[:-1, 1]))
        return (
            Documents(self.tokens, self.bounds[:cut], partial(self.prompts, range(owners[cut - 1] + 1))),
            Documents(self.tokens, self.bounds[cut:], partial(self.prompts, range(owners[cut], sys.maxsize))),
        )

    @cached_property
    def fingerprint(self) -> str:
        return digest(self.tokens[self.bounds[0, 0] : self.bounds[-1, 1]], self.bounds)

    def __len__(self) -> int:
        return len(self.bounds)

    def __getitem__(self, index: int) -> Tensor:
        start, stop = self.bounds[index]
        return torch.from_numpy(self.tokens[start:stop].astype(np.int64))


def pad(samples: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Pad on the right, where a causal model never looks, so that it needs no attention mask."""
    inputs = pad_sequence([ids[:-1] for ids in samples], batch_first=True)
    targets = pad_sequence([ids[1:] for ids in samples], batch_first=True, padding_value=PADDING)
    return inputs, targets


def tokenize(files: TextFiles, unit: str | None, tokenizer: Pretrained, context: int) -> Documents:
    tokens = array("H" if len(tokenizer) <= 1 << 16 else "I")
    bounds = array("q")
    for document in (each for file in files.files for each in files.documents_in(file, unit)):
        first = len(tokens)
        tokens += encode(tokenizer, tokens.typecode, [document])[0]
        for start in range(first, len(tokens) - 1, context):
            bounds.extend((start, min(start + context + 1, len(tokens))))
    if not bounds:
        raise InputError(f"{files.name} is empty. Name a file that has text in it.")
    prompts = partial(of_documents, files, unit, tokenizer)
    return Documents(np.asarray(tokens), np.asarray(bounds).reshape(-1, 2), prompts)


def documents(
    path: str | None = None,
    tokenizer: str | None = None,
    context: int = 256,
    val_fraction: float = 0.1,
    val_path: str | None = None,
    bucket: int | None = None,
    encoding: str | None = None,
    field: str = "text",
    tokenizer_json: str | None = None,
    test_path: str | None = None,
    split: str | None = None,
    document: str | None = None,
) -> Data:
    context = whole("data.context", context)
    val_fraction = number("data.val_fraction", val_fraction, below=1)
    check_document("data.document", document)
    sets = text_sets(path, val_path, test_path, split, encoding, field)
    loaded = (
        pretrained_tokenizer("data.tokenizer", tokenizer)
        if tokenizer_json is None
        else from_json(tokenizer_json)
    )
    if not isinstance(loaded, Pretrained):
        raise InputError("These weights were trained on characters. Use data=text.")

    tokenized = {key: tokenize(files, document, loaded, context) for key, files in sets.items()}
    train = tokenized["path"]
    val = tokenized.get("val_path")
    if val is None and val_fraction:
        if len(train) < 2:
            raise InputError(
                f"data.path={path} is too short to split. Give more text, or set data.val_fraction=0."
            )
        cut = max(1, min(int(len(train) * (1 - val_fraction)), len(train) - 1))
        train, val = train.split(cut)
    order = None if bucket is None else Bucketed(np.diff(train.bounds)[:, 0], whole("data.bucket", bucket))
    info = {"vocab_size": len(loaded), "context": context, "tokenizer": loaded}
    return Data(train, val, test=tokenized.get("test_path"), collate=pad, order=order, info=info)
