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
from onward.loss import TaskOutput
from onward.parallel.carrier import Carrier
from onward.parallel.strategies import Strategy, leaves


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
    """Every rank holds a replica, and gradients are exchanged once per update.

    DDP waits for each parameter's gradient. Its own search for unused ones costs a collective and a wait on the
    device, so the last backward pass of an update visits them all instead.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._exchanged: dict[int, nn.Parameter] = {}  # by index
        self._sparse: list[torch.Tensor] = []
        self._watches: list[tuple[Any, Any]] = []  # autograd's nodes, which must be kept, and our hooks
        self._used: set[int] = set()
        self._idle: list[nn.Parameter] = []  # in the last call, of those that have hooks
        self._last = True
        self._carrying: list[nn.Parameter] = []
        if self._device.kind == "cpu" and self.parameters:
            self.carrier = Carrier(self._mesh.ranks, self.parameters[0])
            self._joint.carrier = self.carrier.parameter
            self._carrying.append(self.carrier.parameter)

    def rewrap(self, *, gradients_kept: bool) -> None:
        """DDP exchanges the gradients of what was trainable when it was made, so it is made again."""
        super().rewrap(gradients_kept=gradients_kept)
        for _, hook in self._watches:
            hook.remove()
        self._watches = []
        self._wrapped = self._joint
        gc.collect()
        self.gradients_may_overlap = gradients_kept
        self._wrapped = DistributedDataParallel(
            self._joint,
            init_sync=False,
            gradient_as_bucket_view=not gradients_kept,  # the next update writes over such a view
            **compat.without_buffer_sync(),
        )
        self._exchanged = {index: each for index, each in enumerate(self.parameters) if each.requires_grad}
        self._sparse = [
            module.weight
            for module in self._joint.modules()
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse
            if module.weight.requires_grad
        ]
        for index, parameter in self._exchanged.items():
            node = get_gradient_edge(parameter).node
            self._watches.append((node, node.register_hook(partial(_note_use, self._used, index))))
        if self._mesh.ranks.size > 2 or not gradients_kept:
            self._fix_buckets()

    def _fix_buckets(self) -> None:
        """DDP orders its buckets by its first backward pass, so every attempt makes the same empty one.

        The order decides the rounding of a sum over three ranks or more, and of a GPU's norm of a bucket's view.
        """
        parameters = [*self._carrying, *self._exchanged.values()]
        self._wrapped(None)
        self._fill_sparse()
        with _hooks_suspended(parameters):
            reduce(_visit, parameters, self._zero()).backward()
        for parameter in parameters:
            parameter.grad = None

    def _zero(self) -> torch.Tensor:
        return torch.zeros((), device=self._device.torch)

    def _fill_sparse(self) -> None:
        for each in self._sparse:
            if each.grad is None:  # DDP takes None for zeros, but only for a dense gradient
                indices = torch.zeros((1, 0), dtype=torch.long, device=each.device)
                each.grad = torch.sparse_coo_tensor(
                    indices, each.detach()[:0].clone(), each.shape, check_invariants=False
                )

    @contextmanager
    def accumulating(self, last: bool) -> Iterator[None]:
        self._last = last
        with super().accumulating(last):
            yield

    def __call__(self, batch: Any) -> tuple[TaskOutput, torch.Tensor | None]:
        output, loss = super().__call__(batch)
        if not (self._last and torch.is_grad_enabled()):
            return output, loss
        parameters = self._exchanged.values()
        frozen = [each for each in parameters if not each.requires_grad]  # by the task, for this call
        self._idle = [each for each in parameters if each._backward_hooks]
        if self._idle:
            reached = set(map(id, leaves(loss)))
            self._idle = [each for each in self._idle if id(each) not in reached]
        for each in frozen:
            each.requires_grad_(True)
        loss = _visit(self._zero() if loss is None else loss, *self._carrying, *parameters)
        for each in frozen:
            each.requires_grad_(False)
        return output, loss

    def backward(self, loss: torch.Tensor) -> None:
        if not self._last:
            loss.backward()
            return
        self._fill_sparse()
        with _hooks_suspended(self._idle):
            loss.backward()

    def unused(self) -> list[int]:
        unused = [index for index in self._exchanged if index not in self._used]
        self._used.clear()
        return unused


def _note_use(used: set[int], index: int, _: object, gradients: Sequence[torch.Tensor | None]) -> None:
    if gradients[0] is not None:
        used.add(index)


@contextmanager
def _hooks_suspended(parameters: Sequence[Any]) -> Iterator[None]:
    """The user's hook on a parameter that is only visited would be called with None."""
    tables = [
        (each._backward_hooks, dict(each._backward_hooks)) for each in parameters if each._backward_hooks
    ]
    for table, _ in tables:
        table.clear()
    try:
        yield
    finally:
        for table, hooks in tables:
            table.update(hooks)
