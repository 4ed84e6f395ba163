"""The one pass that brings a tracker's copy of a run up to date, each point once."""

import bisect
import json
import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from itertools import dropwhile, zip_longest
from pathlib import Path
from typing import Any, TypeVar

from onward.errors import InputError, RunError
from onward.retrying import retry
from onward.run import disk, journal
from onward.run.directory import Run
from onward.run.record import Record, Status
from onward.search import ranking
from onward.tracking.tracker import Copy, Point, TrackedRun, Tracker, conceal

log = logging.getLogger(__name__)

T = TypeVar("T")

_BATCH_POINTS = 999  # with the cursor, the thousand that a server takes in one request
# When a run's disk fails: the tries in all, and the pauses for as long as the fault stays the same.
_DISK_TRIES = 100
_DISK_PAUSES = (0.0, 0.02, 0.1, 0.2, 0.5, 1.0, 2.0)


class Activity:
    """Owns the time when a mirror last got something done, which is what a command waits for before it exits."""

    def __init__(self) -> None:
        self._last = -math.inf  # having started is no progress
        self._working = False
        self._awaited_until = -math.inf
        self.retrying = False

    def stored(self) -> None:
        """Something has been stored for good."""
        self._last = time.monotonic()

    def prepared(self) -> None:
        """A step towards that. It counts only the first time round, since every retry repeats it."""
        if not self.retrying:
            self.stored()

    @contextmanager
    def working(self) -> Iterator[None]:
        """For local work that is sure to end, however long a loaded machine takes over it."""
        self._working = True
        try:
            yield
            self.stored()
        finally:
            self._working = False

    @contextmanager
    def awaiting(self, seconds: float) -> Iterator[None]:
        """For a call that may rightly be silent for so long."""
        self._awaited_until = time.monotonic() + seconds
        try:
            yield
        finally:
            self._awaited_until = -math.inf

    def idle_seconds(self) -> float:
        now = time.monotonic()
        return 0.0 if self._working or now < self._awaited_until else now - self._last


@dataclass(frozen=True)
class Cursor:
    """How far a copy has followed the journal. The tracker keeps it, as text."""

    attempt: str  # the id of the attempt whose journal was read
    started: float  # when that attempt began
    step: int  # every line before this step is stored
    rewrites: list[int]  # the record's, at that time

    @classmethod
    def at_start(cls, record: Record) -> "Cursor":
        if not record.attempts:
            return cls("", record.created, 0, record.rewrites)
        return cls(record.attempts[-1].id, record.attempts[-1].started, 0, record.rewrites)

    @classmethod
    def parse(cls, text: str) -> "Cursor":
        try:
            return cls(**json.loads(text))
        except (ValueError, TypeError):  # there is none, or someone has edited it: read the journal again
            return cls("", 0.0, 0, [])

    def __str__(self) -> str:
        return json.dumps(asdict(self))

    def is_ahead_of(self, record: Record) -> bool:
        """Whether it has followed a later attempt, of a copy of the run's directory."""
        return self.attempt not in _attempt_ids(record) and self.started > Cursor.at_start(record).started

    def moved_to(self, record: Record) -> "Cursor":
        """In the newest attempt's journal, which each resume has cut back.

        A rewrite is recorded before the journal is cut, so it counts only once its attempt is recorded too.
        """
        ids = _attempt_ids(record)
        if self.attempt == ids[-1]:
            return self
        if self.attempt not in ids:
            return Cursor.at_start(record)
        starts = [each.start_step for each in record.attempts[ids.index(self.attempt) :]]
        return replace(Cursor.at_start(record), step=min(self.step, *starts))


def _attempt_ids(record: Record) -> list[str]:
    return ["", *(attempt.id for attempt in record.attempts)]


def read_run(run: Run, status: Status) -> TrackedRun:
    record = run.read()
    config = run.stored_config()
    # A change enters the history before the config, so this history has all of that config's.
    record.config_history = run.read().config_history
    return TrackedRun(run, record, config, ranking.word(record, status))


class Copier:
    """Owns the place in the journal that one tracker has reached. After an error, make another."""

    def __init__(self, run: Run, tracker: Tracker, activity: Activity) -> None:
        self._run = run
        self.tracker = tracker
        self._activity = activity
        self._is_open = False

    def update(self, status: Status) -> TrackedRun | None:
        """Copy all but the files. Returns what the tracker was told, or None if the run is left out.

        `status` was read before this call, so a final one is never ahead of the points.
        """
        run = read_run(self._run, status)
        if not self._is_open:
            if (copy := self.tracker.open(run)) is None:
                return None
            if Cursor.parse(copy.cursor).is_ahead_of(run.record):
                log.info(
                    f"{self._run} is left out: the tracker has a later attempt, from a copy of this run."
                )
                return None
            self._adopt(copy)
        self._follow_resumes(run)
        if status == "running":
            self.tracker.describe(run)
        self._is_open = self._send_points(run.record)
        if status != "running" and self._is_open:
            self.tracker.describe(run)
        self._activity.prepared()
        return run

    def close(self) -> None:
        if close := getattr(self.tracker, "close", None):
            close()

    def _adopt(self, copy: Copy) -> None:
        self._newest = dict(copy.newest)
        self._translate = copy.translate
        stored = Cursor.parse(copy.cursor)
        # A tracker may have lost its last points, or held them back, and yet have kept the cursor.
        self._cursor = replace(stored, step=min(stored.step, max(self._newest.values(), default=0)))
        self._offset: int | None = None
        self._activity.prepared()

    def _follow_resumes(self, run: TrackedRun) -> None:
        """Replayed steps keep their first values, unless a change of settings has undone them."""
        moved = self._cursor.moved_to(run.record)
        if moved == self._cursor:
            return
        pairs = zip_longest(self._cursor.rewrites, moved.rewrites, fillvalue=math.inf)
        unseen = dropwhile(lambda pair: pair[0] == pair[1], pairs)
        undone_after = min(map(min, unseen), default=math.inf)
        if any(step > undone_after for step in self._newest.values()):
            self._adopt(self.tracker.rewind(run, int(undone_after)))
        self._cursor = self._cursor.moved_to(run.record)
        self._offset = None
        self.tracker.log([], str(self._cursor))

    def _send_points(self, record: Record) -> bool:
        """Send what the journal holds now. False if another attempt has taken it over meanwhile."""
        for points, is_last in self._batches():
            if len(self._run.read().attempts) != len(record.attempts):
                return False
            if points:
                if is_last:  # storing a new cursor takes a transaction, and one that lags only some reading
                    self._cursor = replace(self._cursor, step=points[-1].step)
                self.tracker.log(points, str(self._cursor))
                self._newest.update((point.name, point.step) for point in points)
                self._activity.stored()
        return True

    def _batches(self) -> Iterator[tuple[list[Point], bool]]:
        """The points that the tracker lacks, in whole lines. Each batch says whether it is the last."""
        path = self._run.journal
        size = path.stat().st_size if path.exists() else 0
        if self._offset is None:
            self._offset = offset_of(path, self._cursor.step)
        points: list[Point] = []
        for record, end in journal.read(path, self._offset):
            line = [
                Point(name, record["step"], record["time"], value)
                for name, value in self._translate(record["metrics"]).items()
                if record["step"] > self._newest.get(name, -1)
            ]
            if points and line and len(points) + len(line) > _BATCH_POINTS:
                yield points, False
                points = []
            points += line
            self._offset = end
            if end >= size:  # or a fast trainer would keep the pass from ending
                break
        yield points, True


def offset_of(path: Path, step: int) -> int:
    """Where to read from to meet every line of `step` and after. Steps never decrease, so this bisects."""
    if not path.exists():
        return 0
    with path.open("rb") as file:

        def step_after(offset: int) -> float:
            file.seek(offset)
            file.readline()
            record = journal.parse(file.readline())
            return record["step"] if record else math.inf  # at the end or a damaged line, look earlier

        return bisect.bisect_left(range(path.stat().st_size), float(step), key=step_after)


def is_disk_fault(error: BaseException | None) -> bool:
    """Whether a network disk's passing fault is behind `error`, which an HTTP client may have wrapped."""
    while error is not None and not (isinstance(error, OSError) and error.errno in disk.PASSING):
        error = error.__context__
    return error is not None


def despite_disk(work: Callable[[], T]) -> T:
    """A pass reads many files, some through a tracker's own client, so each new fault gets all the tries."""
    faults: list[str] = []

    def may_pass(error: Exception) -> bool:
        if str(error) not in faults:
            faults.clear()
        faults.append(str(error))
        had_its_tries = isinstance(error, disk.DiskError) or len(faults) > len(_DISK_PAUSES)
        return is_disk_fault(error) and not had_its_tries

    return retry(work, may_pass, (_DISK_PAUSES[len(faults) - 1] for _ in range(_DISK_TRIES - 1)))


def explain(error: Exception, config: dict[str, Any]) -> str:
    """One line about a failure, free of secrets."""
    text = str(error) if isinstance(error, InputError | RunError) else f"{type(error).__name__}: {error}"
    text = " ".join(conceal(text, config).split())
    return text if len(text) <= 400 else f"{text[:400]}..."
