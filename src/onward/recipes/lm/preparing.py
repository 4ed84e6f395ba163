"""What long work on the data tells the person and the job that wait for it."""

import logging
import sys
import time
from collections.abc import Callable
from contextvars import ContextVar
from datetime import timedelta

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

log = logging.getLogger(__name__)

# Set by the check before a launch, which runs on the login node and never trains on what it gets.
check_only = ContextVar("check_only", default=False)
NOT_PREPARED = range(1)  # what that check gets in place of a dataset
# Set by a job, to hear that the work goes on. It raises to pause the work.
keep_alive: ContextVar[Callable[[], None]] = ContextVar("keep_alive", default=lambda: None)

LINE_SECONDS = 10


class Bar:
    """Owns a progress bar. Away from a terminal it logs lines instead, ever more rarely."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._began = time.monotonic()
        self._next_line = float(LINE_SECONDS)
        self._first: float | None = None
        self._bar = None
        if sys.stderr.isatty():
            console = Console(stderr=True)
            self._bar = Progress(
                console=console, transient=True, redirect_stdout=False, redirect_stderr=False
            )
            self._task = self._bar.add_task(escape(label), total=1)

    def show(self, fraction: float) -> None:
        if self._first is None:  # not 0, if the work is resumed
            self._first = fraction
        elapsed = time.monotonic() - self._began
        if self._bar is not None:
            self._bar.update(self._task, completed=fraction)
            self._bar.start()
        elif elapsed >= self._next_line:
            self._next_line = elapsed + max(LINE_SECONDS, elapsed / 10)
            gained = fraction - self._first
            left = f", {timedelta(seconds=int(elapsed * (1 - fraction) / gained))} left" if gained > 0 else ""
            log.info(f"{self._label}: {fraction:.0%}{left}")

    def close(self) -> None:
        if self._bar is not None and self._first is not None:
            self._bar.stop()
