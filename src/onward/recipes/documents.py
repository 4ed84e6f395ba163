"""`data=documents`: records or paragraphs under a pretrained tokenizer, in padded batches."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from onward import Data, InputError
from onward.recipes.checks import Count, Fraction, checked
from onward.recipes.files import open_sets
from onward.recipes.huggingface import data_tokenizer
from onward.recipes.lm import upgrade
from onward.recipes.lm.packing import cut
from onward.recipes.lm.tokenizing import Source, id_type, tokenize
from onward.recipes.orders import Bucketed
from onward.recipes.prompts import Prompts, of_documents
from onward.recipes.text_files import TextFiles
from onward.recipes.tokenizers import Pretrained
from onward.recipes.windows import PADDING, digest


@dataclass(eq=False)
class Documents:
    """Each sample is the ids of one document, or of a part of one that is longer than the context."""

    tokens: NDArray[Any]
    bounds: NDArray[np.int64]
    prompts: Callable[..., Prompts]

    def split(self, count: int) -> tuple["Documents", "Documents"]:
        """The first `count` samples, and the rest. As a prompt, a document that is cut in two is on both sides."""
        owners = np.cumsum(np.append(False, self.bounds[1:, 0] == self.bounds[:-1, 1]))
        return (
            Documents(self.tokens, self.bounds[:count], partial(self.prompts, range(owners[count - 1] + 1))),
            Documents(
                self.tokens, self.bounds[count:], partial(self.prompts, range(owners[count], sys.maxsize))
            ),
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


def _read(texts: TextFiles, tokenizer: Pretrained, context: int) -> Documents:
    content = bytearray()
    ends = [np.zeros(1, np.int64)]
    for batch in tokenize(Source(texts).documents(), tokenizer):
        content += batch.ids.tobytes()
        ends.append(batch.documents["end"] + ends[-1][-1])
    if not content:
        raise texts.empty()
    edges = np.concatenate(ends)
    firsts, lengths = cut(edges[:-1], edges[1:], context)
    bounds = np.stack([firsts, firsts + lengths + 1], axis=1)
    return Documents(
        np.frombuffer(content, id_type(tokenizer)), bounds, partial(of_documents, texts, tokenizer)
    )


@checked("data")
def documents(
    path: str | None = None,
    tokenizer: str | None = None,
    context: Count = 256,
    val_fraction: Fraction = 0.1,
    val_path: str | None = None,
    bucket: Count | None = None,
    encoding: str | None = None,
    field: str = "text",
    tokenizer_json: str | None = None,
    test_path: str | None = None,
    split: str | None = None,
    document: str | None = None,
    as_before: bool = False,
    special_tokens: Sequence[str] = (),
) -> Data:
    sets = open_sets(path, val_path, test_path, split, encoding, field, document)
    if as_before:
        upgrade.read_as_before(sets)
    loaded = data_tokenizer(tokenizer, tokenizer_json, special_tokens)
    tokenized = {key: _read(texts, loaded, context) for key, texts in sets.items()}
    train = tokenized["path"]
    val = tokenized.get("val_path")
    if val is None and val_fraction:
        if len(train) < 2:
            raise InputError(
                f"data.path={path} is too short to split. Give more text, or set data.val_fraction=0."
            )
        train, val = train.split(max(1, min(int(len(train) * (1 - val_fraction)), len(train) - 1)))
    order = None if bucket is None else Bucketed(np.diff(train.bounds)[:, 0], bucket)
    info = {"vocab_size": len(loaded), "context": context, "tokenizer": loaded, "chat": False}
    return Data(train, val, test=tokenized.get("test_path"), collate=pad, order=order, info=info)
