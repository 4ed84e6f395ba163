"""What the data told the model and the task, as a checkpoint keeps it, so that no later edit can change it."""

import copy
from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from onward.data import digests

_MOST_BYTES = 4 << 20  # of one entry, which every save writes again
_PLAIN = (type(None), bool, int, float, str)


class SavedInfo:
    """Owns a copy of the data's `info`. Of an entry that cannot be stored, it has digests to know it by."""

    def __init__(self, info: Mapping[str, Any]) -> None:
        self._names = [str(name) for name in info]
        self._plain: dict[str, Any] = {}
        self._tables: dict[str, Any] = {}
        self._digests: dict[str, digests.Digests] = {}
        for name, value in info.items():
            if name == "tokenizer":  # it has a file of its own
                continue
            if not all(size <= _MOST_BYTES for size in accumulate(map(_bytes, _leaves(value)))):
                self._digests[str(name)] = digests.digests(value)
            elif all(type(leaf) in _PLAIN for leaf in _leaves(value)):
                self._plain[str(name)] = copy.deepcopy(value)
            else:
                self._tables[str(name)] = copy.deepcopy(value)

    def leave_out_secrets(self, redact: Callable[[str], str]) -> None:
        for kept in (self._plain, self._tables):
            for name, value in list(kept.items()):
                text = "\n".join(leaf for leaf in _leaves(value) if isinstance(leaf, str))
                if redact(text) != text:
                    del kept[name]

    def state_dict(self) -> dict[str, Any]:
        return {"plain": self._plain, "tables": self._tables, "digests": self._digests, "names": self._names}


def has_changed(value: Any, saved: digests.Digests) -> bool:
    now = digests.digests(value)
    return not all(digests.same(saved[field], now.get(field)) for field in saved)


def _leaves(value: Any) -> Iterator[Any]:
    if type(value) not in (list, tuple, set, frozenset, dict):
        yield value
        return
    for item in value.items() if isinstance(value, dict) else value:
        yield from _leaves(item)


def _bytes(leaf: Any) -> float:
    """Infinite for what a checkpoint cannot hold."""
    if type(leaf) in _PLAIN:
        return 8 + (len(leaf) if isinstance(leaf, str) else 0)
    if type(leaf) is torch.Tensor and leaf.layout is torch.strided and not leaf.requires_grad:
        return leaf.nbytes
    if isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind in "biufcU":
        return leaf.nbytes
    return np.inf
