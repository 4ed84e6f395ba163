"""The closure that an optimizer such as L-BFGS or SAM is stepped with."""

import operator
import sys
from collections.abc import Callable

import torch
from torch import nn

from onward.parallel.mesh import Mesh, local


class Closure:
    """Owns one step's evaluations of the loss. The first one has been made already, and is used if it still holds.

    So an optimizer that only calls the closure to get its gradients costs no second pass, and sees them
    as the hooks left them. So does a subclass that edits them and then passes the closure on.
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
        self._gradient_versions = [each._version for each in self._gradients if each is not None]

    def _marks(self) -> tuple[list[int], list[torch.Tensor]]:
        """Versions tell of changes in place, and norms of those made through `.data`, which has no version."""
        weights = [local(each) for each in self._moving]
        norms = [torch.stack(torch._foreach_norm(weights))] if weights else []
        return [each._version for each in self._parameters], norms

    def _on_any_rank(self, found: bool) -> bool:
        return [1] in self._mesh.ranks.gather_numbers([found]) if self._mesh.sharded else found

    def _weights_moved(self) -> bool:
        versions, norms = self._marks()
        same = versions == self._before[0] and all(map(torch.equal, norms, self._before[1]))
        return self._on_any_rank(not same)

    def _gradients_cleared(self) -> bool:
        now = [each.grad for each in self._parameters]
        left = [each for each in now if each is not None]
        untouched = all(map(operator.is_, now, self._gradients))
        untouched = untouched and [each._version for each in left] == self._gradient_versions
        return not self._on_any_rank(untouched or any(local(each).any() for each in left))

    def __call__(self) -> torch.Tensor:
        loss = self._loss
        self._loss = None
        # torch's own steps need no closure. A subclass that moves the weights first, to decay them say,
        # is stepped without one in a plain loop.
        is_needless = sys._getframe(1).f_globals.get("__name__", "").startswith("torch.optim.")
        if loss is None or self._gradients_cleared() or (not is_needless and self._weights_moved()):
            self._gradients = []  # or they would stay in memory beside the new ones
            with torch.enable_grad():
                loss = self._evaluate()
        return torch.tensor(loss, dtype=torch.float64)
