"""Reads a table of tensors: a safetensors file, and whatever its index says is stored elsewhere."""

import json
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open

from onward.run import disk

_FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class Place(NamedTuple):
    """Where a tensor is stored, and its type, which may be wider than the stored one."""

    file: str
    key: str
    dtype: str


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Table:
    """Owns the open files of one table. `locate` finds a file that the index names."""

    def __init__(
        self, path: Path, index: Path | None = None, locate: Callable[[str], Path] | None = None
    ) -> None:
        self._name = path.name
        listed = json.loads(disk.read_bytes(index))["places"] if index else {}
        self._places = {key: Place(*place) for key, place in listed.items()}
        files = ExitStack()
        self.close = files.close

        def open_file(name: str) -> Any:
            found = path if name == path.name or locate is None else locate(name)
            # Not mapped: on NFS, a folder cannot be pruned while a mapping of one of its files lives.
            return files.enter_context(safe_open(found, "pt", backend="pread"))

        self._open = cache(open_file)

    def _find(self, key: str) -> tuple[Any, str]:
        place = self._places.get(key)
        return (self._open(place.file), place.key) if place else (self._open(self._name), key)

    def _slice(self, key: str) -> Any:
        file, stored = self._find(key)
        return file.get_slice(stored)

    def _typed(self, key: str, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(getattr(torch, self._places[key].dtype)) if key in self._places else tensor

    def names(self) -> list[str]:
        return [*self._open(self._name).keys(), *self._places]

    def metadata(self) -> dict[str, str]:
        return self._open(self._name).metadata() or {}

    def shape(self, key: str) -> list[int]:
        return list(self._slice(key).get_shape())

    def float_type(self, key: str) -> torch.dtype | None:
        """As it is stored. None for what is not a float."""
        return _FLOATS.get(self._slice(key).get_dtype())

    def rows(self, key: str, start: int, stop: int) -> torch.Tensor:
        return self._typed(key, self._slice(key)[start:stop])

    def tensor(self, key: str) -> torch.Tensor:
        file, stored = self._find(key)
        return self._typed(key, file.get_tensor(stored))
