"""Gives a model's tensors the types that `precision` promises."""

import logging
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from onward.backend import compat
from onward.backend.device import HALVES
from onward.backend.tensors import plain_key, with_precision

log = logging.getLogger(__name__)

_HALVES = tuple(HALVES.values())


def to_float64(module: nn.Module) -> None:
    module.double()  # `to(float64)` would make complex tensors real
    for tensor in [*module.parameters(), *module.buffers()]:
        if tensor.is_complex():
            _cast(tensor, torch.float64)


def prepare(model: nn.Module, precision: str) -> None:
    """`precision` is the device's, and so never `auto`."""
    if precision == "fp64":
        return to_float64(model)
    if precision not in HALVES:
        for module in model.modules():
            if any(each.dtype in _HALVES for each in module.parameters(recurse=False)):
                module.register_forward_pre_hook(_widen_inputs)
    widened = widen_trained(model, precision)
    if precision in HALVES:
        match_norms(model, widened=widened)


def match_norms(model: nn.Module, *, widened: bool) -> None:
    for module in model.modules():
        if isinstance(module, nn.LayerNorm | nn.GroupNorm | compat.RunningNorm) and _half_type(module):
            module.register_forward_pre_hook(partial(_match_input, widened))


def trained_halves(model: nn.Module) -> dict[str, nn.Parameter]:
    named = model.named_parameters()
    return {plain_key(name): each for name, each in named if each.requires_grad and each.dtype in _HALVES}


def widen_trained(model: nn.Module, precision: str) -> bool:
    """Float32 for the weights that train, since half precision loses small updates. True if any needed it.

    Under autocast the frozen ones stay small. Without it, layers of two types could not work together.
    """
    if not (halves := list(trained_halves(model).values())):
        return False
    log.info(f"{len(halves)} trained weight(s) came as {halves[0].dtype}, and are now float32.")
    if precision in HALVES:
        widen([*halves, *_trained_buffers(model, False)])
    else:
        widen([*model.parameters(), *model.buffers()])
    return True


def widen(tensors: Iterable[torch.Tensor]) -> None:
    for tensor in tensors:
        if tensor.dtype in _HALVES:
            _cast(tensor, torch.float32)


def _widen_inputs(layer: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """The data or the task may still hand a widened layer the type that it came in."""
    if any(each.dtype in _HALVES for each in layer.parameters(recurse=False)):
        return None
    return tuple(each.float() if torch.is_tensor(each) and each.dtype in _HALVES else each for each in inputs)


def _cast(tensor: torch.Tensor, dtype: torch.dtype) -> None:
    """In place, so that ties and other objects' references hold."""
    tensor.grad = None
    tensor.data = with_precision(tensor.data, dtype)


def _trained_buffers(module: nn.Module, trained: bool) -> Iterator[torch.Tensor]:
    """A module without parameters goes with its parent."""
    if own := [each.requires_grad for each in module.parameters(recurse=False)]:
        trained = any(own)
    elif below := [each.requires_grad for each in module.parameters()]:
        trained = all(below)
    if trained:
        yield from module.buffers(recurse=False)
    for child in module.children():
        yield from _trained_buffers(child, trained)


def _half_type(norm: nn.Module) -> torch.dtype | None:
    return next((each.dtype for each in [*norm.parameters(), *norm.buffers()] if each.dtype in _HALVES), None)


def _match_input(widened: bool, norm: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """A frozen norm in half precision refuses float32. Unless a layer was widened, CUDA's autocast sees to that."""
    dtype = _half_type(norm)
    return (inputs[0].to(dtype), *inputs[1:]) if dtype and inputs and (widened or inputs[0].is_cpu) else None
