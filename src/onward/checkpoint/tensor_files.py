"""Reads and writes safetensors files."""

import errno
import json
import os
import re
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, TensorSpec, safe_open, serialize_file

from onward.backend.tensors import is_wrapper
from onward.checkpoint import layout
from onward.errors import InputError
from onward.run import disk

_FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class Place(NamedTuple):
    """Where a tensor is stored, and its type, which may be wider than the stored one."""

    file: str
    key: str
    dtype: str


def type_name(dtype: torch.dtype | torch.layout) -> str:
    return str(dtype).removeprefix("torch.")


class Table:
    """Owns the open files of a table of tensors: `path`, and those that an index beside it names, found by `locate`."""

    def __init__(self, path: Path, locate: Callable[[str], Path] | None = None) -> None:
        self._name = path.name
        index = path.with_name(layout.index_file(path.name))
        listed = json.loads(disk.read_bytes(index))["places"] if disk.reading(index, index.exists) else {}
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
        """A view of the whole, which the library would also read for a slice."""
        return self.tensor(key)[start:stop]

    def tensor(self, key: str) -> torch.Tensor:
        file, stored = self._find(key)
        return self._typed(key, file.get_tensor(stored))


def spec(key: str, tensor: torch.Tensor) -> TensorSpec:
    """Refuses what a file cannot hold."""
    if is_wrapper(tensor):
        raise InputError(
            f"{key} is a {type(tensor).__name__}, which safetensors cannot hold. Make it a plain tensor."
        )
    dtype = type_name(tensor.dtype)
    try:
        return TensorSpec(dtype=dtype, shape=tensor.shape, data_ptr=tensor.data_ptr(), data_len=tensor.nbytes)
    except (SafetensorError, RuntimeError):
        raise InputError(
            f"{key} is a {tensor.dtype} tensor of a kind that safetensors cannot hold. Convert it."
        ) from None


def write(path: Path, tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str] | None = None) -> None:
    """Straight from the tensors' memory, which lets tied weights be stored. They are on the CPU."""
    for key, tensor in tensors.items():
        spec(key, tensor)
    packed = {key: tensor.resolve_conj().contiguous() for key, tensor in tensors.items()}
    specs = {key: spec(key, each) for key, each in packed.items()}
    # The library leaves a file that only its owner may read, where a colleague expects the folder's rules.
    path.touch()
    mode = path.stat().st_mode
    try:
        serialize_file(specs, path, {"format": "pt", **(metadata or {})})
    except SafetensorError as error:
        # The library gives the system's error as text, and its number decides the cure.
        if found := re.search(r"\(os error (\d+)\)", str(error)):
            raise OSError(int(found[1]), os.strerror(int(found[1]))) from None
        raise OSError(errno.EIO, str(error).rpartition("error: ")[2]) from None
    if metadata:
        _sort_metadata(path)
    path.chmod(mode)


def _sort_metadata(path: Path) -> None:
    """The library writes it in another order each time, so that equal exports would be different files."""
    with path.open("r+b") as file:
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size))
        header["__metadata__"] = dict(sorted(header["__metadata__"].items()))
        text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
        assert len(text) <= size
        file.seek(8)
        file.write(text.ljust(size))
