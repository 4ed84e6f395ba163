"""How fast training goes."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


class Stopwatch:
    """Owns the training time: all that passes between updates, but for what is set aside."""

    def __init__(self) -> None:
        self.aside = {"evaluating": 0.0, "saving": 0.0}
        self._since = time.perf_counter()

    def elapsed(self) -> float:
        return time.perf_counter() - self._since

    def spend(self, seconds: float) -> None:
        """Count `seconds` as accounted for."""
        self._since += seconds

    def restart(self) -> None:
        self._since = time.perf_counter()

    @contextmanager
    def setting_aside(self, purpose: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.aside[purpose] += time.perf_counter() - start
            self._since += time.perf_counter() - start


class Speed:
    """Owns the timings of the current interval. Only closing an interval changes the smoothed values."""

    def __init__(self) -> None:
        self.samples_per_second: float | None = None
        self.step_time: float | None = None
        self.tokens = 0.0
        self._tokens_per_second: float | None = None
        self._mfu: float | None = None
        self._steps = self._samples = 0
        self._seconds = self._data = self._transfer = 0.0

    def add(self, samples: int, seconds: float, data: float, transfer: float) -> None:
        self._steps += 1
        self._samples += samples
        self._seconds += seconds
        self._data += data
        self._transfer += transfer

    def close_interval(self, *, with_tokens: bool = False, seconds_at_peak: float = 0.0) -> dict[str, float]:
        if not self._steps or self._seconds <= 0:
            return {}
        self.samples_per_second = _smooth(self._samples / self._seconds, self.samples_per_second)
        self.step_time = _smooth(self._seconds / self._steps, self.step_time)
        metrics = {
            "speed/step_time": self._seconds / self._steps,
            "speed/data_time": self._data / self._steps,
            "speed/transfer_time": self._transfer / self._steps,
            "speed/steps_per_second": self._steps / self._seconds,
            "speed/samples_per_second": self.samples_per_second,
        }
        if with_tokens:
            self._tokens_per_second = _smooth(self.tokens / self._seconds, self._tokens_per_second)
            metrics["speed/tokens_per_second"] = self._tokens_per_second
        if seconds_at_peak:
            self._mfu = _smooth(seconds_at_peak / self._seconds, self._mfu)
            metrics["speed/mfu"] = self._mfu
        self._steps = self._samples = 0
        self.tokens = self._seconds = self._data = self._transfer = 0.0
        return metrics


def _smooth(latest: float, previous: float | None) -> float:
    return latest if previous is None else 0.6 * latest + 0.4 * previous
