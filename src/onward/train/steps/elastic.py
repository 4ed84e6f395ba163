"""Under `strategy=elastic`, nothing may pass from one micro-batch to the next, which another rank might have had."""

from collections.abc import Mapping
from typing import Any, NoReturn

import torch
from torch import nn

from onward.backend import compat
from onward.backend.stateful import is_stateful
from onward.backend.tensors import is_writable
from onward.checkpoint import layout
from onward.checkpoint.checksum import checksums
from onward.checkpoint.codec import Encoder
from onward.config.schema import Settings
from onward.data.dataset import Data, is_stream
from onward.data.splits import named_sets
from onward.errors import InputError
from onward.model import structure
from onward.model.buffers import Snapshot, roll_back
from onward.train.steps.task_runner import TaskRunner


def _refuse(cause: str, cure: str) -> NoReturn:
    raise InputError(
        f"strategy=elastic cannot give the same bits on any number of ranks, since {cause}. "
        f"{cure}, or use strategy=ddp."
    )


def check_job(runner: TaskRunner, data: Data, settings: Settings) -> None:
    """Before the first update, and alike on one rank and on many."""
    task = runner.task
    for name, dataset in named_sets(data).items():
        if is_stream(dataset):
            _refuse(f"{name} is a stream, which each rank reads for itself", "Give a map-style dataset")
    if hasattr(task, "adapt"):
        _refuse(f"the task {type(task).__name__} adapts code that sees the ranks", "Write a task of your own")
    if runner.takes_turns:
        _refuse("the task yields, and holds each micro-batch between its turns", "Return one loss")
    if data.val_batch_sizes and settings.eval.batches:
        _refuse("eval.batches counts val_batch_sizes once for each rank", "Leave out one of them")
    modules = [(name, each) for root in runner.roots() for name, each in root.named_modules()]
    stateful = [each for _, each in modules if type(each).get_extra_state is not nn.Module.get_extra_state]
    if is_stateful(task) and getattr(task.state_dict, "__func__", None) is not nn.Module.state_dict:
        stateful.append(task)
    for each in stateful:
        if getattr(each, "replicated", False) is not True:
            who = f"the {'task' if each is task else 'module'} {type(each).__name__}"
            _refuse(f"{who} has state for each rank", "If no micro-batch changes it, say replicated = True")
    for name, each in modules:
        if isinstance(each, nn.SyncBatchNorm):
            _refuse(f"{name} is a SyncBatchNorm, which normalises over the ranks", "Use BatchNorm")
    trained = {name: each for name, each in runner.model.named_parameters() if each.requires_grad}
    sparse = [name for name, each in trained.items() if each.layout is not torch.strided]
    for name in (*structure.sparse_embeddings(runner.model), *sparse):
        _refuse(f"{name} has a sparse gradient", "Make it dense")


def check_replicas(runner: TaskRunner, holders: Mapping[str, Any]) -> None:
    """What hooks do with their rank shows only once they have run. `holders` are the hooks and task with state."""
    if not runner.mesh.elastic or runner.ranks.size == 1:
        return
    states = {
        f"the state of {name}": each.state_dict()
        for name, each in holders.items()
        if layout.scope(name, None, each) is layout.Scope.PER_RANK and not getattr(each, "replicated", False)
    }
    first, *others = runner.ranks.gather(_digests(states | _weights(runner)))
    for name in first:
        if any(each.get(name) != first[name] for each in others):
            _refuse(f"{name} differs between the ranks", "Let every hook act alike on all ranks")


def _weights(runner: TaskRunner) -> dict[str, nn.Parameter]:
    return {f"the weight {name}": each for root in runner.roots() for name, each in root.named_parameters()}


def _digests(states: Mapping[str, Any]) -> dict[str, Any]:
    digests = {}
    for name, state in states.items():
        encoder = Encoder(share=False, sort_keys=True)
        digests[name] = encoder.encode(state, name), checksums(encoder.tensors.values())
    return digests


class FreshBuffers:
    """Owns the buffers during an update: each micro-batch finds them as they were, and the first one's changes stay.

    So BatchNorm's statistics are those that DDP would keep with a rank for each micro-batch.
    """

    def __init__(self, runner: TaskRunner) -> None:
        self._runner = runner
        self._buffers = runner.model_buffers, runner.task_buffers
        self._updates = 0  # of this attempt

    def begin(self) -> None:
        self._updates += 1
        self._take_first_ranks()  # a hook may have called the model, or another strategy saved each rank's own
        self._start = self._runner.snapshot()
        self._first: list[Snapshot] | None = None
        self._shapes = [each.shapes() for each in self._buffers]
        self._weights = _weights(self._runner)
        self._versions = {name: compat.version(each) for name, each in self._weights.items()}
        self._after_first: dict[str, Any] = {}
        self._caches = [
            (place, tensor, copy, compat.version(tensor))
            for snapshot in self._start
            for place, tensor, copy in snapshot.tensors
            if not place.persistent and tensor is not None
        ]

    def after_micro_batch(self) -> None:
        for buffers, before in zip(self._buffers, self._shapes, strict=True):
            if self._updates == 1:
                buffers.find()
            for name, _ in buffers.shapes().items() ^ before.items():
                _refuse(f"a forward pass makes or resizes the buffer {name}", "Build it at its full size")
        # One that is not persistent may have grown to another size on each rank, so it cannot be sent.
        for place, tensor, copy, version in self._caches:
            now = getattr(place.module, place.name, None)
            changed = compat.version(tensor) != version
            if now is None or now.shape != (tensor if copy is None else copy).shape:
                continue
            if copy is not None and (changed or now is not tensor or self._updates == 1):
                changed = not now.to(copy.dtype).isclose(copy, 0, 0, equal_nan=True).all()
            if changed:
                name = f"{type(place.module).__name__}.{place.name}"
                _refuse(f"a forward pass changes {name}, which is not persistent", "Make it persistent")
        # Only the values show a change through `.data`, so they are read ever more rarely. What the first
        # micro-batch does is harmless if no other adds to it, as with a mask.
        if not self._first and self._updates.bit_count() == 1:
            self._after_first = _digests(self._weights)
        self._first = self._first or self._runner.snapshot()
        roll_back(*self._start)

    def end(self) -> None:
        now = _digests(self._weights) if self._after_first else {}
        for name, each in self._weights.items():
            if compat.version(each) != self._versions[name] or now.get(name) != self._after_first.get(name):
                _refuse(f"a forward pass changes {name}", "Change it in a hook's after_step")
        roll_back(*self._first or ())
        self._start = []
        self._first = None
        self._caches = []
        self._take_first_ranks()

    def _take_first_ranks(self) -> None:
        tensors = [
            each.detach() for buffers in self._buffers for each in filter(is_writable, buffers.persistent())
        ]
        if tensors and self._runner.ranks.size > 1:
            tensors.sort(key=lambda each: -each.element_size())  # so that each is aligned
            flat = torch.cat([each.contiguous().view(-1).view(torch.uint8) for each in tensors])
            self._runner.placed.broadcast([flat])
            for each, part in zip(tensors, flat.split([each.nbytes for each in tensors]), strict=True):
                each.copy_(part.view(each.dtype).view(each.shape))
