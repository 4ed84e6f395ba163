"""Starts the side processes that fill the trackers, one for each, and waits for them. Imports no tracker.

An attempt starts its own, unless it is in a queue whose process has started them for all its runs.
"""

import json
import logging
import os
import select
import shlex
import subprocess
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import IO

from onward import signals
from onward.errors import InputError
from onward.run import disk, leftovers, status
from onward.run.directory import Run
from onward.tracking import HOME, PACKAGER, destinations, syncing
from onward.tracking.bookkeeping import behind, failure_file, is_owed
from onward.tracking.copier import is_disk_fault
from onward.tracking.destinations import Destination

log = logging.getLogger(__name__)

# Well short of the ten seconds that are promised: a loaded machine is slow to start and end a process.
PATIENCE_SECONDS = 8.0
# A mirror that is killed again and again, perhaps for its memory, must not cost the run a start each time.
RESTARTS = 5
# A side process writes this for each bit of progress, between lines of JSON with its warnings and errors.
HEARTBEAT = b"\0"
_CLOSING_SECONDS = 120  # and one more for each run
# Names the run whose attempts leave the mirroring to their queue.
_SHARED = "ONWARD_MIRRORED_RUN"


class _SideProcess:
    """Owns a process of `__main__.py`, and what it has reported. An empty line on its input says that we wait."""

    def __init__(
        self,
        task: str,
        name: str,
        code: Sequence[str] = (),
        errors: IO[bytes] | int = subprocess.DEVNULL,
        **details: object,
    ) -> None:
        """`code` is the frozen code of its runs, which may hold Onward's own."""
        details = {"parent": os.getpid(), "folder": os.getcwd(), "imports": [*code, *sys.path], **details}
        hidden = ("PYTHONSAFEPATH", leftovers.MARK)  # it is to outlive a trainer that is killed
        with signals.blocked():
            self.process = subprocess.Popen(
                [sys.executable, "-m", __package__, task, name, json.dumps(details, default=str)],
                cwd=next((each for each in code if Path(each, "onward/tracking").is_dir()), HOME),
                env={key: value for key, value in os.environ.items() if key not in hidden},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                bufsize=0,
            )
        assert self.process.stdin and self.process.stdout
        self._input = self.process.stdin.fileno()
        os.set_blocking(self._input, False)
        self._unsent = b""
        self.output = self.process.stdout
        self.heard = b""
        self.has_ended = False

    def send(self, text: str = "") -> None:
        """Never waits: what does not fit the pipe goes with a later call."""
        self._unsent += text.encode()
        with suppress(BlockingIOError, BrokenPipeError):  # if it has died, its exit code tells
            self._unsent = self._unsent and self._unsent[os.write(self._input, self._unsent) :]

    def cause_of_failure(self) -> str | None:
        """Once it has been waited for. Its warnings are passed on."""
        cause = "The mirror ended early." if self.has_ended else "The mirror made no progress."
        for line in self.heard.replace(HEARTBEAT, b"").split(b"\n")[:-1]:
            level, text = json.loads(line)
            if level == logging.WARNING:
                log.warning(text)
            else:
                cause = text
        return cause if self.process.returncode else None


def _wait(sides: list[_SideProcess], patience: float, *, hurried: bool = False) -> None:
    """For all at once. One that makes no progress for `patience` seconds is ended, and if `hurried` any other."""
    with ExitStack() as ending:
        for side in sides:
            ending.enter_context(side.process)
            ending.callback(side.process.kill)
            side.send("\n")
        deadlines = dict.fromkeys(sides, time.monotonic() + patience)
        while deadlines:
            poll = select.poll()
            for side in deadlines:
                side.send()
                poll.register(side.output, select.POLLIN)
            ready = dict(poll.poll(max(0, min(deadlines.values()) - time.monotonic()) * 1000))
            for side, deadline in list(deadlines.items()):
                if side.output.fileno() not in ready:
                    if time.monotonic() >= deadline:
                        del deadlines[side]
                elif heard := side.output.read(1 << 16):
                    side.heard += heard
                    if HEARTBEAT in heard and not hurried:
                        deadlines[side] = time.monotonic() + patience
                else:
                    side.has_ended = True
                    del deadlines[side]
                    with suppress(subprocess.TimeoutExpired):
                        side.process.wait(PATIENCE_SECONDS)  # a kill now would pass for a failure


class _Feed:
    """Owns the runs that one tracker has yet to get in full, and the process that follows them."""

    def __init__(self, destination: Destination, code: Sequence[str]) -> None:
        self.destination = destination
        self.code = code
        self.runs: dict[Run, bool] = {}  # whether each has ended
        self.side: _SideProcess | None = None
        self.restarts = 0

    def tell(self, run: Run, *, ended: bool) -> None:
        self.runs[run] = ended
        if self.side:
            self.side.send(json.dumps([str(run.path), ended]) + "\n")

    def unfinished(self) -> dict[Run, bool]:
        name = self.destination.name
        return {run: ended for run, ended in self.runs.copy().items() if not ended or is_owed(run, name)}

    def bury(self, *, afresh: bool = False) -> bool:
        """Make way for another process, if this one was killed. `afresh` is whatever ended it, and however often."""
        self.restarts = 0 if afresh else self.restarts
        if not self.side or not (code := self.side.process.poll()):
            return False
        if not (afresh or (code < 0 and self.restarts < RESTARTS)):
            return False
        with self.side.process:
            self.side = None
        if code < 0:
            log.warning(
                f"The {self.destination.title} mirror was killed by signal {-code}. Starting another."
            )
        self.restarts += 1
        return True


class Mirror:
    """Owns the side processes of one attempt, or of a queue. Whatever becomes of them, training goes on."""

    def __init__(self, run: Run | None = None, packager: Sequence[str] = ()) -> None:
        """`run` is what this process trains. `packager` is the command that makes a checkpoint into a model."""
        self._own = self._unread = run
        self._packager = packager
        self._feeds: dict[tuple[str, ...], _Feed] = {}
        self.revive()

    def add(self, run: Run, code: Sequence[str]) -> dict[str, str]:
        """Follow a job that is about to start. Returns the variables that tell it so."""
        try:
            self._enlist(run, code)
        except (InputError, OSError) as error:
            log.debug(f"{run} is to start a mirror of its own: {error}")
            return {}
        self.revive()
        return {_SHARED: str(run.path)}

    def end(self, run: Run) -> None:
        """The run's job is over. What the trackers lack of it is sent while others train."""
        for feed in self._feeds.values():
            if feed.runs.get(run) is False:
                _record_failure(feed.destination, run, "")  # again, since a sync may have cleared it
                feed.tell(run, ended=True)

    def revive(self) -> None:
        """Start the mirrors that were killed, or could not start. Each carries on from what its tracker has."""
        try:
            self._start_missing()
        except (InputError, OSError) as error:
            log.debug(f"The mirror is to be started later: {error}")

    def _start_missing(self) -> None:
        """Raises only what `finish` is to report if it lasts."""
        if self._unread and os.environ.get(_SHARED) == str(self._unread.path):
            self._open_log().close()  # which is the queue's cue: until now the run could be refused
        elif self._unread:
            self._enlist(self._unread, ())
        self._unread = None
        for key, feed in list(self._feeds.items()):
            feed.bury()
            if feed.side:
                feed.side.send()
                continue
            feed.runs = feed.unfinished()
            with self._giving_up(feed.destination, list(feed.runs)):
                self._start(feed)
            if not feed.side:
                del self._feeds[key]

    @contextmanager
    def _giving_up(self, destination: Destination, runs: list[Run]) -> Iterator[None]:
        try:
            yield
        except (InputError, OSError) as error:
            if is_disk_fault(error):
                raise
            self._give_up(destination, runs, str(error))

    def _enlist(self, run: Run, code: Sequence[str]) -> None:
        with self._giving_up(destinations.named(destinations.DEFAULT), [run]):
            for destination in map(destinations.named, destinations.names(run)):
                with self._giving_up(destination, [run]):
                    self._feed(destination, run, code)

    def _feed(self, destination: Destination, run: Run, code: Sequence[str]) -> None:
        if not destination.is_live(run):
            return
        if obstacle := destination.describe_obstacle(run):
            destinations.warn_of_obstacle(destination, obstacle)
            return _record_failure(destination, run, obstacle)
        feed = self._feeds.setdefault((destination.name, *code), _Feed(destination, code))
        if self._own is None:  # now, since the queue may not live to see the run's end
            _record_failure(destination, run, "")
        feed.bury(afresh=True)
        feed.tell(run, ended=False)

    def _start(self, feed: _Feed) -> None:
        with self._open_log() as errors:
            details: dict[str, object] = {"packager": self._packager, "shared": self._own is None}
            if self._own is None and feed.runs:
                details["folder"] = next(iter(feed.runs)).launch_dir()
            feed.side = _SideProcess("follow", feed.destination.name, feed.code, errors, **details)
        for run, ended in reversed(list(feed.runs.items())):  # the oldest may be what ended the last process
            feed.tell(run, ended=ended)

    def _open_log(self) -> IO[bytes]:
        if self._own is None:  # each run's is opened in its turn
            return open(os.devnull, "wb")
        self._own.logs.mkdir(exist_ok=True)
        return log_file(self._own).open("ab")

    def is_busy_with(self, folder: Path) -> bool:
        feeds = list(self._feeds.values())
        ended = [run for feed in feeds for run, has_ended in feed.unfinished().items() if has_ended]
        return any(run.path.is_relative_to(folder.absolute()) for run in ended)

    def finish(self) -> None:
        """Wait while the mirrors make progress. Call it once the last status is written."""
        for feed in self._feeds.values() if self._own is None else ():
            feed.bury(afresh=True)
        while self._feeds or self._unread:
            try:
                disk.reading(self._own.path if self._own else Path(), self._start_missing)
            except (InputError, OSError) as error:
                if self._unread:
                    self._give_up(destinations.named(destinations.DEFAULT), [self._unread], str(error))
                self._unread = None
                for feed in self._feeds.values():
                    self._give_up(feed.destination, [] if feed.side else list(feed.runs), str(error))
            self._drain()

    def _drain(self) -> None:
        """Leaves the feeds whose process was killed meanwhile, and is to be started again."""
        # A job that has been warned must be requeued in time. Whoever closes the sweep sends what is still owed.
        hurried = bool(self._own is None and signals.pending() and status.own_slurm_job())
        _wait([feed.side for feed in self._feeds.values() if feed.side], PATIENCE_SECONDS, hurried=hurried)
        for key, feed in list(self._feeds.items()):
            if feed.side and not hurried:
                if feed.side.has_ended and feed.bury():
                    continue
                if cause := feed.side.cause_of_failure():
                    self._give_up(feed.destination, list(feed.unfinished()), cause)
            del self._feeds[key]

    def _give_up(self, destination: Destination, runs: list[Run], cause: str) -> None:
        for run in runs:
            if self._own:  # of a queue's runs, `advise` tells in one line
                _advise(destination, "this run", run, cause)
            _record_failure(destination, run, cause)


def log_file(run: Run) -> Path:
    return run.logs / "mirror.log"


def _record_failure(destination: Destination, run: Run, cause: str) -> None:
    file = failure_file(run, destination.name)
    with suppress(OSError):  # the cause may be this disk, and the log has just told of it
        file.parent.mkdir(exist_ok=True)
        file.write_text(cause, encoding="utf-8", errors="backslashreplace")


class _Sharing:
    """Owns the mirror of this process's queues, and a thread that closes their sweeps while they go on."""

    def __init__(self) -> None:
        self.mirror = Mirror(packager=PACKAGER)
        self._finished = threading.Event()
        self._closer = ThreadPoolExecutor(1)
        self._closed: list[tuple[Path, Future[None]]] = []

    def close_later(self, path: Path) -> None:
        def close() -> None:
            while self.mirror.is_busy_with(path):
                if self._finished.wait(0.5):
                    break
            if not signals.pending():
                _close(path, "this sweep")

        self._closed = [(old, each) for old, each in self._closed if not (old == path and each.cancel())]
        self._closed.append((path, self._closer.submit(close)))

    def finish(self) -> None:
        try:
            self.mirror.finish()
        finally:
            self._finished.set()
            self._closer.shutdown()
        for _, each in self._closed:
            each.result()


_sharing: _Sharing | None = None


@contextmanager
def sharing() -> Iterator[None]:
    """Inside, all the queues of this process have one mirror, and nothing waits for a tracker until the end."""
    global _sharing
    if _sharing:
        yield
        return
    _sharing = _Sharing()
    try:
        yield
    finally:
        ending, _sharing = _sharing, None
        ending.finish()


def shared() -> Mirror | None:
    """That of the queues. Without one, each attempt starts its own."""
    return _sharing.mirror if _sharing else None


def close_sweep(path: Path) -> None:
    """Draw a sweep's figure, and tell the trackers what has changed with no attempt to mirror it."""
    if _sharing:
        _sharing.close_later(path)
    else:
        _close(path, "this sweep")


def catch_up(run: Run) -> None:
    """Tell the trackers of a status that the run has got since its last attempt."""
    if log_file(run).exists() or run.read().mlflow_run_id:
        _close(run.path, "this run")


def _close(path: Path, subject: str) -> None:
    """In processes of their own, which can be ended if a tracker does not answer."""
    names = [destinations.DEFAULT]
    with suppress(InputError, OSError):  # a damaged run, which the first process meets too, and reports
        names = list(dict.fromkeys(chain(names, *map(destinations.names, syncing.left_behind(path)))))
    sides = [_SideProcess("close", name, path=path) for name in names]
    _wait(sides, _CLOSING_SECONDS + len(disk.names(path)))
    for name, side in zip(names, sides, strict=True):
        if (cause := side.cause_of_failure()) and not signals.pending():
            _advise(destinations.named(name), subject, Run(path), cause)


def advise(runs: list[Run], sweep: Run) -> None:
    """Pass on what the runs of a sweep could say only in their logs."""
    causes: dict[str, list[str]] = defaultdict(list)
    for run in runs:
        with suppress(OSError):  # advice must not fail a sweep
            for name in behind(run):
                cause = failure_file(run, name).read_text("utf-8")
                if cause and cause not in destinations.warned_obstacles:
                    causes[name].append(cause)
    for name, found in causes.items():
        _advise(destinations.named(name), f"{len(found)} of these runs", sweep, found[0])


def _advise(destination: Destination, subject: str, path: Run, cause: str) -> None:
    command = f"onward sync {shlex.quote(str(path))}{destinations.flag(destination)}"
    log.warning(f"{destination.title} is behind {subject}. Nothing is lost: run `{command}` later. {cause}")


def hint(run: Run) -> str:
    """The command that shows this run's curves."""
    return f"onward ui {shlex.quote(str(run))}"
