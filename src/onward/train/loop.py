"""The training loop."""

from dataclasses import dataclass

from onward.data.batch import Batch, StepResult
from onward.metrics.logger import MetricLogger
from onward.metrics.progress import Progress
from onward.train.attempt import Attempt
from onward.train.coordinator import Coordinator, LoopState, Outcome
from onward.train.hook_runner import HookRunner
from onward.train.recovery.bad_batches import BadBatchHandler
from onward.train.saver import Saver
from onward.train.steps.train import NonFiniteError, TrainStep
from onward.train.validation import Validator


@dataclass
class Loop:
    """Owns the order of steps: what happens to a batch, and what is done between two of them."""

    state: LoopState
    progress: Progress
    step: TrainStep
    recovery: BadBatchHandler
    hooks: HookRunner
    logger: MetricLogger
    validator: Validator
    saver: Saver
    coordinator: Coordinator
    attempt: Attempt

    def run(self) -> Outcome:
        """Train until the end, a signal or a rung, and save."""
        self.recovery.begin()
        self.run_pending()
        while (outcome := self.coordinator.outcome()) is None:
            self._before_step()
            batch, result = self.step.forward_backward()
            if not result.fault:
                result = self.recovery.spikes.judge(batch, result)
            if not result.fault:
                result = self._before_update(batch, result)
            if result.fault:
                self.recovery.drop(batch, result)
            else:
                self._update(batch, result)
                self._note_what_is_due(batch)
            if self.coordinator.must_meet(self.step.backward.news, result.seconds):
                self.run_pending()
        if outcome == "finished":
            self._log_and_evaluate_last()
        if self.coordinator.signal and not self.recovery.may_save_pause():
            self.saver.checkpointer.collect()  # a resume drops the same batches again
        else:
            self.saver.save(wait=True)
        return "paused" if self.coordinator.signal else outcome

    def run_pending(self) -> None:
        """Do what the last batch has made due, unless a signal comes first."""
        self.coordinator.agree()
        pending = self.state.pending_actions
        while pending and not self.coordinator.signal:
            if pending[0] == "eval":
                self._evaluate()
            elif pending.pop(0) == "epoch":
                self._end_epoch()
            elif self.coordinator.outcome() is None:  # or else the last save is next
                self.saver.save()
            self.coordinator.agree()

    def _before_step(self) -> None:
        if not self.state.epoch_open:
            self.state.epoch_open = True
            self.hooks.call("before_epoch")
        self.recovery.rewind.before_batch()
        self.hooks.call_and_record("before_step")
        if not self.step.prepare():
            step = self.progress.state.step
            self.saver.fail(f"Nothing is trainable after step {step}. Close the gap between components.")

    def _before_update(self, batch: Batch, result: StepResult) -> StepResult:
        self.state.batch = batch
        self.progress.begin_update(batch, result.items, result.seconds)
        if not self.hooks.wanted("before_update"):
            return result
        self.hooks.call_and_record("before_update")
        return self.step.backward.measure_again(result)

    def _update(self, batch: Batch, result: StepResult) -> None:
        try:
            self.step.apply(batch, result)
            self.recovery.count_lost_turn()
        except NonFiniteError as error:
            self.recovery.give_up(error)
        self.progress.advance(batch, result.items)
        self.attempt.stopwatch.spend(result.seconds)
        transfer_seconds = self.step.backward.runner.transfer_seconds
        self.logger.add(result)
        self.logger.speed.add(batch.samples, result.seconds, self.step.data_seconds, transfer_seconds)
        self.hooks.call("after_step")
        self.state.batch = None
        self.logger.end_step(self.coordinator.finished)

    def _note_what_is_due(self, batch: Batch) -> None:
        pending = self.state.pending_actions
        if self.validator.is_due():
            pending.append("eval")
        if batch.last:
            pending.append("epoch")
        if self.recovery.after_update() or self.saver.is_due():
            pending.append("save")
        self.state.updates += 1
        if self.state.updates == 1:
            if "eval" not in pending and not self.coordinator.finished():
                self.validator.try_early()
            self.attempt.start_mirror()
            self.saver.after_first_update()
        elif self.state.updates == 2:
            self.attempt.check_grace_period(0)

    def _evaluate(self) -> None:
        """It stays pending if a signal cuts it short."""
        pending = self.state.pending_actions
        if (metrics := self.validator.evaluate()) is not None:
            pending.remove("eval")
            if self.validator.observe(metrics) and "save" not in pending:
                pending.append("save")

    def _end_epoch(self) -> None:
        self.logger.end_epoch()
        self.hooks.call_and_record("after_epoch")
        self.progress.close_epoch()
        self.state.epoch_open = False

    def _log_and_evaluate_last(self) -> None:
        """Where the intervals have not just done so."""
        self.logger.end_run()
        if self.validator.is_behind():
            self.state.pending_actions.append("eval")
            self.run_pending()
