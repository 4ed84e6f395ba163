"""A thread beside the loop: renews the heartbeat, looks for `onward stop`, and notices a hang."""

import logging
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable

from onward import signals
from onward.runs import status, writer
from onward.runs.directory import Run
from onward.settings.spans import Span

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.25
# For the other ranks to dump their stacks before this one's exit ends them.
_LINGER_SECONDS = 2


class Watchdog:
    """Owns the thread, and the time at which the loop last made progress."""

    def __init__(self, run: Run, rank: int, timeout: Span | None) -> None:
        self._run = run
        self._rank = rank
        self._timeout = timeout
        self._loop = threading.get_ident()
        self._closed = threading.Event()
        self.heartbeat: Callable[[], None] | None = None
        self.error: Exception | None = None  # for the loop to raise
        self.progressed()
        self._look_for_stop()
        self._thread = threading.Thread(target=self._keep_watch, name="onward-watch", daemon=True)
        self._thread.start()

    def progressed(self) -> None:
        self._progressed = time.monotonic()

    def _look_for_stop(self) -> None:
        if self._rank == 0 and self._run.stop_request.exists():
            signals.request(signal.SIGTERM)

    def _keep_watch(self) -> None:
        beat = looked = time.monotonic()
        while not self._closed.wait(_POLL_SECONDS):
            now = time.monotonic()
            if now - looked > 10:  # the whole process was suspended, which is no hang
                self.progressed()
            looked = now
            try:
                self._look_for_stop()
                if self.heartbeat is not None and now - beat >= status.HEARTBEAT_SECONDS:
                    beat = now
                    self.heartbeat()
            except OSError as error:  # a shared disk may falter; a save that fails ends the run
                log.warning(f"The run's record could not be updated: {error}")
            except Exception as error:
                self.error = error
                self.heartbeat = None
            if self._timeout is not None and now - self._progressed > self._timeout.amount:
                self._give_up()

    def _give_up(self) -> None:
        stack = traceback.extract_stack(sys._current_frames()[self._loop])
        if any(os.path.basename(frame.filename).startswith(("bdb.py", "pydevd")) for frame in stack):
            self.progressed()  # someone is debugging
            return
        message = (
            f"The watchdog saw no progress for {self._timeout}. If that is no hang, raise `watchdog`. "
            f"The stack of rank {self._rank}:\n{''.join(stack.format())}"
        )
        try:
            log.error(message)
            writer.record_failure(self._run, message, transient=True)
            time.sleep(_LINGER_SECONDS)
        finally:
            os._exit(1)

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
