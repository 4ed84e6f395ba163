"""A long run of token ids, cut into the windows that a language model trains on."""

import hashlib
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import default_collate

from onward import InputError
from onward.recipes.checks import number, whole

PADDING = -100  # the target that cross-entropy ignores


def digest(*arrays: NDArray[Any]) -> str:
    """A short hash of the arrays' shapes and contents."""
    state = hashlib.sha256()
    for array in arrays:
        state.update(repr(array.shape).encode())
        state.update(np.ascontiguousarray(array).data)
    return state.hexdigest()[:16]


def collate(fetched: Any) -> Any:
    """Pass on the whole batch that `__getitems__` made. A list of single samples is stacked as usual."""
    return fetched if isinstance(fetched, tuple) else tuple(default_collate(fetched))


class Windows:
    """(inputs, targets) of `context` tokens, starting every `stride`. `pad` keeps a short last window."""

    def __init__(self, tokens: Any, context: int, stride: int, pad: bool = False) -> None:
        self.tokens = tokens
        self.context = context
        self.stride = stride
        self._length = max(0, (len(tokens) - 1 - (1 if pad else context)) // stride + 1)

    @cached_property
    def fingerprint(self) -> str:
        return getattr(self.tokens, "fingerprint", None) or digest(self.tokens)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        inputs, targets = self.__getitems__([range(self._length)[index]])
        return inputs[0], targets[0]

    def __getitems__(self, indices: Sequence[int]) -> tuple[Tensor, Tensor]:
        places = np.asarray(indices, np.int64)[:, None] * self.stride + np.arange(self.context + 1)
        rows = self.tokens[np.minimum(places, len(self.tokens) - 1)].astype(np.int64)
        targets = np.where(places[:, 1:] < len(self.tokens), rows[:, 1:], PADDING)
        return torch.from_numpy(rows[:, :-1].copy()), torch.from_numpy(targets)


def test_windows(tokens: Any, context: int) -> Windows:
    if len(tokens) < 2:
        raise InputError("data.test_path has nothing to score. Give more text, or leave it out.")
    return Windows(tokens, context, context, pad=True)


def split(
    name: str, tokens: Any, held_out: Any, val_fraction: float, context: int, stride: int | None
) -> tuple[Windows, Windows | None]:
    """Training and validation windows. Without `held_out`, the last `val_fraction` of the tokens is."""
    context = whole("data.context", context)
    stride = context if stride is None else whole("data.stride", stride)
    if held_out is None and (fraction := number("data.val_fraction", val_fraction, below=1)):
        cut = int(len(tokens) * (1 - fraction))
        held_out = tokens[cut:]
        tokens = tokens[:cut]
    if len(tokens) <= context:
        raise InputError(
            f"{name} leaves {len(tokens)} tokens to train on, too short for data.context={context}. "
            "Give more text, or lower data.context."
        )
    if held_out is not None and len(held_out) < 2:
        raise InputError(f"{name} leaves nothing to validate on. Give more text, or set data.val_fraction=0.")
    val = None if held_out is None else Windows(held_out, context, context, pad=True)
    return Windows(tokens, context, stride), val
