"""What `spikes.action` does about a spike, and about trouble that lasts."""

import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from onward.config.schema import SpikeSettings
from onward.data.batch import NON_FINITE, Batch, StepResult
from onward.metrics.progress import State
from onward.optim.components import Components
from onward.run.events import EventLog
from onward.train.recovery.spikes import LASTING, LossLevel, SpikeDetector

log = logging.getLogger(__name__)

SPIKE = "a spike"
_MOST_WARNINGS = 5
_RUINED = 10  # times the best `val/loss`, or 1 if that is more, by which the last exceeds it


class Anchors:
    """Owns the steps of two checkpoints: the anchor, and a newer one on trial. They follow from update counts alone."""

    def __init__(self, window: int) -> None:
        self._every = max(LASTING, window // 2)
        self.sound: int | None = None
        self._on_trial: int | None = None

    def steps(self) -> list[int]:
        return [step for step in (self.sound, self._on_trial) if step is not None]

    def start_at(self, step: int | None) -> None:
        self.sound = step
        self._on_trial = None

    def keep_only(self, saved: list[int]) -> None:
        """A fork, or a resume that passed over a damaged checkpoint, may lack them."""
        self.sound = self.sound if self.sound in saved else None
        self._on_trial = self._on_trial if self._on_trial in saved else None

    def follow(self, step: int, is_sound: Callable[[], bool]) -> bool:
        """After each update: end a trial that has lasted. True if this step is to be saved, as the next on trial."""
        if self._on_trial is not None and step >= self._on_trial + LASTING:
            self.start_at(self._on_trial if is_sound() else self.sound)
        if step % self._every == 0:
            self._on_trial = step
        return step % self._every == 0

    def state_dict(self) -> dict[str, Any]:
        return {"sound": self.sound, "on_trial": self._on_trial}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.sound = state["sound"]
        self._on_trial = state["on_trial"]


@dataclass
class _Account:
    """What a rollback leaves as it is."""

    skipped: int = 0
    rollbacks: int = 0
    excused: int = 0  # rollbacks that showed the data to be the cause
    warnings: int = 0
    streak: int = 0  # batches in a row that were spikes or not finite
    rate_factor: float = 1.0
    factor_before: float = 1.0  # the last rollback
    rolled_back_at: int | None = None
    dropped_at: int | None = None
    past_limit: str | None = None  # the trouble for which no rollback was left


@dataclass
class SpikePolicy:
    """Owns the counts of skipped batches and rollbacks, and decides on each. All ranks decide alike."""

    settings: SpikeSettings
    counters: State
    components: Components
    events: EventLog
    loss_should_fall: bool  # false for parts that train against each other
    noisy_loss: bool = False  # as a policy gradient's is, whose rare large values are what it learns from

    def __post_init__(self) -> None:
        settings = self.settings
        self.rolls_back = settings.action == "rollback"
        self.detector = SpikeDetector(settings.window, settings.sigma)
        self.level = LossLevel()
        self.anchors = Anchors(settings.window)
        self._account = _Account()
        self._reason = ""  # of the batch in hand
        self.replay: str | None = None  # the command that does an update again, less its step

    def begin(self, saved_steps: list[int]) -> bool:
        """At the start of an attempt. True if this step is to be saved, as the anchor."""
        account = self._account
        if not self.rolls_back or account.rollbacks - account.excused < self.settings.rollbacks:
            account.past_limit = None
        self.anchors.keep_only([*saved_steps, self.counters.step] if self.rolls_back else [])
        if not self.rolls_back or self.anchors.sound is not None:
            return False
        self.anchors.start_at(self.counters.step)
        return True

    def judge(self, batch: Batch, result: StepResult) -> StepResult:
        """`result`, with a fault if the batch is not to be trained on."""
        total, count = result.sums["loss"]
        loss = total / count
        if not math.isfinite(loss):  # though its gradient is
            return result
        if self.noisy_loss and self.settings.action == "warn":
            return result
        account = self._account
        reason = self.detector.judge(loss, result.grad_norm)
        account.streak = account.streak + 1 if reason else 0
        if account.rolled_back_at == self.counters.step and self._data_is_the_cause(loss, reason):
            self._accept_new_loss_level()
            reason = None
        if self.detector.spikes_persist() and not (self.rolls_back and reason):
            self.detector.accept()
        self.level.add(loss, self.counters.step)
        if reason and self.settings.action == "warn":
            self._report("spike", f"Update {self.counters.step + 1} is a spike, with {reason}", batch)
            return result
        if not reason and self._stays_high():
            reason = f"a loss of {loss:.4g}, which has stayed far above its level"
        self._reason = reason or ""
        return result._replace(fault=SPIKE) if reason else result

    def _data_is_the_cause(self, loss: float, reason: str | None) -> bool:
        """The weights are the anchor's, and so are known to be sound."""
        return self._account.streak >= LASTING if reason else self.level.is_far_above(loss)

    def _accept_new_loss_level(self) -> None:
        account = self._account
        account.excused += 1
        account.streak = 0
        self._set_rate_factor(account.factor_before)
        self.detector.accept()
        self.level.start_over()
        text = (
            "The anchor's weights do no better, so the data has changed. Training goes on at the new level."
        )
        self.events.add(self.counters.step, "level", text)
        log.warning(text)

    def _stays_high(self) -> bool:
        return self.rolls_back and self.loss_should_fall and self.level.above >= LASTING

    def note_drop(self, batch: Batch, fault: str, *, counts: bool) -> None:
        """`counts` is false where fp16's scale is to blame."""
        account = self._account
        step = self.counters.step
        account.dropped_at = step
        if fault == SPIKE:
            account.skipped += 1
            self._report("skip", f"Skipped the batch for update {step + 1} for {self._reason}", batch)
        elif fault == NON_FINITE and counts:
            account.streak += 1
            self.events.add(
                step, "drop", f"Dropped the batch for update {step + 1} for {fault}: {batch.describe()}."
            )

    def _report(self, kind: str, text: str, batch: Batch) -> None:
        account = self._account
        text = f"{text}: {batch.describe()}."
        self.events.add(self.counters.step, kind, text)
        if account.streak == 1 and account.warnings < _MOST_WARNINGS:
            account.warnings += 1
            last = account.warnings == _MOST_WARNINGS
            text += f" To see why: `{self.replay} {self.counters.step + 1}`." if self.replay else ""
            log.warning(text + " Further spikes are only listed by `onward status RUN`." * last)

    def lasting_trouble(self, drops_past_cap: int) -> str | None:
        """After a drop, why the run must go back."""
        if not self.rolls_back:
            return None
        if drops_past_cap:
            return f"{drops_past_cap} batches in a row had {NON_FINITE}"
        if self._account.streak >= LASTING:
            return f"{self._account.streak} batches in a row were spikes or not finite"
        return f"The loss stayed at {self.level.describe_excess()}" if self._stays_high() else None

    def choices_of_anchor(self, saved_steps: list[int]) -> list[int]:
        """The anchor. In case it is damaged, then the later steps at which the loss was sound, and the earlier."""
        anchor = self.anchors.sound
        assert anchor is not None
        sound_step = min(self.level.sound_step or 0, self.counters.step - 1)
        later = [step for step in saved_steps if anchor < step <= sound_step]
        return [anchor, *later, *(step for step in reversed(saved_steps) if step < anchor)]

    def note_rollback(self, trouble: str, anchor: int) -> None:
        """A run goes back past the limit too, so that it fails with sound weights."""
        account = self._account
        self.anchors.start_at(anchor)
        self.detector.forget_spikes()
        account.streak = 0
        account.rolled_back_at = self.counters.step
        account.factor_before = account.rate_factor
        if account.rollbacks - account.excused >= self.settings.rollbacks:
            account.past_limit = trouble
            self.events.add(self.counters.step, "limit", self.describe_limit() or "")
            return
        account.rollbacks += 1
        self._set_rate_factor(account.rate_factor * self.settings.lr_factor)
        rate = f", at {account.rate_factor:.3g} of the scheduled rate" * (account.rate_factor != 1)
        text = f"{trouble}. Rolled back to the weights of step {anchor}{rate}."
        self.events.add(self.counters.step, "rollback", text)
        log.warning(f"At step {self.counters.step}: {text}")

    def _set_rate_factor(self, factor: float) -> None:
        self._account.rate_factor = factor
        for component in self.components:
            component.rate_factor = factor

    def wants_anchor(self) -> bool:
        """After each update of a run that rolls back. True if this step is to be saved, as a future anchor."""
        return self.anchors.follow(
            self.counters.step, lambda: not self.loss_should_fall or self.level.is_held()
        )

    def just_rolled_back(self) -> bool:
        return self._account.rolled_back_at == self.counters.step

    def has_left_step(self) -> bool:
        """Whether a save now could replace this step's anchor, or best checkpoint, with other state."""
        return self.rolls_back and self._account.dropped_at == self.counters.step

    def describe_limit(self) -> str | None:
        if self._account.past_limit is None:
            return None
        step = self.counters.step
        saved = f"Step {step} is saved with the sound weights of step {self.anchors.sound}."
        if self.anchor_is_untried():
            saved = f"No update has succeeded from the anchor, step {step}, so the data or its weights are at fault."
        return (
            f"{self._account.past_limit}, and spikes.rollbacks={self.settings.rollbacks} is used up. {saved}"
        )

    def anchor_is_untried(self) -> bool:
        """The step that a run or a resume starts from becomes the anchor without a trial."""
        return self.anchors.sound == self.counters.step

    def has_diverged(self) -> bool:
        """Whether the loss before the drops was already far too high."""
        return self.loss_should_fall and (self.level.has_exploded() or bool(self.level.describe_excess()))

    def describe_ending(self) -> str | None:
        """If the run has ended far above its own best or first loss."""
        excess = self.level.describe_excess() if self.loss_should_fall else None
        cure = "lower lr" if self.rolls_back else "lower lr, or set spikes.action=rollback"
        return excess and f"The loss ended at {excess}. If the run diverged, {cure}."

    def describe_last_loss(self, loss: float | None, best: Mapping[str, Any] | None) -> str | None:
        """If `val/loss` has ended beyond what noise or overfitting would explain."""
        if loss is None:
            return None
        text = f"val/loss ended at {loss:.5g}"
        if not math.isfinite(loss):
            return f"{text}, so the last weights may be ruined."
        if not (self.loss_should_fall and best and (best["metric"], best["mode"]) == ("val/loss", "min")):
            return None
        if loss <= best["value"] + _RUINED * max(abs(best["value"]), 1.0):
            return None
        return f"{text}, far above the {best['value']:.4g} that it had at step {best['step']}."

    def counts(self) -> dict[str, float]:
        both = {"train/skipped_batches": self._account.skipped, "train/rollbacks": self._account.rollbacks}
        return {name: float(count) for name, count in both.items() if count}

    def state_dict(self) -> dict[str, Any]:
        return asdict(self._account)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._account = _Account(**state)
        self._set_rate_factor(self._account.rate_factor)
