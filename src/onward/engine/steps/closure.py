"""The closure that an optimizer such as L-BFGS or SAM is stepped with."""

from collections.abc import Callable

import torch
from torch import nn

from onward.engine.core.mesh import Mesh, local


class Closure:
    """Owns one step's evaluations of the loss. The first one has been made already, and is used if it still holds.

    So an optimizer that only calls the closure to get its gradients costs no second pass, and sees them
    as the hooks left them.
    """

    def __init__(
        self, parameters: list[nn.Parameter], loss: float | None, evaluate: Callable[[], float], mesh: Mesh
    ) -> None:
        """`loss` goes with the gradients that the parameters have. `evaluate` makes both anew."""
        self._parameters = parameters
        self._loss = loss
        self._evaluate = evaluate
        self._mesh = mesh
        self._gradients = [each.grad for each in parameters]
        self._moving = [each for each in parameters if each.grad is not None and not each.is_sparse]
        self._before = self._marks()

    def _marks(self) -> tuple[list[int], list[torch.Tensor]]:
        """Versions tell of changes in place, and norms of those made through `.data`, which has no version."""
        versions = [each._version for each in (*self._parameters, *self._gradients) if each is not None]
        weights = [local(each) for each in self._moving]
        return versions, [torch.stack(torch._foreach_norm(weights))] if weights else []

    def _nothing_changed(self) -> bool:
        versions, norms = self._marks()
        same = (
            all(
                each.grad is gradient
                for each, gradient in zip(self._parameters, self._gradients, strict=True)
            )
            and versions == self._before[0]
            and all(map(torch.equal, norms, self._before[1]))
        )
        return all(self._mesh.ranks.gather(same)) if self._mesh.sharded else same

    def __call__(self) -> torch.Tensor:
        loss = self._loss
        self._loss = None
        if loss is None or not self._nothing_changed():
            self._gradients = []  # or they would stay in memory beside the new ones
            with torch.enable_grad():
                loss = self._evaluate()
        return torch.tensor(loss, dtype=torch.float64)
