"""Saves a checkpoint: copies the state to reused buffers, then writes it while training goes on."""

import errno
import json
import shutil
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from onward.checkpoint import layout, tensor_files
from onward.checkpoint.codec import Encoder
from onward.checkpoint.frozen import FrozenFiles, Tensors, frozen_keys, task_keys
from onward.checkpoint.layout import Scope
from onward.checkpoint.reader import CheckpointReader, data_seed_of
from onward.checkpoint.staging import Staging
from onward.errors import RunError
from onward.parallel.mesh import Mesh
from onward.parallel.ranks import Ranks
from onward.run import disk, files
from onward.run.checkpoints import WEIGHTS_TREE, Checkpoint, file_entry

_PARTS_A_SHARE = 16
_SMALLEST_PART = 1 << 12  # bytes
_TOO_LARGE_TO_COPY = 1 << 27  # bytes of frozen weights in the host's memory


class Contents(NamedTuple):
    """What one rank writes."""

    tensors: dict[str, dict[str, torch.Tensor]]  # file name -> key -> tensor
    texts: dict[str, str]
    frozen: set[str]  # the keys of the weights that an earlier checkpoint may hold already


class Saved(NamedTuple):
    """A checkpoint that is complete."""

    path: Path
    blocked: float  # seconds that the loop waited
    seconds: float  # until it was complete


def encode(states: Mapping[str, Any], mesh: Mesh) -> Contents:
    """This rank's files. Their tensors are the live ones."""
    rank = mesh.ranks.rank
    writes = {Scope.REPLICATED: rank == 0, Scope.SHARDED: mesh.in_first_replica, Scope.PER_RANK: True}
    weights = Encoder(share=False)
    rest = Encoder(rows=mesh.in_first_replica)
    tree: dict[str, Any] = {"holders": {}}
    frozen: set[str] = set()
    for name, owner in states.items():
        paths = {
            key: path for key, path in layout.paths(name).items() if writes[layout.scope(name, key, owner)]
        }
        state: Any = getattr(owner, "state_dict", owner)() if paths else None
        if layout.scope(name, None, owner) is Scope.PER_RANK and mesh.sharded and mesh.replicas > 1:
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
        tensors[layout.model_file(rank, mesh.sharded)] = weights.tensors
    for table in tensors.values():
        tensor_files.check(table)
    return Contents(tensors, {layout.tree_file(rank): json.dumps(tree, allow_nan=False)}, frozen)


def write_result(checkpoint: Checkpoint, info: Mapping[str, Any], folder: Path) -> None:
    """The scored weights of `checkpoint` as a folder of weights alone, with all the `info` that builds their model."""
    weights = Encoder(share=False)
    rest = Encoder()
    with CheckpointReader(checkpoint) as reader:
        state = reader.model_state(reader.scored_weights())
        tree = {
            layout.WEIGHTS: {key: weights.encode(value, key) for key, value in state["weights"].items()},
            "ties": rest.encode(state["ties"], "ties"),
            "loop": {
                "info": rest.encode(info, "info"),
                "info_names": [],
                "data_seed": data_seed_of(checkpoint),
            },
        }
        own = {key: rest.encode(state[key], key) for key in ("buffers", "attributes")}
        unscored = bool(reader.get("task", "own"))
    tables = {layout.model_file(0, False): weights.tensors, layout.state_file(0): rest.tensors}
    tables = {name: tensors for name, tensors in tables.items() if tensors}
    for name, tensors in tables.items():
        tensor_files.write(folder / name, tensors)
    text = layout.weights_tree(tree, checkpoint.step, list(tables), **own, unscored=unscored)
    (folder / WEIGHTS_TREE).write_text(text)


def _frozen_on_host(contents: Contents) -> set[tuple[str, str]]:
    """A large base under small adapters. A copy would double its memory, so the loop waits for the save instead."""
    sizes = {
        (name, key): each.nbytes for name, table in contents.tensors.items() for key, each in table.items()
    }
    found = {
        (name, key)
        for name, table in contents.tensors.items()
        for key, each in table.items()
        if name.startswith("model.") and key in contents.frozen
        if each.is_cpu and each.is_floating_point() and each.is_contiguous() and not each.is_neg()
    }
    size = sum(sizes[each] for each in found)
    return found if size >= max(_TOO_LARGE_TO_COPY, 0.75 * sum(sizes.values())) else set()


class CheckpointWriter:
    """Owns the save in flight, and knows the one before it, whose frozen files it may use."""

    def __init__(self, staging: Staging, ranks: Ranks, previous: Checkpoint | None) -> None:
        self._previous = previous
        self._staging = staging
        self._ranks = ranks
        self._thread: threading.Thread | None = None
        self._outcome: Saved | BaseException | None = None

    def start(
        self, contents: Contents, checkpoint: Checkpoint, commit: Callable[[Checkpoint], Path], since: float
    ) -> None:
        """Returns as soon as the state may change again. Rank 0 calls `commit` once all ranks have written."""
        self._commit = commit
        lent = _frozen_on_host(contents) if self._ranks.size == 1 else set()
        staged = self._staging.copy(contents.tensors, lent)
        arguments = contents._replace(tensors=staged), checkpoint, since, time.perf_counter() - since
        # A daemon, so that a rank whose peer has died can still exit.
        self._thread = threading.Thread(target=self._finish, args=arguments, name="onward-save", daemon=True)
        self._thread.start()
        if lent:
            self._thread.join()
            if isinstance(self._outcome, Saved):
                self._outcome = self._outcome._replace(blocked=self._outcome.seconds)

    def _finish(self, contents: Contents, checkpoint: Checkpoint, since: float, blocked: float) -> None:
        try:
            part_bytes = self._part_bytes(contents)
            written = self._together(lambda: self._write(contents, checkpoint.path, part_bytes), checkpoint)
            whole = replace(
                checkpoint, files={name: entry for part in written for name, entry in part.items()}
            )
            path, *_ = self._together(
                lambda: self._commit(whole) if self._ranks.rank == 0 else None, checkpoint
            )
            self._previous = replace(whole, path=path)
            self._outcome = Saved(path, blocked, time.perf_counter() - since)
        except BaseException as error:  # `collect` raises it in the loop
            shutil.rmtree(checkpoint.path, ignore_errors=True)  # a full disk needs the room
            self._outcome = error

    def _part_bytes(self, contents: Contents) -> int | None:
        """None unless this rank writes more than its share, which on resume the others can help to verify."""
        own = sum(tensor.nbytes for table in contents.tensors.values() for tensor in table.values())
        share = sum(self._ranks.gather(own, background=True)) // self._ranks.size
        return (
            max(_SMALLEST_PART, share // _PARTS_A_SHARE) if own > share * (1 + 1 / _PARTS_A_SHARE) else None
        )

    def _together(self, work: Callable[[], Any], checkpoint: Checkpoint) -> list[Any]:
        """Every rank's result. A failure on one is a failure on all."""
        try:
            result = work()
        except OSError as error:
            cause = disk.explained(error, Path(error.filename or checkpoint.path))
            intact = "" if cause.errno == errno.ENOENT else ", but the older ones are intact"
            result = RunError(f"The checkpoint of step {checkpoint.step} could not be saved{intact}. {cause}")
        except RunError as error:
            result = error
        results = self._ranks.gather(result, background=True)
        for each in results:
            if isinstance(each, RunError):
                raise each
        return results

    def _write(self, contents: Contents, folder: Path, part_bytes: int | None) -> dict[str, dict[str, Any]]:
        disk.make_folder(folder)

        def write(path: Path, content: Tensors | str) -> dict[str, Any]:
            def once() -> dict[str, Any]:
                if isinstance(content, str):
                    path.write_bytes(content.encode())
                else:
                    tensor_files.write(path, content)
                files.sync(path)
                return file_entry(path, part_bytes)

            return disk.writing(path, once)

        frozen = FrozenFiles(folder, self._previous, write)
        tables = frozen.set_apart(contents.tensors, contents.frozen) if contents.frozen else contents.tensors
        rest: dict[str, Tensors | str] = {**tables, **frozen.indexes, **contents.texts}
        return frozen.entries | {name: write(folder / name, content) for name, content in rest.items()}

    def ready(self) -> bool:
        return self._outcome is not None

    def collect(self, timeout: float | None = None) -> Saved | None:
        """Wait for the save that was started, if any, and raise its error if it had one."""
        if self._thread is not None:
            self._thread.join(timeout)
        outcome = self._outcome
        self._outcome = self._thread = None
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome
