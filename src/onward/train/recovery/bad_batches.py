"""What follows from a batch that is not trained on: the next batch, a rollback, or the run's failure."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from onward.checkpoint.checkpointer import Checkpointer
from onward.config.schema import Settings
from onward.data.batch import NON_FINITE, Batch, StepResult
from onward.errors import RunError
from onward.metrics.best import BestScores
from onward.metrics.progress import Progress
from onward.optim.components import Components
from onward.parallel.ranks import Ranks
from onward.train.attempt import Attempt
from onward.train.loop_state import LoopState
from onward.train.recovery import advice
from onward.train.recovery.policy import SPIKE, SpikePolicy
from onward.train.recovery.rewind import Rewind
from onward.train.steps.train import NonFiniteError, TrainStep

log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class BadBatchHandler:
    """The loop's way round an update. It saves through the loop, so that hooks hear of it."""

    state: LoopState
    progress: Progress
    rewind: Rewind
    train_step: TrainStep
    components: Components
    spikes: SpikePolicy
    attempt: Attempt
    settings: Settings
    ranks: Ranks
    checkpointer: Checkpointer
    best: BestScores
    fail: Callable[[str], None]
    advised: list[int] = field(default_factory=list)  # the step that the failure's own save must not prune

    def drop(self, batch: Batch, result: StepResult, cursor: Any) -> None:
        """`cursor` is the loader's state from before the batch."""
        state = self.state
        state.batch = None
        fault = result.fault or ""
        counters = self.progress.state
        if fault != SPIKE:
            self.rewind.note_drop(cursor, self.attempt.journal_bytes())
        self.progress.skip(batch)
        if batch.last:
            state.pending_actions.append("epoch")
        scale_to_blame = self.train_step.discard(result)
        self.spikes.note_drop(batch, fault, counts=not scale_to_blame)
        counters.dropped += fault != SPIKE
        if fault == SPIKE:
            self.end_streak()
        elif scale_to_blame:
            scale = self.train_step.scale.value
            log.info(f"Dropped {batch.describe()} for {fault}. The fp16 loss scale is now {scale:g}.")
        else:
            state.drops += 1
            text = f"Dropped the batch for update {counters.step + 1} for {fault}: {batch.describe()}."
            log.warning(text, extra={"kept": fault != NON_FINITE})  # those are among the events
        cap = self.settings.non_finite_retries
        past_cap = cap is not None and state.drops > cap
        if trouble := self.spikes.lasting_trouble(state.drops if past_cap and fault == NON_FINITE else 0):
            self._roll_back(trouble)
        elif past_cap:
            self._fail_for_drops(fault)

    def end_streak(self) -> None:
        self.state.drops = 0
        self.rewind.end_streak()

    def count_lost_turn(self) -> None:
        """After an update, whose later turns could only be skipped."""
        state = self.state
        state.lost_turns = state.lost_turns + 1 if self.train_step.lost_turn else 0
        cap = self.settings.non_finite_retries
        if cap is not None and state.lost_turns > cap:
            raise NonFiniteError(
                f"{state.lost_turns} updates in a row lost a turn, and non_finite_retries is {cap}."
            )

    def _roll_back(self, trouble: str) -> None:
        self.checkpointer.collect()
        step = self.checkpointer.roll_back(self.spikes.choices_of_anchor(self.checkpointer.saved_steps()))
        if step is None:
            raise RunError(
                f"{trouble}, and every checkpoint from before that is damaged. Restore step "
                f"{self.spikes.anchors.sound} from a copy and resume, or start again in another run.dir."
            )
        self.best.note_rollback(self.progress.state.step)
        for component in self.components if step == 0 else ():
            component.begin()
        self.spikes.note_rollback(trouble, step)
        self.end_streak()
        self.fail_if_out_of_rollbacks()

    def fail_if_out_of_rollbacks(self) -> None:
        if limit := self.spikes.describe_limit():
            if self.spikes.anchor_is_untried():
                self.fail(f"{limit} If it is the data, mend it and raise spikes.rollbacks. {self.advise()}")
            self.fail(f"{limit} {advice.after_last_rollback(self.attempt.run, self.settings)}")

    def _fail_for_drops(self, fault: str) -> None:
        """The run is saved from before those batches, so that it trains on them once they are mended."""
        drops = self.state.drops
        self.checkpointer.collect()
        whole = self.may_save()
        self.attempt.cut_journal(self.rewind.go_back())
        cure = "Mend the data or the task, then resume."
        if fault == NON_FINITE and (self.spikes.has_diverged() or not self.train_step.weights_are_finite()):
            cure = f"Its weights are ruined. {self.advise()}"
        elif fault == NON_FINITE:
            cure = f"If the data is at fault, mend it and resume. If not, its weights are ruined. {self.advise()}"
        cap = self.settings.non_finite_retries
        cause = (
            f"{drops} batches in a row were dropped, the last for {fault}, and non_finite_retries is {cap}."
        )
        if not whole:
            raise RunError(f"{cause} A resume goes on from the last checkpoint. {cure}")
        self.fail(f"{cause} Step {self.progress.state.step} is saved. {cure}")

    def may_save(self) -> bool:
        """Not in a streak that cannot be taken back from all of the state. The last checkpoint is from before it."""
        return not any(self.ranks.gather(self.rewind.is_partial(self.attempt.journal_bytes())))

    def advise(self) -> str:
        warmup = max(component.schedule.warmup() for component in self.components)
        sound_step = self.spikes.level.sound_step
        if sound_step is not None:  # the loss may have been sound in an update that then went wrong
            sound_step = min(sound_step, self.progress.state.step - 1)
        sound = advice.last_sound(self.attempt.run, sound_step)
        self.advised = [sound.step] if sound else []
        return advice.after_divergence(self.attempt.run, self.settings, sound, warmup)
