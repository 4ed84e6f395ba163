"""The task's metric objects in training, which are computed over each log interval."""

import copy
import logging
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from onward.backend.tensors import map_tensors
from onward.errors import InputError
from onward.loss import Feed
from onward.metrics import metric_objects
from onward.parallel.ranks import Ranks

log = logging.getLogger(__name__)

# Each part's attributes, by the part's name.
Attributes = dict[str, dict[str, Any]]

# What metrics raise when they have seen too few samples, or only one class.
TOO_FEW_SAMPLES = (ValueError, RuntimeError, ArithmeticError, LookupError, AssertionError)

_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_SEQUENCES = (list, tuple, set, deque)


class IntervalObjects:
    """Owns a copy of each of the task's metric objects, so that an evaluation may reset the original.

    Every rank feeds its copies all ranks' arguments, so any rank's state is the whole state.
    """

    def __init__(self, device: torch.device, ranks: Ranks) -> None:
        self._device = device
        self._ranks = ranks
        self._metrics: dict[str, Any] = {}
        self._fresh: dict[str, Attributes] = {}
        self._fed: list[str] = []  # in this interval, on any rank
        self._warned: set[str] = set()
        # Until this rank's task has returned the object: its arguments, and what a checkpoint had of it.
        self._waiting: list[tuple[str, Any]] = []
        self._saved: dict[str, dict[str, Any]] = {}

    def update(self, feeds: list[Feed]) -> None:
        """Every rank must call."""
        for name, metric, _ in feeds:
            if name not in self._metrics:
                self._adopt(name, metric)
        own = [(feed.name, feed.arguments) for feed in feeds]
        gathered = self._ranks.gather(own if self._ranks.size == 1 else map_tensors(own, torch.Tensor.cpu))
        waiting = [*self._waiting, *(item for each in gathered for item in each)]
        self._waiting = [item for item in waiting if item[0] not in self._metrics]
        for name, arguments in waiting:
            if name not in self._fed:
                self._fed.append(name)
            if name in self._metrics:
                self._metrics[name].update(*map_tensors(arguments, lambda tensor: tensor.to(self._device)))
            elif name in self._saved:
                self._saved[name]["values"] = {}

    def _adopt(self, name: str, original: Any) -> None:
        metric = self._metrics[name] = metric_objects.ready(name, copy.deepcopy(original), self._device)
        self._fresh[name] = _attributes(metric)
        if name in self._saved:
            _set_attributes(metric, self._saved.pop(name)["attributes"])

    def close_interval(self) -> dict[str, float]:
        """Every rank must call."""
        if not self._fed:
            return {}
        own: dict[str, float] = {}
        for name in self._fed:
            if name in self._metrics:
                own.update(self._compute(name, warn=True))
                self._metrics[name].reset()
            elif name in self._saved:
                own.update(self._saved.pop(name)["values"])
        self._fed = []
        self._waiting = []
        return {name: value for each in self._ranks.gather(own) for name, value in each.items()}

    def _compute(self, name: str, *, warn: bool) -> dict[str, float]:
        try:
            return metric_objects.compute(f"train/{name}", self._metrics[name])
        except InputError:
            raise
        except TOO_FEW_SAMPLES as error:
            if warn and name not in self._warned:
                self._warned.add(name)
                log.warning(
                    f"train/{name} has no value for this interval: {error} A longer log.every may help."
                )
            return {}

    def state_dict(self) -> dict[str, Any]:
        """With the values so far, since the interval may end before a resumed task returns the object."""
        saved = dict(self._saved)
        for name, metric in self._metrics.items():
            now = _attributes(metric)
            values = self._compute(name, warn=False) if name in self._fed else {}
            _set_attributes(metric, now)  # `compute` may have changed them
            fresh = self._fresh[name]
            # What has not changed is the object's settings, which a resume may set anew.
            changed = {
                part: {
                    key: value
                    for key, value in each.items()
                    if not _same(value, fresh.get(part, {}).get(key))
                }
                for part, each in now.items()
            }
            saved[name] = {"attributes": changed, "values": values}
        return {"saved": saved, "fed": list(self._fed), "waiting": list(self._waiting)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._metrics = {}
        self._saved = dict(state.get("saved", {}))
        self._fed = list(state.get("fed", []))
        self._waiting = list(state.get("waiting", []))


def _attributes(metric: Any) -> Attributes:
    """A copy of its plain data. The `state_dict` of a torchmetrics object is empty by default."""
    return {
        name: {
            key: copy.deepcopy(value)
            for key, value in getattr(part, "__dict__", {}).items()
            if key not in _OF_EVERY_MODULE and _is_plain(value)
        }
        for name, part in metric_objects.parts(metric).items()
    }


def _set_attributes(metric: Any, attributes: Attributes) -> None:
    for name, part in metric_objects.parts(metric).items():
        for key, value in attributes.get(name, {}).items():
            vars(part)[key] = copy.deepcopy(value)


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        return _is_plain(list(value.items()))
    if type(value) in _SEQUENCES:
        return all(map(_is_plain, value))
    is_array = isinstance(value, torch.Tensor | np.ndarray | np.generic)
    return is_array or value is None or type(value) in (bool, int, float, str)


def _same(one: Any, other: Any) -> bool:
    if type(one) is not type(other):
        return False
    if isinstance(one, dict):
        return _same(list(one.items()), list(other.items()))
    if type(one) in _SEQUENCES:
        return len(one) == len(other) and all(map(_same, one, other))
    if isinstance(one, torch.Tensor | np.ndarray):
        return one.shape == other.shape and one.dtype == other.dtype and bool((one == other).all())
    return bool(one == other)
