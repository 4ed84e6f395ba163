"""The side process that `mirror.py` starts for one tracker. It follows runs, or closes a sweep."""

import json
import logging
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar, copy_context
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

import psutil

from onward import terminal
from onward.run import oom, status
from onward.run.directory import Run
from onward.run.record import Status
from onward.search.sweep import Sweep
from onward.tracking import PACKAGER, bookkeeping, destinations, figure, mirror, syncing
from onward.tracking.copier import Activity, Copier, despite_disk, explain
from onward.tracking.destinations import Destination
from onward.tracking.tracker import TrackedRun, Tracker

log = terminal.log

_PASS_SECONDS = 1.0
_RETRY_SECONDS = 2.0
_HEARTBEAT_SECONDS = 0.2
_UPLOAD_SECONDS = 2.0
_UPLOAD_RETRY_SECONDS = 30.0
# Once the attempt is over, this many passes may fail: in all, and in a row without progress.
_FINAL_TRIES = 20
_FINAL_TRIES_WITHOUT_PROGRESS = 3
_FINAL_RETRY_SECONDS = 0.2
# A killed trainer's pipe may close before it has lost the run's lock.
_LOCK_SECONDS = 4.0
# A third of a core when the trainer wants all of it: enough for a point every 0.3 ms of the trainer's time.
_NICENESS = 3
# Each holds a lock until its files are sent, and a process may have few files open.
_MOST_OPEN_RUNS = 100
# A tracker that hangs over one run must not cost a queue's later runs their curves.
_STUCK_SECONDS = 120

_subject: ContextVar[Run | None] = ContextVar("subject", default=None)  # whose log a message goes to


class Parent(logging.Handler):
    """Owns the pipes to the process that started this one, and the warnings and errors that it is yet to hear."""

    def __init__(self, pid: int, name: str, *, is_queue: bool) -> None:
        super().__init__()
        self.pid = pid
        self.is_queue = is_queue
        # A run's path and whether it has ended. None only wakes the reader.
        self.news: SimpleQueue[tuple[str, bool] | None] = SimpleQueue()
        self._tracker = name
        self._done = False
        self._unsent = b""
        self._output = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)  # what a tracker prints goes to the log
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        with open(0, "rb", closefd=False) as lines:  # a fork closes `sys.stdin`, and would wait for its lock
            while (line := lines.readline()).endswith(b"]\n"):
                self.news.put(json.loads(line))
        self._done = True
        self.news.put(None)

    def emit(self, record: logging.LogRecord) -> None:
        run = _subject.get()
        # The log is on the run's disk, which may be what has failed.
        with suppress(OSError), open(mirror.log_file(run) if run else os.dup(2), "ab") as file:
            line = f"{time.strftime('%Y-%m-%dT%H:%M:%S')} {self._tracker} {terminal.line(record)}\n"
            file.write(line.encode(errors="backslashreplace"))
        if record.levelno >= (logging.ERROR if self.is_queue else logging.WARNING):
            self._unsent += json.dumps([record.levelno, record.getMessage()]).encode() + b"\n"

    def is_alive(self) -> bool:
        return os.getppid() == self.pid

    def is_done(self) -> bool:
        # A trainer's loader workers may outlive it and keep the pipe open, hence the second test.
        return self._done or not self.is_alive()

    def report(self, *, progress: bool = False) -> None:
        """It listens only once it is done, and until then the pipe would fill."""
        assert self.lock
        if self.is_done() and self.is_alive():
            with self.lock, suppress(BrokenPipeError):
                self._output.write(self._unsent + mirror.HEARTBEAT * progress)
                self._output.flush()
                self._unsent = b""


class Follower:
    """Owns the timing of one job's mirroring: its passes, its uploads and its retries. It waits for nothing."""

    def __init__(self, run: Run, followers: "Followers") -> None:
        self.run = run
        self.ended: float | None = None  # when
        self.due = 0.0  # infinite while it waits for an upload
        self.lock: bookkeeping.Lock | None = None
        self.error = ""
        self._all = followers
        self._config: dict[str, Any] = {}
        self._copier: Copier | None = None
        self._upload: Future[None] | None = None
        self._upload_is_last = False
        self._next_upload = 0.0
        self._final_tries = self._stuck = 0
        self._try_started = 0.0

    def end(self) -> None:
        self.ended = self.ended or time.monotonic()
        self.due = math.inf if self.due == math.inf else 0.0

    def is_due(self) -> bool:
        return self._upload.done() if self._upload and self.due == math.inf else self.due <= time.monotonic()

    def advance(self, *, finishing: bool) -> bool | None:
        """Once there is no more to do, returns whether the tracker has everything.

        Until the parent is `finishing`, a tracker that fails is tried for as long as it takes.
        """
        activity = self._all.activity
        activity.retrying = self._final_tries > 0
        try:
            if self._upload and self._upload_is_last:
                upload, self._upload = self._upload, None
                self._reporting(upload.result)
                self._reporting(self._close)
                return True
            self._try_started = time.monotonic()
            return despite_disk(partial(self._reporting, self._pass)) or None
        except Exception:  # whatever the tracker does, it has been reported
            self.due = time.monotonic() + (_FINAL_RETRY_SECONDS if finishing else self._all.retry_seconds())
        if self._upload is None:  # a sync on another host may be able to reach the tracker
            self.release()
        if finishing:
            self._final_tries += 1
            in_vain = activity.idle_seconds() > time.monotonic() - self._try_started
            self._stuck = self._stuck + 1 if in_vain else 0
        is_lost = self._stuck == _FINAL_TRIES_WITHOUT_PROGRESS or self._final_tries == _FINAL_TRIES
        return False if is_lost else None

    def release(self) -> None:
        if self.lock:
            self.lock.release()
        self.lock = None

    def _reporting(self, work: Callable[[], bool | None]) -> bool | None:
        try:
            return work()
        except Exception as error:
            self._report(error)
            try:
                self._close()  # the next pass starts afresh
            except Exception as later:
                log.info(explain(later, self._config))
            self._all.disconnect()
            raise

    def _close(self) -> None:
        copier = self._copier
        self._copier = None
        if copier:
            copier.close()

    def _pass(self) -> bool:
        """True if there is no more to do."""
        self.due = time.monotonic() + _FINAL_RETRY_SECONDS
        if self._upload and self._upload.done():
            if isinstance(error := self._upload.exception(), Exception):
                self._report(error)
                self._next_upload = time.monotonic() + _UPLOAD_RETRY_SECONDS
            self._upload = None
        if self.lock is None and not self._all.has_room():
            self.due += _PASS_SECONDS
            return False
        if not self._all.turn_to(self.run):
            return bool(self.ended)
        if (now := self._status()) == "queued" and not (self.ended or self._copier):
            return False  # until its attempt begins, a resume may be refused
        if not (copier := self._copier or self._connect()):
            return bool(self.ended) and now == "running"  # again, and that attempt has a mirror
        final = self.ended is not None and (now != "running" or time.monotonic() > self.ended + _LOCK_SECONDS)
        run = copier.update(now)
        if final and run is None and self._upload is None:
            self._close()
            return True
        if run and not self._upload and (final or time.monotonic() > self._next_upload):
            self._next_upload = time.monotonic() + _UPLOAD_SECONDS
            self._upload = self._all.send_files(copier.tracker, run)
            self._upload_is_last = final
        if final:
            self.due = math.inf
        elif not self.ended:
            self.due = time.monotonic() + _PASS_SECONDS
        return False

    def _status(self) -> Status:
        """Until the job ends there is little to work out, even where the file system has no locks."""
        stored = self.run.read().status
        return status.read(self.run) if self.ended or stored == "failed" else stored

    def _connect(self) -> Copier | None:
        """None if another mirror has the run."""
        destination = self._all.destination
        if self.lock is None:
            self._config = self.run.config()
            self._address = destination.address(self.run)
            lock = destination.lock(self.run, self._address)
            if not lock.acquire():
                return None
            self.lock = lock
        self._copier = Copier(self.run, self._all.tracker_for(self.run, self._address), self._all.activity)
        return self._copier

    def _report(self, error: Exception) -> None:
        if (text := explain(error, self._config)) != self.error:
            log.error(text)
        self.error = text


class Followers:
    """Owns what the followers of one tracker share: the connections, the thread that uploads, and the turns."""

    def __init__(self, destination: Destination, parent: Parent) -> None:
        self.destination = destination
        self.activity = Activity()
        self._parent = parent
        self._followers: list[Follower] = []
        self._connections: dict[str, Callable[[Run], Tracker]] = {}
        self._uploader = ThreadPoolExecutor(1)  # so that a large file does not hold back points
        self._niceness = _NICENESS
        self._kills = oom.Kills()
        self._refused = -math.inf  # when the tracker last answered with an error
        self._listened = time.monotonic()
        self._complete = True

    def serve(self) -> bool:
        """Mirror until the parent is done. True if the tracker then has everything."""
        threading.Thread(target=self._send_heartbeats, daemon=True).start()
        while not self._parent.is_done():
            self._take_turns(finishing=False)
        self._read_news(0)
        for follower in self._followers:
            follower.end()
            if not self._parent.is_queue and self._kills.any_recent():
                self._note_memory_kill(follower.run)
        while self._followers:
            self._take_turns(finishing=True)
        return self._complete

    def _take_turns(self, *, finishing: bool) -> None:
        """Each run that trains, and then for a while those that have ended, so that these hold back no curve."""
        dues = [0.0 if each.is_due() else each.due for each in self._followers]
        self._read_news(min(max(min(dues, default=math.inf) - time.monotonic(), 0), _PASS_SECONDS))
        until = math.inf
        for follower in sorted(filter(Follower.is_due, self._followers), key=lambda each: each.ended or 0):
            if follower.ended and time.monotonic() > (until := min(until, time.monotonic() + _PASS_SECONDS)):
                break
            _subject.set(follower.run)
            if (complete := follower.advance(finishing=finishing)) is not None:
                self._dismiss(follower, complete)

    def _read_news(self, wait: float) -> None:
        self._listened = time.monotonic()
        with suppress(Empty):
            while True:
                news = self._parent.news.get(timeout=wait)
                wait = 0
                if news is not None:
                    self._hear(Run(news[0]), ended=news[1])

    def _hear(self, run: Run, *, ended: bool) -> None:
        follower = next((each for each in self._followers if each.run == run and not each.ended), None)
        if follower is None:
            self._followers.append(follower := Follower(run, self))
        if ended:
            follower.end()

    def _dismiss(self, follower: Follower, complete: bool) -> None:
        self._followers.remove(follower)
        self._complete &= complete
        self._read_news(0)
        if complete and all(each.run != follower.run for each in self._followers):
            with suppress(OSError):  # the tracker has everything, whatever the disk does now
                file = bookkeeping.failure_file(follower.run, self.destination.name)
                despite_disk(partial(file.unlink, missing_ok=True))
        follower.release()

    def _note_memory_kill(self, run: Run) -> None:
        """A trainer in the foreground leaves no other process behind to tell of it."""
        deadline = time.monotonic() + _LOCK_SECONDS
        with suppress(OSError):  # the passes report a disk that fails
            while (now := status.read(run)) == "running" and time.monotonic() < deadline:
                time.sleep(0.05)
            if now == "lost":
                with run.editing() as record:
                    if record.status == "running" and record.attempts[-1].pid == self._parent.pid:
                        record.attempts[-1].error = oom.describe()

    def turn_to(self, run: Run) -> bool:
        """Have what the tracker prints go to the run's log. False until an attempt has made that, as its cue."""
        if self._parent.is_queue:
            if not mirror.log_file(run).exists():
                return False
            with mirror.log_file(run).open("ab") as file:
                sys.stdout.flush()
                os.dup2(file.fileno(), 1)
                os.dup2(file.fileno(), 2)
        return True

    def has_room(self) -> bool:
        return sum(each.lock is not None for each in self._followers if each.ended) < _MOST_OPEN_RUNS

    def tracker_for(self, run: Run, address: str) -> Tracker:
        if address not in self._connections:
            self._connections[address] = self.destination.connect(address, self.activity)
        tracker = self._connections[address](run)
        os.nice(self._niceness)  # only now, or a busy trainer would stretch the tracker's import
        self._niceness = 0
        return tracker

    def disconnect(self) -> None:
        self._connections.clear()
        self._refused = time.monotonic()

    def retry_seconds(self) -> float:
        """Longer the more runs wait for a tracker that is down."""
        return max(_RETRY_SECONDS, 0.1 * sum(bool(each.error) for each in self._followers))

    def send_files(self, tracker: Tracker, run: TrackedRun) -> "Future[None]":
        upload = self._uploader.submit(copy_context().run, despite_disk, partial(tracker.upload, run))
        upload.add_done_callback(lambda _: self._parent.news.put(None))
        return upload

    def _send_heartbeats(self) -> None:
        """Tell the parent of progress. Where it cannot, do its part too: end a mirror that makes none."""
        read = _bytes_read()
        parent_seen = time.monotonic()
        while True:
            time.sleep(_HEARTBEAT_SECONDS)
            # A tracker says nothing while it is imported or uploads, but it reads files all the while.
            before = read
            read = _bytes_read()
            if read - before > 1 << 14:
                self.activity.prepared()
            self._kills.any_recent()
            idle = self.activity.idle_seconds()
            self._parent.report(progress=idle < 1.5 * _HEARTBEAT_SECONDS)
            if self._parent.is_alive():
                parent_seen = time.monotonic()
            elif self._parent.is_queue and status.own_slurm_job():
                os._exit(1)  # the job's next start takes over these locks, and sends what is owed
            elif min(idle, time.monotonic() - parent_seen) > mirror.PATIENCE_SECONDS:
                log.error("The trainer is gone, and the tracker does not answer.")
                os._exit(1)
            waiting = [each.ended for each in self._followers if each.ended]
            waiting += [] if self._parent.news.empty() else [self._listened]
            if waiting and min(idle, time.monotonic() - max(self._refused, min(waiting))) > _STUCK_SECONDS:
                signal.raise_signal(signal.SIGKILL)  # so that the queue starts another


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
    owes_models = any(bookkeeping.is_owed(run, name) for run in runs)
    destination = destinations.named(name, packager=PACKAGER if owes_models else (), syncing=True)
    sync = syncing.Sync(destination)
    sync.update(
        run
        for run in runs
        if destination.is_live(run)
        and (bookkeeping.is_owed(run, name) or not bookkeeping.failure_file(run, name).exists())
    )
    return not sync.failed


def main() -> None:
    task, name, text = sys.argv[1:]
    details = json.loads(text)
    if task == "follow":
        # Out of the trainer's group: a KILL to that group is to be recorded, and a Ctrl-Z must not stop
        # this process while it holds the lock of a store that other runs share.
        os.setpgid(0, 0)
    os.chdir(details["folder"])
    if name != destinations.DEFAULT:  # a user's tracker lies where the user's other modules do
        sys.path += details["imports"]
    parent = Parent(details["parent"], name, is_queue=details.get("shared", False))
    log.addHandler(parent)
    log.setLevel(logging.INFO)
    log.propagate = False
    succeeded = False
    try:
        if task == "follow":
            destination = destinations.named(name, packager=details["packager"])
            succeeded = Followers(destination, parent).serve()
        else:
            succeeded = close(Path(details["path"]), name)
    except Exception as error:
        log.error(explain(error, {}))
    parent.report()
    # At once: the parent is waiting, and Python takes most of a second to unload a tracker's library.
    os._exit(0 if succeeded else 1)


if __name__ == "__main__":
    main()
