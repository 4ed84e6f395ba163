"""Tells whether a dataset is the one that a checkpoint trained on, without reading a sample through it."""

import hashlib
import os
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from onward.engine.api import is_stream

# Larger arrays are sampled at even intervals, so that a file of any size takes moments.
_WHOLE_BYTES = 1 << 27
_PIECES, _PIECE_BYTES = 256, 1 << 14
_MOST_ROWS = 20_000


def take(dataset: Any, name: str, depth: int = 0) -> dict[str, str]:
    """The dataset's length and its own `fingerprint`, or else a hash of each table that it holds."""
    found = {} if is_stream(dataset) else {f"length of {name}": str(len(dataset))}
    own = getattr(dataset, "fingerprint", None)
    if own is not None:
        return {**found, f"content of {name}": str(own() if callable(own) else own)}
    if is_stream(dataset):
        return found
    for attribute, value in {"": dataset, **getattr(dataset, "__dict__", {})}.items():
        path = f"{name}.{attribute}" if attribute else name
        if attribute and isinstance(value, Dataset) and depth < 4:
            found.update(take(value, path, depth + 1))
        elif _is_table(value, len(dataset)):
            digest = hashlib.sha256()
            _feed(digest, value)
            found[f"content of {path}"] = digest.hexdigest()[:16]
    return found


def _is_table(value: Any, rows: int) -> bool:
    if isinstance(value, torch.Tensor | np.ndarray):
        return True
    if isinstance(value, tuple) and value and all(isinstance(item, torch.Tensor) for item in value):
        return True
    if isinstance(value, str | bytes):  # a short one is more likely a path, which may move
        return len(value) >= max(rows, 1024)
    return isinstance(value, list | tuple) and len(value) >= rows


def _feed(digest: Any, value: Any, depth: int = 0) -> None:
    if isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_nested:
        rows = torch.atleast_1d(value.detach())
        rows = rows[:: max(1, rows.numel() * rows.element_size() // _WHOLE_BYTES)]
        digest.update(rows.cpu().contiguous().flatten().view(torch.uint8).numpy())
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        if value.nbytes <= _WHOLE_BYTES:
            digest.update(value.tobytes())
        else:
            for start in range(0, value.size, value.size // _PIECES):
                digest.update(value.flat[start : start + _PIECE_BYTES // value.itemsize].tobytes())
    elif isinstance(value, str) and value.startswith("/"):  # a file's folder may differ from node to node
        digest.update(repr(os.path.basename(value) if "\n" not in value else value).encode())
    elif isinstance(value, str | bytes | int | float):
        digest.update(repr(value).encode())
    elif isinstance(value, list | tuple | dict) and depth < 4:
        items = list(value.values()) if isinstance(value, dict) else value
        for item in items[:: 1 + len(items) // _MOST_ROWS]:
            _feed(digest, item, depth + 1)


def changes(before: dict[str, str], now: dict[str, str]) -> list[str]:
    return [
        f"{key} ({before[key]} -> {now[key]})" for key in before if now.get(key, before[key]) != before[key]
    ]
