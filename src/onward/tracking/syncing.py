"""Brings a tracker up to date from many run directories, for `onward sync` and `onward ui`."""

import logging
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from onward.errors import InputError, RunError
from onward.run import status
from onward.run.directory import Run, find_runs
from onward.run.pipeline import Pipeline
from onward.search.sweep import Sweep
from onward.tracking import bookkeeping
from onward.tracking.bookkeeping import behind, failure_file, is_owed
from onward.tracking.copier import Activity, Copier, despite_disk, explain
from onward.tracking.destinations import Destination
from onward.tracking.tracker import Tracker, conceal

log = logging.getLogger(__name__)

# How long to wait for the mirror of an attempt that has ended.
_LOCK_WAIT_SECONDS = 60


class Sync:
    """Fills one destination. Owns the record of what is synced and reported."""

    def __init__(self, destination: Destination, *, following: bool = False) -> None:
        """If `following`, a run that trains keeps its tracker and its lock from one update to the next."""
        self._destination = destination
        self._following = following
        self._open: dict[Run, tuple[Copier, ExitStack]] = {}
        self._synced: dict[Path, object] = {}
        # What builds the trackers of each address. None if that cannot be opened.
        self._connections: dict[str, Callable[[Run], Tracker] | None] = {}
        self._reported: set[str] = set()
        self.failed = False

    def update(self, runs: Iterable[Run]) -> dict[str, list[Run]]:
        """The runs that are up to date, by their tracker's address. The others are reported, once each."""
        self._connections = {}
        self.failed = False
        done: dict[str, list[Run]] = {}
        queue = status.Queue()
        for run in runs:
            config: dict[str, Any] = {}
            try:
                config = despite_disk(run.config)
                address = despite_disk(partial(self._destination.address, run))
                if despite_disk(partial(self._sync, run, config, address, queue)):
                    done.setdefault(address, []).append(run)
            except Exception as error:  # one bad run must not stop the others
                self._connections = {key: each for key, each in self._connections.items() if each is None}
                self._report(f"{run} is not synced. {explain(error, config)}")
        while self._destination.deferred:
            _, (run, describe_sweep) = self._destination.deferred.popitem()
            try:
                despite_disk(describe_sweep)
            except Exception as error:
                self._synced.pop(run.path, None)
                self._report(f"The sweep of {run} is not synced. {explain(error, run.config())}")
        return done

    def _sync(self, run: Run, config: dict[str, Any], address: str, queue: status.Queue) -> bool:
        stamp = _stamp(run, queue)
        if self._synced.get(run.path) == stamp:
            return True
        copier, closing = self._open.pop(run, (None, ExitStack()))
        with closing:
            if copier is None:
                if (build := self._connect(address, config)) is None:
                    return False
                if not self._lock(run, address, queue, closing):
                    return True
                copier = Copier(run, build(run), Activity())
                closing.callback(copier.close)
            if tracked := copier.update(status.read(run, queue=queue)):
                copier.tracker.upload(tracked)
                if self._following and tracked.status == "running":
                    self._open[run] = copier, closing.pop_all()
        if tracked and self._destination.is_own(run):
            with bookkeeping.if_writable():
                failure_file(run, self._destination.name).unlink(missing_ok=True)
        self._synced[run.path] = stamp
        return tracked is not None

    def _lock(self, run: Run, address: str, queue: status.Queue, closing: ExitStack) -> bool:
        """False if the run's own mirror is at work."""
        lock = self._destination.lock(run, address)
        deadline = time.monotonic() + _LOCK_WAIT_SECONDS
        while not lock.acquire():
            if status.read(run, queue=queue) == "running":
                return False
            if time.monotonic() > deadline:
                raise RunError("Another process is still mirroring it. Try again later.")
            time.sleep(0.1)
        closing.callback(lock.release)
        return True

    def close(self) -> None:
        with ExitStack() as closing:
            while self._open:
                closing.enter_context(self._open.popitem()[1][1])

    def _connect(self, address: str, config: dict[str, Any]) -> Callable[[Run], Tracker] | None:
        """An address that cannot be opened is tried once, however many runs it has."""
        if address not in self._connections:
            self._connections[address] = None
            try:
                self._connections[address] = self._destination.connect(address, Activity())
            except Exception as error:
                cause = explain(error, config)
                if not isinstance(error, InputError | RunError):
                    cause = f"{conceal(address, config)} cannot be opened. {cause}"
                self._report(f"{cause.rstrip('.')}. {self._destination.cure}")
        return self._connections[address]

    def _report(self, text: str) -> None:
        self.failed = True
        if text not in self._reported:
            self._reported.add(text)
            log.error(text)


def _stamp(run: Run, queue: status.Queue) -> object:
    """Differs whenever there may be something new to mirror."""
    paths = [run.path / "run.json", run.path / "config.yaml", run.journal, run.log_file()]
    if around := Pipeline.around(run.path):  # its programs have no mirror
        paths += [around[0].file, *sorted(around[0].path.glob("*/exit_code"))]
    stats = [path.stat() for path in paths if path.exists()]
    return status.read(run, queue=queue), [(stat.st_mtime_ns, stat.st_size) for stat in stats]


def left_behind(path: Path) -> list[Run]:
    """The run at `path`, or else those that were pruned, which no mirror follows, or whose mirror was cut short.

    Any one run brings the page of its sweep or pipeline up to date.
    """
    if Run(path).exists():
        return [Run(path)]
    runs = find_runs(path) if Pipeline(path).exists() else Sweep(path).runs()
    owed = [run for run in runs if any(is_owed(run, name) for name in behind(run))]
    if Pipeline(path).exists():
        return owed or runs[:1]
    return [run for run in runs if run in owed or run.read().status == "pruned"] or runs[-1:]
