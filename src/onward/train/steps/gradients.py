"""Measuring, scaling and clipping the gradients that this rank holds, and fp16's loss scale."""

import math
from typing import Any

import torch
from torch import nn

from onward.backend import compat
from onward.parallel.mesh import local
from onward.train.steps.task_runner import TaskRunner


class Gradients:
    """Owns the `grad` of each parameter, from the start of an update until its optimizer steps."""

    def __init__(self, parameters: list[nn.Parameter], runner: TaskRunner) -> None:
        mesh = runner.mesh
        self.parameters = parameters
        self._placed = runner.placed
        self._device = runner.device
        self._sharded = mesh.sharded
        # Beside shards, every rank holds the scalars. The norm counts those of rank 0.
        self._counts_scalars = not mesh.sharded or mesh.ranks.rank == 0
        self.none_is_zero = False  # known to be so, at the last `norm`

    def _local(self) -> list[torch.Tensor]:
        """As tensors that can be changed in place."""
        found = [gradient for parameter in self.parameters if (gradient := parameter.grad) is not None]
        return [local(each) for each in found] if self._sharded else found

    def _dense(self) -> list[torch.Tensor]:
        found = [each if each.layout is torch.strided else _values(each) for each in self._local()]
        return found if self._counts_scalars else [each for each in found if each.ndim]

    def clear(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def norm(self) -> torch.Tensor | float:
        """Left on the device."""
        if self._device.kind != "cpu":
            return torch.nn.utils.get_total_norm(self._dense())
        # There is no batched kernel to gain by, and grouping for one takes time.
        norms = [torch.linalg.vector_norm(each).item() for each in self._dense()]
        self.none_is_zero = all(norms)
        return math.hypot(*norms)

    def careful_norm(self) -> float:
        """For where `norm` is infinite, perhaps only because the squares overflowed."""
        peaks = [(each, float(each.abs().max())) for each in self._dense() if each.numel()]
        return math.hypot(*(peak * float((each.abs() / peak).float().norm()) for each, peak in peaks if peak))

    def multiply(self, factor: float) -> None:
        if factor != 1:
            self._placed.separate_gradients()
            if gradients := self._local():
                compat.multiply_each(gradients, factor)

    def clamp(self, largest: float) -> None:
        for parameter in self.parameters:
            if parameter.grad is not None and parameter.grad.is_sparse:
                parameter.grad = parameter.grad.coalesce()
        for gradient in self._local():
            values = gradient if gradient.layout is torch.strided else gradient.values()
            # A complex number counts as two elements, as it does to torch's optimizers.
            for part in (values.real, values.imag) if values.is_complex() else (values,):
                part.clamp_(-largest, largest)


def _values(sparse: torch.Tensor) -> torch.Tensor:
    """With those of repeated indices added up."""
    return (sparse.coalesce() if sparse.is_sparse else sparse).values()


class LossScale:
    """Owns the scale, and the count of good updates since it last changed. It is 1 unless `enabled`.

    The rule and constants are those of `torch.amp.GradScaler`, which would check and unscale the gradients in
    passes of its own, with a synchronisation each.
    """

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self.value = 65536.0 if enabled else 1.0
        self._good = 0

    def succeed(self) -> None:
        self._good += self._enabled
        if self._good == 2000:
            self.value = min(self.value * 2, 2.0**40)
            self._good = 0

    def back_off(self) -> bool:
        """Halve the scale. False if it is at its floor, so that it cannot be to blame."""
        above = self.value > 1
        self.value = max(1.0, self.value / 2)
        self._good = 0
        return above

    def state_dict(self) -> dict[str, Any] | None:
        return {"value": self.value, "good": self._good} if self._enabled else None

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        if state and self._enabled:
            self.value = state["value"]
            self._good = state["good"]
