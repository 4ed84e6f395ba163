"""The built-in schedules. Each gives the rate after warm-up as a fraction of the peak."""

import math
from collections.abc import Callable
from typing import NamedTuple


class Clock(NamedTuple):
    done: int  # updates before the one that is about to be made
    warmup: float
    total: float  # infinite while the length of the run is unknown
    floor: float
    updates: Callable[[object], float]  # a span, in updates


def _falling(clock: Clock, start: float, shape: Callable[[float], float]) -> float:
    if clock.done <= start or math.isinf(clock.total):
        return 1.0
    progress = min(1.0, (clock.done - start) / max(1.0, clock.total - start))
    return clock.floor + (1 - clock.floor) * shape(progress)


def constant(clock: Clock) -> float:
    return 1.0


def cosine(clock: Clock) -> float:
    return _falling(clock, clock.warmup, lambda progress: (1 + math.cos(math.pi * progress)) / 2)


def linear(clock: Clock) -> float:
    return _falling(clock, clock.warmup, lambda progress: 1 - progress)


def inverse_sqrt(clock: Clock) -> float:
    return math.sqrt(max(1.0, clock.warmup) / (clock.done + 1))


def wsd(clock: Clock, decay: object = "20%") -> float:
    """Warm up, stay stable, then decay linearly over the last `decay`."""
    return _falling(
        clock, max(clock.warmup, clock.total - clock.updates(decay)), lambda progress: 1 - progress
    )
