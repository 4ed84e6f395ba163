"""Calls the hooks, each with randomness of its own, so that none can disturb another or the training."""

import logging
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from difflib import get_close_matches
from functools import partial
from typing import Any

from onward.backend import seeds
from onward.backend.device import Device
from onward.backend.stateful import Stateful, is_stateful
from onward.backend.tensors import plain_key
from onward.errors import InputError, suggest
from onward.metrics.recorder import Recorder

log = logging.getLogger(__name__)


def name_hooks(hooks: Iterable[Any] | Mapping[str, Any]) -> dict[str, Any]:
    """Hooks by the names under which their state is saved: as given, or else by class."""
    if isinstance(hooks, Mapping):
        return dict(hooks)
    named = {}
    seen = Counter[str]()
    for hook in hooks:
        kind = type(hook).__name__
        seen[kind] += 1
        named[kind if seen[kind] == 1 else f"{kind}_{seen[kind]}"] = hook
    return named


def is_self_contained(hook: object) -> bool:
    """Whether its own class makes the promise that `Hook` describes, so that the loop need take no care for it."""
    return vars(type(hook)).get("self_contained") is True


class HookRunner:
    """Owns the hooks and the task, by the names under which their state is saved, and calls their events."""

    def __init__(self, trainer: Any, base: type, device: Device, recorder: Recorder) -> None:
        """`base` is the class `Hook`, whose methods name the events. `trainer` is what each call is given."""
        self._trainer = trainer
        self.named = hooks = trainer.hooks
        task = trainer.task
        self.recorder = recorder
        self._seed = trainer.settings.seed
        self._device = device
        events = [name for name in vars(base) if not name.startswith("_")]
        for name, hook in hooks.items():
            _check(name, hook, base, events)
        self.hooks_and_task = {"task": task, **{f"hooks.{name}": hook for name, hook in hooks.items()}}
        self._methods: dict[str, dict[str, Any]] = {event: {} for event in events}
        for name, hook in self.hooks_and_task.items():
            if hasattr(hook, "state_dict") != hasattr(hook, "load_state_dict"):
                raise InputError(f"{name} has only one of state_dict and load_state_dict. Give it both.")
            for event in events if name != "task" or isinstance(task, base) else ():
                method = getattr(hook, event, None)
                if getattr(method, "__func__", method) not in (None, getattr(base, event)):
                    self._methods[event][name] = method
        averaging = [name for name, hook in self.hooks_and_task.items() if hasattr(hook, "eval_weights")]
        if len(averaging) > 1:
            raise InputError(f"{' and '.join(averaging)} both supply eval_weights. Keep one of them.")
        self.eval_weights_hook = averaging[0] if averaging else None
        self._unprepared = set(self._methods["before_fit"])
        if self.wanted("on_log"):
            recorder.on_record = partial(self.call, "on_log")

    def wanted(self, event: str) -> bool:
        return bool(self._methods[event])

    def listeners(self, *events: str) -> set[str]:
        return {name for event in events for name in self._methods[event]}

    def users_events(self) -> set[str]:
        """The events at which a hook runs that is not self-contained."""
        users = {name for name, hook in self.hooks_and_task.items() if not is_self_contained(hook)}
        return {event for event, methods in self._methods.items() if users & methods.keys()}

    def call(self, event: str, *arguments: Any, skip: Collection[str] = ()) -> None:
        for name, method in self._methods[event].items():
            if name in skip:
                continue
            if self._unprepared and event == "before_fit":
                self._unprepared.discard(name)
            self._device.seed(seeds.derive(self._seed, name, event, position=self._trainer.state.step))
            method(self._trainer, *arguments)

    def call_and_record(self, event: str, *arguments: Any) -> None:
        """As `call`, and all that has been logged goes into the journal."""
        self.call(event, *arguments)
        self.recorder.flush(promised=event not in ("after_save", "on_pause"))

    def stateful(self) -> dict[str, Stateful]:
        return {name: hook for name, hook in self.hooks_and_task.items() if is_stateful(hook)}

    def eval_weights(self) -> dict[str, Any]:
        """The weights to evaluate with, under the model's plain keys. A hook has none until its `before_fit`."""
        name = self.eval_weights_hook
        given = self.hooks_and_task[name].eval_weights() if name and name not in self._unprepared else None
        return {plain_key(key): value for key, value in (given or {}).items()}


def _check(name: str, hook: Any, base: type, events: list[str]) -> None:
    if isinstance(hook, type):
        raise InputError(f"The hook {hook.__name__} is a class. Pass an instance: {hook.__name__}().")
    if not any(hasattr(hook, event) for event in [*events, "state_dict"]):
        raise InputError(
            f"hooks.{name} is a {type(hook).__name__}, which has no hook methods. Subclass onward.Hook."
        )
    codes = [getattr(each, "__code__", None) for kind in type(hook).__mro__ for each in vars(kind).values()]
    helpers = {word for code in codes if code for word in code.co_names}
    own = [getattr(type(hook), event, None) not in (None, getattr(base, event)) for event in events]
    for method in dir(type(hook)):
        like_an_event = method.startswith(("before_", "after_", "on_")) and callable(
            getattr(type(hook), method)
        )
        if not like_an_event or method in events or method in helpers:
            continue
        text = f"hooks.{name}.{method} is not an event, so Onward never calls it. {suggest(method, events)}"
        if not method.startswith("on_") or get_close_matches(method, events, cutoff=0.85) or not any(own):
            raise InputError(text)
        log.warning(text, extra={"kept": True})  # it may serve another library too
