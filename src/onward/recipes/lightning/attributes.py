"""What a module remembers outside its `state_dict`: its metrics' states, lists of outputs, counters."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from onward.backend.tensors import map_tensors
from onward.metrics.metric_objects import is_plain, is_same

_KEEPERS = {"LightningModule", "Metric", "MetricCollection"}
_NOT_STATE = {*vars(nn.Module()), "_current_fx_name", "_metric_attributes", "_hparams", "_hparams_initial"}
_NOT_STATE |= {"_trainer", "_defaults", "_persistent"}

Values = dict[str, dict[str, Any]]  # by the part's path, and the attribute's name


class Attributes:
    """Owns the plain attributes as they were built. Only changes are saved, so a resume may set the rest anew."""

    def __init__(self, module: nn.Module) -> None:
        self._parts = {
            path: part
            for path, part in module.named_modules()
            if not _KEEPERS.isdisjoint(kind.__name__ for kind in type(part).__mro__)
        }
        self._built: Values = {}
        self._built = self.changed()

    def changed(self) -> Values:
        """Copies, without their graphs."""
        found: Values = {path: {} for path in self._parts}
        for path, part in self._parts.items():
            built = self._built.get(path, {})
            for name, value in vars(part).items():
                if name not in _NOT_STATE and is_plain(value) and not is_same(value, built.get(name, ...)):
                    found[path][name] = copy.deepcopy(map_tensors(value, torch.Tensor.detach))
        return found

    def load(self, saved: Mapping[str, Any]) -> None:
        for path, now in self.changed().items():
            attributes = vars(self._parts[path])
            built = self._built[path]
            for name in now.keys() - built.keys():
                del attributes[name]
            attributes.update(copy.deepcopy({name: built[name] for name in now.keys() & built.keys()}))
            attributes.update(copy.deepcopy(saved.get(path, {})))

    def take_back(self, before: Values) -> None:
        """After a batch that counts for nothing. A metric's empty list keeps the shape that the ranks exchange."""
        for path, now in self.changed().items():
            for name in getattr(self._parts[path], "_defaults", {}).keys() & now.keys() - before[path].keys():
                if isinstance(now[name], list) and torch.is_tensor(now[name][0]) and now[name][0].ndim:
                    before[path][name] = [now[name][0][:0]]
        self.load(before)
