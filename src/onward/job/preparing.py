"""The time in which a job builds its data. A recipe may tokenize for hours then, before any loop can pause."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from onward import signals
from onward.recipes.lm.cache import NOT_PREPARED as NOT_PREPARED
from onward.recipes.lm.cache import check_only, keep_alive
from onward.run import lifecycle
from onward.run.directory import Run


class Paused(BaseException):
    """The run was paused by the signal `number` before it could train."""

    def __init__(self, number: int) -> None:
        self.number = number


@contextmanager
def checking_only() -> Iterator[None]:
    """Inside, a recipe makes sure that its sources can be read, and leaves the work on them to the job."""
    token = check_only.set(True)
    try:
        yield
    finally:
        check_only.reset(token)


@contextmanager
def pausable(run: Run, progressed: Callable[[], None], *, queued: bool) -> Iterator[None]:
    """Inside, a recipe's signs of life reach the watchdog, and raise `Paused` when it is time to stop.

    If the run was `queued` as the ranks met, they learn from its status that one of them has had a signal.
    """

    def report() -> None:
        progressed()
        stopped = run.stop_request.exists() or (queued and run.read().status == "paused")
        if signals.pending() or stopped:
            with run.editing() as record:
                if lifecycle.allows(record, "withdraw"):
                    lifecycle.apply(record, "withdraw")
            raise Paused(signals.pending() or signal.SIGTERM)

    token = keep_alive.set(report)
    try:
        yield
    finally:
        keep_alive.reset(token)
