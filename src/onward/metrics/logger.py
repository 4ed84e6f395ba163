"""Turns updates and epochs into metrics and console lines."""

import math
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any

from onward.backend.device import Device
from onward.config.spans import Span
from onward.data.batch import StepResult
from onward.loss import Sums, add_sums, means
from onward.metrics.console import Console
from onward.metrics.flops import FlopMeter
from onward.metrics.metric_objects import IntervalObjects
from onward.metrics.progress import Progress
from onward.metrics.recorder import Recorder
from onward.metrics.timing import Speed
from onward.parallel import ranks

# When every step of a very fast loop is logged, its speed and console line would cost more than the rest.
_DETAILS_AT_ONCE = 200
_DETAILS_PER_SECOND = 4
# Under these names, the value of a task or hook that logs its own stands.
_GIVING_WAY = ("train/tokens", "speed/tokens_per_second", "speed/mfu")


class MetricLogger:
    """Owns the sums of the open log interval and of the epoch."""

    def __init__(
        self,
        progress: Progress,
        rates: Callable[[], dict[str, float]],
        recorder: Recorder,
        console: Console,
        device: Device,
        flops: FlopMeter,
        recoveries: Callable[[], dict[str, float]],
        *,
        every: Span | None,
        taken: Callable[[], Collection[str]],
    ) -> None:
        """`taken` gives the names of the curves that the task keeps itself."""
        self._taken = taken
        self._every = every
        self._recoveries = recoveries
        self._progress = progress
        self._rates = rates
        self._recorder = recorder
        self._console = console
        self._device = device
        self._flops = flops
        self.speed = Speed()
        self.timings: dict[str, float] = {}  # go out with the next record
        self._interval: Sums = {}
        self._objects = IntervalObjects(device.torch, ranks.join())
        self._epoch: Sums = {}
        self._epoch_began = 0.0
        self._grad_norm = 0.0
        self._has_tokens = False  # the loss has counted something other than samples
        self._credit_spent_until = 0.0

    def add(self, result: StepResult) -> None:
        add_sums(self._interval, [result.sums])
        add_sums(self._epoch, [{"loss": result.sums["loss"]}])
        self._grad_norm = result.grad_norm
        self.speed.tokens += result.items
        self._flops.add()
        if result.feeds is not None:
            self._objects.update(result.feeds)

    def end_step(self, is_last: Callable[[], bool]) -> None:
        """Once the hooks have had their say on an update."""
        progress = self._progress
        if progress.due(self._every):
            self._end_interval(last=is_last())
        self._recorder.flush()
        if self._console.wants_bar():
            self._console.bar("step", progress.state.step, progress.updates(progress.duration))

    def end_run(self) -> None:
        self._end_interval(last=True)
        self._recorder.flush()
        self._recorder.restate(self._recoveries())  # the last batches may have been skipped

    def _end_interval(self, *, last: bool) -> None:
        """Record the updates since the last record, if there are any."""
        if not self._interval:
            return
        state = self._progress.state
        metrics = {
            **means(self._interval, "train"),
            **self._objects.close_interval(),
            "train/grad_norm": self._grad_norm,
            **self._rates(),
            **self._recoveries(),
        }
        self._interval = {}
        if state.dropped:
            metrics["train/dropped_batches"] = float(state.dropped)
        if self._has_tokens or state.tokens != state.samples:
            self._has_tokens = True
            metrics.setdefault("train/tokens", float(state.tokens))
        if self._may_detail() or last:
            at_peak = self._flops.close_interval()
            if speeds := self.speed.close_interval(with_tokens=self._has_tokens, seconds_at_peak=at_peak):
                metrics.update(speeds, **self.timings)
                metrics["speed/samples_per_second_overall"] = state.samples / state.time
                metrics["system/peak_memory_mb"] = self._device.peak_memory() / 2**20
                self.timings = {}
            total = self._progress.updates(self._progress.duration)
            self._console.training(
                state.step, total, metrics, max(0, total - state.step) * (self.speed.step_time or 0)
            )
        if self._has_tokens or "speed/mfu" in metrics:
            for name in self._recorder.current().keys() & _GIVING_WAY:
                metrics.pop(name, None)
        for name in self._taken():
            metrics.pop(name, None)
        self._recorder.add(metrics)

    def _may_detail(self) -> bool:
        now = time.monotonic()
        if self._credit_spent_until - now > _DETAILS_AT_ONCE / _DETAILS_PER_SECOND:
            return False
        self._credit_spent_until = max(now, self._credit_spent_until) + 1 / _DETAILS_PER_SECOND
        return True

    def end_epoch(self) -> None:
        state = self._progress.state
        if self._may_detail():
            loss = means(self._epoch, "").get("/loss", math.nan)
            self._console.epoch(state.epoch + 1, loss, state.time - self._epoch_began)
        self._epoch = {}
        self._epoch_began = state.time

    def state_dict(self) -> dict[str, Any]:
        return {
            "interval": self._interval,
            "epoch": self._epoch,
            "began": self._epoch_began,
            "norm": self._grad_norm,
            "objects": self._objects.state_dict(),
            "has_tokens": self._has_tokens,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._interval = state["interval"]
        self._epoch = state["epoch"]
        self._epoch_began = state["began"]
        self._grad_norm = state["norm"]
        self._has_tokens = state.get("has_tokens", False)
        self._objects.load_state_dict(state.get("objects", {}))
