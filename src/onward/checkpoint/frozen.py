"""Stores frozen tensors once for a run, in files that its checkpoints share through hard links.

That a tensor is frozen is only a reason to look. A file is used again if it matches its checksum, and then only
for those tensors whose bytes equal the live ones, so no way of changing a tensor can leave an old value in force.
"""

import json
import logging
from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from onward.checkpoint import layout
from onward.checkpoint.tensor_files import Place, Table, type_name
from onward.run import disk, files
from onward.run.checkpoints import Checkpoint, DamagedError, frozen_name, frozen_origin

log = logging.getLogger(__name__)

_WORTH_A_FILE = 1 << 18  # bytes. With less frozen than this, a checkpoint keeps the plain layout
_LARGE_BUFFER = 1 << 16  # bytes. Such as quantised weights; smaller ones are mostly statistics, which move
_LEAST_IN_USE = 1 / 8  # of a file's bytes, or what is left of it moves to a new file

Tensors = Mapping[str, torch.Tensor]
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


class FrozenFiles:
    """Owns one rank's part of one save: which tensors leave their table's own file, and where they go."""

    def __init__(
        self, folder: Path, previous: Checkpoint | None, write: Callable[[Path, Tensors], Entry]
    ) -> None:
        self._folder = folder
        self._previous = previous
        self._write = write
        self.entries: dict[str, Entry] = {}  # of the frozen files
        self.indexes: dict[str, str] = {}  # file name -> text
        self._holds: dict[str, dict[str, Any]] = {}
        self._weights: dict[str, tuple[torch.Tensor, Place]] = {}  # the frozen ones

    def set_apart(self, tables: Mapping[str, Tensors], frozen: set[str]) -> dict[str, Tensors]:
        """Store the weights named, and what other state is kept under their names. Returns what is left."""
        left: dict[str, Tensors] = {}
        for name in sorted(tables):  # the model first, since the rest may refer to it
            table = tables[name]
            self._holds = {}
            place = self._place_weights if name.startswith("model.") else self._place_state
            places = place(name, table, frozen)
            left[name] = {key: tensor for key, tensor in table.items() if key not in places}
            if places:
                index = {"places": dict(sorted(places.items())), "frozen": self._holds}
                self.indexes[layout.index_file(name)] = json.dumps(index, sort_keys=True)
        return left

    def _place_weights(self, name: str, table: Tensors, frozen: set[str]) -> dict[str, Place]:
        first: dict[int, str] = {}  # tied weights are staged as one object
        for key, tensor in table.items():
            first.setdefault(id(tensor), key)
        stored = self._store(name, {key: table[key] for key in first.values() if key in frozen})
        places = {}
        for key, tensor in table.items():
            original = first[id(tensor)]
            if original in stored:
                places[key] = stored[original]
                self._weights[key] = tensor, stored[original]
            elif original != key:
                places[key] = Place(name, original, type_name(tensor.dtype))
        return places

    def _place_state(self, name: str, table: Tensors, frozen: set[str]) -> dict[str, Place]:
        """An average of a frozen weight is that weight, and an optimizer's moments for it stand still."""
        places = {}
        still = {}
        for key, tensor in table.items():
            names = frozen.intersection(key.split("/"))
            for weight, place in (self._weights[each] for each in sorted(names & self._weights.keys())):
                widened = tensor.dtype is torch.float32 and weight.dtype in (torch.bfloat16, torch.float16)
                if _same_bytes(tensor, weight.float() if widened else weight):
                    places[key] = place._replace(dtype=type_name(tensor.dtype))
            if (names or key in frozen) and key not in places:
                still[key] = tensor
        return places | self._store(name, still)

    def _store(self, table: str, tensors: Tensors) -> dict[str, Place]:
        wanted = {key: tensor for key, tensor in tensors.items() if tensor.numel()}
        settled: dict[str, torch.Tensor] = {}  # unchanged, in a file that is given up
        homes = {}
        earlier = self._previous.files if self._previous else {}
        for name in sorted(name for name in earlier if frozen_origin(name) == table):
            assert self._previous is not None
            holds, same = _compare(self._previous, name, wanted) if wanted else ({}, {})
            wanted = {key: tensor for key, tensor in wanted.items() if key not in same}
            stored = sum(np.prod(shape) * getattr(torch, dtype).itemsize for dtype, shape in holds.values())
            if same and sum(tensor.nbytes for tensor in same.values()) >= stored * _LEAST_IN_USE:
                files.link_or_copy(self._previous.file(name), self._folder / name)
                self.entries[name] = earlier[name]
                self._holds[name] = holds
                homes.update(dict.fromkeys(same, name))
            else:
                settled.update(same)
        for group in (settled, wanted):  # apart, since what has just changed may change again
            if group:
                homes.update(dict.fromkeys(group, self._new_file(table, group)))
        return {key: Place(name, key, type_name(tensors[key].dtype)) for key, name in homes.items()}

    def _new_file(self, table: str, tensors: Tensors) -> str:
        temporary = self._folder / f".frozen.{table}"
        entry = self._write(temporary, tensors)
        name = frozen_name(table, entry["sha256"])
        disk.rename(temporary, self._folder / name)
        self.entries[name] = entry
        self._holds[name] = _describe(tensors)
        return name


def _describe(tensors: Tensors) -> dict[str, Any]:
    return {key: [type_name(tensor.dtype), list(tensor.shape)] for key, tensor in tensors.items()}


def _compare(checkpoint: Checkpoint, name: str, live: Tensors) -> tuple[dict[str, Any], Tensors]:
    """What a frozen file holds, and those of `live` that equal it. Nothing, if it is not sound."""
    holds = {}
    same = {}
    try:
        checkpoint.verify([name])
        with closing(Table(checkpoint.file(name))) as table:
            for key in table.names():
                stored = table.tensor(key)
                holds.update(_describe({key: stored}))
                if key in live and _same_bytes(stored, live[key]):
                    same[key] = live[key]
    except (DamagedError, OSError) as error:
        log.warning(f"{str(error).rstrip('.')}. Its frozen tensors are written again from memory.")
        return {}, {}
    return holds, same


def _same_bytes(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Not `torch.equal`, for which the two zeros are the same and a NaN is not itself."""
    if (one.dtype, one.shape) != (other.dtype, other.shape) or not one.numel():
        return False
    first, second = (each.reshape(-1).view(torch.uint8).numpy() for each in (one, other))
    return np.array_equal(first, second)
