"""What follows from a batch that is not trained on: the next batch, a rollback, or a failure with advice."""

import logging
import shlex
from dataclasses import dataclass
from itertools import count
from typing import NoReturn

from onward.config.schema import Settings
from onward.data.batch import NON_FINITE, Batch, StepResult
from onward.errors import RunError
from onward.metrics.progress import Progress
from onward.run.checkpoints import Checkpoint
from onward.run.directory import Run
from onward.train.attempt import Attempt
from onward.train.coordinator import LoopState
from onward.train.recovery.policy import SPIKE, SpikePolicy
from onward.train.recovery.rewind import Rewind
from onward.train.saver import Saver
from onward.train.steps.train import TrainStep
from onward.train.steps.update import NonFiniteError

log = logging.getLogger(__name__)

_LOWER = 0.1  # of the rate, in the advice after a divergence


@dataclass(kw_only=True)
class BadBatchHandler:
    """Owns the loop's way round an update, and carries out what the spike policy decides."""

    state: LoopState
    progress: Progress
    step: TrainStep
    spikes: SpikePolicy
    rewind: Rewind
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
