"""Reads a few of a dataset's samples for its fingerprint, and leaves the dataset as it was."""

import copy
import enum
import time
from collections import OrderedDict, defaultdict
from typing import Any

from onward.backend import seeds
from onward.data import hf_streams
from onward.data.digests import Digests, digests, same, steady
from onward.data.order import permute
from onward.data.samplers import is_own_generator

_MOST_SAMPLES = 64
_SECONDS = 1.0
_REREADS = 8
_MOST_PARTS = 64
_DEPTH = 6


class Sampling:
    """Owns the digests of some samples, by index, in the fields that are the same on every reading.

    The global generators are seeded for each reading, so augmentation from them repeats. A field that a
    generator of the dataset's own changes does not repeat, and is left out.
    """

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._is_stream = hf_streams.is_hf_stream(dataset)
        if self._is_stream:
            self.digests = dict(enumerate(hf_streams.first_rows(dataset)))
            return
        scratch = _scratch(dataset)
        deadline = time.monotonic() + _SECONDS
        first = {}
        for index in permute(len(dataset), 0, 0, min(len(dataset), _MOST_SAMPLES)).tolist():
            if time.monotonic() < deadline and (found := _read(scratch, index)):
                first[index] = found
        kept = list(first.values())
        # Few samples are read more often, or a rare augmentation could go unnoticed.
        for turn in range(max(1, _MOST_SAMPLES // max(1, len(first)))):
            if not turn or time.monotonic() < deadline:
                kept = steady(kept, [_read(scratch, index) for index in first])
        self.digests = dict(zip(first, kept, strict=True))

    def describe_change(self, saved: dict[int, Digests]) -> str | None:
        for index, fields in saved.items():
            now = self.digests.get(index, {})
            for name in sorted(fields.keys() & now.keys()):
                if not same(fields[name], now[name]) and self._repeats(index, name):
                    return f"sample {index}" + (f", at {name}" if name else "")
        return None

    def _repeats(self, index: int, name: str) -> bool:
        """Two readings of a field that is seldom augmented may have agreed by chance."""
        if self._is_stream:
            return True
        scratch = _scratch(self._dataset)
        return all(_read(scratch, index).get(name) == self.digests[index][name] for _ in range(_REREADS))


def _read(dataset: Any, index: int) -> Digests:
    seeds.apply(seeds.derive("fingerprint", position=index))
    try:
        return digests(dataset[index])
    except Exception:
        # Training raises this if it ever needs the sample. Mending the sample is then no change of the data.
        return {}


def _scratch(dataset: Any) -> Any:
    scratch = _light_copy(dataset, {}, 0)
    if hasattr(scratch, "set_epoch"):
        seeds.apply(0)
        try:
            scratch.set_epoch(0)
        except Exception:  # it may need what `before_fit` gives it; if not, training raises this too
            return ()
    return scratch


def _light_copy(value: Any, copies: dict[int, Any], depth: int) -> Any:
    """A copy of a dataset, its transforms, generators and caches, which shares its tables and open files."""
    kind = type(value)
    if id(value) in copies or depth > _DEPTH:
        return copies.get(id(value), value)
    if is_own_generator(value):
        return copies.setdefault(id(value), copy.deepcopy(value))
    if kind in (list, tuple, dict, set, OrderedDict, defaultdict):
        if len(value) > _MOST_PARTS or kind not in (list, tuple, dict):
            return copy.copy(value)
        if kind is dict:
            return {key: _light_copy(item, copies, depth + 1) for key, item in value.items()}
        return kind(_light_copy(item, copies, depth + 1) for item in value)
    # A copy with `__del__` would close the files of the original.
    if (
        not hasattr(value, "__dict__")
        or not (
            callable(value)
            or hasattr(kind, "__getitem__")
            or any(map(is_own_generator, vars(value).values()))
        )
        or hasattr(kind, "__del__")
        or isinstance(value, enum.Enum)
        or any(vars(base).get("__slots__") for base in kind.__mro__)
    ):
        return value
    try:
        twin = copies[id(value)] = object.__new__(kind)
    except TypeError:  # written in C, as tensors and functions are
        return value
    vars(twin).update({name: _light_copy(item, copies, depth + 1) for name, item in vars(value).items()})
    return twin
