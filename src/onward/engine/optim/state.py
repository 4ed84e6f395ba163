"""An optimizer's state by parameter name, so that it survives a change of groups, components or ranks."""

import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from onward.engine.core.tensors import map_tensors
from onward.errors import InputError
from onward.settings import options

# What Onward and torch's schedulers keep in a group.
_SCHEDULED = {"params", "lr", "initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr"}


def kind(optimizer: Optimizer) -> str:
    """Its class, and the options that give it more state. State carries over only within a kind."""
    extras = [name for name in ("amsgrad", "centered", "momentum") if optimizer.defaults.get(name)]
    return " with ".join([type(optimizer).__name__, *extras])


def _parameters(optimizer: Optimizer) -> list[nn.Parameter]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def state_by_name(optimizer: Optimizer, names: Mapping[int, str]) -> dict[str, Any]:
    saved = dict(optimizer.state_dict())
    order = [names[id(each)] for each in _parameters(optimizer)]
    if not {"state", "param_groups"} <= saved.keys():
        raise InputError(
            f"The state_dict of {kind(optimizer)} lacks state or param_groups, so it cannot be saved by "
            "parameter. Subclass it to return both, or choose another optimizer."
        )
    state = saved.pop("state")
    groups = saved.pop("param_groups")
    learned = [_learned(optimizer, group) for group in groups]
    return {
        "kind": kind(optimizer),
        "parameters": {order[index]: value for index, value in state.items() if isinstance(index, int)},
        "shared": {name: value for name, value in state.items() if not isinstance(name, int)},
        "groups": [{**group, "params": [order[index] for index in group["params"]]} for group in groups],
        "other": saved,
        **({"learned": learned} if any(learned) else {}),
    }


def _learned(optimizer: Optimizer, group: Mapping[str, Any]) -> list[str]:
    """The entries of a group that are state and not settings, such as a step size that is estimated."""
    names = group.keys() - _SCHEDULED - options.parameters(type(optimizer)).keys()
    defaults = optimizer.defaults
    return sorted(name for name in names if name not in defaults or repr(group[name]) != repr(defaults[name]))


def load_by_name(
    optimizer: Optimizer, names: Mapping[int, str], alike: list[Mapping[str, Any]], *, settings: bool
) -> None:
    """Take each parameter's state from whichever of the saved optimizers has it, and its `settings` too."""
    fresh = optimizer.state_dict()
    chosen = _parameters(optimizer)
    states = {name: state for saved in alike for name, state in saved["parameters"].items()}
    state = {index: states[names[id(each)]] for index, each in enumerate(chosen) if names[id(each)] in states}
    shared: dict[str, Any] = {}
    for group in fresh["param_groups"]:
        first = names[id(chosen[group["params"][0]])] if group["params"] else None
        for saved in alike:
            for index, old in enumerate(saved["groups"]):
                if first in old["params"]:
                    learned = saved["learned"][index] if "learned" in saved else ()
                    group.update(
                        {key: old[key] for key in (old.keys() - {"params"} if settings else learned)}
                    )
                    fresh.update(saved["other"])
                    shared = saved["shared"]
    # torch casts all state to its parameter's type, which would round master weights. That is undone below.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Optimizer.load_state_dict currently casts")
        optimizer.load_state_dict({**fresh, "state": {**state, **shared}})
    for index, values in state.items():
        loaded = optimizer.state[chosen[index]]
        for name in values.keys() & loaded.keys() - {"step"}:
            loaded[name] = map_tensors(values[name], partial(_placed, optimizer, chosen[index]))


def _placed(optimizer: Optimizer, parameter: nn.Parameter, value: torch.Tensor) -> torch.Tensor:
    if value.shape != parameter.shape:
        return value.to(parameter.device) if value.dim() else value
    if not optimizer.defaults.get("fused") or value.stride() == parameter.stride():
        return value.to(parameter.device)
    # Fused kernels assume that a parameter and its state have one layout.
    return torch.empty_like(parameter, dtype=value.dtype).copy_(value)


def retyped(state: Mapping[str, Any], old: torch.dtype, new: torch.dtype) -> dict[str, Any]:
    """A parameter's state, once the parameter has another type. State of a type of its own keeps that."""
    cast = map_tensors(state, lambda tensor: tensor.to(new) if tensor.dtype == old else tensor)
    return {name: value if name == "step" else cast[name] for name, value in state.items()}
