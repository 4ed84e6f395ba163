"""Tells whether the data is what a checkpoint trained on, without reading a sample through a dataset."""

import hashlib
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from onward.engine.core.ranks import Ranks
from onward.engine.data.dataset import is_stream
from onward.errors import InputError, abridge

# Anything larger is sampled at even intervals, so that data of any size takes moments.
_WHOLE_BYTES = 1 << 27
_PIECES = 256
_PIECE_BYTES = 1 << 14
_MOST_ROWS = 20_000
_MOST_PARTS = 64
_DEPTH = 6


class Fingerprint:
    """Owns each dataset's length and its own `fingerprint`, or else hashes of the tables and files that it holds."""

    def __init__(self, datasets: Mapping[str, Any], ranks: Ranks) -> None:
        self._ranks = ranks
        self.now: dict[str, str] = {}
        self._files: dict[str, tuple[Any, Any]] = {}
        for name, dataset in datasets.items() if ranks.rank == 0 else ():
            self._dataset(dataset, name, 0)

    def state_dict(self) -> dict[str, str]:
        """Without the files that have changed during this attempt: the dataset writes those, as a log or cache."""
        written = [key for key, (path, stamp) in self._files.items() if _stamp(path) != stamp]
        return {key: value for key, value in self.now.items() if key not in written}

    def load_state_dict(self, saved: Mapping[str, str]) -> None:
        """Data cannot be put back, so other data is refused."""
        changed = [key for key in saved if self.now.get(key, saved[key]) != saved[key]]
        if changes := self._ranks.gather([f"{key} ({saved[key]} -> {self.now[key]})" for key in changed])[0]:
            raise InputError(
                f"The data has changed since the checkpoint: {abridge(changes, 3)}. Restore it, or name the new "
                "data with `onward resume RUN data.<key>=...`, or start a new run from this one with init.path."
            )

    def _dataset(self, dataset: Any, name: str, depth: int) -> None:
        rows = None if is_stream(dataset) else len(dataset)
        if rows is not None:
            self.now[f"length of {name}"] = str(rows)
        if (own := getattr(dataset, "fingerprint", None)) is not None:
            self.now[f"content of {name}"] = str(own() if callable(own) else own)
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

    def _hash(self, value: Any, name: str) -> None:
        digest = hashlib.sha256()
        _feed(digest, value)
        self.now[f"content of {name}"] = digest.hexdigest()[:16]


def _stamp(path: Any) -> tuple[int, int] | None:
    return (os.path.getsize(path), os.stat(path).st_mtime_ns) if os.path.exists(path) else None


def _feed(digest: Any, value: Any, depth: int = 0) -> None:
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
        items = list(value.values()) if isinstance(value, dict) else value
        for item in items[:: 1 + len(items) // _MOST_ROWS]:
            _feed(digest, item, depth + 1)
