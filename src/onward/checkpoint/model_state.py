"""The state of the model and the task, and the loading of any weights into a model."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from onward.backend.stateful import Stateful
from onward.backend.tensors import map_tensors, plain_key
from onward.checkpoint import checksum
from onward.errors import InputError, abridge
from onward.model import precision, structure
from onward.model.buffers import Buffers
from onward.parallel.mesh import assign, is_shard, local


class ModelState:
    """Owns the weights, which all ranks share, and the buffers, which are each rank's own."""

    def __init__(self, model: nn.Module, buffers: Buffers, device: torch.device, *, rebuilt: bool) -> None:
        """`rebuilt`: the model's settings are not the checkpoint's, so non-persistent buffers follow the new ones."""
        self._model = model
        self._buffers = buffers
        self._device = device
        self._rebuilt = rebuilt
        self.changed_precision = False

    def state_dict(self) -> dict[str, Any]:
        return {
            "weights": structure.weights(self._model),
            "dtypes": structure.dtypes(self._model),
            "ties": structure.ties(self._model),
            "buffers": self._buffers.tensors(),
            "attributes": self._buffers.attributes(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        weights = state["weights"]
        precision.widen(  # those that a hook had unfrozen
            each
            for name, each in self._model.named_parameters()
            if state["dtypes"].get(plain_key(name)) == torch.float32 and not (self._rebuilt or is_shard(each))
        )
        self.changed_precision = bool(structure.changed_dtypes(self._model, state["dtypes"]))
        buffers = {
            key: value for key, value in state["buffers"].items() if key in weights or not self._rebuilt
        }
        buffers = self.placed(buffers)
        # Before the weights, since some have grown or are new; and again after, to put this rank's over rank 0's.
        self._buffers.load(buffers, weights, cast=self.changed_precision)
        report = load_weights(self._model, weights)
        missing = [key for key in report.missing if key not in self._buffers.added]  # by a new hook
        if problems := report._replace(missing=missing).problems():
            raise InputError(
                f"The checkpoint does not fit the model ({problems}). Use the model that was trained."
            )
        self._buffers.load(buffers, weights, cast=self.changed_precision)
        if not self._rebuilt:
            self._buffers.load_attributes(self.placed(state.get("attributes", {})))

    def placed(self, values: Any) -> Any:
        return map_tensors(values, lambda tensor: tensor.to(self._device))


class TaskState:
    """Owns the task's own state and, if it is a module, the buffers that its `state_dict` leaves out."""

    def __init__(self, task: Stateful, buffers: Buffers, model: ModelState, *, rebuilt: bool) -> None:
        self._task = task
        self._buffers = buffers
        self._model = model
        self._rebuilt = rebuilt
        self.replicated = getattr(task, "replicated", False) is True  # all ranks have the same state

    def state_dict(self) -> dict[str, Any]:
        return {
            "own": self._task.state_dict(),
            "buffers": self._buffers.tensors(),
            "attributes": self._buffers.attributes(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if isinstance(self._task, nn.Module) and not self._rebuilt:
            buffers = self._model.placed(state.get("buffers", {}))
            persistent = state["own"] if isinstance(state["own"], Mapping) else ()
            self._buffers.load(buffers, persistent, cast=self._model.changed_precision)
            self._buffers.load_attributes(self._model.placed(state.get("attributes", {})))
        self._task.load_state_dict(state["own"])


def checksums(model: nn.Module, buffers: Buffers) -> list[Any]:
    """Of this rank's part of a model's state."""
    groups = [structure.weights(model), buffers.tensors(), *buffers.attributes().values()]
    return [{key: _checksum(value) for key, value in group.items()} for group in groups]


def _checksum(value: Any) -> object:
    """What cannot be summed gets a checksum that equals no other."""
    if isinstance(value, int | float | None):
        return value
    tensor = local(value) if isinstance(value, torch.Tensor) else None
    if type(tensor) is not torch.Tensor or tensor.layout is not torch.strided or tensor.is_quantized:
        return object()
    return checksum.checksums([tensor])


def check_filled(model: nn.Module) -> None:
    """For a model that was built on the meta device."""
    tensors = [*model.named_parameters(), *model.named_buffers()]
    if empty := [name for name, tensor in tensors if local(tensor).isnan().any()]:
        raise InputError(
            f"The model was built on the meta device, and nothing filled {abridge(empty)}. "
            "Give their modules a reset_parameters method, or set init.path."
        )


class Report(NamedTuple):
    """The keys that were loaded, and those that could not be."""

    loaded: list[str]
    missing: list[str]
    unexpected: list[str]
    reshaped: list[str]

    def problems(self) -> str:
        lists = {"missing": self.missing, "unexpected": self.unexpected, "of another shape": self.reshaped}
        return "; ".join(f"{kind}: {abridge(keys, 20)}" for kind, keys in lists.items() if keys)


def load_weights(model: nn.Module, weights: Mapping[str, Any]) -> Report:
    """Load whatever fits, one tensor at a time, and say what did not."""
    live = structure.weights(model)
    report = Report([], [], [], [])
    real_names = {plain_key(name): name for name in model.state_dict(keep_vars=True)}
    in_place = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    for key in weights:
        name = plain_key(key)
        name = name if name in live else re.sub(r"^(module\.)+", "", name)
        if name not in live:
            report.unexpected.append(key)
            continue
        target = live[name]
        value = weights[key]
        if id(target) not in in_place:  # extra state, or a value that the module computes
            model.load_state_dict({real_names[name]: value}, strict=False)
        elif misfit := _misfit(value := _from_pairs(value, target), target):
            report.reshaped.append(f"{name} ({misfit})")
            live[name] = None
            continue
        else:
            assign(target, value)
        report.loaded.append(name)
    # A tied weight needs to be there under only one of its names.
    filled = {id(live[name]) for name in report.loaded} | {id(None)}
    report.missing.extend(name for name, tensor in live.items() if id(tensor) not in filled)
    return report


def _from_pairs(value: Any, target: torch.Tensor) -> Any:
    """A weights file may hold a complex number as its two parts, in a last dimension."""
    paired = target.is_complex() and getattr(value, "shape", None) == (*target.shape, 2)
    return torch.view_as_complex(value.double().contiguous()) if paired and not value.is_complex() else value


def _misfit(value: Any, target: torch.Tensor) -> str | None:
    if not isinstance(value, torch.Tensor) or value.shape != target.shape:
        return f"{list(getattr(value, 'shape', ()))}, not {list(target.shape)}"
    return "complex, not real" if value.is_complex() and not target.is_complex() else None
