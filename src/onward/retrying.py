"""Trying again after a fault that may pass."""

import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

_LONGEST_PAUSE = 30


def tries(pauses: Iterable[float]) -> Iterator[None]:
    """Yields at once, and again after each pause. For work that fails by its result, not by raising."""
    yield
    for pause in pauses:
        time.sleep(pause)
        yield


def retry(work: Callable[[], T], may_pass: Callable[[Exception], bool], pauses: Iterable[float]) -> T:
    """The result of `work`, which is tried again after each pause while its error is one that may pass."""
    for _ in tries(pauses):
        try:
            return work()
        except Exception as error:
            if not may_pass(error):
                raise
            last = error
    raise last


def backoff(seconds: float) -> Iterator[float]:
    """Ever longer pauses, until `seconds` have passed since this call."""
    deadline = time.monotonic() + seconds

    def pauses() -> Iterator[float]:
        pause = 1
        while time.monotonic() < deadline:
            yield pause
            pause = min(2 * pause, _LONGEST_PAUSE)

    return pauses()
