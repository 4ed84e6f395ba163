"""The training loop."""

import gc
import logging
import math
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from onward import signals
from onward.backend.stateful import is_stateful
from onward.checkpoint.checkpointer import Checkpointer
from onward.checkpoint.writer import Saved
from onward.config.schema import Settings
from onward.config.spans import Span
from onward.data.batch import Batch, StepResult
from onward.data.loader import Loader
from onward.errors import InputError, RunError, suggest
from onward.metrics.best import BestScores
from onward.metrics.console import Console
from onward.metrics.logger import MetricLogger
from onward.metrics.progress import Progress
from onward.metrics.recorder import Recorder
from onward.model import structure
from onward.optim.components import Components
from onward.parallel.ranks import Ranks
from onward.run import events
from onward.run.checkpoints import DamagedError
from onward.run.events import EventLog
from onward.train import garbage
from onward.train.attempt import Attempt, RunSummary
from onward.train.hook_runner import HookRunner
from onward.train.loop_state import LoopState
from onward.train.recovery.bad_batches import BadBatchHandler
from onward.train.recovery.memory import MicroBatchSizes, copy_state, release_memory
from onward.train.recovery.policy import SpikePolicy
from onward.train.recovery.rewind import Rewind
from onward.train.scoring import Results
from onward.train.steps.evaluate import EvalStep
from onward.train.steps.sanity_check import SanityCheck
from onward.train.steps.train import NonFiniteError, TrainStep

log = logging.getLogger(__name__)

# After an update that took longer, another collective costs nothing, and a signal should not wait for the next.
_LONG_UPDATE_SECONDS = 0.25


@dataclass(kw_only=True)
class Loop:
    """Owns the order of steps: what happens to a batch, and what is done between two of them."""

    state: LoopState
    progress: Progress
    loader: Loader
    train_step: TrainStep
    eval_step: EvalStep
    results: Results | None  # if there is a test set
    rehearsal: SanityCheck | None
    components: Components
    hooks: HookRunner
    logger: MetricLogger
    recorder: Recorder
    console: Console
    best: BestScores
    checkpointer: Checkpointer
    attempt: Attempt
    settings: Settings
    ranks: Ranks
    read_ahead: Callable[[], None] | None  # called while the device works
    spikes: SpikePolicy
    rewind: Rewind
    sizes: MicroBatchSizes
    events: EventLog
    warning: str | None = None  # of the finished run
    rung: Span | None  # where a search has the run wait
    signal: int = 0  # the one that pauses the run, once all ranks know of it
    stop_agreed: bool = False
    updates: int = 0  # in this attempt

    def __post_init__(self) -> None:
        self.checkpointer.on_saved = self._after_save
        self._drops = BadBatchHandler(
            state=self.state,
            progress=self.progress,
            rewind=self.rewind,
            train_step=self.train_step,
            components=self.components,
            spikes=self.spikes,
            attempt=self.attempt,
            settings=self.settings,
            ranks=self.ranks,
            checkpointer=self.checkpointer,
            best=self.best,
            fail=self._fail,
        )

    def run(self) -> None:
        self.checkpointer.prepare()
        if self.spikes.begin(self.checkpointer.saved_steps()):
            self.state.pending_actions.append("save")
        self._drops.fail_if_out_of_rollbacks()
        self.run_pending()
        hooked = self.hooks.wanted("after_step") or self.hooks.wanted("on_log")
        while not (self.signal or self._finished() or self._at_rung()):
            self._before_step()
            batch, result = self._forward_backward()
            if not result.fault:
                result = self.spikes.judge(batch, result)
            if not result.fault:
                result = self._before_update(batch, result)
            if result.fault:
                self._drops.drop(batch, result, self._cursor)
            else:
                self._apply(batch, result)
                self.progress.advance(batch, result.items)
                self._log(batch, result)
                self._note_what_is_due(batch)
            # The ranks spoke during the update. They need to again only if something may have happened.
            quiet = not (hooked or self.train_step.news or result.seconds > _LONG_UPDATE_SECONDS)
            if quiet and self.ranks.size > 1 and not self.state.pending_actions:
                self._tell_watchdog()
            else:
                self.run_pending()
        at_rung = self._at_rung()
        if not (self.signal or at_rung):
            self._log_and_evaluate_last()
        has_left = self.checkpointer.saved_step == self.progress.state.step and self.spikes.has_left_step()
        if self.signal and (has_left or not self._drops.may_save()):
            self.checkpointer.collect()  # a resume drops the same batches again
        else:
            self._save(wait=True)
        if at_rung and not self.signal:
            return self._end_at_rung()
        if not self.signal:
            self.components.averaging.finish()
            self._test()
        self._end()

    def run_pending(self) -> None:
        """Do what the last batch has made due, unless a signal comes first."""
        self._agree()
        pending = self.state.pending_actions
        while pending and not self.signal:
            if pending[0] == "eval":
                self._evaluate()
            elif pending.pop(0) == "epoch":
                self._end_epoch()
            elif not (self._finished() or self._at_rung()):
                self._save()
            self._agree()

    def standing(self) -> RunSummary:
        total = self.progress.updates(self.progress.duration)
        steps = int(total) if total < float("inf") else None
        return RunSummary(
            steps,
            self.best.best(),
            self.best.last(),
            self.state.stop_reason,
            self.warning,
            dict(self.events.counts),
        )

    def _finished(self) -> bool:
        ended = self.progress.reached(self.progress.duration) or self.components.all_stopped()
        stopped = self.state.stop_reason is not None and (self.stop_agreed or self.ranks.size == 1)
        return ended or stopped

    def _at_rung(self) -> bool:
        return self.rung is not None and self.progress.reached(self.rung) and not self._finished()

    def _call(self, event: str, *arguments: Any) -> None:
        self.hooks.call(event, *arguments)
        self.recorder.flush()

    def _before_step(self) -> None:
        counters = self.progress.state
        if not self.state.epoch_open:
            self.state.epoch_open = True
            self.hooks.call("before_epoch")
        self.rewind.before_batch()
        self._call("before_step")
        if not self.train_step.prepare():
            self._fail(f"Nothing is trainable after step {counters.step}. Close the gap between components.")
        self._cursor = self.loader.state_dict()

    def _next_batch(self) -> Batch:
        if self.sizes.follow():
            self.loader.load_state_dict(self._cursor)
        start = time.perf_counter()
        batch = self.loader.next(self.progress.state.epoch, self.progress.offset)
        self._data_seconds = time.perf_counter() - start
        return batch

    def _forward_backward(self) -> tuple[Batch, StepResult]:
        """Under `micro_batch_size=auto`, again in smaller micro-batches for as long as memory runs out."""
        task: Any = self.eval_step.task
        may_redo = self.sizes.auto and self.ranks.size == 1
        task_state = copy_state(task) if may_redo and is_stateful(task) else None
        modes = self.eval_step.modes() if may_redo else {}
        while True:
            batch = self._next_batch()
            try:
                result = self.train_step.forward_backward(batch, self.read_ahead)
                break
            except Exception as error:
                self.sizes.shrink("training", error)
            self.train_step.abandon()
            structure.set_modes(modes)
            if task_state is not None:
                task.load_state_dict(task_state)
                task_state = copy_state(task)
            release_memory()
        return batch, result

    def _apply(self, batch: Batch, result: StepResult) -> None:
        try:
            self.train_step.apply(batch, result)
            self._drops.count_lost_turn()
        except NonFiniteError as error:
            self.checkpointer.collect()
            raise RunError(f"{error} {self._drops.advise()}") from None
        except Exception as error:
            if self.train_step.applies_with_forward_passes():
                self.sizes.shrink("training", error, can_redo=False)
            raise
        if self.sizes.auto:
            self.sizes.announce("training")

    def _before_update(self, batch: Batch, result: StepResult) -> StepResult:
        self.state.batch = batch
        self.progress.begin_update(batch, result.items, result.seconds)
        if not self.hooks.wanted("before_update"):
            return result
        self._call("before_update")
        return self.train_step.measure_again(result)

    def _log(self, batch: Batch, result: StepResult) -> None:
        self.attempt.stopwatch.spend(result.seconds)
        self.logger.add(result)
        self.logger.speed.add(
            batch.samples, result.seconds, self._data_seconds, self.train_step.transfer_seconds
        )
        self.hooks.call("after_step")
        self.state.batch = None
        if self.progress.due(self.settings.log.every):
            self.logger.end_interval(last=self._finished())
        self.recorder.flush()
        if self.console.wants_bar():
            self.console.bar("step", self.progress.state.step, self.progress.updates(self.progress.duration))

    def _note_what_is_due(self, batch: Batch) -> None:
        due = self.progress.due
        saving = self.settings.checkpoint
        self._drops.end_streak()
        if self.eval_step.splits and due(self.settings.eval.every):
            self.state.pending_actions.append("eval")
        if batch.last:
            self.state.pending_actions.append("epoch")
        if self.spikes.after_update() or any(map(due, saving.every)) or due(saving.keep_every):
            self.state.pending_actions.append("save")
        if self.ranks.size > 1 and due(garbage.EVERY):
            gc.collect()
        self.updates += 1
        if self.updates == 1:
            if self.rehearsal and "eval" not in self.state.pending_actions and not self._finished():
                with self.attempt.stopwatch.setting_aside("evaluating"):
                    self.rehearsal.run()
            self.attempt.start_mirror()
            self.checkpointer.prepare()
            if self.components.lacks_a_trainable_parameter():  # the first forward pass has made it
                raise InputError(self.components.describe_unregistered_parameters())
        elif self.updates == 2:
            self.attempt.check_grace_period(0)

    def _tell_watchdog(self) -> None:
        watchdog = self.attempt.watchdog
        watchdog.progressed()
        if watchdog.error is not None:
            raise watchdog.error

    def _agree(self) -> None:
        """All ranks learn of any one's signal or stop, and of a save that all have completed."""
        self._tell_watchdog()
        saved = True
        own = signals.pending(), self.state.stop_reason is not None, self.checkpointer.ready()
        for number, stops, ready in self.ranks.gather_numbers(own):
            self.signal = self.signal or int(number)
            self.stop_agreed = self.stop_agreed or bool(stops)
            saved = saved and bool(ready)
        for reason in self.ranks.gather(self.state.stop_reason) if self.stop_agreed else ():
            if reason is not None:
                self.state.stop_reason = reason
        if saved:
            self.checkpointer.collect()
            self._agree()  # `after_save` may have asked to stop

    def _evaluate(self) -> None:
        pending = self.state.pending_actions
        self._save_if_a_failure_could_not()
        if (metrics := self._score()) is None:
            return
        score = metrics[self.settings.eval.metric]
        pending.remove("eval")
        self.components.observe(metrics)
        if self.best.add(self.progress.state.step, score) and "save" not in pending:
            pending.append("save")

    def _score(self) -> dict[str, float] | None:
        """Evaluate, and record the metrics. Returns all of this step's, or None if a signal came."""
        step = self.progress.state.step
        start = time.perf_counter()
        try:
            with self.attempt.stopwatch.setting_aside("evaluating"):
                metrics = self.eval_step.evaluate(self._on_eval_batch)
        except Exception:
            if self.ranks.size == 1 and step:
                self._save(wait=True)
            raise
        if metrics is None:
            return None
        self.sizes.announce("evaluation")
        self.console.evaluated(step, metrics, time.perf_counter() - start)
        self.recorder.add(metrics)
        self._call("after_eval", dict(metrics))
        known = self.ranks.gather(self.recorder.current())[0]
        for key, name in {"eval.metric": self.settings.eval.metric, **self.components.watched()}.items():
            if name not in known:
                self._fail(f"{key}={name} is not among the metrics at step {step}. {suggest(name, known)}")
        return known

    def _save_if_a_failure_could_not(self) -> None:
        """The first evaluation runs untried code. A rank cannot save alone, nor after a hook has stopped half-way."""
        step = self.progress.state.step
        exposed = self.ranks.size > 1 or "after_eval" in self.hooks.users_events()
        if exposed and step > 1 and self.best.evaluated_step is None and self.checkpointer.saved_step != step:
            self._save(wait=True, announce=False)

    def _on_eval_batch(self, name: str, done: int, total: int | None) -> None:
        self.attempt.watchdog.progressed()
        self.console.evaluating(name, done, total)

    def _end_epoch(self) -> None:
        self.logger.end_epoch()
        self._call("after_epoch")
        self.progress.close_epoch()
        self.state.epoch_open = False

    def _save(self, *, wait: bool = False, announce: bool = True) -> None:
        self.checkpointer.collect()
        self.recorder.flush()
        if unregistered := self.components.describe_unregistered_parameters():
            log.warning(unregistered, extra={"kept": True})
        step = self.progress.state.step
        self.checkpointer.save(
            step,
            score=None if self.best.outdated else self.best.at(step),
            era=self.best.era,
            keep=self.progress.due(self.settings.checkpoint.keep_every),
            spared=[*self.spikes.anchors.steps(), *self._drops.advised],
        )
        if unregistered and self.components.lacks_a_trainable_parameter():
            self.checkpointer.collect()
            raise RunError(f"{unregistered} Step {step} is saved, for init.path.")
        if wait:
            self.checkpointer.collect(announce=announce)

    def _after_save(self, saved: Saved) -> None:
        self.logger.timings.update({"speed/save_time": saved.seconds, "speed/save_wait": saved.blocked})
        self._call("after_save", saved.path)

    def _log_and_evaluate_last(self) -> None:
        """Where the intervals have not just done so."""
        self.logger.end_interval(last=True)
        self.recorder.flush()
        self.recorder.restate(self.spikes.counts())  # the last batches may have been skipped
        if self.eval_step.splits and self.best.evaluated_step != self.progress.state.step:
            self.state.pending_actions.append("eval")
            self.run_pending()

    def _test(self) -> None:
        """After the last checkpoint, so that a resume cuts these scores from the journal and makes them again."""
        if self.results is None:
            return
        try:
            best, last = self.attempt.result_and_last()
        except DamagedError as error:
            log.warning(
                f"{error}, so there are no test scores. `onward eval --split test` takes a --checkpoint.",
                extra={"kept": True},
            )
            return
        with self.attempt.stopwatch.setting_aside("evaluating"), self.results.at(best, last):
            edited = self.attempt.has_edited_code_since(best.step)
            if edited and self.results.scores_otherwise(best, self._on_eval_batch):
                log.warning(
                    f"The code has changed since step {best.step}, the best, and scores it otherwise, so there are "
                    f"no test scores. `onward eval {self.attempt.run} --split test` uses that step's own code.",
                    extra={"kept": True},
                )
                return
            metrics = self.results.evaluate("test", self._on_eval_batch)
        if metrics is None:
            return self._agree()
        if all(map(math.isnan, metrics.values())):
            log.warning(
                "The test scores are not numbers. If that set has no labels, it is for `onward predict`.",
                extra={"kept": True},
            )
        self.console.tested(best.step, metrics)
        self.recorder.add(metrics)
        self.recorder.flush()

    def _end_at_rung(self) -> None:
        """The checkpoint is older than this evaluation, so the hooks, task and schedule will not remember it."""
        step = self.progress.state.step
        logged = self.recorder.current()
        if self.best.evaluated_step != step:
            scores = self._score()
            self.state.stop_reason = None
            if scores is None:
                self._agree()
                return self._end()
            self.best.add(step, scores[self.settings.eval.metric])
        metrics = {name: value for name, value in self.recorder.current().items() if name not in logged}
        self.console.close()
        self._call("on_pause", 0)
        log.info(f"Paused at step {step}, to be compared with the other runs of the search.")
        self.attempt.end_at_rung(self.best.at(step), metrics)

    def _end(self) -> None:
        step = self.progress.state.step
        self.console.close()
        if self.signal:
            self._call("on_pause", self.signal)
            cause = (
                "onward stop" if self.attempt.run.stop_request.exists() else signal.Signals(self.signal).name
            )
            log.info(f"Paused at step {step} by {cause}.")
            self.attempt.end("paused", self.signal)
            return
        self._call("after_fit")
        reason = self.state.stop_reason
        if reason is None and not self.progress.reached(self.progress.duration):
            reason = "every component has reached its limit"
        log.info(f"Finished at step {step}" + (f": {reason}." if reason else "."))
        if summary := events.summarise(self.events.counts):
            log.info(f"On the way: {summary}. `onward status {self.attempt.run}` lists them.")
        self.warning = self.spikes.describe_ending() or self._describe_last_evaluation()
        if self.warning:
            log.warning(self.warning)
        self.attempt.end("finished")

    def _describe_last_evaluation(self) -> str | None:
        """It alone sees what the last few updates, or a rollback after them, did to the weights."""
        if self.best.outdated:
            return (
                "The last evaluation was of weights that were then rolled back. "
                f"`onward eval {self.attempt.run}` scores the final ones."
            )
        return self.spikes.describe_last_loss(self.recorder.current().get("val/loss"), self.best.best())

    def _fail(self, message: str) -> None:
        """End the run on every rank, with its state saved."""
        self._save(wait=True)
        raise RunError(message)
