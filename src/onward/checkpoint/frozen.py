"""Stores frozen tensors once for a run, in files that its checkpoints share through hard links.

That a tensor is frozen is only a reason to look. A file is used again only for those tensors whose checksums
equal the live ones', so no way of changing a tensor leaves an old value in force, and none is copied to find out.
"""

import json
import logging
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from onward.checkpoint import layout
from onward.checkpoint.checksum import checksums
from onward.checkpoint.tensor_files import Place, type_name
from onward.run import disk, files
from onward.run.checkpoints import Checkpoint, DamagedError, frozen_name, frozen_origin

log = logging.getLogger(__name__)

_WORTH_A_FILE = 1 << 18  # bytes. With less frozen than this, a checkpoint keeps the plain layout
_LARGE_BUFFER = 1 << 16  # bytes. Such as quantised weights; smaller ones are mostly statistics, which move
_LEAST_IN_USE = 1 / 8  # of a file's bytes, or what is left of it moves to a new file
_FILE_BYTES = 1 << 28  # at most, unless one tensor has more
_WIDENED = [(torch.bfloat16, torch.float32), (torch.float16, torch.float32)]

Tensors = Mapping[str, torch.Tensor]
Tables = dict[str, dict[str, torch.Tensor]]  # file name -> key -> tensor
Stamps = dict[str, tuple[int, int] | None]  # each file's size, and when it was last written to
_Key = tuple[str, str]  # a table, and a key in it
Entry = dict[str, Any]  # of a manifest


def frozen_keys(weights: Mapping[str, Any]) -> set[str]:
    """Those of a model's state that are not expected to change. Empty unless enough parameters are frozen."""
    sizes = {
        key: each.numel() * each.element_size()
        for key, each in weights.items()
        if isinstance(each, torch.Tensor) and not each.requires_grad
    }
    parameters = {key for key in sizes if isinstance(weights[key], nn.Parameter)}
    if sum(sizes[key] for key in parameters) < _WORTH_A_FILE:
        return set()
    return parameters | {key for key, size in sizes.items() if size >= _LARGE_BUFFER}


def task_keys(state: Tensors) -> set[str]:
    """Those of a rank's state that are the task's, such as a teacher's weights. Empty unless they are many bytes."""
    keys = {key for key in state if key.startswith(f"{layout.paths('task')['own']}/")}
    return keys if sum(state[key].nbytes for key in keys) >= _WORTH_A_FILE else set()


def originals(table: Tensors) -> dict[str, str]:
    """For each key, the first that has the same memory, as tied weights do."""
    first: dict[object, str] = {}
    return {
        key: first.setdefault((each.device, each.data_ptr(), each.dtype, each.shape, each.stride()), key)
        for key, each in table.items()
    }


def moving(tables: Tables, frozen: set[str]) -> Tables:
    """All but the frozen tensors, and the state that is kept under their names, such as an optimizer's moments."""
    return {
        name: {
            key: tensor
            for key, tensor in table.items()
            if not tensor.numel() or frozen.isdisjoint([key] if _is_model(name) else [key, *key.split("/")])
        }
        for name, table in tables.items()
    }


def stamps_of(checkpoint: Checkpoint | None) -> Stamps:
    """Of the frozen files of a checkpoint that is known to be sound."""
    if checkpoint is None:
        return {}
    return {name: _stamp(checkpoint.file(name)) for name in checkpoint.files if frozen_origin(name)}


class FrozenFiles:
    """Owns one rank's part of one save: which tensors leave their table's own file, and where they go."""

    def __init__(self, tables: Tables, frozen: set[str], previous: Checkpoint | None, stamps: Stamps) -> None:
        """Looks at the live tensors. `stamps` are those that the files of `previous` had when they were sound."""
        self._previous = previous
        self._stamps = stamps
        self._indexes: dict[str, dict[str, Any]] = {}  # by table
        self._twins: dict[_Key, tuple[_Key, str]] = {}  # the tensor that each is stored as, and its own type
        self._unwritten: list[tuple[str, dict[str, torch.Tensor]]] = []  # each new file's table and tensors
        self.rest = rest = moving(tables, frozen)
        still = {
            (name, key): tables[name][key] for name in tables for key in tables[name] if key not in rest[name]
        }
        for name in filter(_is_model, tables if frozen else ()):
            for key, original in originals(tables[name]).items():
                if original != key:
                    self._twins[name, key] = (name, original), type_name(tables[name][key].dtype)
                    rest[name].pop(key, None)
        own = {place: tensor for place, tensor in still.items() if place not in self._twins}
        self._checksums = dict(zip(own, checksums(own.values()), strict=True))
        self._find_averages(still)
        for name in sorted({name for name, _ in [*still, *self._twins]}):
            self._indexes[name] = {"places": {}, "frozen": {}, "checksums": {}}
            self._plan(name, {key: own[name, key] for key in tables[name] if (name, key) in self._checksums})

    def _find_averages(self, still: Mapping[_Key, torch.Tensor]) -> None:
        """An average of a frozen weight is that weight, though perhaps in float32."""
        weights = {key: (name, key) for name, key in still if _is_model(name)}
        pairs = [
            (place, weights[part])
            for place, tensor in still.items()
            for part in place[1].split("/")
            if not _is_model(place[0]) and part in weights
            if (still[weights[part]].dtype, tensor.dtype) in _WIDENED
            or still[weights[part]].dtype == tensor.dtype
        ]
        found = checksums(still[weight].to(still[place].dtype) for place, weight in pairs)
        for (place, weight), checksum in zip(pairs, found, strict=True):
            if self._checksums.get(place) == checksum:
                del self._checksums[place]
                self._twins[place] = self._twins.get(weight, [weight])[0], type_name(still[place].dtype)

    def _plan(self, table: str, wanted: dict[str, torch.Tensor]) -> None:
        earlier = self._earlier_index(table)
        settled: dict[str, torch.Tensor] = {}  # unchanged, in a file that is given up
        for name, sums in sorted(earlier.get("checksums", {}).items()):
            same = {
                key: wanted[key] for key in sums if key in wanted and sums[key] == self._checksums[table, key]
            }
            if not same or not self._is_sound(name):
                continue
            wanted = {key: tensor for key, tensor in wanted.items() if key not in same}
            holds = earlier["frozen"][name]
            stored = sum(math.prod(shape) * getattr(torch, dtype).itemsize for dtype, shape in holds.values())
            if sum(tensor.nbytes for tensor in same.values()) >= stored * _LEAST_IN_USE:
                self._enter(table, name, same, holds, sums)
            else:
                settled.update(same)
        for group in (settled, wanted):  # apart, since what has just changed may change again
            room = 0
            for key, tensor in group.items():
                if tensor.nbytes > room:
                    self._unwritten.append((table, {}))
                    room = _FILE_BYTES
                self._unwritten[-1][1][key] = tensor
                room -= tensor.nbytes

    def _earlier_index(self, table: str) -> dict[str, Any]:
        name = layout.index_file(table)
        if self._previous is None or name not in self._previous.files or not self._is_sound(name):
            return {}
        return dict(json.loads(disk.read_bytes(self._previous.file(name))))

    def _is_sound(self, name: str) -> bool:
        """A frozen file is read only if something has written to it."""
        assert self._previous is not None
        try:
            stamp = _stamp(self._previous.file(name))
            if stamp is None or stamp != self._stamps.get(name):
                self._previous.verify([name])
        except (DamagedError, OSError) as error:
            log.warning(f"{str(error).rstrip('.')}. Its frozen tensors are written again from memory.")
            return False
        if frozen_origin(name):
            self._stamps[name] = stamp
        return True

    def _enter(self, table: str, name: str, tensors: Tensors, holds: Any, sums: Any) -> None:
        index = self._indexes[table]
        index["places"].update(
            {key: Place(name, key, type_name(each.dtype)) for key, each in tensors.items()}
        )
        index["frozen"][name] = holds
        index["checksums"][name] = sums

    def unwritten_bytes(self) -> int:
        return sum(tensor.nbytes for _, tensors in self._unwritten for tensor in tensors.values())

    def copy_unwritten(self) -> None:
        """So that the live tensors may change before `store` is done."""
        self._unwritten = [(table, _on_host(tensors, copy=True)) for table, tensors in self._unwritten]

    def store(self, folder: Path, write: Callable[[Path, Tensors | str], Entry]) -> dict[str, Entry]:
        """Link or write the frozen files, and their indexes. The host holds one file's tensors at a time."""
        entries = {}
        for name in [name for index in self._indexes.values() for name in index["frozen"]]:
            assert self._previous is not None
            files.link_or_copy(self._previous.file(name), folder / name)
            entries[name] = self._previous.files[name]
            if _stamp(self._previous.file(name)) == self._stamps[name]:  # a copy has its own
                self._stamps[name] = _stamp(folder / name)
        while self._unwritten:
            table, tensors = self._unwritten.pop()
            temporary = folder / f".frozen.{table}"
            entry = write(temporary, _on_host(tensors, copy=False))
            name = frozen_name(table, entry["sha256"])
            disk.rename(temporary, folder / name)
            entries[name] = entry
            self._stamps[name] = _stamp(folder / name)
            holds = {key: [type_name(each.dtype), list(each.shape)] for key, each in tensors.items()}
            self._enter(table, name, tensors, holds, {key: self._checksums[table, key] for key in tensors})
        for (table, key), ((home, original), dtype) in self._twins.items():
            file, *_ = self._indexes[home]["places"].get(original, [home])
            self._indexes[table]["places"][key] = Place(file, original, dtype)
        for table, index in self._indexes.items():
            name = layout.index_file(table)
            entries[name] = write(folder / name, json.dumps(index, sort_keys=True))
        return entries


def _is_model(table: str) -> bool:
    return table.startswith("model.")


def _on_host(tensors: Tensors, *, copy: bool) -> dict[str, torch.Tensor]:
    return {key: tensor.detach().to("cpu", copy=copy).resolve_neg() for key, tensor in tensors.items()}


def _stamp(path: Path) -> tuple[int, int] | None:
    """None if the file cannot be seen, for which its verification has the words."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns
