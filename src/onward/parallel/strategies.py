"""Puts the model on its device and ranks, and calls the task."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from onward.backend import seeds
from onward.backend.device import Device
from onward.backend.tensors import is_writable, separate_gradients
from onward.config.schema import Settings
from onward.errors import InputError, abridge
from onward.loss import Loss, TaskOutput
from onward.model import precision, structure
from onward.model.buffers import Buffers
from onward.parallel.carrier import Carrier
from onward.parallel.mesh import Mesh, is_shard

log = logging.getLogger(__name__)

Task = Callable[[Any, Any], TaskOutput]


class _Joint(nn.Module):
    """Model and task as one module, so that the task may call any part of the plain model."""

    def __init__(self, model: nn.Module, task: Task, *, compiled: bool) -> None:
        super().__init__()
        self.model = model
        self.result: TaskOutput = None

        def call(batch: Any) -> TaskOutput:
            return task(model, batch)

        # With dynamic shapes, the kernel would depend on which shapes this attempt happened to see first.
        self._call = torch.compile(call, dynamic=False) if compiled else call

    def forward(self, fetch: Callable[[], Any] | None) -> torch.Tensor | None:
        # The batch comes in a closure, because the wrappers would rebuild its containers.
        result = self._call(fetch()) if fetch else None
        loss = result.total if isinstance(result, Loss) else result
        if result is not None and not (isinstance(loss, torch.Tensor) and loss.numel() == 1):
            given = f"a tensor of shape {tuple(loss.shape)}" if torch.is_tensor(loss) else type(loss).__name__
            raise InputError(
                f"The task's loss is {given}. Return a scalar tensor, onward.Loss(total, count) or None."
            )
        vars(self)["result"] = result
        return loss


class Strategy:
    """Owns where the model lives and how the task is called. This one is for a single rank."""

    carrier: Carrier | None = None
    gradients_may_overlap = True  # in memory, as autograd may leave them
    rounds_weights = False  # it gathers some in half precision

    def __init__(self, model: nn.Module, task: Task, settings: Settings, device: Device, mesh: Mesh) -> None:
        self._device = device
        self._mesh = mesh
        self._memory = settings.memory
        self._joint = _Joint(model, task, compiled=settings.compile)
        self._wrapped: nn.Module = self._joint
        if any(nn.parameter.is_lazy(parameter) for parameter in model.parameters()):
            raise InputError(
                "The model has lazy layers whose sizes are unknown. Call it once when you build it."
            )
        self.was_meta = any(parameter.is_meta for parameter in model.parameters())
        by_block = mesh.sharded or self.was_meta or self._memory.recompute
        blocks = structure.find_blocks(model, self._memory.blocks) if by_block else []
        self._keeps_types = settings.precision == "fp32"
        if not self._keeps_types:
            precision.prepare(model, device.precision)
        if mesh.ranks.size > 1:
            _check_exchangeable(model, sharded=mesh.sharded)
        # A block at a time, so that no rank ever holds the whole of a model that is to be sharded.
        for index, unit in enumerate([*blocks, self._joint]):
            device.seed(seeds.derive(settings.seed, "initialise", position=index))
            structure.materialise(unit, device.torch)
            (model if unit is self._joint else unit).to(device.torch)
            if not self.was_meta:  # a script may have built a different model on each rank
                self.broadcast([each for each in [*unit.parameters(), *unit.buffers()] if not is_shard(each)])
            self._distribute(unit)
        if self._memory.recompute:
            _recompute(blocks, compiled=settings.compile)
        if isinstance(task, nn.Module):
            _place_task(task, device)
        self.parameters = list(model.parameters())
        self._strides = [
            (each, each.stride())
            for each in self.parameters
            if each.ndim > 1 and not is_shard(each) and is_writable(each)
        ]

    def __call__(self, batch: Any) -> tuple[TaskOutput, torch.Tensor | None]:
        """What the task returns, and the tensor to differentiate."""
        module = self._wrapped if torch.is_grad_enabled() else self._joint
        with self._device.autocast():
            loss = module(lambda: batch)
        return vars(self._joint).pop("result"), loss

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

    def _distribute(self, unit: nn.Module) -> None:
        """For each block and then for the whole, once it is on the device."""

    def rewrap(self, *, gradients_kept: bool) -> None:
        """When what is trainable has changed. `gradients_kept`: something may hold one past the next pass."""
        if not (halves := abridge(precision.trained_halves(self._joint.model), 3)):
            return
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
            precision.widen_trained(self._joint.model, self._device.precision)

    def accumulating(self, last: bool) -> AbstractContextManager[Any]:
        """Around each micro-batch of an update."""
        return nullcontext() if last or self._mesh.sharded else self._before_another()

    @contextmanager
    def _before_another(self) -> Iterator[None]:
        """Around a micro-batch whose gradients the next one adds to."""
        with getattr(self._wrapped, "no_sync", nullcontext)():
            yield
        separate_gradients(self.parameters)

    def may_differentiate(self, has_gradient: bool, skipped: bool) -> bool:
        """Whether to make this micro-batch's backward pass. `skipped`: the task returned None."""
        return has_gradient

    def backward(self, loss: torch.Tensor) -> None:
        loss.backward()

    def unused(self) -> list[int]:
        """The indices of the parameters that have a gradient though this rank's update has not used them."""
        return []

    def abandon(self) -> None:
        """After a forward pass that no backward pass will follow."""

    def gathered(self) -> AbstractContextManager[Any]:
        """The plain model can be called inside, without gradients."""
        return nullcontext()


def leaves(loss: torch.Tensor | None) -> list[torch.Tensor]:
    """The tensors that a backward pass from `loss` would give a gradient."""
    return [node.variable for node in graph(loss) if hasattr(node, "variable")]


def graph(loss: torch.Tensor | None) -> set[Any]:
    """The nodes that a backward pass from `loss` would run."""
    waiting = [None if loss is None else loss.grad_fn]
    seen = set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return seen


def _check_exchangeable(model: nn.Module, *, sharded: bool) -> None:
    for name, each in model.named_parameters():
        if each.layout is not torch.strided and (sharded or each.requires_grad):
            raise InputError(
                f"The ranks cannot exchange the sparse parameter {name}. Make its values a dense parameter and "
                "its indices a buffer, or use one rank."
            )
    for name, module in model.named_modules() if sharded else ():
        if (
            isinstance(module, nn.Embedding | nn.EmbeddingBag)
            and module.sparse
            and module.weight.requires_grad
        ):
            raise InputError(
                f"FSDP cannot shard the sparse gradient of {name}. Build it with sparse=False, or use strategy=ddp."
            )


def _recompute(blocks: list[nn.Module], *, compiled: bool) -> None:
    if not blocks:
        raise InputError("memory.recompute found no repeated layers. Name the modules in memory.blocks.")
    for block in blocks:
        stateful = any(True for _ in block.buffers()) and not compiled  # the compiler takes no such context
        context: dict[str, Any] = {"context_fn": Buffers(block).recomputing} if stateful else {}
        block.forward = partial(checkpoint, block.forward, use_reentrant=False, **context)


def _place_task(task: nn.Module, device: Device) -> None:
    task.to(device.torch)
    if device.precision == "fp64":
        precision.to_float64(task)
