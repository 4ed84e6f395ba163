"""What follows from a batch that is not trained on: the next batch, a rollback, or a failure with advice."""

import copy
import logging
import shlex
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import count, islice
from typing import Any, NoReturn

import numpy as np
import torch
from torch import nn

from onward.backend.stateful import Stateful
from onward.config.schema import Settings
from onward.data.batch import NON_FINITE, Batch, StepResult
from onward.errors import RunError
from onward.metrics.progress import Progress
from onward.run.checkpoints import Checkpoint
from onward.run.directory import Run
from onward.train.attempt import Attempt
from onward.train.coordinator import LoopState
from onward.train.hook_runner import HookRunner
from onward.train.recovery.policy import SPIKE, SpikePolicy
from onward.train.saver import Saver
from onward.train.steps.train import NonFiniteError, TrainStep

log = logging.getLogger(__name__)

_LOWER = 0.1  # of the rate, in the advice after a divergence
# What a batch can change without an update. The events stay, since they tell why the run failed.
_OWN = ("progress", "batching", "freezing", "loss_scale", "recorder", "logger", "loop", "spike_policy")
_OWN_IF_JUDGED = ("spike_window", "loss_level")  # a hook may spoil a gradient after the batch was judged
# A copy of more would slow the updates.
_MOST_VALUES = 1024
_MOST_ELEMENTS = 1 << 16


@dataclass(kw_only=True)
class BadBatchHandler:
    """Owns the loop's way round an update, and carries out what the spike policy decides."""

    state: LoopState
    progress: Progress
    step: TrainStep
    spikes: SpikePolicy
    rewind: "Rewind"
    saver: Saver
    attempt: Attempt

    def __post_init__(self) -> None:
        self._cap = self.attempt.settings.non_finite_retries

    def begin(self) -> None:
        """At the start of an attempt."""
        if self.spikes.begin(self.saver.checkpointer.saved_steps()):
            self.state.pending_actions.append("save")
        self._fail_if_out_of_rollbacks()

    def after_update(self) -> bool:
        """True if this step is to be saved, for a rollback to go back to."""
        self._end_streak()
        return self.spikes.rolls_back and self.spikes.wants_anchor()

    def drop(self, batch: Batch, result: StepResult) -> None:
        state = self.state
        state.batch = None
        fault = result.fault or ""
        counters = self.progress.state
        if fault != SPIKE:
            self.rewind.note_drop(self.step.cursor, self.attempt.journal_bytes())
        self.progress.skip(batch)
        if batch.last:
            state.pending_actions.append("epoch")
        scale_to_blame = self.step.backward.discard(result)
        self.spikes.note_drop(batch, fault, counts=not scale_to_blame)
        counters.dropped += fault != SPIKE
        if fault == SPIKE:
            self._end_streak()
        elif scale_to_blame:
            scale = self.step.backward.scale.value
            log.info(f"Dropped {batch.describe()} for {fault}. The fp16 loss scale is now {scale:g}.")
        else:
            state.drops += 1
            text = f"Dropped the batch for update {counters.step + 1} for {fault}: {batch.describe()}."
            log.warning(text, extra={"kept": fault != NON_FINITE})  # those are among the events
        past_cap = self._cap is not None and state.drops > self._cap
        if trouble := self.spikes.lasting_trouble(state.drops if past_cap and fault == NON_FINITE else 0):
            self._roll_back(trouble)
        elif past_cap:
            self._fail_for_drops(fault)

    def count_lost_turn(self) -> None:
        """After an update, whose later turns could only be skipped."""
        state = self.state
        state.lost_turns = state.lost_turns + 1 if self.step.update.lost_turn else 0
        if self._cap is not None and state.lost_turns > self._cap:
            raise NonFiniteError(
                f"{state.lost_turns} updates in a row lost a turn, and non_finite_retries is {self._cap}."
            )

    def give_up(self, error: NonFiniteError) -> NoReturn:
        """The weights are half-way through an update, so they are not saved."""
        self.saver.checkpointer.collect()
        raise RunError(f"{error} {self._advise()}") from None

    def may_save_pause(self) -> bool:
        """Not over a checkpoint of this step that a rollback may need, nor in a streak that cannot be taken back."""
        return not (self.saver.has_saved_this_step() and self.spikes.has_left_step()) and self._may_rewind()

    def _may_rewind(self) -> bool:
        return not any(self.attempt.ranks.gather(self.rewind.is_partial(self.attempt.journal_bytes())))

    def _end_streak(self) -> None:
        self.state.drops = 0
        self.rewind.end_streak()

    def _roll_back(self, trouble: str) -> None:
        if (step := self.saver.roll_back(self.spikes.choices_of_anchor)) is None:
            raise RunError(
                f"{trouble}, and every checkpoint from before that is damaged. Restore step "
                f"{self.spikes.anchors.sound} from a copy and resume, or start again in another run.dir."
            )
        self.spikes.note_rollback(trouble, step)
        self._end_streak()
        self._fail_if_out_of_rollbacks()

    def _fail_if_out_of_rollbacks(self) -> None:
        if not (limit := self.spikes.describe_limit()):
            return
        if self.spikes.anchor_is_untried():
            self.saver.fail(
                f"{limit} If it is the data, mend it and raise spikes.rollbacks. {self._advise()}"
            )
        self.saver.fail(f"{limit} {_after_last_rollback(self.attempt.run, self.attempt.settings)}")

    def _fail_for_drops(self, fault: str) -> NoReturn:
        """The run is saved from before those batches, so that it trains on them once they are mended."""
        cause = (
            f"{self.state.drops} batches in a row were dropped, the last for {fault}, "
            f"and non_finite_retries is {self._cap}."
        )
        self.saver.checkpointer.collect()
        whole = self._may_rewind()
        self.attempt.cut_journal(self.rewind.go_back())
        cure = "Mend the data or the task, then resume."
        runner = self.step.backward.runner
        if fault == NON_FINITE and (self.spikes.has_diverged() or not runner.weights_are_finite()):
            cure = f"Its weights are ruined. {self._advise()}"
        elif fault == NON_FINITE:
            cure = f"If the data is at fault, mend it and resume. If not, its weights are ruined. {self._advise()}"
        if not whole:
            raise RunError(f"{cause} A resume goes on from the last checkpoint. {cure}")
        self.saver.fail(f"{cause} Step {self.progress.state.step} is saved. {cure}")

    def _advise(self) -> str:
        """The last checkpoint whose weights gave a sound loss, and the command that goes on from it."""
        run = self.attempt.run
        sound_step = self.spikes.level.sound_step
        # The loss may have been sound in an update that then went wrong.
        last = -1 if sound_step is None else min(sound_step, self.progress.state.step - 1)
        sound = [each for each in run.checkpoints.all() if each.step <= last]
        if not sound:
            return (
                "No checkpoint is from before the trouble, so start again, "
                "with a lower lr or spikes.action=rollback."
            )
        self.saver.advised = [sound[-1].step]
        warmup = max(component.schedule.warmup() for component in self.saver.components)
        return _after_divergence(run, self.attempt.settings, sound[-1], warmup)


def _after_divergence(run: Run, settings: Settings, sound: Checkpoint, warmup: float) -> str:
    # The rate is known to be sound only as far as the warm-up had taken it.
    rates = _rates(settings, _LOWER * min(1, (sound.step + 1) / max(1, warmup)))
    if _is_script(run):
        return (
            f"Checkpoint {sound.path.name} is sound. Start again in another run.dir, with {', '.join(rates)} "
            f"and init.path={sound.path}."
        )
    fork = ["--fork", str(_free_folder(run)), "--checkpoint", str(sound.step)]
    command = shlex.join(["onward", "resume", str(run), *fork, *rates])
    return f"Checkpoint {sound.path.name} is sound. Go on from it at a lower rate: `{command}`"


def _after_last_rollback(run: Run, settings: Settings) -> str:
    overrides = [*_rates(settings, _LOWER), f"spikes.rollbacks={settings.spikes.rollbacks + 3}"]
    if _is_script(run):
        return f"Start again in another run.dir, with {overrides[0]} and init.path={run}."
    return f"Go on at a lower rate: `{shlex.join(['onward', 'resume', str(run), *overrides])}`"


def _rates(settings: Settings, factor: float) -> list[str]:
    own = {f"components.{name}.lr": each.lr for name, each in settings.components.items() if each.lr}
    return [f"{key}={rate * factor:.3g}" for key, rate in {"lr": settings.lr, **own}.items()]


def _is_script(run: Run) -> bool:
    return "model" not in run.config()


def _free_folder(run: Run) -> Run:
    """Beside the run, or beside its sweep, which would count it among its own."""
    path = run.path
    stem = f"{path.parent}_{path.name}" if run.read().sweep else str(path)
    folders = (Run(f"{stem}_lower{number if number > 1 else ''}") for number in count(1))
    return next(each for each in folders if not each.path.exists())


class Rewind:
    """Owns the state from before a streak of dropped batches, to which the run goes back if the streak makes it fail.

    What a batch changes before it is known to be bad is copied before every batch.
    """

    def __init__(self, hooks: HookRunner, *, enabled: bool) -> None:
        self.owners: Mapping[str, Stateful] = {}  # by their names in a checkpoint
        self._enabled = enabled
        stateful = hooks.stateful()
        early = hooks.listeners("before_step", "before_update")
        if "task" in stateful and not _has_only_tensors(stateful["task"]):
            early.add("task")
        if getattr(stateful.get("task"), "forgets_drops", False):
            early.discard("task")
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
