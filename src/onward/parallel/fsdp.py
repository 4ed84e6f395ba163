"""A shard of the model on every rank."""

import logging
import re
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from onward.backend import compat
from onward.backend.device import Device
from onward.config.schema import Settings
from onward.errors import InputError, RunError
from onward.loss import TaskOutput
from onward.model.precision import HALVES
from onward.parallel import gathering
from onward.parallel.lockstep import Lockstep, digest
from onward.parallel.mesh import Mesh, is_shard
from onward.parallel.routes import Route
from onward.parallel.strategies import Strategy, Task, leaves

log = logging.getLogger(__name__)

# A smaller block costs more in messages than it saves in memory, so it is sharded with the root.
_SMALLEST_SHARDED_BLOCK = 100_000
_TYPE_MISMATCH = re.compile(r"mixed dtype|(?=.*(bfloat16|half)).*(same|match|expected)", re.IGNORECASE)


class FSDP(Strategy):
    """Every rank holds a shard. Gradients are exchanged for each micro-batch, so that none is held whole.

    Under HSDP the mesh has several replicas. A scalar has no rows to share out, so every rank holds it.
    """

    def __init__(self, model: nn.Module, task: Task, settings: Settings, device: Device, mesh: Mesh) -> None:
        self._half = HALVES.get(device.precision)
        self._rounded: set[nn.Parameter] = set()  # the shards that are gathered in half precision
        self._exact: dict[nn.Parameter, None] = {}  # those that their units leave out, in order
        self._roots: list[Any] = []  # the units that stay gathered from a forward pass to its backward pass
        self._lockstep = Lockstep(mesh.ranks)
        self._route = Route()
        self._used: set[int] = set()
        self._names: dict[int, str] = {}  # of the gathered parameters
        super().__init__(model, task, settings, device, mesh)
        self._may_differ = compat.allow_uneven_use(self._joint)
        self._scalars: dict[torch.dtype, list[nn.Parameter]] = {}
        for each in self.parameters:
            if not each.ndim and each.dtype.to_real().is_floating_point:
                self._scalars.setdefault(each.dtype, []).append(each)
        self.rounds_weights = bool(self._rounded)
        if mesh.replicas > 1:
            log.info(f"The model has {mesh.replicas} replicas, each sharded over {mesh.shards} ranks.")

    def __call__(self, batch: Any) -> tuple[TaskOutput, torch.Tensor | None]:
        self._lockstep.begin()
        self._route.begin()
        try:
            output, loss = super().__call__(batch)
        except RuntimeError as error:
            if self._rounded and type(error) is RuntimeError and _TYPE_MISMATCH.search(str(error)):
                raise InputError(_describe_mismatch(error, self._device.precision)) from error
            raise
        reached = [] if self._may_differ else [self._names.get(id(each), "") for each in leaves(loss)]
        own = loss is not None and loss.requires_grad, output is None, digest(sorted(filter(None, reached)))
        self._outcomes = self._lockstep.end(output is None, (*own, digest(self._route.end(loss))))
        return output, loss

    def _distribute(self, unit: nn.Module) -> None:
        is_root = unit is self._joint
        size = sum(each.numel() for each in [*unit.parameters(), *unit.buffers()])
        if not is_root and not self._memory.blocks and size < _SMALLEST_SHARDED_BLOCK:
            return
        whole = {
            name: each
            for name, each in unit.named_parameters()
            if each.ndim and not is_shard(each) and each not in self._exact
        }
        _check_one_type(whole)
        for each in whole.values():
            each.data = each.data.contiguous()
        if self._half and (rounded := gathering.narrowed(unit, whole, self._half)):
            gathering.keep_computing_types(unit, rounded, self._half, self._device.kind)
            self._exact.update({each: None for each in whole.values() if each not in rounded})
            self._shard(unit, [name for name, each in whole.items() if each in rounded], self._half)
        else:
            self._shard(unit, list(whole))
        if not is_root:
            self._lockstep.add(unit)
            self._route.add(unit)
            return
        self._roots.append(unit)
        if self._exact:
            exact = gathering.Exact(list(self._exact), self._joint.model)
            self._shard(exact, [f"own.{index}" for index in range(len(self._exact))])
            self._joint.exact = exact
            unit.register_forward_pre_hook(lambda *_: exact())
            self._roots.append(exact)
            self._exact.clear()

    def _shard(self, unit: nn.Module, names: list[str], half: torch.dtype | None = None) -> None:
        """Shard the parameters named, to be gathered as `half` if that is given."""
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        # Autocast casts the input of each product. Casting a block's would also round positions and rotary tables.
        policy = MixedPrecisionPolicy(half, half and torch.float32, cast_forward_inputs=False)
        fully_shard(
            unit,
            mesh=self._mesh.device_mesh(self._device.kind),
            mp_policy=policy,
            reshard_after_forward=not (unit is self._joint or isinstance(unit, gathering.Exact)),
            ignored_params=set(unit.parameters()) - set(map(unit.get_parameter, names)),
        )
        compat.average_gradients(unit, self._device.kind)
        if half:
            self._rounded.update(map(unit.get_parameter, names))
        unwatched = {name: id(unit.get_parameter(name)) for name in names}

        # FSDP gives an unused parameter a gradient of zeros, so uses are noted on the gathered parameters.
        def watch(*_: object) -> None:
            if half:
                compat.reduce_in_float32(unit)
            for name in list(unwatched):
                if (gathered := unit.get_parameter(name)).requires_grad:
                    self._names[id(gathered)] = f"{len(self._names)}.{name}"
                    gathered.register_hook(partial(self._note_use, unwatched.pop(name)))

        unit.register_forward_pre_hook(torch.compiler.disable(watch))

    def _note_use(self, key: int, gradient: torch.Tensor) -> None:
        self._used.add(key)

    def rewrap(self, *, gradients_kept: bool) -> None:
        for name, each in self._joint.model.named_parameters():
            if each.requires_grad and each.dtype != torch.float32 and each in self._rounded:
                raise InputError(
                    f"FSDP cannot train {name} as {each.dtype} beside float32 weights. "
                    "Call float() on it where the model is built, or use strategy=ddp."
                )
        super().rewrap(gradients_kept=gradients_kept)

    @contextmanager
    def accumulating(self, last: bool) -> Iterator[None]:
        yield
        for scalars in self._scalars.values() if last else ():
            self._used.update(id(each) for each in scalars if each.grad is not None)
            gradients = torch.stack([torch.zeros_like(e) if e.grad is None else e.grad for e in scalars])
            dist.all_reduce(gradients)
            for each, gradient in zip(scalars, gradients, strict=True):
                each.grad = gradient / self._mesh.data_size

    def may_differentiate(self, has_gradient: bool, skipped: bool) -> bool:
        """The backward pass is a collective, so all ranks make it or none does."""
        able, skips, reached, routes = zip(*self._outcomes, strict=True)
        if all(able):
            if len(set(reached)) > 1:
                raise InputError(
                    f"FSDP in torch {torch.__version__} needs every rank to use the same parameters, and these "
                    "did not. Use strategy=ddp, or install torch 2.13."
                )
            if len(set(routes)) > 1:
                raise InputError(
                    "Under FSDP every rank's gradient must pass through the same blocks, and these did not. Add "
                    "0 * output.sum() to the loss for a block that it leaves out, detach a block's input on all "
                    "ranks or none, or use strategy=ddp."
                )
            return True
        if any(able) and not any(skips):
            raise RunError("Under FSDP, every rank's loss needs a gradient. For an empty one, sum no items.")
        self._reshard(with_gradients=True)
        return False

    def unused(self) -> list[int]:
        with_gradient = [index for index, each in enumerate(self.parameters) if each.grad is not None]
        unused = [index for index in with_gradient if id(self.parameters[index]) not in self._used]
        self._used.clear()
        return unused

    def abandon(self) -> None:
        self._lockstep.abandon()
        self._route.abandon()
        self._reshard(with_gradients=False)

    def _reshard(self, *, with_gradients: bool) -> None:
        compat.forget_forward_pass(self._joint, with_gradients=with_gradients)
        for root in self._roots:
            root.reshard()

    @contextmanager
    def gathered(self) -> Iterator[None]:
        compat.make_root(self._joint)
        for root in self._roots:
            root.unshard()
        try:
            yield
        finally:
            self.abandon()


def _check_one_type(whole: Mapping[str, nn.Parameter]) -> None:
    kinds = {each.dtype: name.removeprefix("model.") for name, each in whole.items() if each.requires_grad}
    if len(kinds) > 1:
        named = " and ".join(f"{name} ({dtype})" for dtype, name in kinds.items())
        raise InputError(
            f"FSDP cannot shard {named} together. Give them one type, put them in separate memory.blocks, "
            "or use strategy=ddp."
        )


def _describe_mismatch(error: RuntimeError, precision: str) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    own = [each for each in frames if not Path(each.filename).is_relative_to(Path(torch.__file__).parent)]
    own = [each for each in own if each.filename != gathering.__file__]
    return (
        f"Under FSDP, a layer's weight that is read directly is in {precision}, and {Path(own[-1].filename).name}:"
        f"{own[-1].lineno} mixes types ({str(error).splitlines()[0]}). "
        "Call float() on the weight there, or use strategy=ddp."
    )
