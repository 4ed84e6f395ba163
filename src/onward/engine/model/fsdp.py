"""A shard of the model on every rank."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

import torch
from torch import nn

from onward.engine.core import compat
from onward.engine.core.loss import TaskOutput
from onward.engine.core.mesh import is_shard
from onward.engine.model.strategies import Strategy, leaves
from onward.errors import InputError, RunError

# A smaller block costs more in messages than it saves in memory, so it is sharded with the root.
_SMALLEST_SHARDED_BLOCK = 100_000


class FSDP(Strategy):
    """Every rank holds a shard. Gradients are exchanged for each micro-batch, so that none is held whole."""

    def __init__(self, *arguments: Any) -> None:
        self._watched: set[int] = set()
        self._used: set[int] = set()
        self._names: dict[int, str] = {}  # of the gathered parameters
        self._reached: list[str] = []  # by the last loss, where the ranks' must be the same
        super().__init__(*arguments)
        self._root = cast(Any, self._joint)
        self._may_differ = compat.allow_uneven_use(self._root)

    def __call__(self, batch: Any) -> tuple[TaskOutput, torch.Tensor | None]:
        output, loss = super().__call__(batch)
        if not self._may_differ:
            self._reached = sorted(self._names.get(id(each), "") for each in leaves(loss))
        return output, loss

    def _distribute(self, unit: nn.Module) -> None:
        from torch.distributed.fsdp import fully_shard

        size = sum(each.numel() for each in [*unit.parameters(), *unit.buffers()])
        if unit is not self._joint and not self._memory.blocks and size < _SMALLEST_SHARDED_BLOCK:
            return
        whole = {name: each for name, each in unit.named_parameters() if not is_shard(each)}
        if scalars := [name.removeprefix("model.") for name, each in whole.items() if each.ndim == 0]:
            raise InputError(f"FSDP cannot shard the scalar parameter {scalars[0]}. Give it the shape (1,).")
        kinds = {
            each.dtype: name.removeprefix("model.") for name, each in whole.items() if each.requires_grad
        }
        if len(kinds) > 1:
            named = " and ".join(f"{name} ({dtype})" for dtype, name in kinds.items())
            raise InputError(
                f"FSDP cannot shard {named} together. Give them one type, put them in separate memory.blocks, "
                "or use strategy=ddp."
            )
        for each in whole.values():
            each.data = each.data.contiguous()
        fully_shard(unit, mesh=self._mesh.device_mesh(self._device.kind))
        shards = {name: id(unit.get_parameter(name)) for name in whole}

        # FSDP gives an unused parameter a gradient of zeros, so uses are noted on the gathered parameters.
        def watch(*_: object) -> None:
            for name, key in shards.items():
                if key not in self._watched and (gathered := unit.get_parameter(name)).requires_grad:
                    self._watched.add(key)
                    self._names[id(gathered)] = f"{len(self._watched)}.{name}"
                    gathered.register_hook(partial(self._note_use, key))

        unit.register_forward_pre_hook(torch.compiler.disable(watch))

    def _note_use(self, key: int, gradient: torch.Tensor) -> None:
        self._used.add(key)

    def may_differentiate(self, has_gradient: bool, skipped: bool) -> bool:
        """The backward pass is a collective, so all ranks make it or none does."""
        own = has_gradient, skipped, self._reached
        able, skips, reached = zip(*self._mesh.ranks.gather(own), strict=True)
        if all(able):
            if any(each != reached[0] for each in reached):
                raise InputError(
                    f"FSDP in torch {torch.__version__} needs every rank to use the same parameters, and these "
                    "did not. Use strategy=ddp, or install torch 2.13."
                )
            return True
        if any(able) and not any(skips):
            raise RunError("Under FSDP, every rank's loss needs a gradient. For an empty one, sum no items.")
        compat.forget_forward_pass(self._root, with_gradients=True)
        self._root.reshard()
        return False

    def unused(self) -> list[int]:
        with_gradient = [index for index, each in enumerate(self.parameters) if each.grad is not None]
        unused = [index for index in with_gradient if id(self.parameters[index]) not in self._used]
        self._used.clear()
        return unused

    def abandon(self) -> None:
        compat.forget_forward_pass(self._root, with_gradients=False)
        self._root.reshard()

    @contextmanager
    def gathered(self) -> Iterator[None]:
        self._root.unshard()
        try:
            yield
        finally:
            self.abandon()
