"""Short descriptions of a sample's fields, by which it is known again."""

import dataclasses
import hashlib
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from types import ModuleType
from typing import Any

import numpy as np
import torch

# A hash, or for floats a weighted sum and the norm: another processor may round them differently.
Digest = str | list[float]
Digests = dict[str, Digest]

_MOST_FIELDS = 32
_DEPTH = 4
_MOST_NUMBERS = 1 << 20
_FILE_BYTES = 1 << 20
_TOLERANCE = 1e-5


def digests(sample: Any) -> Digests:
    """By field. Whatever is of no known kind is left out."""
    return {name: _digest(value) for name, value in islice(_fields(sample, "", 0), _MOST_FIELDS)}


def same(one: Digest | None, other: Digest | None) -> bool:
    if isinstance(one, list) and isinstance(other, list):
        return math.dist(one, other) <= _TOLERANCE * one[1]
    return one == other


def steady(first: Sequence[Digests], second: Sequence[Digests]) -> list[Digests]:
    """The first of two readings, without any field that differs between them in any sample."""
    pairs = list(zip(first, second, strict=False))
    random = {name for one, other in pairs for name in {*one, *other} if one.get(name) != other.get(name)}
    return [{name: one[name] for name in one if name not in random} for one, _ in pairs]


def _fields(value: Any, name: str, depth: int) -> Iterator[tuple[str, Any]]:
    items: Any
    if isinstance(value, torch.Tensor) and value.is_nested:
        items = enumerate(value.unbind())
    elif isinstance(value, torch.Tensor) and value.layout is not torch.strided:
        sparse = value.detach().to_sparse().coalesce()
        items = enumerate([sparse.indices(), sparse.values()])
    elif isinstance(value, torch.Tensor | str | bytes | int | float | os.PathLike):
        yield name, value
        return
    elif isinstance(value, Mapping):
        items = value.items()
    elif hasattr(type(value), "__array__") or hasattr(type(value), "__array_interface__"):  # or an image
        array = np.asarray(value)
        yield from _fields(array.tolist(), name, depth) if array.dtype.hasobject else [(name, array)]
        return
    elif (
        isinstance(value, list)
        and len(value) > 8
        and all(isinstance(each, int | float | str) for each in value)
    ):
        yield name, np.array(value) if all(isinstance(each, float) for each in value) else value
        return
    elif isinstance(value, list | tuple):
        items = enumerate(value)
    elif dataclasses.is_dataclass(value):
        items = [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    else:  # such as a graph
        items = () if isinstance(value, type | ModuleType) else getattr(value, "__dict__", {}).items()
    for key, item in items if depth < _DEPTH else ():
        if isinstance(key, str | int | tuple):
            yield from _fields(item, f"{name}[{key!r}]", depth + 1)


def _digest(value: Any) -> Digest:
    if isinstance(value, torch.Tensor):
        value = value.detach().flatten()[:: 1 + value.numel() // _MOST_NUMBERS].cpu().resolve_conj()
        value = torch.view_as_real(value) if value.is_complex() else value
        value = (value.double() if value.is_floating_point() else value).numpy(force=True)
    if isinstance(value, float) or (isinstance(value, np.ndarray) and value.dtype.kind == "f"):
        flat = np.ravel(value)[:: 1 + np.size(value) // _MOST_NUMBERS].astype(np.float64)
        flat[~(np.abs(flat) < 1e100)] = 0.5
        weights = np.arange(1, len(flat) + 1) ** 2 % 65521 * 0.6180339887 % 1 * 2 - 1
        return [float(f"{each:.8g}") for each in ((flat * weights).sum(), math.sqrt(np.square(flat).sum()))]
    if isinstance(value, np.ndarray):
        content = value.tobytes()
    elif isinstance(value, str | os.PathLike):
        content = _named(os.fspath(value))
    else:
        content = repr(value).encode()
    return hashlib.sha256(content).hexdigest()[:12]


def _named(text: str) -> bytes:
    """The start of the file that the text names, or else the text."""
    if os.path.isfile(text) and os.access(text, os.R_OK):
        with open(text, "rb") as file:
            return file.read(_FILE_BYTES)
    # A file's folder may differ from node to node.
    return repr(os.path.basename(text) if text.startswith("/") and "\n" not in text else text).encode()
