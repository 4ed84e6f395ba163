"""What a module remembers outside its `state_dict`: its metrics' states, lists of outputs, counters."""

import copy
from collections.abc import Mapping, Sized
from typing import Any

import torch
from torch import nn

from onward.backend.tensors import map_tensors
from onward.metrics.metric_objects import is_plain, is_same

_KEEPERS = {"LightningModule", "Metric", "MetricCollection"}
_NOT_STATE = {*vars(nn.Module()), "_current_fx_name", "_metric_attributes", "_hparams", "_hparams_initial"}
_NOT_STATE |= {"_trainer", "_defaults", "_persistent"}

Values = dict[str, dict[str, Any]]  # by the part's path, and the attribute's name


def _is_state(value: Any) -> bool:
    """A list of parameters is not, since a copy would no longer be the model's."""
    return is_plain(value) and value is map_tensors(
        value, lambda each: None if isinstance(each, nn.Parameter) else each
    )


def _is_helper(value: Any) -> bool:
    """An object of plain values, such as a running average, and not a dataset."""
    return not isinstance(value, Sized) and _is_state(getattr(value, "__dict__", ...))


class Attributes:
    """Owns the plain attributes as they were built. Only changes are saved, so a resume may set the rest anew."""

    def __init__(self, module: Any) -> None:
        self._parts: Values = {"hparams": module.hparams} if isinstance(module.hparams, dict) else {}
        self._parts |= {name: vars(each) for name, each in vars(module).items() if _is_helper(each)}
        self._layers: Values = {}  # of which only numbers are followed, such as a dropout's rate
        for path, part in module.named_modules():
            if not _KEEPERS.isdisjoint(kind.__name__ for kind in type(part).__mro__):
                self._parts[path] = vars(part)
            elif not part._non_persistent_buffers_set:
                self._layers[path] = vars(part)
        self._numbers = [
            (path, name, value)
            for path, held in self._layers.items()
            for name, value in held.items()
            if type(value) in (bool, int, float) and name not in _NOT_STATE
        ]
        self._built: Values = {}
        self._built = self.changed()
        for path, name, value in self._numbers:
            self._built.setdefault(path, {})[name] = value
        self._marked: Values | None = None

    def _held(self, path: str) -> dict[str, Any]:
        return self._parts[path] if path in self._parts else self._layers.get(path, {})

    def changed(self) -> Values:
        """Copies, without their graphs."""
        found: Values = {path: {} for path in self._parts}
        for path, held in self._parts.items():
            built = self._built.get(path, {})
            for name, value in held.items():
                if name in _NOT_STATE or value is built.get(name, ...):
                    continue
                if _is_state(value) and not is_same(value, built.get(name, ...)):
                    found[path][name] = copy.deepcopy(map_tensors(value, torch.Tensor.detach))
        for path, name, value in self._numbers:
            held = self._layers[path]
            # A number beside a tensor may be the size of that cache, and must not come back without it.
            if held.get(name) is not value and name in held and not any(map(torch.is_tensor, held.values())):
                found.setdefault(path, {})[name] = held[name]
        return found

    def load(self, saved: Mapping[str, Any]) -> None:
        self._marked = None
        for path, now in self.changed().items():
            built = self._built[path]
            for name in now.keys() - built.keys():
                del self._held(path)[name]
            self._held(path).update(copy.deepcopy({name: built[name] for name in now.keys() & built.keys()}))
        for path, values in saved.items():
            self._held(path).update(copy.deepcopy(values))

    def take_back(self, before: Values) -> None:
        """After a batch that counts for nothing. A metric's empty list keeps the shape that the ranks exchange."""
        for path, now in self.changed().items():
            for name in (
                self._held(path).get("_defaults", {}).keys() & now.keys() - before.get(path, {}).keys()
            ):
                if isinstance(now[name], list) and torch.is_tensor(now[name][0]) and now[name][0].ndim:
                    before[path][name] = [now[name][0][:0]]
        marked = self._marked
        self.load(before)
        self._marked = marked

    def mark(self) -> None:
        """Before a training batch: the states of the metrics, and the lists that began empty."""
        self._marked = {}
        for path, held in self._parts.items():
            if held.get("_update_count") == 0:  # as a validation metric is, whose states may be large
                self._marked[path] = {**held["_defaults"], "_update_count": 0, "_computed": None}
                continue
            states = [*held["_defaults"], "_update_count", "_computed"] if "_update_count" in held else []
            lists = [name for name, each in self._built[path].items() if type(each) is list and not each]
            self._marked[path] = {name: _shallow_copy(held.get(name)) for name in {*states, *lists}}

    def settle(self, *, counted: bool) -> None:
        """A batch that was dropped leaves them as they were marked."""
        if self._marked and not counted:
            for path, values in self._marked.items():
                self._parts[path].update({name: _shallow_copy(each) for name, each in values.items()})
        self._marked = None


def _shallow_copy(value: Any) -> Any:
    return value.detach().clone() if torch.is_tensor(value) else copy.copy(value)
