"""The task's objects with `update`, `compute` and `reset`, as in torchmetrics: over a set, or a log interval."""

import copy
import logging
import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import nn

from onward.backend.tensors import map_tensors
from onward.errors import InputError
from onward.loss import Feed, Loss, TaskOutput, is_accumulator
from onward.parallel.ranks import Ranks

log = logging.getLogger(__name__)

# What to update objects with, each by its name.
Arguments = list[tuple[str, Any]]
# Each part's attributes, by the part's name.
Attributes = dict[str, dict[str, Any]]

_MOST_VALUES = 1000
_CURVE = re.compile(r"(Binary|Multiclass|Multilabel|Retrieval)(ROC|\w+Curve)\.compute")
_CURE = "Use a summary such as AUROC, or draw it in a hook and give the figure to trainer.log."
# What metrics raise when they have seen too few samples, or only one class.
_TOO_FEW_SAMPLES = (ValueError, RuntimeError, ArithmeticError, LookupError, AssertionError)
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_SEQUENCES = (list, tuple, set, deque)


class MetricObjects:
    """Owns the objects that this rank's task has returned, and feeds them the arguments of all ranks.

    So any rank's state is the whole state. Their own synchronisation hangs when a rank has had no sample.
    """

    def __init__(self, device: torch.device, ranks: Ranks) -> None:
        self._device = device
        self._ranks = ranks
        self.by_name: dict[str, Any] = {}
        self.waiting: Arguments = []  # for an object that this rank's task has not yet returned

    def adopt(self, name: str, metric: Any) -> Any:
        """`metric`, emptied, on the device, and with its own synchronisation off."""
        members = metric.values() if callable(getattr(metric, "values", None)) else ()
        for part in (metric, *members):
            if _CURVE.fullmatch(getattr(getattr(type(part), "compute", None), "__qualname__", "")):
                raise InputError(
                    f"The metric {name} has a {type(part).__name__}, which gives a curve. {_CURE}"
                )
        metric = self.by_name[name] = metric.to(self._device) if hasattr(metric, "to") else metric
        metric.reset()
        for part in _parts(metric).values():
            if hasattr(part, "distributed_available_fn"):
                part.distributed_available_fn = bool
        return metric

    def arguments(self, output: TaskOutput) -> Arguments:
        """What the task wants each object to be updated with, ready for the other ranks."""
        found = []
        for name, value in output.metrics.items() if isinstance(output, Loss) else ():
            if is_accumulator(value):
                if name not in self.by_name:
                    self.adopt(name, value[0])
                found.append((name, value[1:]))
        return self.to_send(found)

    def to_send(self, own: Arguments) -> Arguments:
        return own if self._ranks.size == 1 else map_tensors(own, torch.Tensor.cpu)

    def update(self, of_each_rank: Iterable[Arguments]) -> None:
        self.waiting += [item for each in of_each_rank for item in each]
        for name, arguments in self.waiting:
            if name in self.by_name:
                self.by_name[name].update(*map_tensors(arguments, lambda tensor: tensor.to(self._device)))
        self.waiting = [item for item in self.waiting if item[0] not in self.by_name]

    def compute(self, prefix: str) -> dict[str, float]:
        """Every rank must call."""
        own: dict[str, float] = {}
        for name, metric in self.by_name.items():
            own.update(_values(f"{prefix}/{name}", metric))
        return self.agree(own)

    def agree(self, own: dict[str, float]) -> dict[str, float]:
        """A rank may never have met an object. Those that have were all fed the same."""
        return {name: value for each in self._ranks.gather(own) for name, value in each.items()}

    def close(self) -> None:
        for metric in self.by_name.values():
            metric.reset()


class IntervalObjects:
    """Owns a copy of each object for training, so that an evaluation may reset the original, and saves its state."""

    def __init__(self, device: torch.device, ranks: Ranks) -> None:
        self._ranks = ranks
        self._objects = MetricObjects(device, ranks)
        self._fresh: dict[str, Attributes] = {}
        self._fed: list[str] = []  # in this interval, on any rank
        self._warned: set[str] = set()
        self._saved: dict[
            str, dict[str, Any]
        ] = {}  # a checkpoint's, until this rank's task returns the object

    def update(self, feeds: list[Feed]) -> None:
        """Every rank must call."""
        for name, original, _ in feeds:
            if name not in self._objects.by_name:
                metric = self._objects.adopt(name, copy.deepcopy(original))
                self._fresh[name] = _attributes(metric)
                if name in self._saved:
                    _set_attributes(metric, self._saved.pop(name)["attributes"])
        gathered = self._ranks.gather(self._objects.to_send([(feed.name, feed.arguments) for feed in feeds]))
        self._objects.update(gathered)
        self._fed = list(dict.fromkeys([*self._fed, *(name for each in gathered for name, _ in each)]))
        for name, _ in self._objects.waiting:
            if name in self._saved:
                self._saved[name]["values"] = {}

    def close_interval(self) -> dict[str, float]:
        """Every rank must call."""
        if not self._fed:
            return {}
        own: dict[str, float] = {}
        for name in self._fed:
            if name in self._objects.by_name:
                own.update(self._compute(name, warn=True))
                self._objects.by_name[name].reset()
            elif name in self._saved:
                own.update(self._saved.pop(name)["values"])
        self._fed = []
        self._objects.waiting = []
        return self._objects.agree(own)

    def _compute(self, name: str, *, warn: bool) -> dict[str, float]:
        try:
            return _values(f"train/{name}", self._objects.by_name[name])
        except InputError:
            raise
        except _TOO_FEW_SAMPLES as error:
            if warn and name not in self._warned:
                self._warned.add(name)
                log.warning(
                    f"train/{name} has no value for this interval: {error} A longer log.every may help."
                )
            return {}

    def state_dict(self) -> dict[str, Any]:
        """With the values so far, since the interval may end before a resumed task returns the object."""
        saved = dict(self._saved)
        for name, metric in self._objects.by_name.items():
            now = _attributes(metric)
            values = self._compute(name, warn=False) if name in self._fed else {}
            _set_attributes(metric, now)  # `compute` may have changed them
            fresh = self._fresh[name]
            # What has not changed is the object's settings, which a resume may set anew.
            changed = {
                part: {
                    key: value
                    for key, value in each.items()
                    if not is_same(value, fresh.get(part, {}).get(key))
                }
                for part, each in now.items()
            }
            saved[name] = {"attributes": changed, "values": values}
        return {"saved": saved, "fed": list(self._fed), "waiting": list(self._objects.waiting)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._objects.by_name = {}
        self._saved = dict(state.get("saved", {}))
        self._fed = list(state.get("fed", []))
        self._objects.waiting = list(state.get("waiting", []))


def _attributes(metric: Any) -> Attributes:
    """A copy of its plain data. The `state_dict` of a torchmetrics object is empty by default."""
    return {
        name: {
            key: copy.deepcopy(value)
            for key, value in getattr(part, "__dict__", {}).items()
            if key not in _OF_EVERY_MODULE and is_plain(value)
        }
        for name, part in _parts(metric).items()
    }


def _set_attributes(metric: Any, attributes: Attributes) -> None:
    for name, part in _parts(metric).items():
        for key, value in attributes.get(name, {}).items():
            vars(part)[key] = copy.deepcopy(value)


def is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        return is_plain(list(value.items()))
    if type(value) in _SEQUENCES:
        return all(map(is_plain, value))
    is_array = isinstance(value, torch.Tensor | np.ndarray | np.generic)
    return is_array or value is None or type(value) in (bool, int, float, str)


def is_same(one: Any, other: Any) -> bool:
    if type(one) is not type(other):
        return False
    if isinstance(one, dict):
        return is_same(list(one.items()), list(other.items()))
    if type(one) in _SEQUENCES:
        return len(one) == len(other) and all(map(is_same, one, other))
    if isinstance(one, torch.Tensor | np.ndarray):
        return one.shape == other.shape and one.dtype == other.dtype and bool((one == other).all())
    return bool(one == other)


def _parts(metric: Any) -> dict[str, Any]:
    """The object and those inside it, as in a MetricCollection."""
    return dict(metric.named_modules()) if isinstance(metric, nn.Module) else {"": metric}


def _values(name: str, metric: Any) -> dict[str, float]:
    """One number for each class, member or key of the result."""
    found = dict(islice(_scalars(name, metric.compute()), _MOST_VALUES + 1))
    if len(found) > _MOST_VALUES:
        raise InputError(
            f"The metric {name} has over {_MOST_VALUES:,} values, each of which would be a curve. {_CURE}"
        )
    return found


def _scalars(name: str, value: Any) -> Iterator[tuple[str, float]]:
    if isinstance(value, torch.Tensor):
        value = value.item() if value.numel() == 1 else value.tolist()
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _scalars(f"{name}/{key}", item)
    else:
        yield name, float(value)
