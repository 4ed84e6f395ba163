"""Which weights FSDP gathers in half precision under autocast, and how their layers then compute.

Autocast would round a matrix itself, so that travels in half precision and is used as it arrives. Embeddings and
norms travel so too, and compute in their own type. Any other parameter may be a frequency or a decay rate, which
rounding would spoil: it is small, and travels as it is.
"""

import re
import traceback
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

from onward.backend import compat
from onward.errors import InputError

_AUTOCAST = (nn.Linear, nn.Bilinear, compat.Convolution, nn.MultiheadAttention)
_NOT_AUTOCAST = (nn.Embedding, nn.EmbeddingBag, nn.RNNBase, nn.RNNCellBase)
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
# Of a weight that is computed before its layer is called, as by weight norm, spectral norm and pruning.
_SOURCES = ("original", "original0", "weight_v", "weight_orig")
_LARGE_MATRIX = 10_000
_TYPE_MISMATCH = re.compile(r"mixed dtype|(?=.*(bfloat16|half)).*(same|match|expected)", re.IGNORECASE)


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
        return getattr(compat.parameter_table(module).get("weight"), "ndim", 0) > 1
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
        if not (always or isinstance(module, _AUTOCAST)):
            continue
        named = module.named_parameters(remove_duplicate=False)
        own = {name: each.dtype for name, each in named if each in rounded and each.dtype != half}
        if own:
            vars(module)["_own_types"] = own
            # Given a `forward` of its own, each block would be compiled anew.
            module.__class__ = _widening(cast(Any, type(module)), None if always else device_kind)


@cache
def _widening(kind: Any, autocast_kind: str | None) -> Any:
    """A subclass that casts its weights back for each call, unless autocast is on for that kind of device."""

    def forward(self: Any, /, *arguments: Any, **named: Any) -> Any:
        if autocast_kind and torch.is_autocast_enabled(autocast_kind):
            return kind.forward(self, *arguments, **named)
        gathered = []
        for path, dtype in self._own_types.items():
            owner, _, name = path.rpartition(".")
            table = compat.parameter_table(self.get_submodule(owner))
            gathered.append((table, name, table[name]))
            table[name] = table[name].to(dtype)
        try:
            return kind.forward(self, *arguments, **named)
        finally:
            for table, name, parameter in gathered:
                table[name] = parameter

    compat.compile_only_inline(forward)
    return type(kind.__name__, (kind,), {"forward": forward})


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


def refuse_mismatch(error: RuntimeError, precision: str) -> None:
    """If a forward pass has failed on a weight that it found rounded."""
    if type(error) is not RuntimeError or not _TYPE_MISMATCH.search(str(error)):
        return
    frames = traceback.extract_tb(error.__traceback__)
    own = [each for each in frames if not Path(each.filename).is_relative_to(Path(torch.__file__).parent)]
    own = [each for each in own if each.filename != __file__]
    raise InputError(
        f"Under FSDP, a layer's weight that is read directly is in {precision}, and {Path(own[-1].filename).name}:"
        f"{own[-1].lineno} mixes types ({str(error).splitlines()[0]}). "
        "Call float() on the weight there, or use strategy=ddp."
    ) from error
