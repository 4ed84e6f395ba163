"""The side process of an attempt: mirrors the run until the attempt is over. `runs.mirror` starts it."""

import logging
import math
import os
import select
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import psutil

from onward.run import status
from onward.run.directory import Run
from onward.tracking import bookkeeping, connection, mirror, stores
from onward.tracking.progress import Progress

if TYPE_CHECKING:
    from onward.tracking.artifacts import Artifacts
    from onward.tracking.replica import MlflowRunMirror
    from onward.tracking.store import Store

log = logging.getLogger(__name__)

_PASS_SECONDS = 1.0
_RETRY_SECONDS = 2.0
_HEARTBEAT_SECONDS = 0.2
_UPLOAD_SECONDS = 2.0
_UPLOAD_RETRY_SECONDS = 30.0
_LOG_SECONDS = 10.0
_LOG_BYTES_PER_SECOND = 50_000
# Once the attempt is over, this many passes may fail: in all, and in a row without progress.
_FINAL_TRIES = 20
_FINAL_TRIES_WITHOUT_PROGRESS = 3
# And this many for a fault of the disk, which may outlast those. The trainer's patience holds all the same.
_FINAL_TRIES_ON_DISK = 100
# A third of a core when the trainer wants all of it: enough for a point every 0.3 ms of the trainer's time.
_NICENESS = 3


class LiveMirror:
    """Owns the timing of one attempt's mirroring: its passes, its uploads and its retries."""

    def __init__(self, run: Run, trainer_pid: int) -> None:
        self._run = run
        self._trainer_pid = trainer_pid
        self._config: dict[str, Any] = {}
        self._uri = ""
        self._lock: bookkeeping.Lock | None = None
        self._progress = Progress()
        self._uploader = ThreadPoolExecutor(1)  # so that a large file does not hold back points
        self._upload: Future[None] | None = None
        self._mirroring: tuple[Store, MlflowRunMirror] | None = None
        self._artifacts: Artifacts | None = None
        self._next_upload = 0.0
        self._log_sent = -math.inf
        self._last_sweep_update = ""
        self._priority_lowered = False
        self._last_error = ""

    def follow(self) -> bool:
        """Mirror until the attempt is over. True if the store then has everything."""
        threading.Thread(target=self._send_heartbeats, daemon=True).start()
        failures = 0
        disk_failures = 0
        stuck = 0
        while (
            failures < _FINAL_TRIES
            and disk_failures < _FINAL_TRIES_ON_DISK
            and stuck < _FINAL_TRIES_WITHOUT_PROGRESS
        ):
            over = self._is_over()
            started = time.monotonic()
            try:
                self._pass(over)
            except Exception as error:  # whatever the store does, the next pass starts afresh
                self._report(error)
                self._mirroring = None
                if over:
                    if mirror.is_disk_fault(error):
                        disk_failures += 1
                    else:
                        failures += 1
                        stuck = stuck + 1 if self._progress.idle_seconds() > time.monotonic() - started else 0
                    self._progress.retrying = True
                    time.sleep(0.2)
                self._is_over(wait=_RETRY_SECONDS)
            else:
                if over:
                    return True
                self._is_over(wait=_PASS_SECONDS)
        return False

    def _pass(self, over: bool) -> None:
        if self._mirroring is None:
            self._mirroring = self._connect()
        from onward.tracking import sweeps
        from onward.tracking.artifacts import Artifacts

        store, replica = self._mirroring
        # While the trainer lives there is nothing to work out, even where the file system has no locks.
        now = self._run.read().status
        if over or now == "failed":
            now = status.read(self._run)
        if (target := replica.update(self._run.read(), now)) is None:
            return
        if self._last_sweep_update != (state := f"{target.info.run_id} {now}"):
            sweeps.update(self._run, store, target)
            self._last_sweep_update = state
        if self._upload and (over or self._upload.done()):
            if isinstance(error := self._upload.exception(), Exception):
                self._report(error)
                self._next_upload = time.monotonic() + _UPLOAD_RETRY_SECONDS
            self._upload = None
        if over or (self._upload is None and time.monotonic() > self._next_upload):
            if self._artifacts is None or self._artifacts.target is not target:
                self._artifacts = Artifacts(self._run, store, target)
            self._next_upload = time.monotonic() + _UPLOAD_SECONDS
            self._upload = self._uploader.submit(self._artifacts.update, logs=over or self._log_is_due())
            if over:
                self._upload.result()
        if over and now == "finished":
            self._upload = self._uploader.submit(self._log_model, store, target)
            self._upload.result()

    def _log_is_due(self) -> bool:
        """A log is sent whole, so a long one is sent less often."""
        size = self._run.log_file().stat().st_size if self._run.log_file().exists() else 0
        if time.monotonic() - self._log_sent < max(_LOG_SECONDS, size / _LOG_BYTES_PER_SECOND):
            return False
        self._log_sent = time.monotonic()
        return True

    def _log_model(self, store: "Store", target: Any) -> None:
        with self._progress.working():
            from onward.tracking import models
        models.update(self._run, store, target)

    def _connect(self) -> "tuple[Store, MlflowRunMirror]":
        if self._lock is None:
            self._config = self._run.config()
            self._uri = stores.tracking_uri(self._run)
            lock = connection.lock(self._run, self._uri)
            while not lock.acquire():
                time.sleep(0.1)
            self._lock = lock
        store = connection.connect(self._uri, self._progress)
        from onward.tracking.replica import MlflowRunMirror

        if not self._priority_lowered:  # only now, or a busy trainer would stretch the import
            os.nice(_NICENESS)
            self._priority_lowered = True
        return store, MlflowRunMirror(self._run, store, own=True)

    def _is_over(self, wait: float = 0.0) -> bool:
        # The trainer's loader workers may outlive it and keep the pipe open, hence the second test.
        return bool(select.select([sys.stdin], [], [], wait)[0]) or os.getppid() != self._trainer_pid

    def _report(self, error: Exception) -> None:
        if (text := connection.explain(error, self._config)) != self._last_error:
            log.error(text)
        self._last_error = text

    def _send_heartbeats(self) -> None:
        """Tell the trainer of progress. If it is dead, do its part too: end a mirror that makes none."""
        os.set_blocking(sys.stdout.fileno(), False)
        read = _bytes_read()
        trainer_seen = time.monotonic()
        while True:
            time.sleep(_HEARTBEAT_SECONDS)
            # MLflow says nothing during an upload, but a file that is being read is being sent.
            before = read
            read = _bytes_read()
            if self._upload and read - before > 1 << 14:
                self._progress.prepared()
            idle = self._progress.idle_seconds()
            if idle < 1.5 * _HEARTBEAT_SECONDS:
                with suppress(BlockingIOError, BrokenPipeError):  # nobody listens until the attempt is over
                    os.write(sys.stdout.fileno(), b".")
            if os.getppid() == self._trainer_pid:
                trainer_seen = time.monotonic()
            elif min(idle, time.monotonic() - trainer_seen) > mirror.PATIENCE_SECONDS:
                log.error("The trainer is gone, and the store does not answer.")
                os._exit(1)


def _bytes_read() -> int:
    """By this process, where the system counts them."""
    try:
        return int(psutil.Process().io_counters().read_chars)
    except (AttributeError, OSError, psutil.Error):
        return 0
