"""An optimizer's state by parameter name, so that it survives a change of groups, components or ranks."""

import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from onward.backend.tensors import map_tensors, with_precision
from onward.config import targets
from onward.optim.optimizers import layers, parameters_of

# What Onward, factories and torch's schedulers keep in a group.
_SCHEDULED = {"params", "lr", "initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr"}
_SCHEDULED |= {"weight_decay", "lr_scale", "param_names", "differentiable"}


def _defaults(optimizer: Optimizer) -> Mapping[str, Any]:
    return getattr(optimizer, "defaults", {})


def kind(optimizer: Optimizer) -> str:
    """Its class, and the options that give it more state. State carries over only within a kind."""
    extras = [name for name in ("amsgrad", "centered", "momentum") if _defaults(optimizer).get(name)]
    return " with ".join([type(optimizer).__name__, *extras])


def state_by_name(optimizer: Optimizer, names: Mapping[int, str]) -> dict[str, Any]:
    saved = dict(optimizer.state_dict())
    order = [names[id(each)] for each in parameters_of(optimizer)]
    if _is_standard(saved):
        state = saved.pop("state")
        groups = [
            {**group, "params": [order[index] for index in group["params"]]}
            for group in saved.pop("param_groups")
        ]
    else:  # it is kept whole, under `other`
        state = {}
        groups = [
            {**group, "params": [names[id(each)] for each in group["params"]]}
            for group in optimizer.param_groups
        ]
    learned = [_learned(optimizer, group) for group in groups]
    wrapping = layers(optimizer)
    covered = {id(each) for each in state.values()}
    return {
        "kind": kind(optimizer),
        "parameters": {order[index]: value for index, value in state.items() if isinstance(index, int)},
        "shared": {name: value for name, value in state.items() if not isinstance(name, int)},
        "groups": groups,
        "other": saved,
        **({"learned": learned} if any(learned) else {}),
        **({"layers": [_layer_state(each, names, covered) for each in wrapping]} if wrapping[1:] else {}),
    }


def _is_standard(state: Mapping[str, Any]) -> bool:
    return {"state", "param_groups"} <= state.keys()


def _layer_state(layer: Any, names: Mapping[int, str], covered: set[int]) -> dict[str, Any]:
    """What a wrapper's `state_dict` may leave out: the state of the optimizer inside, or its own counters."""
    states = getattr(layer, "state", {}).items()
    return {
        "kind": kind(layer),
        "parameters": {
            names[id(each)]: values
            for each, values in states
            if id(each) in names and values and id(values) not in covered
        },
        "numbers": {name: value for name, value in vars(layer).items() if type(value) in (int, float)},
    }


def _settings(optimizer: Optimizer) -> set[str]:
    return _SCHEDULED.union(*(targets.inherited_parameters(type(layer)) for layer in layers(optimizer)))


def _learned(optimizer: Optimizer, group: Mapping[str, Any]) -> list[str]:
    """The entries of a group that are state and not settings, such as a step size that is estimated."""
    names = group.keys() - _settings(optimizer)
    defaults = _defaults(optimizer)
    return sorted(name for name in names if name not in defaults or repr(group[name]) != repr(defaults[name]))


def load_by_name(
    optimizer: Optimizer, names: Mapping[int, str], alike: list[Mapping[str, Any]], *, settings: bool
) -> None:
    """Take each parameter's state from whichever of the saved optimizers has it, and its `settings` too."""
    fresh = optimizer.state_dict()
    chosen = parameters_of(optimizer)
    states = {name: state for saved in alike for name, state in saved["parameters"].items()}
    state = {index: states[names[id(each)]] for index, each in enumerate(chosen) if names[id(each)] in states}
    groups = [dict(group) for group in optimizer.param_groups]
    packed = fresh["param_groups"] if _is_standard(fresh) else [{} for _ in groups]
    source: Mapping[str, Any] = {}
    for group, packed_group in zip(groups, packed, strict=True):
        first = names[id(group["params"][0])] if group["params"] else None
        for saved in alike:
            for index, old in enumerate(saved["groups"]):
                if first in old["params"]:
                    learned = saved["learned"][index] if "learned" in saved else ()
                    # Whether fusing is sound depends on the parameters as they are now.
                    keys = old.keys() - {"params", "fused"} if settings else learned
                    for each in (group, packed_group):
                        each.update({key: old[key] for key in keys})
                    source = saved
    if _is_standard(fresh):
        _load(optimizer, {**fresh, **source.get("other", {}), "state": {**state, **source.get("shared", {})}})
    else:
        own = [[names[id(each)] for each in group["params"]] for group in groups]
        if [group["params"] for group in source.get("groups", ())] == own:
            _load(optimizer, source["other"])
        for live, group in zip(optimizer.param_groups, groups, strict=True):
            live.update(group)
    # torch casts all state to its parameter's type, which would round master weights.
    for index, values in state.items():
        for layer in layers(optimizer):
            loaded = getattr(layer, "state", {}).get(chosen[index], {})
            for name in values.keys() & loaded.keys() - {"step"}:
                loaded[name] = map_tensors(values[name], partial(_placed, layer, chosen[index]))
            if values.keys() <= loaded.keys():
                break
    for saved in alike:
        for layer, own_state in zip(layers(optimizer), saved.get("layers", ()), strict=False):
            if own_state["kind"] == kind(layer):
                _load_layer(layer, {names[id(each)]: each for each in chosen}, own_state)
                if saved is source:
                    arguments = set() if settings else targets.parameters(type(layer)).keys()
                    numbers = own_state["numbers"]
                    vars(layer).update({name: numbers[name] for name in numbers.keys() - arguments})


def roll_back(optimizer: Optimizer, names: Mapping[int, str], alike: list[Mapping[str, Any]]) -> None:
    """Forget all that was learned since `alike` was saved, and keep the settings that the schedule has reached."""
    keys = _settings(optimizer)
    kept = [{key: group[key] for key in group.keys() & keys} for group in optimizer.param_groups]
    known = {key for saved in alike for group in saved["groups"] for key in group}
    for group in optimizer.param_groups:
        for key in set(_learned(optimizer, group)) - known:
            del group[key]
    for layer in layers(optimizer):
        getattr(layer, "state", {}).clear()
    load_by_name(optimizer, names, alike, settings=True)
    for group, settings in zip(optimizer.param_groups, kept, strict=True):
        group.update(settings)


def _load(optimizer: Optimizer, state: Mapping[str, Any]) -> None:
    """torch gives the layer that loads new groups. A wrapper must go on sharing them with what it wraps."""
    wrapping = layers(optimizer)
    before = [layer.param_groups for layer in wrapping]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Optimizer.load_state_dict currently casts")
        optimizer.load_state_dict(dict(state))
    for layer, groups in zip(wrapping, before, strict=True):
        if wrapping[1:] and "param_groups" in vars(layer) and layer.param_groups is not groups:
            for group, loaded in zip(groups, layer.param_groups, strict=True):
                group.update(loaded)
            layer.param_groups = groups


def _load_layer(layer: Any, named: Mapping[str, nn.Parameter], saved: Mapping[str, Any]) -> None:
    for name in saved["parameters"].keys() & named.keys():
        values = saved["parameters"][name]
        placed = map_tensors(values, partial(_placed, layer, named[name]))
        layer.state[named[name]] = {key: values[key] if key == "step" else placed[key] for key in values}


def _placed(optimizer: Optimizer, parameter: nn.Parameter, value: torch.Tensor) -> torch.Tensor:
    if value.shape != parameter.shape:
        return value.to(parameter.device) if value.dim() else value
    if not _defaults(optimizer).get("fused") or value.stride() == parameter.stride():
        return value.to(parameter.device)
    # Fused kernels assume that a parameter and its state have one layout.
    return torch.empty_like(parameter, dtype=value.dtype).copy_(value)


def retyped(state: Mapping[str, Any], old: torch.dtype, new: torch.dtype) -> dict[str, Any]:
    """A parameter's state, once the parameter has another type. State of a type of its own keeps that."""
    cast = map_tensors(state, lambda each: with_precision(each, new) if each.dtype.to_real() == old else each)
    return {name: value if name == "step" else cast[name] for name, value in state.items()}
