"""Which weights FSDP gathers in half precision under autocast, and how their layers then compute.

Autocast would round a matrix itself, so that travels in half precision and is used as it arrives. Embeddings and
norms travel so too, and compute in their own type. Any other parameter may be a frequency or a decay rate, which
rounding would spoil: it is small, and travels as it is.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.modules.conv import _ConvNd

_AUTOCAST = (nn.Linear, nn.Bilinear, _ConvNd, nn.MultiheadAttention)
_NOT_AUTOCAST = (nn.Embedding, nn.EmbeddingBag, nn.RNNBase, nn.RNNCellBase)
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
# Of a weight that is computed before its layer is called, as by weight norm, spectral norm and pruning.
_SOURCES = ("original", "original0", "weight_v", "weight_orig")
_LARGE_MATRIX = 10_000


def narrowed(unit: nn.Module, whole: Mapping[str, nn.Parameter], half: torch.dtype) -> set[nn.Parameter]:
    """Those of `whole` to gather as `half`. None, if the unit has nothing to gain or must not be rounded."""
    if any(each.dtype not in _FLOATS or name.rpartition(".")[2] in _SOURCES for name, each in whole.items()):
        return set()
    found = {
        each
        for module in unit.modules()
        for name, each in module.named_parameters(recurse=False)
        if each.dtype == half or _may_round(module, name, each)
    }
    found &= set(whole.values())
    return found if any(each.dtype != half for each in found) else set()


def _may_round(module: nn.Module, name: str, parameter: nn.Parameter) -> bool:
    if _is_norm(module):
        return name in ("weight", "bias") and parameter.dtype == torch.float32
    if isinstance(module, _AUTOCAST + _NOT_AUTOCAST) and ("weight" in name or "bias" in name):
        return True
    if name == "bias":
        return getattr(module._parameters.get("weight"), "ndim", 0) > 1
    return parameter.ndim > 1 and (name == "weight" or parameter.numel() >= _LARGE_MATRIX)


def _is_norm(module: nn.Module) -> bool:
    """By name, since most libraries have norms of their own."""
    return any("Norm" in kind.__name__ for kind in type(module).__mro__) and not any(module.children())


def keep_computing_types(
    unit: nn.Module, rounded: set[nn.Parameter], half: torch.dtype, device_kind: str
) -> None:
    """Let each layer see its weights in their own type, wherever autocast would not round them."""
    for module in unit.modules():
        always = isinstance(module, _NOT_AUTOCAST) or _is_norm(module)
        places = [
            (owner, name, each.dtype)
            for owner in (module.modules() if always or isinstance(module, _AUTOCAST) else ())
            for name, each in owner.named_parameters(recurse=False)
            if each in rounded and each.dtype != half
        ]
        if places:
            module.forward = partial(_widened, module.forward, places, None if always else device_kind)


def _widened(
    forward: Callable[..., Any],
    places: list[tuple[Any, str, torch.dtype]],
    autocast_kind: str | None,
    /,
    *arguments: Any,
    **named: Any,
) -> Any:
    if autocast_kind and torch.is_autocast_enabled(autocast_kind):
        return forward(*arguments, **named)
    gathered = [owner._parameters[name] for owner, name, _ in places]
    for owner, name, dtype in places:
        owner._parameters[name] = owner._parameters[name].to(dtype)
    try:
        return forward(*arguments, **named)
    finally:
        for (owner, name, _), parameter in zip(places, gathered, strict=True):
            owner._parameters[name] = parameter


class Exact(nn.Module):
    """Holds the parameters that are not rounded, from all blocks, for one gather before each forward pass.

    FSDP gathers a unit in one type. To it these are tied weights, so it also puts them where the model has them.
    """

    def __init__(self, parameters: list[nn.Parameter], model: nn.Module) -> None:
        super().__init__()
        self.own = nn.ParameterList(parameters)
        self.model = model

    def forward(self) -> None:
        """Being called is enough."""
