"""When the run is saved, and what each checkpoint is kept for."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

from onward.checkpoint.checkpointer import Checkpointer
from onward.checkpoint.writer import Saved
from onward.config.schema import CheckpointSettings
from onward.errors import InputError, RunError
from onward.metrics.best import BestScores
from onward.metrics.logger import MetricLogger
from onward.metrics.progress import Progress
from onward.optim.components import Components
from onward.train.hook_runner import HookRunner

log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class Saver:
    """Owns the loop's use of the checkpointer: a save's score and reasons, and telling the hooks of it."""

    checkpointer: Checkpointer
    settings: CheckpointSettings
    progress: Progress
    best: BestScores
    components: Components
    hooks: HookRunner
    logger: MetricLogger
    anchors: Callable[[], list[int]]  # the steps that a rollback may need
    check_replicas: Callable[[], None]  # that another rank count could resume from rank 0's state

    def __post_init__(self) -> None:
        self.advised: list[int] = []  # the step that a failure's message names, which its save must not prune
        self._intervals = [each for each in (*self.settings.every, self.settings.keep_every) if each]
        self.checkpointer.on_saved = self._announce

    def is_due(self) -> bool:
        return any(map(self.progress.due, self._intervals))

    def after_first_update(self) -> None:
        """It has made the optimizers' state, and its forward pass may have made parameters."""
        self.checkpointer.prepare()
        self.check_replicas()
        if self.components.lacks_a_trainable_parameter():
            raise InputError(self.components.describe_unregistered_parameters())

    def save(self, *, wait: bool = False, announce: bool = True) -> None:
        self.checkpointer.collect()
        self.check_replicas()
        self.hooks.recorder.flush()
        if unregistered := self.components.describe_unregistered_parameters():
            log.warning(unregistered, extra={"kept": True})
        step = self.progress.state.step
        self.checkpointer.save(
            step,
            score=None if self.best.outdated else self.best.at(step),
            era=self.best.era,
            keep=self.progress.due(self.settings.keep_every),
            spared=[*self.anchors(), *self.advised],
            awaited=wait,
        )
        if unregistered and self.components.lacks_a_trainable_parameter():
            self.checkpointer.collect()
            raise RunError(f"{unregistered} Step {step} is saved, for init.path.")
        if wait:
            self.checkpointer.collect(announce=announce)

    def has_saved_this_step(self) -> bool:
        return self.checkpointer.saved_step == self.progress.state.step

    def fail(self, message: str) -> NoReturn:
        """End the run on every rank, with its state saved."""
        self.save(wait=True)
        raise RunError(message)

    def roll_back(self, choose: Callable[[list[int]], list[int]]) -> int | None:
        """To the first sound one of the steps that `choose` picks from those saved. None if there is none."""
        self.checkpointer.collect()
        step = self.checkpointer.roll_back(choose(self.checkpointer.saved_steps()))
        if step is not None:
            self.best.note_rollback(self.progress.state.step)
        for component in self.components if step == 0 else ():
            component.begin()
        return step

    def _announce(self, saved: Saved) -> None:
        self.logger.timings.update({"speed/save_time": saved.seconds, "speed/save_wait": saved.blocked})
        self.hooks.call_and_record("after_save", saved.path)
