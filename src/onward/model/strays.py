"""Finds learnable weights outside the model, which no optimizer of Onward's trains."""

import inspect
import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from onward.errors import Objections, abridge

log = logging.getLogger(__name__)

_DEPTH = 4
_MOST_ITEMS = 256
_TORCHS = set(vars(nn.Module()))


class Strays:
    """Owns a watch on each. Only a gradient tells a weight that is meant to learn from a teacher under `no_grad`."""

    def __init__(self, model: nn.Module, holders: Mapping[str, Any], objections: Objections) -> None:
        self._model = model
        self._holders = holders
        self._objections = objections
        self._watches: dict[str, list[Any]] = {}
        self._reached: dict[str, torch.Tensor] = {}
        self._inputs: set[str] = set()  # by which the task differentiates, as a physics loss does

    def watch(self) -> None:
        """Once `before_fit` has made what it makes."""
        seen = {id(each) for each in self._model.parameters()}
        holders = {"model": self._model, **self._holders}
        found = [each for name, holder in holders.items() for each in _held(holder, name, seen, 0)]
        optimizers = [each for _, each in found if isinstance(each, Optimizer)]
        stepped = {id(each) for own in optimizers for group in own.param_groups for each in group["params"]}
        for name, each in found:
            if isinstance(each, torch.Tensor) and id(each) not in stepped:
                note = partial(self._reached.__setitem__, name)
                self._watches[name] = [
                    each.register_post_accumulate_grad_hook(note),
                    each.register_hook(partial(self._note_gradient, name)),
                ]

    def _note_gradient(self, name: str, gradient: torch.Tensor | None) -> None:
        if torch.is_grad_enabled():  # under `create_graph`
            self._inputs.add(name)

    def check(self) -> None:
        """Between updates. Code that trains a weight by hand has cleared its gradient by now."""
        if not self._reached:
            return
        names = [name for name, each in self._reached.items() if each.grad is not None and each.grad.any()]
        weights = list(filter(self._is_weight, names))
        self._reached.clear()
        text = (
            f"The loss depends on {abridge(sorted(weights or names), 3)}, but only the model's parameters are trained. "
            "Make each weight a parameter of the model, or freeze it with requires_grad_(False)."
        )
        self.close(names)
        if weights:
            self._objections.refuse(text, "task", "hooks")
        elif names:
            log.warning(text, extra={"kept": True})

    def _is_weight(self, name: str) -> bool:
        """A plain tensor with rows may be a batch of inputs."""
        tensor = self._reached[name]
        is_list = tensor.ndim == 1 and name not in self._inputs
        return isinstance(tensor, nn.Parameter) or not tensor.ndim or is_list

    def close(self, names: Iterable[str] | None = None) -> None:
        """Stop watching those named, or all."""
        for name in list(self._watches) if names is None else names:
            for watch in self._watches.pop(name):
                watch.remove()


def _held(value: Any, name: str, seen: set[int], depth: int) -> Iterator[tuple[str, Any]]:
    """The optimizers and learnable tensors that `value` can reach."""
    if id(value) in seen or depth > _DEPTH:
        return
    if isinstance(value, torch.Tensor | nn.Module) or inspect.isfunction(value):
        seen.add(id(value))
    if isinstance(value, Optimizer):
        yield name, value
    elif isinstance(value, torch.Tensor):
        if value.is_leaf and value.requires_grad:
            yield name, value
    elif isinstance(value, nn.Module):
        # A network that is held in eval mode, as for a perceptual loss, is plainly not meant to learn.
        if value.training or not depth:
            own = [(key, each) for key, each in vars(value).items() if key not in _TORCHS]
            for key, member in [*own, *value.named_parameters(recurse=False), *value.named_children()]:
                yield from _held(member, f"{name}.{key}", seen, min(depth + 1, 2))
    else:
        for key, member in _members(value, is_holder=not depth).items():
            yield from _held(member, f"{name}.{key}", seen, depth + 1)


def _members(value: Any, *, is_holder: bool) -> Mapping[Any, Any]:
    if isinstance(value, dict | list | tuple):
        return (
            {} if len(value) > _MOST_ITEMS else value if isinstance(value, dict) else dict(enumerate(value))
        )
    if isinstance(value, partial):
        return {"func": value.func, **dict(enumerate(value.args)), **value.keywords}
    if inspect.ismethod(value):
        return _members(value.__self__, is_holder=is_holder)
    if inspect.isfunction(value):
        with suppress(ValueError):  # a variable that is not assigned yet
            variables = inspect.getclosurevars(value)
            return {**variables.globals, **variables.nonlocals}
    # These lead to everything. A hook may hold the trainer, which is known by what it offers hooks.
    is_hub = hasattr(type(value), "evaluating") or isinstance(value, ModuleType | logging.Logger)
    members = {} if isinstance(value, type) else getattr(value, "__dict__", {})
    return members if is_holder or not (is_hub or len(members) > _MOST_ITEMS) else {}
