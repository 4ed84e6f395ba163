"""A shard of the model on every rank: FSDP over all ranks, and HSDP within groups of them."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

from onward.backend import compat
from onward.backend.device import HALVES, Device
from onward.backend.tensors import leaves
from onward.config.schema import Settings
from onward.errors import InputError, abridge
from onward.model import structure
from onward.parallel import half_precision
from onward.parallel.ddp import DDP
from onward.parallel.lockstep import Lockstep
from onward.parallel.mesh import Mesh, is_shard
from onward.parallel.ranks import Ranks
from onward.parallel.strategy import Fetch, Strategy, TaskModule

log = logging.getLogger(__name__)

# A smaller block costs more in messages than it saves in memory, so it is sharded with the root.
_SMALLEST_SHARDED_BLOCK = 100_000


class FSDP(Strategy):
    """Every rank holds a shard. Gradients are exchanged for each micro-batch, so that none is held whole.

    A scalar has no rows to share out, so every rank holds it.
    """

    averages = True
    gradients_may_overlap = False
    shards_blanks = True  # `distribute` does not look at the weights, so they can be read afterwards

    def for_ranks(self, ranks: Ranks, settings: Settings) -> Strategy:
        self.shards = self._count_shards(ranks, settings)
        return self if self.shards > 1 else DDP().for_ranks(ranks, settings)

    def _count_shards(self, ranks: Ranks, settings: Settings) -> int:
        return ranks.size

    def setup(self, module: TaskModule, mesh: Mesh, device: Device, settings: Settings) -> None:
        super().setup(module, mesh, device, settings)
        if sparse := abridge(structure.sparse_embeddings(module.model), 1):
            raise InputError(
                f"FSDP cannot shard the sparse gradient of {sparse}. Build it with sparse=False, or use strategy=ddp."
            )
        self._half = HALVES.get(device.precision)
        self.rounds_weights = False
        self._exact: dict[nn.Parameter, None] = {}  # what units in half precision leave out, in order
        self._roots: list[Any] = []  # the units that stay gathered from a forward pass to its backward pass
        self._lockstep = Lockstep(mesh.ranks)
        self._scalars: dict[torch.dtype, list[nn.Parameter]] = {}
        self._used: set[int] = set()
        self._names: dict[int, str] = {}  # of the gathered parameters
        sizes = {**({"replica": mesh.replicas} if mesh.replicas > 1 else {}), "shard": mesh.shards}
        self._device_mesh = init_device_mesh(device.kind, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
        if mesh.replicas > 1:
            log.info(f"The model has {mesh.replicas} replicas, each sharded over {mesh.shards} ranks.")

    def distribute(self, unit: nn.Module) -> None:
        size = sum(each.numel() for each in [*unit.parameters(), *unit.buffers()])
        if unit is self.module:
            self._shard_root()
        elif self.settings.memory.blocks or size >= _SMALLEST_SHARDED_BLOCK:
            self._shard_unit(unit)
            self._lockstep.add(unit)

    def _shard_unit(self, unit: nn.Module) -> None:
        whole = {
            name: each
            for name, each in unit.named_parameters()
            if each.ndim and not is_shard(each) and each not in self._exact
        }
        _check_one_type(whole)
        for each in whole.values():
            each.data = each.data.contiguous()
        if self._half and (rounded := half_precision.narrowed(unit, whole, self._half)):
            half_precision.keep_computing_types(unit, rounded, self._half, self.device.kind)
            self._exact.update({each: None for each in whole.values() if each not in rounded})
            self._shard(unit, [name for name, each in whole.items() if each in rounded], self._half)
        else:
            self._shard(unit, list(whole))

    def _shard_root(self) -> None:
        root = self.module
        self._shard_unit(root)
        self._roots.append(root)
        if self._exact:
            exact = half_precision.Exact(list(self._exact), root.model)
            self._shard(exact, [f"own.{index}" for index in range(len(self._exact))])
            root.exact = exact
            root.register_forward_pre_hook(lambda *_: exact())
            self._roots.append(exact)
            self._exact.clear()
        self._may_differ = compat.allow_uneven_use(root)
        for each in root.model.parameters():
            if not each.ndim and each.dtype.to_real().is_floating_point:
                self._scalars.setdefault(each.dtype, []).append(each)

    def _shard(self, unit: nn.Module, names: list[str], half: torch.dtype | None = None) -> None:
        """Shard the parameters named, to be gathered as `half` if that is given."""
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        # Autocast casts the input of each product. Casting a block's would also round positions and rotary tables.
        policy = MixedPrecisionPolicy(half, half and torch.float32, cast_forward_inputs=False)
        fully_shard(
            unit,
            mesh=self._device_mesh,
            mp_policy=policy,
            reshard_after_forward=not (unit is self.module or isinstance(unit, half_precision.Exact)),
            ignored_params=set(unit.parameters()) - set(map(unit.get_parameter, names)),
        )
        compat.average_gradients(unit, self.device.kind)
        self.rounds_weights |= half is not None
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

    def forward(self, fetch: Fetch, *, last: bool) -> torch.Tensor | None:
        self._lockstep.begin()
        try:
            loss = super().forward(fetch, last=last)
        except RuntimeError as error:
            if self.rounds_weights:
                half_precision.refuse_mismatch(error, self.device.precision)
            raise
        reached = [] if self._may_differ else [self._names.get(id(each), "") for each in leaves(loss)]
        self._lockstep.end(loss, sorted(filter(None, reached)))
        return loss

    def backward(self, loss: torch.Tensor | None, *, last: bool) -> None:
        if self._lockstep.all_may_differentiate():
            super().backward(loss, last=last)
        else:
            self._reshard(with_gradients=True)

    def exchange(self, parameters: Sequence[nn.Parameter]) -> Sequence[int]:
        """The backward passes have exchanged all but the scalars."""
        for scalars in self._scalars.values():
            self._used.update(id(each) for each in scalars if each.grad is not None)
            gradients = torch.stack([torch.zeros_like(e) if e.grad is None else e.grad for e in scalars])
            dist.all_reduce(gradients)
            for each, gradient in zip(scalars, gradients, strict=True):
                each.grad = gradient / self.mesh.data_size
        with_gradient = [index for index, each in enumerate(parameters) if each.grad is not None]
        unused = [index for index in with_gradient if id(parameters[index]) not in self._used]
        self._used.clear()
        return unused

    def abandon(self) -> None:
        self._lockstep.abandon()
        self._reshard(with_gradients=False)

    def _reshard(self, *, with_gradients: bool) -> None:
        compat.forget_forward_pass(self.module, with_gradients=with_gradients)
        for root in self._roots:
            root.reshard()

    @contextmanager
    def gathered(self) -> Iterator[None]:
        compat.make_root(self.module)
        for root in self._roots:
            root.unshard()
        try:
            yield
        finally:
            self.abandon()


class HSDP(FSDP):
    """FSDP within each group of `memory.shard_ranks` ranks, by default a node's, and a replica in every group."""

    def check(self, settings: Settings, ranks: int) -> None:
        if settings.memory.shard_ranks:
            _check_groups(settings.memory.shard_ranks, ranks)

    def _count_shards(self, ranks: Ranks, settings: Settings) -> int:
        if ranks.size == 1:
            return 1
        shards = settings.memory.shard_ranks or max(ranks.gather(ranks.local)) + 1
        _check_groups(shards, ranks.size)
        return shards


def _check_groups(shards: int, ranks: int) -> None:
    """A single rank shards nothing, so any size suits it."""
    if ranks > 1 and ranks % shards:
        *some, last = [str(each) for each in range(1, ranks + 1) if not ranks % each]
        raise InputError(
            f"strategy=hsdp cannot split {ranks} ranks into groups of {shards}. "
            f"Set memory.shard_ranks to {', '.join(some)} or {last}, or change the number of ranks."
        )


def _check_one_type(whole: Mapping[str, nn.Parameter]) -> None:
    kinds = {each.dtype: name.removeprefix("model.") for name, each in whole.items() if each.requires_grad}
    if len(kinds) > 1:
        named = " and ".join(f"{name} ({dtype})" for dtype, name in kinds.items())
        raise InputError(
            f"FSDP cannot shard {named} together. Give them one type, put them in separate memory.blocks, "
            "or use strategy=ddp."
        )
