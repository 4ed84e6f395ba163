"""Turns updates, epochs and evaluations into metrics, console lines and the best score."""

import logging
import math
import time
from collections.abc import Mapping
from typing import Any

from onward.engine import sums
from onward.engine.components import Components
from onward.engine.console import Console
from onward.engine.devices import Device
from onward.engine.progress import Progress
from onward.engine.recorder import Recorder
from onward.engine.speed import Speed
from onward.engine.update import Outcome
from onward.settings.schema import EvalSettings

log = logging.getLogger(__name__)

# When every step of a very fast loop is logged, its speed and console line would cost more than the rest.
_DETAILS_AT_ONCE = 200
_DETAILS_PER_SECOND = 4


class Reports:
    def __init__(
        self, progress: Progress, components: Components, recorder: Recorder, console: Console, device: Device
    ) -> None:
        self._progress, self._components, self._recorder = progress, components, recorder
        self._console, self._device = console, device
        self.speed = Speed()
        self.timings: dict[str, float] = {}  # go out with the next record
        self._interval: sums.Sums = {}
        self._epoch: sums.Sums = {}
        self._epoch_began = 0.0
        self._grad_norm = 0.0
        self._credit_spent_until = 0.0

    def add(self, outcome: Outcome) -> None:
        sums.add(self._interval, [outcome.sums])
        sums.add(self._epoch, [{"loss": outcome.sums["loss"]}])
        self._grad_norm = outcome.grad_norm

    def training(self, *, last: bool) -> None:
        """Record the updates since the last record, if there are any."""
        if not self._interval:
            return
        state = self._progress.state
        metrics = {
            **sums.means(self._interval, "train"),
            "train/grad_norm": self._grad_norm,
            **self._components.rates(),
        }
        self._interval = {}
        if state.dropped:
            metrics["train/dropped_batches"] = float(state.dropped)
        if self._may_detail() or last:
            if speeds := self.speed.close_interval():
                metrics.update(speeds, **self.timings)
                metrics["speed/samples_per_second_overall"] = state.samples / state.time
                metrics["system/peak_memory_mb"] = self._device.peak_memory() / 2**20
                self.timings = {}
            total = self._progress.updates(self._progress.duration)
            self._console.training(
                state.step, total, metrics, max(0, total - state.step) * (self.speed.step_time or 0)
            )
        self._recorder.add(metrics)

    def _may_detail(self) -> bool:
        now = time.monotonic()
        if self._credit_spent_until - now > _DETAILS_AT_ONCE / _DETAILS_PER_SECOND:
            return False
        self._credit_spent_until = max(now, self._credit_spent_until) + 1 / _DETAILS_PER_SECOND
        return True

    def epoch(self) -> None:
        state = self._progress.state
        if self._may_detail():
            loss = sums.means(self._epoch, "").get("/loss", math.nan)
            self._console.epoch(state.epoch + 1, loss, state.time - self._epoch_began)
        self._epoch, self._epoch_began = {}, state.time

    def state_dict(self) -> dict[str, Any]:
        return {
            "interval": self._interval,
            "epoch": self._epoch,
            "began": self._epoch_began,
            "norm": self._grad_norm,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._interval, self._epoch = state["interval"], state["epoch"]
        self._epoch_began, self._grad_norm = state["began"], state["norm"]


class Scores:
    """The best values of `eval.metric`. One that is not finite is never among them."""

    def __init__(self, settings: EvalSettings, keep: int) -> None:
        self._rule, self._keep = [settings.metric, settings.mode], keep
        self._leaders: list[tuple[float, int]] = []
        self.evaluated_step: int | None = None
        self._latest: float | None = None

    def add(self, step: int, value: float) -> bool:
        """Whether this step's checkpoint is one to keep."""
        self.evaluated_step, self._latest = step, value if math.isfinite(value) else None
        if self._latest is not None:
            ranked = sorted(
                [*self._leaders, (value, step)], key=lambda pair: pair[0], reverse=self._rule[1] == "max"
            )
            self._leaders = ranked[: max(1, self._keep)]
        return (value, step) in self._leaders[: self._keep]

    def at(self, step: int) -> float | None:
        return self._latest if step == self.evaluated_step else None

    def best(self) -> dict[str, Any] | None:
        if not self._leaders:
            return None
        return dict(zip(("metric", "mode", "value", "step"), (*self._rule, *self._leaders[0]), strict=True))

    def state_dict(self) -> dict[str, Any]:
        return {
            "rule": self._rule,
            "leaders": self._leaders,
            "step": self.evaluated_step,
            "latest": self._latest,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.evaluated_step = state["step"]
        if state["rule"] == self._rule:
            self._leaders, self._latest = state["leaders"], state["latest"]
