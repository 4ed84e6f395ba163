"""Starts the side processes that fill a run's trackers, one for each, and waits for them. Imports no tracker."""

import json
import logging
import os
import select
import shlex
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from itertools import chain
from pathlib import Path
from typing import IO

from onward import signals
from onward.errors import InputError
from onward.run import disk, leftovers
from onward.run.directory import Run
from onward.tracking import HOME, destinations, syncing
from onward.tracking.copier import is_disk_fault
from onward.tracking.destinations import Destination, failure_file

log = logging.getLogger(__name__)

# Well short of the ten seconds that are promised: a loaded machine is slow to start and end a process.
PATIENCE_SECONDS = 8.0
# A mirror that is killed again and again, perhaps for its memory, must not cost the run a start each time.
RESTARTS = 5
# A side process writes this for each bit of progress, between lines of JSON with its warnings and errors.
HEARTBEAT = b"\0"
_CLOSING_SECONDS = 120  # and one more for each run


class _SideProcess:
    """Owns a process of `__main__.py`, and what it has reported. A byte on its input says that we wait for it."""

    def __init__(
        self, task: str, path: Path, name: str, packager: Sequence[str], errors: IO[bytes] | int
    ) -> None:
        details = {"parent": os.getpid(), "folder": os.getcwd(), "imports": sys.path, "packager": packager}
        hidden = ("PYTHONSAFEPATH", leftovers.MARK)  # it is to outlive a trainer that is killed
        self.process = subprocess.Popen(
            [sys.executable, "-m", __package__, task, str(path), name, json.dumps(details, default=str)],
            cwd=HOME,
            env={key: value for key, value in os.environ.items() if key not in hidden},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            bufsize=0,
        )
        assert self.process.stdin and self.process.stdout
        self.input = self.process.stdin
        self.output = self.process.stdout
        self.heard = b""
        self.has_ended = False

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


def _wait(sides: list[_SideProcess], patience: float) -> None:
    """For all at once. One that makes no progress for `patience` seconds is ended."""
    with ExitStack() as ending:
        for side in sides:
            ending.enter_context(side.process)
            ending.callback(side.process.kill)
            with suppress(BrokenPipeError):  # it has died, which its exit code tells
                side.input.write(b".")
        deadlines = dict.fromkeys(sides, time.monotonic() + patience)
        while deadlines:
            poll = select.poll()
            for side in deadlines:
                poll.register(side.output, select.POLLIN)
            ready = dict(poll.poll(max(0, min(deadlines.values()) - time.monotonic()) * 1000))
            for side, deadline in list(deadlines.items()):
                if side.output.fileno() not in ready:
                    if time.monotonic() >= deadline:
                        del deadlines[side]
                elif heard := side.output.read(1 << 16):
                    side.heard += heard
                    if HEARTBEAT in heard:
                        deadlines[side] = time.monotonic() + patience
                else:
                    side.has_ended = True
                    del deadlines[side]
                    with suppress(subprocess.TimeoutExpired):
                        side.process.wait(0.5)


class Mirror:
    """Owns the side processes of one attempt. Whatever becomes of them, training goes on."""

    def __init__(self, run: Run, packager: Sequence[str] = ()) -> None:
        """`packager` is the command that makes a checkpoint into a model's folder."""
        self._run = run
        self._packager = packager
        self._unstarted: list[Destination] | None = None  # until the config has been read
        self._sides: dict[Destination, _SideProcess] = {}
        self._restarts: dict[Destination, int] = defaultdict(int)
        self.revive()

    def revive(self) -> None:
        """Start the mirrors that were killed, or could not start. Each carries on from what its tracker has."""
        try:
            self._start_missing()
        except (InputError, OSError) as error:
            log.debug(f"The mirror is to be started later: {error}")

    def _start_missing(self) -> None:
        """Raises only what `finish` is to report if it lasts."""
        if self._unstarted is None:
            self._unstarted = [destinations.named(name) for name in destinations.names(self._run)]
        for destination, side in list(self._sides.items()):
            if (side.process.poll() or 0) < 0 and self._restarts[destination] < RESTARTS:
                with self._sides.pop(destination).process as dead:
                    number = -dead.returncode
                log.warning(
                    f"The {destination.title} mirror was killed by signal {number}. Starting another."
                )
                self._restarts[destination] += 1
                self._unstarted.append(destination)
        while self._unstarted:
            try:
                self._start(self._unstarted[0])
            except (InputError, OSError) as error:
                if is_disk_fault(error):
                    raise
                self._give_up(self._unstarted[0], str(error))
            del self._unstarted[0]

    def _start(self, destination: Destination) -> None:
        if not destination.is_live(self._run):
            return
        if obstacle := destination.describe_obstacle(self._run):
            destinations.warn_of_obstacle(destination, obstacle)
            return self._record_failure(destination, obstacle)
        self._run.logs.mkdir(exist_ok=True)
        with (self._run.logs / "mirror.log").open("ab") as errors, signals.blocked():
            side = _SideProcess("follow", self._run.path, destination.name, self._packager, errors)
            self._sides[destination] = side

    def finish(self) -> None:
        """Wait while the mirrors make progress. Call it once the attempt's last status is written."""
        try:
            disk.reading(self._run.path, self._start_missing)
        except (InputError, OSError) as error:
            for destination in self._unstarted or [destinations.named(destinations.DEFAULT)]:
                self._give_up(destination, str(error))
        sides = self._sides
        self._sides = {}
        self._unstarted = []
        _wait(list(sides.values()), PATIENCE_SECONDS)
        for destination, side in sides.items():
            if cause := side.cause_of_failure():
                self._give_up(destination, cause)
            else:
                with suppress(OSError):  # the tracker has everything, whatever the disk does now
                    failure_file(self._run, destination.name).unlink(missing_ok=True)

    def _give_up(self, destination: Destination, cause: str) -> None:
        _advise(destination, "this run", self._run, cause)
        self._record_failure(destination, cause)

    def _record_failure(self, destination: Destination, cause: str) -> None:
        file = failure_file(self._run, destination.name)
        with suppress(OSError):  # the cause may be this disk, and the log has just told of it
            file.parent.mkdir(exist_ok=True)
            file.write_text(cause, encoding="utf-8", errors="backslashreplace")


def close_sweep(path: Path) -> None:
    """Draw a sweep's figure, and tell the trackers what has changed with no attempt to mirror it."""
    _close(path, "this sweep")


def catch_up(run: Run) -> None:
    """Tell the trackers of a status that the run has got since its last attempt."""
    if (run.logs / "mirror.log").exists() or run.read().mlflow_run_id:
        _close(run.path, "this run")


def _close(path: Path, subject: str) -> None:
    """In processes of their own, which can be ended if a tracker does not answer."""
    names = [destinations.DEFAULT]
    with suppress(InputError, OSError):  # a damaged run, which the first process meets too, and reports
        names = list(dict.fromkeys(chain(names, *map(destinations.names, syncing.left_behind(path)))))
    sides = [_SideProcess("close", path, name, (), subprocess.DEVNULL) for name in names]
    _wait(sides, _CLOSING_SECONDS + len(disk.names(path)))
    for name, side in zip(names, sides, strict=True):
        if (cause := side.cause_of_failure()) and not signals.pending():
            _advise(destinations.named(name), subject, Run(path), cause)


def advise(runs: list[Run], sweep: Run) -> None:
    """Pass on what the runs of a sweep could say only in their logs."""
    causes: dict[str, list[str]] = defaultdict(list)
    for run in runs:
        with suppress(OSError):  # advice must not fail a sweep
            for file in sorted(run.path.glob(str(failure_file(run, "*").relative_to(run.path)))):
                if (cause := file.read_text("utf-8")) not in destinations.warned_obstacles:
                    causes[file.parent.name.removeprefix(".")].append(cause)
    for name, found in causes.items():
        _advise(destinations.named(name), f"{len(found)} of these runs", sweep, found[0])


def _advise(destination: Destination, subject: str, path: Run, cause: str) -> None:
    command = f"onward sync {shlex.quote(str(path))}{destinations.flag(destination)}"
    log.warning(f"{destination.title} is behind {subject}. Nothing is lost: run `{command}` later. {cause}")


def hint(run: Run) -> str:
    """The command that shows this run's curves."""
    return f"onward ui {shlex.quote(str(run))}"
