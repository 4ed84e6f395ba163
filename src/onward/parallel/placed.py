"""Puts the model on its device and ranks, and calls the task: what is the same under every strategy."""

import logging
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from onward import deferred
from onward.backend import seeds
from onward.backend.device import Device
from onward.backend.tensors import is_writable, separate_gradients
from onward.config.schema import Settings
from onward.errors import InputError, abridge
from onward.loss import TaskOutput
from onward.model import precision, structure
from onward.model.buffers import Buffers
from onward.parallel.mesh import Mesh, is_shard, local, own_rows
from onward.parallel.strategy import Strategy, Task, TaskModule

log = logging.getLogger(__name__)


class PlacedModel:
    """Owns where the model lives, and in which types. Its passes go through `strategy`."""

    def __init__(
        self, model: nn.Module, task: Task, strategy: Strategy, settings: Settings, device: Device, mesh: Mesh
    ) -> None:
        self.strategy = strategy
        self._model = model
        self._device = device
        self._mesh = mesh
        self._module = TaskModule(model, task, compiled=settings.compile)
        self._keeps_types = settings.precision == "fp32"
        self.was_meta = any(parameter.is_meta for parameter in model.parameters())
        # What the strategy divides the sum of the ranks' gradients by, and so a loss must be multiplied with.
        self.divisor = mesh.data_size if strategy.averages else 1
        _check_placeable(model, device, mesh)
        self._place(settings)
        if isinstance(task, nn.Module):
            task.to(device.torch)
            if device.precision == "fp64":
                precision.to_float64(task)
            structure.settle_kernels(task)
        structure.settle_kernels(model)
        self.parameters = list(model.parameters())
        self._strides = [
            (each, each.stride())
            for each in self.parameters
            if each.ndim > 1 and not is_shard(each) and is_writable(each)
        ]

    def _place(self, settings: Settings) -> None:
        """A block at a time, so that no rank ever holds the whole of a model that is to be sharded."""
        device = self._device
        by_block = self._mesh.sharded or self.was_meta or settings.memory.recompute
        blocks = structure.find_blocks(self._model, settings.memory.blocks) if by_block else []
        if not self._keeps_types:
            precision.prepare(self._model, device.precision)
        self.strategy.setup(self._module, self._mesh, device, settings)
        unread = self._unread() if getattr(self.strategy, "shards_blanks", False) else {}
        for index, unit in enumerate([*blocks, self._module]):
            device.seed(seeds.derive(settings.seed, "initialise", position=index))
            structure.materialise(unit, device.torch)
            blanks = {id(self._model.get_parameter(name)) for name in unread}
            for each in unit.parameters():
                if id(each) in blanks and isinstance(each, deferred.Deferred):
                    # On the host, memory that nothing writes to costs nothing.
                    deferred.become(each, torch.empty(each.shape, dtype=each.dtype, device=device.torch))
            (self._model if unit is self._module else unit).to(device.torch)
            if not self.was_meta:  # a script may have built a different model on each rank
                tensors = [*unit.parameters(), *unit.buffers()]
                self.broadcast([each for each in tensors if not (is_shard(each) or id(each) in blanks)])
            self.strategy.distribute(unit)
        for name, read in unread.items():
            _read_shard(self._model.get_parameter(name), read)
        if settings.memory.recompute:
            _recompute(blocks, compiled=settings.compile)

    def _unread(self) -> dict[str, deferred.Read]:
        """The weights that are still in the same files on all ranks. The others are to be rank 0's.

        A script may have changed one on rank 0 alone, and nodes may have cached different revisions.
        """
        named = self._model.named_parameters()
        own = {name: each.read for name, each in named if isinstance(each, deferred.Deferred) and each.ndim}
        names, files = zip(*self._mesh.ranks.gather((set(own), deferred.files)), strict=True)
        everywhere = set.intersection(*names) if all(each == files[0] for each in files) else set()
        return {name: read for name, read in own.items() if name in everywhere}

    def __call__(self, batch: Any, *, last: bool = True) -> tuple[TaskOutput, torch.Tensor | None]:
        """What the task returns, and the tensor to differentiate. `last`: of this update's micro-batches."""
        with self._device.autocast():
            loss = self.strategy.forward(lambda: batch, last=last)
        return self._module.take_output(), loss

    def backward(self, loss: torch.Tensor | None, weight: float, *, last: bool) -> None:
        """Add the gradients of `loss` times `weight`."""
        if loss is not None and loss.requires_grad:
            # In half precision, the product with fp16's scale would overflow.
            wide = loss.float() if loss.element_size() < 4 else loss
            self.strategy.backward(wide if weight == 1 else wide * weight, last=last)
        else:
            self.strategy.backward(None, last=last)
        if not (last or self._mesh.sharded):  # the next micro-batch adds to them in place
            separate_gradients(self.parameters)
        elif self._mesh.replicas > 1:  # and so may the exchange
            self.separate_gradients()

    def separate_gradients(self) -> None:
        """Before an update's whole gradients are changed in place."""
        if self.strategy.gradients_may_overlap:
            separate_gradients(self.parameters)

    def broadcast(self, tensors: list[torch.Tensor]) -> None:
        """Give every rank the values that rank 0 has."""
        for tensor in filter(is_writable, tensors if self._mesh.ranks.size > 1 else []):
            packed = tensor.detach().contiguous()
            dist.broadcast(packed.flatten().view(torch.uint8), 0)
            tensor.detach().copy_(packed)

    def keep_layouts(self) -> None:
        """A hook may give a parameter new memory. Fused optimizers would not notice that its order differs."""
        for parameter, strides in self._strides:
            if parameter.stride() != strides:
                parameter.data = parameter.new_empty_strided(parameter.shape, strides).copy_(parameter.data)

    def rewrap(self, *, gradients_kept: bool) -> None:
        """When what is trainable has changed. `gradients_kept`: something may hold one past the next pass."""
        if halves := abridge(precision.trained_halves(self._model), 3):
            self._widen(halves)
        self.strategy.rewrap(gradients_kept=gradients_kept)

    def _widen(self, halves: str) -> None:
        if self._keeps_types:
            log.warning(
                f"precision=fp32 keeps the model's types, so {halves} will train in half precision, in which small "
                "updates are lost. Use precision=auto, or call float() on the model.",
                extra={"kept": True},
            )
        elif self._mesh.sharded:
            raise InputError(
                f"{halves} was sharded in half precision, in which small updates are lost. "
                "Call float() on it where the model is built, or use strategy=ddp."
            )
        else:
            precision.widen_trained(self._model, self._device.precision)


def _read_shard(weight: nn.Parameter, read: deferred.Read) -> None:
    """In parts, since reading holds the rows in the file's type and in the model's, and an embedding is large."""
    start, stop = own_rows(weight) if is_shard(weight) else (0, len(weight))
    for part in local(weight).chunk(8 if weight.numel() > 1 << 20 else 1) if start < stop else ():
        part.copy_(read(slice(start, start + len(part))))
        start += len(part)


def _check_placeable(model: nn.Module, device: Device, mesh: Mesh) -> None:
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise InputError("The model has lazy layers whose sizes are unknown. Call it once when you build it.")
    if mesh.ranks.size == 1:
        return
    if device.kind == "mps":
        raise InputError("MPS cannot be shared between ranks. Use launcher.ranks=1, or device=cpu.")
    for name, each in model.named_parameters():
        if each.layout is not torch.strided and (mesh.sharded or each.requires_grad):
            raise InputError(
                f"The ranks cannot exchange the sparse parameter {name}. Make its values a dense parameter and "
                "its indices a buffer, or use one rank."
            )


def _recompute(blocks: list[nn.Module], *, compiled: bool) -> None:
    if not blocks:
        raise InputError("memory.recompute found no repeated layers. Name the modules in memory.blocks.")
    for block in blocks:
        stateful = any(True for _ in block.buffers()) and not compiled  # the compiler takes no such context
        context: dict[str, Any] = {"context_fn": Buffers(block).recomputing} if stateful else {}
        block.forward = partial(checkpoint, block.forward, use_reentrant=False, **context)
