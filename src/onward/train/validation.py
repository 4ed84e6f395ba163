"""The evaluations of a run in training, and what follows from their scores."""

import time
from dataclasses import dataclass

from onward.errors import suggest
from onward.metrics.best import BestScores
from onward.metrics.console import Console
from onward.metrics.progress import Progress
from onward.optim.components import Components
from onward.train.attempt import Attempt
from onward.train.hook_runner import HookRunner
from onward.train.saver import Saver
from onward.train.steps.evaluate import EvalStep
from onward.train.steps.sanity_check import SanityCheck


@dataclass(kw_only=True)
class Validator:
    """Owns when the run is evaluated, and hands the scores to the journal, the hooks and the schedules."""

    step: EvalStep
    sanity_check: SanityCheck | None
    progress: Progress
    best: BestScores
    components: Components
    hooks: HookRunner
    console: Console
    saver: Saver
    attempt: Attempt

    def __post_init__(self) -> None:
        self._metric = self.attempt.settings.eval.metric
        self._every = self.attempt.settings.eval.every if self.step.splits else None

    def is_due(self) -> bool:
        return self._every is not None and self.progress.due(self._every)

    def is_behind(self) -> bool:
        """Whether there is a validation set, on which this step has no score."""
        return bool(self.step.splits) and self.best.evaluated_step != self.progress.state.step

    def try_early(self) -> None:
        if self.sanity_check is not None:
            with self.attempt.stopwatch.setting_aside("evaluating"):
                self.sanity_check.run()

    def evaluate(self) -> dict[str, float] | None:
        """As `score`, but the first evaluation, which runs untried code, follows a save where it must."""
        # A rank cannot save alone after a failure, nor can any after a hook has stopped half-way.
        exposed = self.attempt.ranks.size > 1 or "after_eval" in self.hooks.users_events()
        is_first = self.best.evaluated_step is None and self.progress.state.step > 1
        if exposed and is_first and not self.saver.has_saved_this_step():
            self.saver.save(wait=True, announce=False)
        return self.score()

    def score(self) -> dict[str, float] | None:
        """Evaluate, and record the metrics. Returns all of this step's, or None if a signal came."""
        step = self.progress.state.step
        ranks = self.attempt.ranks
        start = time.perf_counter()
        try:
            with self.attempt.stopwatch.setting_aside("evaluating"):
                metrics = self.step.evaluate(self.on_batch)
        except Exception:
            if ranks.size == 1 and step:
                self.saver.save(wait=True)
            raise
        if metrics is None:
            return None
        self.step.sizes.announce("evaluation")
        self.console.evaluated(step, metrics, time.perf_counter() - start)
        self.hooks.recorder.add(metrics)
        self.hooks.call_and_record("after_eval", dict(metrics))
        known = ranks.gather(self.hooks.recorder.current())[0]
        for key, name in {"eval.metric": self._metric, **self.components.watched()}.items():
            if name not in known:
                self.saver.fail(
                    f"{key}={name} is not among the metrics at step {step}. {suggest(name, known)}"
                )
        return known

    def observe(self, metrics: dict[str, float]) -> bool:
        """Let the schedules and the best scores follow an evaluation. True if its step is one to keep."""
        self.components.observe(metrics)
        return self.best.add(self.progress.state.step, metrics[self._metric])

    def on_batch(self, name: str, done: int, total: int | None) -> None:
        self.attempt.watchdog.progressed()
        self.console.evaluating(name, done, total)
