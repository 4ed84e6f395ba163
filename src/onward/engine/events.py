"""Calls the hooks, each with randomness of its own, so that none can disturb another or the training."""

import logging
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from onward.engine import seeds
from onward.engine.api import Hook
from onward.engine.devices import Device
from onward.engine.streams import is_stateful
from onward.errors import InputError, suggest

log = logging.getLogger(__name__)

_EVENTS = [name for name in vars(Hook) if not name.startswith("_")]


def name_hooks(hooks: Iterable[Any] | Mapping[str, Any]) -> dict[str, Any]:
    """Hooks by the names under which their state is saved: as given, or else by class."""
    if isinstance(hooks, Mapping):
        return dict(hooks)
    named, seen = {}, Counter[str]()
    for hook in hooks:
        kind = type(hook).__name__
        seen[kind] += 1
        named[kind if seen[kind] == 1 else f"{kind}_{seen[kind]}"] = hook
    return named


class Events:
    def __init__(self, trainer: Any, hooks: Mapping[str, Any], task: Any, seed: int, device: Device) -> None:
        self._trainer, self._seed, self._device = trainer, seed, device
        for name, hook in hooks.items():
            _check(name, hook)
        self.holders = {"task": task, **{f"hooks.{name}": hook for name, hook in hooks.items()}}
        for name, holder in self.holders.items():
            if hasattr(holder, "state_dict") != hasattr(holder, "load_state_dict"):
                raise InputError(f"{name} has only one of state_dict and load_state_dict. Give it both.")
        self._methods = {
            event: [
                (name, getattr(holder, event))
                for name, holder in self.holders.items()
                if isinstance(holder, Hook) or name != "task"
                if getattr(type(holder), event, None) not in (None, getattr(Hook, event))
                or event in _own(holder)
            ]
            for event in _EVENTS
        }
        suppliers = [name for name, holder in self.holders.items() if hasattr(holder, "eval_weights")]
        if len(suppliers) > 1:
            raise InputError(f"{' and '.join(suppliers)} both supply eval_weights. Keep one of them.")
        self.supplier = suppliers[0] if suppliers else None

    def wanted(self, event: str) -> bool:
        return bool(self._methods[event])

    def call(self, event: str, *arguments: Any, skip: Collection[str] = ()) -> None:
        for name, method in self._methods[event]:
            if name in skip:
                continue
            self._device.seed(seeds.derive(self._seed, name, event, position=self._trainer.state.step))
            method(self._trainer, *arguments)

    def stateful(self) -> dict[str, Any]:
        return {name: holder for name, holder in self.holders.items() if is_stateful(holder)}

    def eval_weights(self) -> Mapping[str, Any]:
        return (self.holders[self.supplier].eval_weights() if self.supplier else None) or {}


def _own(holder: Any) -> Mapping[str, Any]:
    return getattr(holder, "__dict__", {})


def _check(name: str, hook: Any) -> None:
    if isinstance(hook, type):
        raise InputError(f"The hook {hook.__name__} is a class. Pass an instance: {hook.__name__}().")
    if not isinstance(hook, Hook) and not any(hasattr(hook, event) for event in [*_EVENTS, "state_dict"]):
        raise InputError(
            f"hooks.{name} is a {type(hook).__name__}, which has no hook methods. Subclass onward.Hook."
        )
    for method in dir(type(hook)):
        if method.startswith(("before_", "after_", "on_train_", "on_validation_")) and method not in _EVENTS:
            log.warning(
                f"hooks.{name}.{method} is not an event, so Onward never calls it. {suggest(method, _EVENTS)}"
            )
