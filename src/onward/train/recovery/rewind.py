"""The state from before a streak of dropped batches, to which the run goes back if the streak makes it fail."""

import copy
from collections import deque
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import nn

from onward.backend.stateful import Stateful
from onward.train.hook_runner import HookRunner

# What a batch can change without an update. The events stay, since they tell why the run failed.
_OWN = ("progress", "batching", "freezing", "loss_scale", "recorder", "logger", "loop", "spike_policy")
_OWN_IF_JUDGED = ("spike_window", "loss_level")  # a hook may spoil a gradient after the batch was judged
# A copy of more would slow the updates.
_MOST_VALUES = 1024
_MOST_ELEMENTS = 1 << 16


class Rewind:
    """Owns the copies. What a batch changes before it is known to be bad is copied before every batch."""

    def __init__(self, hooks: HookRunner, *, enabled: bool) -> None:
        self.owners: Mapping[str, Stateful] = {}  # by their names in a checkpoint
        self._enabled = enabled
        stateful = hooks.stateful()
        early = hooks.listeners("before_step", "before_update")
        if "task" in stateful and not _has_only_tensors(stateful["task"]):
            early.add("task")
        late = hooks.listeners("before_epoch", "after_epoch", "on_log") - early
        self._early = [name for name in stateful if name in early and enabled]
        self._late = [name for name in stateful if name in late]
        self._judged = _OWN_IF_JUDGED if hooks.wanted("before_update") else ()
        self._too_large: list[str] = []
        self._before_batch: dict[str, Any] = {}
        self._before_streak: dict[str, Any] | None = None
        self._journal_bytes = 0

    def before_batch(self) -> None:
        if self._early and self._before_streak is None:
            self._before_batch = self._copies(self._early)

    def note_drop(self, cursor: Any, journal_bytes: int) -> None:
        """Before the drop is counted anywhere. `cursor` is the loader's state from before the batch."""
        if self._enabled and self._before_streak is None:
            own = {name: copy.deepcopy(self.owners[name].state_dict()) for name in (*_OWN, *self._judged)}
            self._before_streak = {**own, **self._copies(self._late), **self._before_batch, "loader": cursor}
            self._journal_bytes = journal_bytes

    def end_streak(self) -> None:
        self._before_streak = None

    def is_partial(self, journal_bytes: int) -> bool:
        """Whether a streak may have changed state of which there is no copy."""
        if self._before_streak is None:
            return False
        epoch = self.owners["progress"].state_dict()["state"]["epoch"]
        late = (
            epoch != self._before_streak["progress"]["state"]["epoch"] or journal_bytes != self._journal_bytes
        )
        return any(late or name in self._early for name in self._too_large)

    def go_back(self) -> int:
        """Returns the size that the journal had."""
        states = self._before_streak
        assert states is not None
        self.end_streak()
        for name, owner in self.owners.items():
            if name in states:
                owner.load_state_dict(states[name])
        return self._journal_bytes

    def _copies(self, names: list[str]) -> dict[str, Any]:
        copies = {}
        for name in names:
            if name in self._too_large:
                continue
            state = self.owners[name].state_dict()
            values = list(islice(_values(state), _MOST_VALUES + 1))
            tensors = [each for each in values if isinstance(each, torch.Tensor)]
            elements = sum(each.numel() for each in tensors)
            elements += sum(each.size for each in values if isinstance(each, np.ndarray))
            if len(values) > _MOST_VALUES or elements > _MOST_ELEMENTS:
                self._too_large.append(name)
            else:
                copies[name] = copy.deepcopy(state, {id(each): each.detach().clone() for each in tensors})
        return copies

    def state_dict(self) -> dict[str, Any]:
        return {
            "states": self._before_streak,
            "journal_bytes": self._journal_bytes,
            "too_large": self._too_large,
        }

    def state_layout(self) -> dict[str, Any]:
        return {"states": {name: self.owners[name].state_dict() for name in (*self._early, *self._late)}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._before_streak = state["states"]
        self._journal_bytes = state["journal_bytes"]
        self._too_large = state["too_large"]


def _has_only_tensors(task: Stateful) -> bool:
    """A dropped batch changes no parameter, and its buffers are put back at once."""
    if not isinstance(task, nn.Module) or type(task).state_dict is not nn.Module.state_dict:
        return False
    return not any(key.endswith("_extra_state") for key in task.state_dict())


def _values(state: Any) -> Iterator[Any]:
    yield state
    if isinstance(state, Mapping | list | tuple | set | frozenset | deque):
        for item in state.values() if isinstance(state, Mapping) else state:
            yield from _values(item)
