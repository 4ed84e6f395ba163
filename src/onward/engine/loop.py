"""The training loop."""

import logging
import signal
import time
from typing import Any

from onward import signals
from onward.engine.attempt import Attempt
from onward.engine.batches import Batch
from onward.engine.parts import Parts
from onward.engine.update import NON_FINITE
from onward.errors import RunError, suggest
from onward.settings.schema import Settings

log = logging.getLogger(__name__)


class Loop:
    def __init__(self, parts: Parts, attempt: Attempt, settings: Settings) -> None:
        self._parts, self._attempt, self._settings = parts, attempt, settings
        self._progress, self._events, self._state = parts.progress, parts.events, parts.progress.state
        self._before_update = self._call_before_update if parts.events.wanted("before_update") else None
        self._last_good: dict[str, Any] | None = None
        self._first_step = self._state.step + 1
        self.signal = 0

    def run(self) -> None:
        self._settle()
        while not (self.signal or self._finished()):
            self._step()
            self._settle()
        if not self.signal:
            self._close()
        self._pause() if self.signal else self._finish()

    def _finished(self) -> bool:
        parts = self._parts
        ended = self._progress.reached(self._progress.duration) or parts.components.all_stopped()
        return ended or parts.agenda.stop_reason is not None

    def _step(self) -> None:
        """One batch: an update and its reports, or a drop."""
        parts, state, stopwatch = self._parts, self._state, self._attempt.stopwatch
        if not parts.agenda.epoch_open:
            parts.agenda.epoch_open = True
            self._events.call("before_epoch")
        self._events.call("before_step")
        parts.recorder.flush()
        self._refresh_components()
        parts.parallel.keep_layouts()
        stream = parts.batches.state_dict()
        start = time.perf_counter()
        batch = parts.batches.next(state.epoch, self._progress.offset)
        waited = time.perf_counter() - start
        outcome = parts.update(batch, stopwatch.elapsed, self._before_update)
        if outcome.fault is not None:
            self._drop(batch, outcome.fault, stream)
            return
        stopwatch.spend(outcome.seconds)
        parts.agenda.drops, self._last_good = 0, None
        parts.reports.add(outcome)
        parts.reports.speed.add(batch.samples, outcome.seconds, waited, parts.update.transfer_seconds)
        self._events.call("after_step")
        self._report(batch)

    def _call_before_update(self) -> None:
        self._events.call("before_update")
        self._parts.recorder.flush()

    def _refresh_components(self) -> None:
        if self._parts.components.refresh():
            if not any(self._parts.components.freezing.flags):
                self._fail(
                    f"Nothing is trainable after step {self._state.step}. Close the gap between components."
                )
            self._parts.parallel.rewrap()

    def _report(self, batch: Batch) -> None:
        """Record the update if that is due, and note what else is."""
        parts, progress, settings = self._parts, self._progress, self._settings
        if progress.due(settings.log.every):
            parts.reports.training(last=self._finished())
        parts.recorder.flush()
        if parts.evaluation.sets and progress.due(settings.eval.every):
            parts.agenda.owed.append("eval")
        if batch.last:
            parts.agenda.owed.append("epoch")
        if any(map(progress.due, settings.checkpoint.every)) or progress.due(settings.checkpoint.keep_every):
            parts.agenda.owed.append("save")
        if self._state.step == self._first_step:
            self._attempt.mirror()
            parts.parallel.find_buffers()  # the first forward pass may have made some
        elif self._state.step == self._first_step + 1:
            self._attempt.check_warning_time(0)
        if parts.console.wants_bar():
            parts.console.bar("step", self._state.step, progress.updates(progress.duration))

    def _drop(self, batch: Batch, fault: str, stream: Any) -> None:
        parts, cap = self._parts, self._settings.non_finite_retries
        self._last_good = self._last_good or {**parts.position(), "stream": stream}
        self._progress.skip(batch)
        if batch.last:
            parts.agenda.owed.append("epoch")
        if fault == NON_FINITE and parts.update.scale.back_off():
            scale = parts.update.scale.value
            log.info(f"Dropped {batch.describe()} for {fault}. The fp16 loss scale is now {scale:g}.")
            return
        parts.agenda.drops += 1
        log.warning(f"Dropped the batch for update {self._state.step + 1} for {fault}: {batch.describe()}.")
        if cap is not None and parts.agenda.drops > cap:
            drops = parts.agenda.drops
            parts.seek(self._last_good)
            self._fail(
                f"{drops} batches in a row were dropped, the last for {fault}, and non_finite_retries is {cap}. "
                f"Step {self._state.step} is saved. Lower lr or mend the data, then resume."
            )

    def _settle(self) -> None:
        """Do what the last batch has made due, unless a signal comes first."""
        self._agree()
        owed = self._parts.agenda.owed
        while owed and not self.signal:
            if owed[0] == "eval":
                self._evaluate()
            elif owed.pop(0) == "epoch":
                self._close_epoch()
            elif not self._finished():
                self._save()
            self._agree()

    def _agree(self) -> None:
        """All ranks learn of any one's signal or stop, and of a save that all have completed."""
        attempt, agenda = self._attempt, self._parts.agenda
        attempt.watch.progressed()
        if attempt.watch.error is not None:
            raise attempt.watch.error
        views = self._parts.ranks.gather((signals.pending(), agenda.stop_reason, attempt.save_is_ready()))
        saved = True
        for number, reason, ready in views:
            self.signal, saved = self.signal or number, saved and ready
            agenda.stop_reason = agenda.stop_reason if reason is None else reason
        if saved:
            self._collect_save()
            self._agree()  # `after_save` may have asked to stop

    def _evaluate(self) -> None:
        parts, step, name = self._parts, self._state.step, self._settings.eval.metric
        start = time.perf_counter()

        def watch(*where: Any) -> None:
            self._attempt.watch.progressed()
            parts.console.evaluating(*where)

        with self._attempt.stopwatch.setting_aside("evaluating"):
            metrics = parts.evaluation(watch)
        if metrics is None:
            return
        parts.console.evaluated(step, metrics, time.perf_counter() - start)
        parts.recorder.add(metrics)
        self._events.call("after_eval", dict(metrics))
        parts.recorder.flush()
        known = parts.ranks.gather(parts.recorder.current())[0]
        if name not in known:
            self._fail(f"eval.metric={name} is not among the metrics at step {step}. {suggest(name, known)}")
        parts.agenda.owed.remove("eval")
        parts.components.observe(known[name])
        if parts.scores.add(step, known[name]) and "save" not in parts.agenda.owed:
            parts.agenda.owed.append("save")

    def _close_epoch(self) -> None:
        parts = self._parts
        parts.reports.epoch()
        self._events.call("after_epoch")
        parts.recorder.flush()
        self._progress.close_epoch()
        parts.agenda.epoch_open = False

    def _save(self, *, wait: bool = False) -> None:
        self._collect_save()
        self._parts.recorder.flush()
        with self._attempt.stopwatch.setting_aside("saving"):
            self._attempt.save()
        if wait:
            self._collect_save()

    def _collect_save(self) -> None:
        with self._attempt.stopwatch.setting_aside("saving"):
            saved = self._attempt.collect_save()
        self._attempt.watch.progressed()
        if saved is not None:
            self._events.call("after_save", saved.path)
            self._parts.recorder.flush()

    def _close(self) -> None:
        """The last record and the last evaluation, where the intervals have not just made them."""
        parts = self._parts
        parts.reports.training(last=True)
        parts.recorder.flush()
        if parts.evaluation.sets and parts.scores.evaluated_step != self._state.step:
            parts.agenda.owed.append("eval")
            self._settle()

    def _pause(self) -> None:
        self._save(wait=True)
        self._parts.console.close()
        self._events.call("on_pause", self.signal)
        self._parts.recorder.flush()
        cause = "onward stop" if self._attempt.run.stop_request.exists() else signal.Signals(self.signal).name
        log.info(f"Paused at step {self._state.step} by {cause}.")
        self._attempt.end("paused", self.signal)

    def _finish(self) -> None:
        self._save(wait=True)
        self._parts.console.close()
        self._events.call("after_fit")
        self._parts.recorder.flush()
        reason = self._parts.agenda.stop_reason
        if reason is None and not self._progress.reached(self._progress.duration):
            reason = "every component has reached its limit"
        log.info(f"Finished at step {self._state.step}" + (f": {reason}." if reason else "."))
        self._attempt.end("finished")

    def _fail(self, message: str) -> None:
        """End the run on every rank, with its state saved."""
        self._save(wait=True)
        raise RunError(message)
