"""Puts the model on its device and ranks, and calls the task through DDP or FSDP."""

import gc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from onward.engine import modules, seeds
from onward.engine.api import Loss
from onward.engine.buffers import Buffers, Snapshot
from onward.engine.devices import Device
from onward.engine.ranks import Ranks
from onward.errors import InputError
from onward.settings.schema import Settings

Result = torch.Tensor | Loss | None
Task = Callable[[Any, Any], Result]

# A smaller block costs more in messages than it saves in memory, so it is sharded with the root.
_SMALLEST_SHARDED_BLOCK = 100_000


class _Joint(nn.Module):
    """Model and task as one module, so that the task may call any part of the plain model."""

    def __init__(self, model: nn.Module, task: Task, *, compiled: bool) -> None:
        super().__init__()
        self.model = model
        self.anchor: nn.Parameter | None = None
        self.result: Result = None

        def call(batch: Any) -> Result:
            return task(model, batch)

        # With dynamic shapes, the kernel would depend on which shapes this attempt happened to see first.
        self._call = torch.compile(call, dynamic=False) if compiled else call

    def forward(self, fetch: Callable[[], Any]) -> torch.Tensor | None:
        # The batch comes in a closure, because the wrappers would rebuild its containers.
        result = self._call(fetch())
        loss = result.total if isinstance(result, Loss) else result
        if result is not None and not (isinstance(loss, torch.Tensor) and loss.numel() == 1):
            given = (
                f"a tensor of shape {tuple(loss.shape)}"
                if isinstance(loss, torch.Tensor)
                else type(loss).__name__
            )
            raise InputError(
                f"The task's loss is {given}. Return a scalar tensor, onward.Loss(total, count) or None."
            )
        vars(self)["result"] = result
        if self.anchor is None or not torch.is_grad_enabled():
            return loss
        # DDP waits for every rank's backward pass, also that of a rank that has no loss.
        return self.anchor * 0 if loss is None else loss + self.anchor * 0


class Parallel:
    def __init__(
        self, model: nn.Module, task: Task, settings: Settings, device: Device, ranks: Ranks
    ) -> None:
        self.sharded = ranks.size > 1 and settings.strategy == "fsdp"
        self._device, self._ranks = device, ranks
        self._joint = _Joint(model, task, compiled=settings.compile)
        self._ddp: DistributedDataParallel | None = None
        self._units: list[Any] = []
        self._watched: set[int] = set()
        self._used: set[int] = set()
        if any(nn.parameter.is_lazy(parameter) for parameter in model.parameters()):
            raise InputError(
                "The model has lazy layers whose sizes are unknown. Call it once when you build it."
            )
        if ranks.size > 1 and device.kind == "mps":
            raise InputError("MPS cannot be shared between ranks. Use launcher.ranks=1, or device=cpu.")
        self.was_meta = any(parameter.is_meta for parameter in model.parameters())
        memory = settings.memory
        by_block = self.sharded or self.was_meta or memory.recompute
        blocks = modules.find_blocks(model, memory.blocks) if by_block else []
        if memory.recompute and not blocks:
            raise InputError("memory.recompute found no repeated layers. Name the modules in memory.blocks.")
        if device.precision == "fp64":
            model.to(torch.float64)
        self._place(model, blocks, settings)
        for block in blocks if memory.recompute else []:
            # The compiler takes no context of this kind.
            stateful = any(True for _ in block.buffers()) and not settings.compile
            context: dict[str, Any] = {"context_fn": Buffers(block).recomputing} if stateful else {}
            block.forward = partial(checkpoint, block.forward, use_reentrant=False, **context)
        self.buffers, self.task_buffers = Buffers(model), Buffers(task)
        self.parameters = list(model.parameters())
        self._laid_out = (
            [] if self.sharded else [(each, each.stride()) for each in self.parameters if each.ndim > 1]
        )

    def _place(self, model: nn.Module, blocks: list[nn.Module], settings: Settings) -> None:
        """A block at a time, so that no rank ever holds the whole of a model that is to be sharded."""
        for index, unit in enumerate([*blocks, self._joint]):
            self._device.seed(seeds.derive(settings.seed, "initialise", position=index))
            modules.materialise(unit, self._device.torch)
            if unit is self._joint:
                model.to(self._device.torch)
            else:
                unit.to(self._device.torch)
            whole = [each for each in [*unit.parameters(), *unit.buffers()] if not modules.is_shard(each)]
            if self._ranks.size > 1 and not self.was_meta:
                self.broadcast(whole)  # a script may have built a different model on each rank
            large = sum(tensor.numel() for tensor in whole) >= _SMALLEST_SHARDED_BLOCK
            if self.sharded and (unit is self._joint or settings.memory.blocks or large):
                self._shard(unit)
        if self.sharded:
            self._units[-1].set_reduce_scatter_unused_params(True)
        elif self._ranks.size > 1:
            self._joint.anchor = nn.Parameter(torch.zeros((), device=self._device.torch))
            # Finding no unused parameter, DDP would tell the user to stop looking for them.
            self._joint.unused = nn.Parameter(torch.zeros((), device=self._device.torch))

    def _shard(self, unit: nn.Module) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        whole = {name: each for name, each in unit.named_parameters() if not modules.is_shard(each)}
        if scalars := [name.removeprefix("model.") for name, each in whole.items() if each.ndim == 0]:
            raise InputError(f"FSDP cannot shard the scalar parameter {scalars[0]}. Give it the shape (1,).")
        if not self._units:
            self._mesh = init_device_mesh(self._device.kind, (self._ranks.size,))
        fully_shard(unit, mesh=self._mesh)
        self._units.append(unit)
        shards = {name: id(unit.get_parameter(name)) for name in whole}

        # FSDP gives an unused parameter a gradient of zeros, so uses are noted on the gathered parameters.
        def watch(*_: object) -> None:
            for name, key in shards.items():
                if key not in self._watched and (gathered := unit.get_parameter(name)).requires_grad:
                    self._watched.add(key)
                    gathered.register_hook(partial(self._note_use, key))

        unit.register_forward_pre_hook(torch.compiler.disable(watch))

    def _note_use(self, key: int, gradient: torch.Tensor) -> None:
        self._used.add(key)

    def unused(self) -> list[int]:
        """Under FSDP, the indices of the parameters that this rank has not used since the last call."""
        if not self.sharded:
            return []
        used, self._used = self._used, set()
        return [
            index
            for index, each in enumerate(self.parameters)
            if each.grad is not None and id(each) not in used
        ]

    def broadcast(self, tensors: list[torch.Tensor]) -> None:
        """Give every rank the values that rank 0 has."""
        for tensor in filter(modules.is_writable, tensors):
            packed = tensor.detach().contiguous()
            dist.broadcast(packed.flatten().view(torch.uint8), 0)
            tensor.detach().copy_(packed)

    def keep_layouts(self) -> None:
        """A hook may give a parameter new memory. Fused optimizers would not notice that its order differs."""
        for parameter, strides in self._laid_out:
            if parameter.stride() != strides:
                parameter.data = parameter.new_empty_strided(parameter.shape, strides).copy_(parameter.data)

    def find_buffers(self) -> None:
        self.buffers.find()
        self.task_buffers.find()

    def snapshot(self) -> list[Snapshot]:
        """The buffers of model and task, to come back to after a call that must not count."""
        return [self.buffers.snapshot(), self.task_buffers.snapshot()]

    def rewrap(self) -> None:
        """DDP exchanges the gradients of what was trainable when it was made, so it is made again."""
        if self._ranks.size > 1 and not self.sharded:
            self._ddp = None
            gc.collect()
            # Looking for unused parameters also keeps DDP from reordering its buckets after an attempt's
            # first update, which on three ranks or more would change the rounding of a resumed run.
            self._ddp = DistributedDataParallel(
                self._joint, find_unused_parameters=True, forward_sync_buffers=False, init_sync=False
            )

    def exchanging(self, last: bool) -> AbstractContextManager[Any]:
        """Around a micro-batch. DDP exchanges once per update; FSDP each time, to hold only its shard."""
        return nullcontext() if last or self._ddp is None else self._ddp.no_sync()

    def __call__(self, batch: Any) -> tuple[Result, torch.Tensor | None]:
        """What the task returns, and the tensor to differentiate."""
        wrapper = self._ddp if self._ddp is not None and torch.is_grad_enabled() else self._joint
        with self._device.autocast():
            loss = wrapper(lambda: batch)
        return vars(self._joint).pop("result"), loss

    def abandon(self) -> None:
        """After a forward pass that no backward pass will follow."""
        if self.sharded:
            self._units[-1].reset_iter_state()
            self._units[-1].reshard()

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """The plain model can be called inside, without gradients."""
        if self.sharded:
            self._units[-1].unshard()
        try:
            yield
        finally:
            self.abandon()
