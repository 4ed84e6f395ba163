"""A replica of the model on every rank."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel

from onward.backend import compat
from onward.backend.tensors import leaves
from onward.config.schema import Settings
from onward.model import structure
from onward.parallel.exchange import Carrier
from onward.parallel.ranks import Ranks
from onward.parallel.strategy import Fetch, Single, Strategy


class _Visit(torch.autograd.Function):
    """Passes the loss on. Its backward pass visits the parameters, and gives them nothing."""

    @staticmethod
    def forward(context: Any, loss: torch.Tensor, *parameters: torch.Tensor) -> torch.Tensor:
        return loss.detach()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return gradient, *[None] * (len(context.needs_input_grad) - 1)


_visit: Callable[..., torch.Tensor] = _Visit.apply


class DDP(Strategy):
    """Every rank holds a replica, and gradients are exchanged during the last backward pass of an update.

    DDP waits for each parameter's gradient. Its own search for unused ones costs a collective and a wait on the
    device, so that pass visits them all instead.
    """

    averages = True

    def __init__(self) -> None:
        self._wrapped: DistributedDataParallel | None = None
        self._parameters: list[nn.Parameter] = []
        self._carrying: list[nn.Parameter] = []  # the carrier's, if there is one
        self._exchanged: dict[int, nn.Parameter] = {}  # by index
        self._sparse: list[torch.Tensor] = []
        self._watches: list[tuple[Any, Any]] = []  # autograd's nodes, which must be kept, and our hooks
        self._used: set[int] = set()
        self._idle: list[nn.Parameter] = []  # in the last call, of those that have hooks

    def for_ranks(self, ranks: Ranks, settings: Settings) -> Strategy:
        return self if ranks.size > 1 else Single()

    def distribute(self, unit: nn.Module) -> None:
        if unit is not self.module:
            return
        self._parameters = list(self.module.model.parameters())
        if self.device.kind == "cpu" and self._parameters:
            self.carrier = Carrier(self.mesh.ranks, self._parameters[0])
            self.module.carrier = self.carrier.parameter
            self._carrying = [self.carrier.parameter]

    def rewrap(self, *, gradients_kept: bool) -> None:
        """DDP exchanges the gradients of what was trainable when it was made, so it is made again."""
        for _, hook in self._watches:
            hook.remove()
        self._watches = []
        self._wrapped = None
        gc.collect()
        self.gradients_may_overlap = gradients_kept
        self._wrapped = DistributedDataParallel(
            self.module,
            init_sync=False,
            gradient_as_bucket_view=not gradients_kept,  # the next update writes over such a view
            **compat.without_buffer_sync(),
        )
        self._exchanged = {index: each for index, each in enumerate(self._parameters) if each.requires_grad}
        self._sparse = list(structure.sparse_embeddings(self.module).values())
        for index, parameter in self._exchanged.items():
            node = get_gradient_edge(parameter).node
            self._watches.append((node, node.register_hook(partial(_note_use, self._used, index))))
        if self.mesh.ranks.size > 2 or not gradients_kept:
            self._fix_buckets(self._wrapped)

    def _fix_buckets(self, wrapped: DistributedDataParallel) -> None:
        """DDP orders its buckets by its first backward pass, so every attempt makes the same empty one.

        The order decides the rounding of a sum over three ranks or more, and of a GPU's norm of a bucket's view.
        """
        parameters = [*self._carrying, *self._exchanged.values()]
        wrapped(None)
        self._fill_sparse()
        with _hooks_suspended(parameters):
            reduce(_visit, parameters, self._zero()).backward()
        for parameter in parameters:
            parameter.grad = None

    def _zero(self) -> torch.Tensor:
        return torch.zeros((), device=self.device.torch)

    def _fill_sparse(self) -> None:
        for each in self._sparse:
            if each.grad is None:  # DDP takes None for zeros, but only for a dense gradient
                indices = torch.zeros((1, 0), dtype=torch.long, device=each.device)
                each.grad = torch.sparse_coo_tensor(
                    indices, each.detach()[:0].clone(), each.shape, check_invariants=False
                )

    def forward(self, fetch: Fetch, *, last: bool) -> torch.Tensor | None:
        if self._wrapped is None or not torch.is_grad_enabled():
            return super().forward(fetch, last=last)
        if last:
            return self._visiting_all(self._wrapped(fetch))
        with self._wrapped.no_sync():
            loss: torch.Tensor | None = self._wrapped(fetch)
        return loss

    def _visiting_all(self, loss: torch.Tensor | None) -> torch.Tensor:
        parameters = self._exchanged.values()
        frozen = [each for each in parameters if not each.requires_grad]  # by the task, for this call
        self._idle = list(filter(compat.gradient_hooks, parameters))
        if self._idle:
            reached = set(map(id, leaves(loss)))
            self._idle = [each for each in self._idle if id(each) not in reached]
        for each in frozen:
            each.requires_grad_(True)
        loss = _visit(self._zero() if loss is None else loss, *self._carrying, *parameters)
        for each in frozen:
            each.requires_grad_(False)
        return loss

    def backward(self, loss: torch.Tensor | None, *, last: bool) -> None:
        if not last:
            super().backward(loss, last=last)
            return
        self._fill_sparse()
        with _hooks_suspended(self._idle):
            super().backward(loss, last=last)

    def exchange(self, parameters: Sequence[nn.Parameter]) -> Sequence[int]:
        unused = [index for index in self._exchanged if index not in self._used]
        self._used.clear()
        return unused


def _note_use(used: set[int], index: int, _: object, gradients: Sequence[torch.Tensor | None]) -> None:
    if gradients[0] is not None:
        used.add(index)


@contextmanager
def _hooks_suspended(parameters: Sequence[torch.Tensor]) -> Iterator[None]:
    """The user's hook on a parameter that is only visited would be called with None."""
    tables = [(table, dict(table)) for table in map(compat.gradient_hooks, parameters) if table]
    for table, _ in tables:
        table.clear()
    try:
        yield
    finally:
        for table, hooks in tables:
            table.update(hooks)
