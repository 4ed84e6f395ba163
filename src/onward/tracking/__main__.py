"""The side process that `mirror.py` starts for one tracker. It follows an attempt, or closes a sweep."""

import json
import logging
import os
import select
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from onward import terminal
from onward.retrying import tries
from onward.run import oom, status
from onward.run.directory import Run
from onward.run.record import Status
from onward.search.sweep import Sweep
from onward.tracking import bookkeeping, destinations, figure, mirror, syncing
from onward.tracking.copier import Activity, Copier, despite_disk, explain
from onward.tracking.destinations import Destination

log = terminal.log

_PASS_SECONDS = 1.0
_RETRY_SECONDS = 2.0
_HEARTBEAT_SECONDS = 0.2
_UPLOAD_SECONDS = 2.0
_UPLOAD_RETRY_SECONDS = 30.0
# Once the attempt is over, this many passes may fail: in all, and in a row without progress.
_FINAL_TRIES = 20
_FINAL_TRIES_WITHOUT_PROGRESS = 3
# A killed trainer's pipe may close before it has lost the run's lock.
_LOCK_PAUSES = (0.01, 0.05, 0.2, 0.5, 1.0, 2.0)
# A third of a core when the trainer wants all of it: enough for a point every 0.3 ms of the trainer's time.
_NICENESS = 3


class Parent(logging.Handler):
    """Owns the pipes to the process that started this one, and the warnings and errors that it is yet to hear."""

    def __init__(self, pid: int, name: str) -> None:
        super().__init__()
        self.pid = pid
        self._tracker = name
        self._unsent = b""
        self._output = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)  # what a tracker prints goes to the log

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # the log is on the run's disk, which may be what has failed
            print(time.strftime("%Y-%m-%dT%H:%M:%S"), self._tracker, terminal.line(record), file=sys.stderr)
        if record.levelno >= logging.WARNING:
            self._unsent += json.dumps([record.levelno, record.getMessage()]).encode() + b"\n"

    def is_alive(self) -> bool:
        return os.getppid() == self.pid

    def is_done(self, wait: float = 0.0) -> bool:
        # A trainer's loader workers may outlive it and keep the pipe open, hence the second test.
        return bool(select.select([sys.stdin], [], [], wait)[0]) or not self.is_alive()

    def report(self, *, progress: bool = False) -> None:
        """It listens only once it is done, and until then the pipe would fill."""
        assert self.lock
        if self.is_done() and self.is_alive():
            with self.lock, suppress(BrokenPipeError):
                self._output.write(self._unsent + mirror.HEARTBEAT * progress)
                self._output.flush()
                self._unsent = b""


class Follower:
    """Owns the timing of one attempt's mirroring: its passes, its uploads and its retries."""

    def __init__(self, run: Run, destination: Destination, trainer: Parent) -> None:
        self._run = run
        self._destination = destination
        self._trainer = trainer
        self._config: dict[str, Any] = {}
        self._lock: bookkeeping.Lock | None = None
        self._copier: Copier | None = None
        self._activity = Activity()
        self._uploader = ThreadPoolExecutor(1)  # so that a large file does not hold back points
        self._upload: Future[None] | None = None
        self._next_upload = 0.0
        self._niceness = _NICENESS
        self._last_error = ""
        self._kills = oom.Kills()

    def follow(self) -> bool:
        """Mirror until the attempt is over. True if the tracker then has everything."""
        threading.Thread(target=self._send_heartbeats, daemon=True).start()
        pause = 0.0
        while not self._trainer.is_done(wait=pause):
            pause = _PASS_SECONDS if self._try_pass(final=False) else _RETRY_SECONDS
        if self._kills.any_recent():
            self._note_memory_kill()
        stuck = 0
        for _ in tries([0.2] * (_FINAL_TRIES - 1)):
            started = time.monotonic()
            if self._try_pass(final=True):
                return True
            stuck = stuck + 1 if self._activity.idle_seconds() > time.monotonic() - started else 0
            if stuck == _FINAL_TRIES_WITHOUT_PROGRESS:
                break
            self._activity.retrying = True
        return False

    def _note_memory_kill(self) -> None:
        """A trainer in the foreground leaves no other process behind to tell of it."""
        with suppress(OSError):  # the passes report a disk that fails
            if self._status(final=True) == "lost":
                with self._run.editing() as record:
                    if record.status == "running" and record.attempts[-1].pid == self._trainer.pid:
                        record.attempts[-1].error = oom.describe()

    def _try_pass(self, *, final: bool) -> bool:
        def once() -> None:
            try:
                self._pass(final)
            except Exception as error:
                self._report(error)
                self._copier = None  # the next pass starts afresh
                raise

        try:
            despite_disk(once)
        except Exception:  # whatever the tracker does, it has been reported
            return False
        return True

    def _pass(self, final: bool) -> None:
        copier = self._copier = self._copier or self._connect()
        if (run := copier.update(self._status(final))) is None:
            return
        if self._upload and (final or self._upload.done()):
            if isinstance(error := self._upload.exception(), Exception):
                self._report(error)
                self._next_upload = time.monotonic() + _UPLOAD_RETRY_SECONDS
            self._upload = None
        if final:
            copier.tracker.upload(run)
        elif self._upload is None and time.monotonic() > self._next_upload:
            self._next_upload = time.monotonic() + _UPLOAD_SECONDS
            self._upload = self._uploader.submit(copier.tracker.upload, run)

    def _status(self, final: bool) -> Status:
        if not final:  # there is little to work out, even where the file system has no locks
            stored = self._run.read().status
            return status.read(self._run) if stored == "failed" else stored
        for _ in tries(_LOCK_PAUSES):
            if (now := status.read(self._run)) != "running":
                break
        return now

    def _connect(self) -> Copier:
        if self._lock is None:
            self._config = self._run.config()
            self._address = self._destination.address(self._run)
            lock = self._destination.lock(self._run, self._address)
            while not lock.acquire():
                time.sleep(0.1)
            self._lock = lock
        tracker = self._destination.connect(self._address, self._activity)(self._run)
        os.nice(self._niceness)  # only now, or a busy trainer would stretch the tracker's import
        self._niceness = 0
        return Copier(self._run, tracker, self._activity)

    def _report(self, error: Exception) -> None:
        if (text := explain(error, self._config)) != self._last_error:
            log.error(text)
        self._last_error = text

    def _send_heartbeats(self) -> None:
        """Tell the trainer of progress. If it is dead, do its part too: end a mirror that makes none."""
        read = _bytes_read()
        trainer_seen = time.monotonic()
        while True:
            time.sleep(_HEARTBEAT_SECONDS)
            # A tracker says nothing while it is imported or uploads, but it reads files all the while.
            before = read
            read = _bytes_read()
            if read - before > 1 << 14:
                self._activity.prepared()
            self._kills.any_recent()
            idle = self._activity.idle_seconds()
            self._trainer.report(progress=idle < 1.5 * _HEARTBEAT_SECONDS)
            if self._trainer.is_alive():
                trainer_seen = time.monotonic()
            elif min(idle, time.monotonic() - trainer_seen) > mirror.PATIENCE_SECONDS:
                log.error("The trainer is gone, and the tracker does not answer.")
                os._exit(1)


def _bytes_read() -> int:
    """By this process, where the system counts them."""
    try:
        return int(psutil.Process().io_counters().read_chars)
    except (AttributeError, OSError, psutil.Error):
        return 0


def close(path: Path, name: str) -> bool:
    """Sync what the mirrors of a run or sweep have left behind. True if the tracker then has everything."""
    if name == destinations.DEFAULT and Sweep(path).exists():  # its process is always started
        figure.renew(Sweep(path))
    runs = syncing.left_behind(path)
    destination = destinations.named(name, syncing=True)
    sync = syncing.Sync(destination)
    sync.update(
        run for run in runs if destination.is_live(run) and not destinations.failure_file(run, name).exists()
    )
    return not sync.failed


def main() -> None:
    task, path, name, text = sys.argv[1:]
    details = json.loads(text)
    if task == "follow":
        # Out of the trainer's group: a KILL to that group is to be recorded, and a Ctrl-Z must not stop
        # this process while it holds the lock of a store that other runs share.
        os.setpgid(0, 0)
    os.chdir(details["folder"])
    if name != destinations.DEFAULT:  # a user's tracker lies where the user's other modules do
        sys.path += details["imports"]
    parent = Parent(details["parent"], name)
    log.addHandler(parent)
    log.setLevel(logging.INFO)
    log.propagate = False
    succeeded = False
    try:
        if task == "follow":
            destination = destinations.named(name, packager=details["packager"])
            succeeded = Follower(Run(path), destination, parent).follow()
        else:
            succeeded = close(Path(path), name)
    except Exception as error:
        log.error(explain(error, {}))
    parent.report()
    # At once: the parent is waiting, and Python takes most of a second to unload a tracker's library.
    os._exit(0 if succeeded else 1)


if __name__ == "__main__":
    main()
