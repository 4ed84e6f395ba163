"""Tells whether the data is what a checkpoint trained on, and leaves the datasets as they were."""

import copy
import enum
import hashlib
import json
import os
import time
from collections import OrderedDict, defaultdict
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from onward.backend import seeds
from onward.backend.stateful import stable_repr
from onward.data.dataset import is_stream, parts
from onward.data.digests import Digests, digests, same, steady
from onward.data.hf_streams import first_rows, is_hf_stream
from onward.data.order import is_own_generator, permute
from onward.errors import InputError, abridge
from onward.parallel.ranks import Ranks

# Anything larger is sampled at even intervals, so that data of any size takes moments.
_WHOLE_BYTES = 1 << 27
_PIECES = 256
_PIECE_BYTES = 1 << 14
_MOST_ROWS = 20_000
_MOST_PARTS = 64
_DEPTH = 6
_SORTED = "sorted "
# Words in the name of a number that may differ between attempts on the same data.
_OF_THE_PROCESS = {"pid", "workers", "threads", "cpus", "gpus", "world", "device", "created", "timestamp"}
_MOST_SAMPLES = 64
_SECONDS = 1.0
_REREADS = 8


class Fingerprint:
    """Owns each dataset's length and its own `fingerprint`, or else hashes of the tables and files that it holds.

    Where those may not be all that its samples come from, some samples are read too. Only what both the checkpoint
    and this attempt know is compared, so a key must keep its meaning for good.
    """

    def __init__(self, datasets: Mapping[str, Any], ranks: Ranks) -> None:
        self._ranks = ranks
        self.now: dict[str, str] = {}
        self._files: dict[str, tuple[Any, Any]] = {}
        self._samples: dict[str, _Samples] = {}
        self._attributes: dict[str, list[tuple[Any, str, Any]]] = {}  # on which a key's value depends
        if ranks.rank == 0:
            for name, dataset in datasets.items():
                self._dataset(dataset, name, 0)
            for name, dataset in datasets.items():
                self._add_samples(dataset, name)

    def _add_samples(self, dataset: Any, name: str) -> None:
        wrapped = [part for part in parts(dataset) if part is dataset or isinstance(part, Dataset)]
        if any(getattr(part, "fingerprint", None) is not None for part in wrapped):
            return
        # Any other stream might not give a second time what was read.
        if (
            (is_stream(dataset) and not is_hf_stream(dataset))
            or isinstance(dataset, range)
            or _is_table(dataset)
        ):
            return
        has_epochs = hasattr(dataset, "set_epoch")
        attributes = [
            (part, key, value)
            for part in (() if has_epochs else parts(dataset))
            for key, value in getattr(part, "__dict__", {}).items()
            if value is not None and not key.startswith("_")
        ]
        if not has_epochs and _holds_only_tables(dataset):
            # Reading it would tell nothing new, except for a number, such as a fold, that chooses among its rows.
            for part, attribute, value in attributes:
                if type(value) is int and _OF_THE_PROCESS.isdisjoint(attribute.lower().split("_")):
                    key = f"{name}.{attribute}"
                    self._attributes.setdefault(key, []).append((part, attribute, value))
                    self.now[key] = " ".join(str(each) for _, _, each in self._attributes[key])
        else:
            key = f"samples of {name}"
            self._samples[key] = _Samples(dataset)
            self._attributes[key] = attributes

    def state_dict(self) -> dict[str, str]:
        """Without what has changed during this attempt: a log or cache that the dataset writes, or a hook's doing."""
        written = [key for key, (path, stamp) in self._files.items() if _stamp(path) != stamp]
        for key, attributes in self._attributes.items():
            if any(vars(part).get(name) is not value for part, name, value in attributes):
                written.append(key)
        samples = {key: each.saved for key, each in self._samples.items()}
        return {key: value for key, value in {**self.now, **samples}.items() if key not in written}

    def load_state_dict(self, saved: Mapping[str, str]) -> None:
        """Data cannot be put back, so other data is refused."""
        if changes := self.differences(saved):
            raise InputError(
                f"The data has changed since the checkpoint: {abridge(changes, 3)}. Restore it, or name the new "
                "data with `onward resume RUN data.<key>=...`, or start a new run from this one with init.path."
            )

    def differences(self, saved: Mapping[str, str]) -> list[str]:
        """Every rank must call."""
        # A second `fit()` may have the very dataset that a hook has changed. It would pass for the original.
        for key in self._attributes.keys() - saved.keys():
            self.now.pop(key, None)
            self._samples.pop(key, None)
        changed = [key for key in saved if self.now.get(key, saved[key]) != saved[key]]
        # A dict that is filled from a set has another order in each process.
        reordered = {key for key in changed if saved.get(_SORTED + key, "") == self.now.get(_SORTED + key)}
        changed = [key for key in changed if key not in reordered and not key.startswith(_SORTED)]
        changes = [f"{key} ({saved[key]} -> {self.now[key]})" for key in changed]
        for key, samples in self._samples.items():
            if not changed and (change := samples.describe_change(saved.get(key, "[]"))):
                changes.append(f"{key} ({change})")
        return list(self._ranks.gather(changes)[0])

    def _dataset(self, dataset: Any, name: str, depth: int) -> None:
        rows = None if is_stream(dataset) else len(dataset)
        if rows is not None:
            self.now[f"length of {name}"] = str(rows)
        if (own := getattr(dataset, "fingerprint", None)) is not None:
            own = own() if callable(own) else own
            if isinstance(own, set | frozenset):
                self.now[f"members of {name}"] = stable_repr(own)
            else:
                self.now[f"content of {name}"] = str(own)
        elif isinstance(dataset, torch.Tensor | np.ndarray | list | tuple):
            self._hash(dataset, name)
        else:
            for attribute, value in getattr(dataset, "__dict__", {}).items():
                self._part(value, f"{name}.{attribute}", rows, depth + 1)

    def _part(self, value: Any, name: str, rows: int | None, depth: int) -> None:
        """`rows` is None in a stream, whose tables may be its state."""
        if depth > _DEPTH:
            return
        if isinstance(value, Dataset):
            self._dataset(value, name, depth)
        elif isinstance(value, str | os.PathLike) and len(os.fspath(value)) < 1024:
            if os.path.isfile(value) and os.path.getsize(value) and os.access(value, os.R_OK):
                self._files[f"content of {name}"] = value, _stamp(value)
                self._hash(np.memmap(value, mode="r"), name)
        elif isinstance(value, torch.Tensor | np.ndarray | str | bytes):
            if rows is not None:
                self._hash(value, name)
        elif isinstance(value, list | tuple | dict):
            if (
                rows is not None
                and len(value) >= rows
                and not any(isinstance(item, Dataset) for item in value)
            ):
                self._hash(value, name)
            elif len(value) <= _MOST_PARTS:
                for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                    self._part(item, f"{name}.{key}", rows, depth + 1)
            elif rows is None and not isinstance(value, dict):  # a stream's many files
                for index in range(0, len(value), 1 + len(value) // _MOST_PARTS):
                    if isinstance(value[index], str | os.PathLike):
                        self._part(value[index], f"{name}.{index}", rows, depth + 1)

    def _hash(self, value: Any, name: str) -> None:
        first = value[0] if isinstance(value, list | tuple) and value else value
        for prefix in ("", _SORTED) if isinstance(first, dict) else ("",):
            digest = hashlib.sha256()
            _feed(digest, value, by_key=bool(prefix))
            self.now[f"{prefix}content of {name}"] = digest.hexdigest()[:16]


def _holds_only_tables(dataset: Any) -> bool:
    """Whether all that it holds has been hashed, and is more than labels or indices."""
    held = [
        item
        for value in getattr(dataset, "__dict__", {}).values()
        for item in (value if isinstance(value, list | tuple) else [value])
        if not (item is None or isinstance(item, int | float))
    ]
    tables = [item for item in held if _is_table(item)]
    others = [item for item in held if not _is_table(item)]
    return (
        len(held) <= _MOST_PARTS
        and bool(others or any(table.ndim > 1 for table in tables))
        and all(isinstance(item, Dataset) and _holds_only_tables(item) for item in others)
    )


def _is_table(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.layout is torch.strided and not value.is_nested
    return isinstance(value, np.ndarray) and value.dtype.kind in "biufc"


def _stamp(path: Any) -> tuple[int, int] | None:
    return (os.path.getsize(path), os.stat(path).st_mtime_ns) if os.path.exists(path) else None


def _feed(digest: Any, value: Any, depth: int = 0, *, by_key: bool) -> None:
    if isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_nested:
        rows = torch.atleast_1d(value.detach())
        rows = rows[:: max(1, rows.numel() * rows.element_size() // _WHOLE_BYTES)]
        digest.update(
            rows.cpu().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy()
        )
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        if value.nbytes <= _WHOLE_BYTES:
            digest.update(value.tobytes())
        else:
            digest.update(repr(value.shape).encode())
            for start in range(0, value.size, max(1, value.size // _PIECES)):
                digest.update(value.flat[start : start + 1 + _PIECE_BYTES // value.itemsize].tobytes())
    elif isinstance(value, str) and value.startswith("/") and "\n" not in value:
        digest.update(repr(os.path.basename(value)).encode())  # a file's folder may differ from node to node
    elif isinstance(value, str | bytes | int | float):
        digest.update(repr(value).encode())
    elif isinstance(value, list | tuple | dict) and depth < _DEPTH:
        items: Any = value
        if isinstance(value, dict):
            items = (
                sorted(value.items(), key=lambda pair: stable_repr(pair[0]))
                if by_key
                else list(value.values())
            )
        for item in items[:: 1 + len(items) // _MOST_ROWS]:
            _feed(digest, item, depth + 1, by_key=by_key)


class _Samples:
    """Owns the digests of some samples, by index, in the fields that are the same on every reading.

    The global generators are seeded for each reading, so augmentation from them repeats. A field that a
    generator of the dataset's own changes does not repeat, and is left out.
    """

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._is_stream = is_hf_stream(dataset)
        if self._is_stream:
            self.digests = dict(enumerate(first_rows(dataset)))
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

    @cached_property
    def saved(self) -> str:
        return json.dumps(list(self.digests.items()))

    def describe_change(self, saved: str) -> str | None:
        for index, fields in json.loads(saved):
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
