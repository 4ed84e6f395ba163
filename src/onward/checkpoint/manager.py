"""Saves and restores objects that it knows only by name."""

import json
import logging
from collections.abc import Collection, Mapping
from contextlib import closing
from enum import Enum, auto
from typing import Any, NamedTuple

import torch

from onward.checkpoint import layout, tensor_files
from onward.checkpoint.codec import Encoder
from onward.checkpoint.frozen import frozen_keys, task_keys
from onward.checkpoint.reader import CheckpointReader
from onward.checkpoint.writer import Contents
from onward.parallel.mesh import Mesh
from onward.run.checkpoints import Checkpoint

log = logging.getLogger(__name__)


class Scope(Enum):
    """Whose state it is, and so which ranks write it."""

    REPLICATED = auto()  # rank 0
    SHARDED = auto()  # the ranks of one replica, each its own rows
    PER_RANK = auto()  # all. On another number of ranks, all take rank 0's


class Entry(NamedTuple):
    """An object with `state_dict`. Without `load_state_dict`, it is saved only for other readers."""

    stateful: Any
    scope: Scope = Scope.REPLICATED
    per_rank_keys: Collection[str] = ()  # of its state, whatever the scope of the rest
    optional: bool = False  # an earlier release's checkpoint lacks it

    def scope_of(self, key: str | None) -> Scope:
        return Scope.PER_RANK if key in self.per_rank_keys else self.scope


class CheckpointManager:
    """Owns the list of what a checkpoint holds, in the order in which it is restored."""

    def __init__(self, entries: Mapping[str, Entry], mesh: Mesh, device: torch.device) -> None:
        self.entries = entries
        self._mesh = mesh
        self._device = device

    def encode(self) -> Contents:
        """This rank's files. Their tensors are the live ones."""
        rank = self._mesh.ranks.rank
        writes = {
            Scope.REPLICATED: rank == 0,
            Scope.SHARDED: self._mesh.in_first_replica,
            Scope.PER_RANK: True,
        }
        weights = Encoder(share=False)
        rest = Encoder(rows=self._mesh.in_first_replica)
        tree: dict[str, Any] = {"holders": {}}
        frozen: set[str] = set()
        for name, entry in self.entries.items():
            paths = {key: path for key, path in layout.paths(name).items() if writes[entry.scope_of(key)]}
            state: Any = entry.stateful.state_dict() if paths else None
            if entry.scope is Scope.PER_RANK and self._mesh.sharded and self._mesh.replicas > 1:
                rest.forget()  # or a shard might have another key in the first replica than in the others
            for key, path in paths.items():
                value = state if key is None else state[key]
                *parents, last = layout.split(path)
                node = tree
                for parent in parents:
                    node = node.setdefault(parent, {})
                if path == layout.WEIGHTS:
                    node[last] = {each: weights.encode(value[each], each) for each in value}
                    frozen = frozen_keys(value)
                elif path != layout.DTYPES:
                    node[last] = rest.encode(value, path)
        frozen |= task_keys(rest.tensors)
        tensors = {layout.state_file(rank): rest.tensors}
        if layout.WEIGHTS in tree:
            tensors[layout.model_file(rank, self._mesh.sharded)] = weights.tensors
        for table in tensors.values():
            tensor_files.check(table)
        return Contents(tensors, {layout.tree_file(rank): json.dumps(tree, allow_nan=False)}, frozen)

    def restore(self, checkpoint: Checkpoint, names: Collection[str] | None = None) -> None:
        """Restore the objects named, or all, at any update boundary. No file stays open. Every rank must call."""
        own_rank = self._mesh.ranks.rank if checkpoint.ranks == self._mesh.ranks.size else 0
        with closing(CheckpointReader(checkpoint, self._device)) as reader:
            for name, entry in self.entries.items():
                if (names is None or name in names) and hasattr(entry.stateful, "load_state_dict"):
                    self._restore(reader, name, entry, own_rank)

    def _restore(self, reader: CheckpointReader, name: str, entry: Entry, own_rank: int) -> None:
        # Shards are read to fit those that the object has now, or says that it will have.
        like = (
            getattr(entry.stateful, "state_layout", entry.stateful.state_dict)()
            if self._mesh.sharded
            else None
        )
        state = {}
        for key, path in layout.paths(name).items():
            rank = own_rank if entry.scope_of(key) is Scope.PER_RANK else 0
            if reader.has(path, rank):
                state[key] = reader.read(path, like if key is None or like is None else like.get(key), rank)
            elif not state:
                if not entry.optional:
                    log.warning(
                        f"The checkpoint has no state for {name}, so it starts afresh.", extra={"kept": True}
                    )
                return
        entry.stateful.load_state_dict(state.get(None, state))
