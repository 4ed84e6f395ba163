"""A rank's side of the watchdog. A thread renews the heartbeat and looks for `onward stop`.

Hangs are judged by `sentinel.py`, in a process of its own, since a hang may hold the GIL.
"""

import faulthandler
import logging
import math
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import IO

import psutil

from onward import signals
from onward.backend import compat
from onward.config.spans import Span
from onward.parallel import ranks
from onward.run import leftovers, logs, status
from onward.run.directory import Run
from onward.train import sentinel

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.25
# The sentinel starts after a second, so that a short attempt does not pay for its imports.
_DELAYED = "import os, sys, time; time.sleep(1); os.execv(sys.argv[1], sys.argv[1:])"

_active: dict[Path, "Watchdog"] = {}


@contextmanager
def watching(run: Run, timeout: Span | None) -> Iterator["Watchdog"]:
    """The run's watchdog. Nested uses share it, so it can start before the data and the model are built."""
    if run.path in _active:
        _active[run.path].progressed()
        yield _active[run.path]
        return
    with ExitStack() as cleanup:
        _active[run.path] = Watchdog(run, timeout, cleanup)
        cleanup.callback(_active.pop, run.path)
        yield _active[run.path]


def _scratch_file() -> IO[bytes]:
    """In memory where that can be, since a node's /tmp may be full."""
    return open(os.memfd_create("onward"), "r+b") if hasattr(os, "memfd_create") else tempfile.TemporaryFile()


class Watchdog:
    """Owns the sentinel, the thread, and the time at which this rank last made progress."""

    def __init__(self, run: Run, timeout: Span | None, cleanup: ExitStack) -> None:
        peers = ranks.join()
        self._run = run
        self._timeout = timeout
        self._pid = os.getpid()
        self._closed = threading.Event()
        self._beating = threading.Lock()
        self.heartbeat: Callable[[], None] | None = None
        self._error: Exception | None = None  # of the thread
        self._files = [cleanup.enter_context(_scratch_file()).fileno() for _ in range(2)]
        memory, dumps = self._files
        self._shared = sentinel.Shared.in_file(memory)
        self._shared.timeout = timeout.amount if timeout else math.inf
        self._shared.thread = threading.get_ident()
        self._shared.rank = peers.rank
        self._shared.ranks = peers.size
        self.progressed()
        if threading.current_thread() is threading.main_thread():
            earlier = signal.signal(sentinel.DUMP_SIGNAL, self._stand_still)
            cleanup.callback(signal.signal, sentinel.DUMP_SIGNAL, earlier or signal.SIG_DFL)
        faulthandler.register(sentinel.DUMP_SIGNAL, dumps, chain=True)  # forked workers inherit this
        cleanup.callback(faulthandler.unregister, sentinel.DUMP_SIGNAL)
        self._look_for_stop()
        mark = os.environ[leftovers.MARK] = uuid.uuid4().hex
        cleanup.callback(os.environ.pop, leftovers.MARK, None)
        self._sentinel = self._start_sentinel()
        born = psutil.Process(self._sentinel.pid).create_time()
        patience = timeout.amount if timeout else None
        leftovers.newest = leftovers.ChildProcesses(self._pid, mark, born, patience, partial(logs.keep, run))
        self._thread = threading.Thread(target=self._keep_watch, name="onward-watch", daemon=True)
        self._thread.start()
        cleanup.callback(self._close)

    def _start_sentinel(self) -> "subprocess.Popen[bytes]":
        arguments = [self._run.path.absolute(), self._timeout, self._pid, *self._files]
        command = [sys.executable, "-m", sentinel.__name__, *map(str, arguments)]
        with signals.blocked():
            return subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _DELAYED, *command],
                # `-m` searches its working directory first: make that this Onward's home, not the user's.
                cwd=Path(__file__).parents[2],
                env={name: value for name, value in os.environ.items() if name != "PYTHONSAFEPATH"},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=self._files,
            )

    def progressed(self) -> None:
        self._shared.progressed = time.monotonic()

    def check_in(self) -> None:
        """As `progressed`, where the thread's failure may be raised."""
        self._shared.progressed = time.monotonic()
        if self._error is not None:
            raise self._error

    def began(self, attempt_id: str) -> None:
        """From now on, a hang is not held against any other attempt."""
        self._shared.attempt = attempt_id.encode()
        self.progressed()

    def stop_heartbeat(self) -> None:
        with self._beating:
            self.heartbeat = None

    def disarm(self) -> None:
        """What is left to do has a time limit of its own."""
        self._shared.timeout = math.inf

    def _stand_still(self, *_: object) -> None:
        """The signal for a dump may break a hang. The rank must not go on while its failure is recorded."""
        while self._shared.order != sentinel.WORK and os.getpid() == self._pid:
            time.sleep(0.05)

    def _look_for_stop(self) -> None:
        if self._shared.rank == 0 and self._run.stop_request.exists():
            signals.request(signal.SIGTERM)

    def _keep_watch(self) -> None:
        beat = time.monotonic()
        while not self._closed.wait(_POLL_SECONDS):
            try:
                if self._shared.order != sentinel.WORK:
                    self._await_order()
                if (self._sentinel.poll() or 0) < 0:  # it was killed
                    self._sentinel = self._start_sentinel()
                self._look_for_stop()
                with self._beating:
                    if self.heartbeat is not None and time.monotonic() - beat >= status.HEARTBEAT_SECONDS:
                        beat = time.monotonic()
                        self.heartbeat()
            except OSError as error:  # a shared disk may falter; a save that fails ends the run
                log.warning(f"The run's record could not be updated: {error}")
            except Exception as error:
                self._error = error
                self.heartbeat = None

    def _await_order(self) -> None:
        try:
            for backend, trace in compat.flight_records().items():
                (self._run.logs / f"{backend}_trace_rank_{self._shared.rank}.json").write_bytes(trace)
        finally:
            while self._shared.order == sentinel.WAIT and self._sentinel.poll() is None:
                time.sleep(0.05)
            if self._shared.order != sentinel.WORK:
                os._exit(1)

    def _close(self) -> None:
        self._closed.set()
        self._thread.join()
        self._sentinel.kill()
        self._sentinel.wait()
