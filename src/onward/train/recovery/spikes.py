"""Tells a spike, and a loss that stays high, from the noise of training. It sees only numbers that all ranks share."""

import math
import statistics
from collections import deque
from collections.abc import Mapping
from typing import Any

LASTING = 16  # batches, after which trouble is no accident

_LEAST_DEVIATION = 1e-6  # of the mean, so that rounding is no spike in a constant loss
_LEAST_MEMORY = 128  # batches over which spikes are counted
_EXPLODED = 1000  # margins
_TAIL = 4  # batches by which the end of a run is judged


class SpikeDetector:
    """Owns the window of losses and gradient norms. A spike is held apart, or it would hide the next one."""

    def __init__(self, window: int, sigma: float) -> None:
        self._window = window
        self._sigma = sigma
        self._losses: deque[float] = deque(maxlen=window)
        self._norms: deque[float] = deque(maxlen=window)
        self._held: list[list[float]] = []  # each spike's batch number, loss and norm
        self._seen = 0

    def judge(self, loss: float, norm: float) -> str | None:
        """What is wrong with the batch, if it is a spike."""
        self._seen += 1
        if 2 * len(self._losses) >= self._window:
            reason = self._describe("loss", loss, self._losses) or self._describe(
                "gradient norm", norm, self._norms
            )
            if reason:
                oldest = self._seen - max(self._window, _LEAST_MEMORY)
                self._held = [each for each in self._held if each[0] > oldest]
                self._held.append([self._seen, loss, norm])
                return reason
        self._losses.append(loss)
        self._norms.append(norm)
        return None

    def _describe(self, name: str, value: float, window: deque[float]) -> str | None:
        count = len(window)
        mean = math.fsum(window) / count
        if value <= mean:
            return None
        deviation = math.dist(window, [mean] * count) / math.sqrt(count - 1)
        if value <= mean + self._sigma * max(deviation, _LEAST_DEVIATION * abs(mean)):
            return None
        return f"a {name} of {value:.4g}, where the last {count} had {mean:.4g} +/- {deviation:.2g}"

    def spikes_persist(self) -> bool:
        return len(self._held) >= LASTING

    def accept(self) -> None:
        """Take the spikes for the new normal."""
        for _, loss, norm in self._held:
            self._losses.append(loss)
            self._norms.append(norm)
        self.forget_spikes()

    def forget_spikes(self) -> None:
        self._held = []

    def state_dict(self) -> dict[str, Any]:
        return {
            "losses": list(self._losses),
            "norms": list(self._norms),
            "held": self._held,
            "seen": self._seen,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._losses = deque(state["losses"], self._window)
        self._norms = deque(state["norms"], self._window)
        self._held = state["held"]
        self._seen = state["seen"]


class LossLevel:
    """Owns the lowest level that the loss has held: the least median of a block of `LASTING` batches.

    Far above it is by a quarter of the level or of the way down to it, whichever is more, and well out of its noise.
    """

    def __init__(self) -> None:
        self.sound_step: int | None = None  # the last whose weights gave a loss near the level
        self.start_over()

    def start_over(self) -> None:
        self.above = 0  # batches in a row
        self._recent: deque[float] = deque(maxlen=LASTING)
        self._seen = 0
        self._first = self._level = self._margin = 0.0
        self._first_step = self._level_step = 0

    def add(self, loss: float, step: int) -> None:
        if not self._seen:
            self._first = self._level = loss
            self._first_step = self._level_step = step
            self._margin = max(abs(loss), 1.0)  # one batch says little, and a loss may start at 0
        self._seen += 1
        self._recent.append(loss)
        self.above = self.above + 1 if self.is_far_above(loss) else 0
        if self._is_near(loss):
            self.sound_step = step
        if self._seen % LASTING == 0:
            self._close_block(step)

    def _close_block(self, step: int) -> None:
        losses = sorted(self._recent)
        median = losses[LASTING // 2]
        if median < self._level or (self._seen == LASTING and not self.is_far_above(median)):
            spread = median - losses[LASTING // 4]  # the upper half may hold the start of a divergence
            self._level = median
            self._level_step = step
            self._margin = max(abs(median) / 4, (self._first - median) / 4, 4 * spread)

    def is_far_above(self, loss: float) -> bool:
        return self._seen > 0 and loss > self._level + self._margin

    def _is_near(self, loss: float) -> bool:
        return loss <= self._level + self._margin / 2

    def has_exploded(self) -> bool:
        """Whether the last loss was beyond what a hard batch would explain."""
        return bool(self._recent) and self._recent[-1] > self._level + _EXPLODED * self._margin

    def is_held(self) -> bool:
        """Whether the last block of batches was near the level."""
        return not self._recent or self._is_near(statistics.median(self._recent))

    def describe_excess(self) -> str | None:
        """If the last few losses are far above the level or the first one."""
        tail = list(self._recent)[-_TAIL:]
        if self.above >= _TAIL:
            earlier, step = self._level, self._level_step
        elif len(tail) == _TAIL and min(tail) > self._first + max(abs(self._first) / 2, 1.0):
            earlier, step = self._first, self._first_step
        else:
            return None
        return f"{statistics.median(tail):.5g}, far above the {earlier:.4g} that it had at step {step}"

    def state_dict(self) -> dict[str, Any]:
        return {
            "sound_step": self.sound_step,
            "above": self.above,
            "recent": list(self._recent),
            "seen": self._seen,
            "first": [self._first, self._first_step],
            "level": [self._level, self._level_step, self._margin],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.sound_step = state["sound_step"]
        self.above = state["above"]
        self._recent = deque(state["recent"], LASTING)
        self._seen = state["seen"]
        self._first, self._first_step = state["first"]
        self._level, self._level_step, self._margin = state["level"]
