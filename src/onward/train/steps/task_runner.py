"""The call of the task on one micro-batch. A task may yield `(component, loss)` several times, in turns."""

import inspect
import math
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from onward.backend import seeds
from onward.backend.device import Device
from onward.config.schema import Settings
from onward.data.batch import Batch, Batching, MicroBatch, Place
from onward.data.collectives import checked_exchanges
from onward.errors import InputError
from onward.loss import Sums, TaskOutput
from onward.model import structure
from onward.model.buffers import Buffers, Snapshot
from onward.parallel.mesh import Mesh, local
from onward.parallel.placed import PlacedModel
from onward.parallel.strategy import Strategy


class TaskRunner:
    """Owns model and task where the strategy has put them, and their buffers."""

    def __init__(
        self,
        model: nn.Module,
        task: Any,
        strategy: Strategy,
        settings: Settings,
        device: Device,
        mesh: Mesh,
        batching: Batching,
    ) -> None:
        self.model = model
        self.task = task
        self.device = device
        self.mesh = mesh
        self.ranks = mesh.ranks
        call = task.forward if isinstance(task, nn.Module) else type(task).__call__
        self.takes_turns = inspect.isgeneratorfunction(task) or inspect.isgeneratorfunction(call)
        if self.takes_turns and mesh.sharded:
            raise InputError("A task that yields cannot be sharded. Use strategy=ddp.")
        if self.takes_turns and settings.compile:
            raise InputError(
                "A task that yields cannot be compiled whole. Set compile=false, and compile each network."
            )
        called = _NextTurn(task) if self.takes_turns else task
        self.placed = PlacedModel(model, called, strategy, settings, device, mesh)
        self.model_buffers = Buffers(model)
        self.task_buffers = Buffers(task)
        self.transfer_seconds = 0.0
        self.place: Place | None = None  # of the micro-batch that the task has, or had last
        self._batching = batching
        self._in_fixed_shape = getattr(task, "in_fixed_shape", None) if settings.compile else None

    def put(self, micro: MicroBatch) -> Any:
        start = time.perf_counter()
        data = self.device.put(micro.data)
        self.transfer_seconds += time.perf_counter() - start
        return data

    def count_micro_batches(self, batch: Batch) -> int:
        """Over all ranks, and without stand-ins."""
        return math.ceil(batch.samples / self._batching.micro_batch_size)

    def micros(
        self, split: str, done: int, batch: Batch, batching: Batching | None = None
    ) -> Iterator[MicroBatch]:
        """The batch's, each with its place noted. `done` batches came before."""
        for index, micro in enumerate(batch.micros):
            self.place = (batching or self._batching).place(split, done, batch, index)
            yield micro

    def call(
        self, micro: MicroBatch, turns: "Turns | None" = None, *, last: bool = True
    ) -> tuple[TaskOutput, torch.Tensor | None]:
        """What the task returns, or yields next in `turns`, and the tensor to differentiate."""
        data = self.put(micro) if turns is None else turns
        if self._in_fixed_shape:
            data = self._in_fixed_shape(data, self._batching.micro_batch_size)
        self.device.seed(micro.seed if turns is None else turns.next_seed())
        with checked_exchanges(micro, self.ranks, elastic=self.mesh.elastic):
            return self.placed(data, last=last)

    def snapshot(self) -> list[Snapshot]:
        return [self.model_buffers.snapshot(), self.task_buffers.snapshot()]

    def weights_are_finite(self) -> bool:
        """On all ranks, which must all call."""
        dense = [local(each) for each in self.placed.parameters if each.layout is torch.strided]
        return all(self.ranks.gather(all(each.isfinite().all() for each in dense)))

    def roots(self) -> list[nn.Module]:
        """The model, and the task if it is a module."""
        return [each for each in (self.model, self.task) if isinstance(each, nn.Module)]

    def modes(self) -> dict[nn.Module, bool]:
        """Whether each module of the model and the task is in training mode."""
        return {module: mode for root in self.roots() for module, mode in structure.modes(root).items()}


class Turns:
    """Owns the task's call on one micro-batch, between two of its yields."""

    def __init__(self, data: Any, seed: int = 0) -> None:
        self._data = data
        self._seed = seed
        self._taken = 0
        self._call: Iterator[Any] | None = None
        self.component: str | None = None  # that it yielded last. None once it has returned

    def next_seed(self) -> int:
        return seeds.derive("turn", self._taken, position=self._seed) if self._taken else self._seed

    def advance(self, task: Any, model: nn.Module) -> Any:
        self._taken += 1
        self._call = self._call or task(model, self._data)
        yielded = next(self._call, ...)
        if yielded is ... and self._taken > 1:
            self.component = None
            return None
        if not (isinstance(yielded, tuple) and len(yielded) == 2 and isinstance(yielded[0], str)):
            raise InputError(
                'A task that yields must yield a component\'s name and its loss: `yield "generator", loss`.'
            )
        self.component, output = yielded
        return output


class _NextTurn(nn.Module):
    """Stands in for the task, so that each turn is a forward pass of its own under autocast and DDP."""

    def __init__(self, task: Any) -> None:
        super().__init__()
        self.task = task

    def forward(self, model: nn.Module, batch: Any) -> TaskOutput:
        turns = batch if isinstance(batch, Turns) else Turns(batch)
        return turns.advance(self.task, model)  # type: ignore[no-any-return]


def total_loss(sums: Sums, components: list[str]) -> list[float]:
    """The sum of the components' mean losses, as a total over the first one's count."""
    pairs = [sums[name] for name in dict.fromkeys(f"{each}_loss" for each in components) if name in sums]
    counted = [(total, count) for total, count in pairs if count]
    weight = counted[0][1] if counted else 0.0
    return [weight * sum(total / count for total, count in counted), weight]
