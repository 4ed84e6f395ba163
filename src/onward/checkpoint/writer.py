"""Saves a checkpoint: copies the state to reused buffers, then writes it while training goes on."""

import errno
import json
import logging
import mmap
import os
import shutil
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from onward.backend.device import Device
from onward.checkpoint import layout, tensor_files
from onward.checkpoint.codec import Encoder
from onward.checkpoint.frozen import (
    Entry,
    FrozenFiles,
    Tables,
    Tensors,
    frozen_keys,
    moving,
    originals,
    stamps_of,
    task_keys,
)
from onward.checkpoint.layout import Scope
from onward.checkpoint.reader import CheckpointReader, data_seed_of
from onward.errors import RunError
from onward.parallel.mesh import Mesh
from onward.parallel.ranks import Ranks
from onward.run import disk, files
from onward.run.checkpoints import WEIGHTS_TREE, Checkpoint, file_entry

log = logging.getLogger(__name__)

_Place = tuple[str, str, torch.Size, torch.dtype]

# Bytes. torch's allocator rounds pinned memory up to a power of two, so it serves only what is smaller.
_LARGE = 1 << 16
_PORTABLE = 1  # cudaHostRegisterPortable
_PARTS_A_SHARE = 16
_SMALLEST_PART = 1 << 12  # bytes
_TOO_LARGE_TO_COPY = 1 << 27  # bytes of frozen weights that no file holds yet


class Contents(NamedTuple):
    """What one rank writes."""

    tensors: Tables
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
    for key, tensor in [*rest.tensors.items(), *weights.tensors.items()]:
        tensor_files.spec(key, tensor)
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


class CheckpointWriter:
    """Owns the save in flight and its buffers, and knows the one before it, whose frozen files it may use."""

    def __init__(self, device: Device, ranks: Ranks, previous: Checkpoint | None) -> None:
        self._previous = previous
        self._stamps = stamps_of(previous)
        self.staging = Staging(device)
        self._ranks = ranks
        self._thread: threading.Thread | None = None
        self._outcome: Saved | BaseException | None = None

    def reserve(self, contents: Contents) -> None:
        self.staging.reserve(moving(contents.tensors, contents.frozen))

    def start(
        self,
        contents: Contents,
        checkpoint: Checkpoint,
        commit: Callable[[Checkpoint], Path],
        since: float,
        awaited: bool = False,
    ) -> None:
        """Returns as soon as the state may change again. Rank 0 calls `commit` once all ranks have written.

        `awaited`: the state stays as it is until `collect`, so what is on the host needs no copy.
        """
        self._commit = commit
        frozen = FrozenFiles(contents.tensors, contents.frozen, self._previous, self._stamps)
        staged = self.staging.copy(frozen.rest, lend=awaited)
        # A copy of a large base would outgrow the rest of the state, so the loop waits until it is written.
        lent = frozen.unwritten_bytes() >= max(_TOO_LARGE_TO_COPY, _bytes(staged) // 2)
        if not lent:
            frozen.copy_unwritten()
        self._blocked = time.perf_counter() - since
        self._lent = lent
        self._returned = threading.Event()
        arguments = {**staged, **contents.texts}, frozen, _bytes(contents.tensors), checkpoint, since
        # A daemon, so that a rank whose peer has died can still exit.
        self._thread = threading.Thread(target=self._finish, args=arguments, name="onward-save", daemon=True)
        self._thread.start()
        if lent:
            self._returned.wait()

    def _finish(
        self,
        rest: Mapping[str, Tensors | str],
        frozen: FrozenFiles,
        size: int,
        checkpoint: Checkpoint,
        since: float,
    ) -> None:
        def write_all() -> dict[str, Entry]:
            folder = checkpoint.path
            disk.make_folder(folder)
            entries = frozen.store(folder, write)
            if self._lent:
                self._blocked = time.perf_counter() - since
            self._returned.set()
            return entries | {name: write(folder / name, content) for name, content in rest.items()}

        try:
            write = partial(_write, self._part_bytes(size))
            written = self._together(write_all, checkpoint)
            whole = replace(
                checkpoint, files={name: entry for part in written for name, entry in part.items()}
            )
            path, *_ = self._together(
                lambda: self._commit(whole) if self._ranks.rank == 0 else None, checkpoint
            )
            self._previous = replace(whole, path=path)
            self._outcome = Saved(path, self._blocked, time.perf_counter() - since)
        except BaseException as error:  # `collect` raises it in the loop
            shutil.rmtree(checkpoint.path, ignore_errors=True)  # a full disk needs the room
            self._outcome = error
        finally:
            self._returned.set()

    def _part_bytes(self, own: int) -> int | None:
        """None unless this rank writes more than its share, which on resume the others can help to verify."""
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


def _bytes(tables: Tables) -> int:
    return sum(tensor.nbytes for table in tables.values() for tensor in table.values())


def _write(part_bytes: int | None, path: Path, content: Tensors | str) -> Entry:
    def once() -> Entry:
        if isinstance(content, str):
            path.write_bytes(content.encode())
        else:
            tensor_files.write(path, content)
        files.sync(path)
        return file_entry(path, part_bytes)

    return disk.writing(path, once)


class Staging:
    """Owns the host's copy of the state, in reused buffers, and the thread that pins those of a GPU's tensors."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._buffers: dict[_Place, Future[torch.Tensor]] = {}
        self._pinner = ThreadPoolExecutor(1, "onward-pin")
        self._refused = False

    def reserve(self, tables: Tables) -> None:
        """Start pinning, which takes seconds that a preempted job does not have. Returns at once."""
        wanted = {place: tensor for *_, place, tensor in _places(tables)}
        self._buffers = {place: each for place, each in self._buffers.items() if place in wanted}
        for place, tensor in wanted.items():
            if place not in self._buffers and _on_gpu(tensor):
                self._buffers[place] = self._pinner.submit(self._pinned, tensor.shape, tensor.dtype)

    def copy(self, tables: Tables, *, lend: bool = False) -> Tables:
        """Returns once the tensors may change again. With `lend`, those that can be written as they are must not."""
        self.reserve(tables)
        staged: Tables = {name: {} for name in tables}
        for name, key, place, tensor in _places(tables):
            if lend and tensor.is_cpu and tensor.is_contiguous() and self._device.torch.type == "cpu":
                staged[name][key] = tensor.detach().resolve_neg()
                continue
            if place not in self._buffers:
                self._buffers[place] = Future()
                self._buffers[place].set_result(torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu"))
            staged[name][key] = buffer = self._buffers[place].result()
            if place[1] == key:
                buffer.copy_(tensor, non_blocking=tensor.is_cuda)
        self._device.synchronize()
        return staged

    def close(self) -> None:
        self._pinner.shutdown(cancel_futures=True)
        self._buffers = {}

    def _pinned(self, shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
        """Only on the pinner's thread: CUDA keeps a thread's last error, and blames its next kernel for it."""
        torch.cuda.set_device(self._device.torch)
        size = shape.numel() * dtype.itemsize
        if size < _LARGE:
            return _small(shape, dtype)
        # Shared, since a fork copies private pages that are pinned, and loader workers are forked each epoch.
        memory = mmap.mmap(-1, size, flags=mmap.MAP_SHARED)
        np.frombuffer(memory, np.uint8)[:: mmap.PAGESIZE] = 0  # or CUDA makes the pages, holding its lock
        buffer = torch.frombuffer(memory, dtype=torch.uint8).view(dtype).view(shape)
        if self._refused:
            return buffer
        if code := int(torch.cuda.cudart().cudaHostRegister(buffer.data_ptr(), size, _PORTABLE)):
            self._refused = True
            log.warning(
                f"Memory for checkpoints could not be pinned (CUDA error {code}), so saves are slower."
            )
        else:
            weakref.finalize(buffer, _unpin, buffer.data_ptr(), memory, os.getpid()).atexit = False
        return buffer


def _places(tables: Tables) -> Iterator[tuple[str, str, _Place, torch.Tensor]]:
    """Each tensor's file, key and buffer. Tied weights share the first one's."""
    for name, table in tables.items():
        for key, original in originals(table).items():
            yield name, key, (name, original, table[key].shape, table[key].dtype), table[key]


def _on_gpu(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda


def _small(shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)


def _unpin(address: int, memory: mmap.mmap, owner: int) -> None:
    """`memory` is given so that it outlives its pinning. A fork must not call CUDA."""
    if os.getpid() == owner:
        torch.cuda.cudart().cudaHostUnregister(address)
