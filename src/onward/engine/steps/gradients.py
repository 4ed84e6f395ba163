"""Measuring, scaling and clipping the gradients that this rank holds."""

import math

import torch
from torch import nn

from onward.engine.core.device import Device
from onward.engine.core.loss import Sums, Term, sum_terms
from onward.engine.core.mesh import local
from onward.engine.core.tensors import separate_gradients


class Gradients:
    """Owns the `grad` of each parameter, from the start of an update until its optimizer steps."""

    def __init__(self, parameters: list[nn.Parameter], device: Device, *, sharded: bool) -> None:
        self.parameters = parameters
        self._device = device
        self._sharded = sharded

    def _local(self) -> list[torch.Tensor]:
        """As tensors that can be changed in place."""
        found = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        return [local(each) for each in found] if self._sharded else found

    def clear(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def measure(self, terms: list[Term]) -> tuple[Sums, float]:
        """The sums of `terms` and the norm of this rank's gradients, for one wait on the device."""
        gradients = [each if each.layout is torch.strided else _values(each) for each in self._local()]
        sums, (norm,) = sum_terms(self._device, terms, self._device.norm(gradients))
        if math.isinf(norm):  # perhaps only the squares overflowed
            peaks = [(each, float(each.abs().max())) for each in gradients if each.numel()]
            norm = math.hypot(
                *(peak * float((each.abs() / peak).float().norm()) for each, peak in peaks if peak)
            )
        return sums, norm

    def multiply(self, factor: float) -> None:
        if factor != 1:
            if not self._sharded:
                separate_gradients(self.parameters)
            for gradient in self._local():
                gradient.mul_(factor)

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
