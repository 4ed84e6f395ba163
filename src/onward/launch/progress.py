"""Shows a launch's runs while it waits: one run's own output, or a board of several."""

import logging
import sys
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from onward.run import disk, journal, lifecycle, status
from onward.run.directory import Run
from onward.run.record import Record
from onward.terminal import printable

if TYPE_CHECKING:  # a job's process does without rich
    from rich.console import Group
    from rich.live import Live

log = logging.getLogger(__name__)

_REFRESH_SECONDS = 0.5
_COLOURS = {"running": "cyan", "finished": "green", "failed": "red", "paused": "yellow"}
_ORDER = ("running", "starting", "failed", "paused", "queued", "waiting", "finished", "pruned")


class Tail:
    """Each `read` gives the lines that a file has gained."""

    def __init__(self, path: Path, *, from_end: bool = False) -> None:
        self._path = path
        self._offset = path.stat().st_size if from_end and path.exists() else 0
        self._unfinished = b""

    def _gained(self) -> bytes:
        with self._path.open("rb") as file:
            file.seek(self._offset)
            return file.read()

    def read(self, *, last: bool = False) -> list[str]:
        """With `last`, a line that has no end yet is given too."""
        try:
            data = disk.reading(self._path, self._gained)
        except FileNotFoundError:
            return []
        self._offset += len(data)
        *lines, self._unfinished = (self._unfinished + data).split(b"\n")
        if last and self._unfinished:
            lines.append(self._unfinished)
            self._unfinished = b""
        # A progress bar redraws its line after a carriage return.
        return [line.decode(errors="replace").rstrip("\r").rpartition("\r")[2] for line in lines]


class Echo:
    """Shows rank 0's output as if it ran in the foreground, and the cause of a failure on any rank."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._tail = Tail(run.logs / "rank_0.out", from_end=True)
        self._recent: list[str] = []

    def __enter__(self) -> "Echo":
        return self

    def update(self, places: dict[Run, str], *, last: bool = False) -> None:
        for line in self._tail.read(last=last):
            self._recent = [*self._recent[-200:], line]
            if line.startswith("Error: "):
                log.error(line.removeprefix("Error: "))
            elif line.startswith("Warning: "):
                log.warning(line.removeprefix("Warning: "))
            else:
                log.info(line)

    def __exit__(self, *exception: object) -> None:
        self.update({}, last=True)
        record = self._run.read()
        cause = record.cause()
        if record.status == "failed" and not any(cause in line for line in self._recent):
            error = str(record.attempts[-1].error).rstrip()
            if "\n" in error:
                print(printable(error), file=sys.stderr)
            else:
                log.error(error)


class Board:
    """A live table of the runs on a terminal, and a line for each change elsewhere."""

    def __init__(self, runs: list[Run], root: Path | None = None) -> None:
        """Runs are named from `root`, or else by their own folders. `update` may bring others."""
        self._root = root
        self._records = {run: run.read() for run in runs}
        self._places: dict[Run, str] = {}
        self._queue = status.Queue()
        self._refreshed = 0.0
        self._stack = ExitStack()
        self._live: Live | None = None

    def __enter__(self) -> "Board":
        if sys.stdout.isatty():
            from rich.console import Console
            from rich.live import Live

            live = Live(console=Console(soft_wrap=False), auto_refresh=False, transient=True)
            self._live = self._stack.enter_context(live)
            # A second Ctrl-C leaves no time to bring the cursor back.
            live.console.show_cursor(True)
        return self

    def __exit__(self, *exception: object) -> None:
        self._refreshed = 0.0
        self._queue = status.Queue()
        self.update({})
        with suppress(OSError):  # the terminal hung up
            self._stack.close()

    def update(self, places: dict[Run, str]) -> None:
        """`places` has the runs that have been handed to a device or a job, each with a word on where."""
        if places.keys() == self._places.keys() and time.monotonic() - self._refreshed < _REFRESH_SECONDS:
            return
        self._queue.refresh()
        for run in {**self._places, **places}:
            record = run.read()
            before = self._records.get(run, record)
            if record.status == "failed" and status.read(run, record, self._queue) == "queued":
                lifecycle.apply(record, "requeue")  # in this copy, a moment before its launcher does
            self._records[run] = record
            if record.status != before.status and (self._live is None or record.status == "failed"):
                log.info(f"{run}: {_describe_status(record, places.get(run, ''))}")
        self._places = places
        self._refreshed = time.monotonic()
        if self._live:
            with suppress(OSError):  # the terminal hung up, and the runs must still be seen to their pause
                self._live.update(self._render(self._live.console.height - 4), refresh=True)

    def _status(self, run: Run) -> str:
        record = self._records[run]
        detached = record.ticket is not None and record.ticket.handle is not None
        starting = record.status == "queued" and run in self._places and not detached
        return "starting" if starting else "waiting" if record.waits_at_rung() else record.status

    def _render(self, most: int) -> "Group":
        from rich.console import Group
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        statuses = {run: self._status(run) for run in self._records}
        shown = set(sorted(statuses, key=lambda run: _ORDER.index(statuses[run]))[: max(1, most)])
        table = Table("run", "status", "", "step", "train/loss", "best", "", box=None, pad_edge=False)
        for column in table.columns:
            column.no_wrap = True
        for run in filter(shown.__contains__, statuses):
            record = self._records[run]
            newest = journal.last(run.journal)
            step = max(record.step, newest["step"]) if record.status == "running" else record.step
            loss = newest["metrics"].get("train/loss")
            table.add_row(
                Text(printable(str(run.path.relative_to(self._root or run.path.parent)))),
                Text(statuses[run], _COLOURS.get(statuses[run], "dim")),
                ProgressBar(record.total_steps, step, width=16) if record.total_steps else "",
                f"{step}/{record.total_steps}" if record.total_steps else str(step),
                "" if loss is None else f"{loss:.4g}",
                f"{float(record.best['value']):.4g}" if record.best else "",
                Text(self._places.get(run, "")),
            )
        counts = Counter(statuses.values())
        summary = ", ".join(f"{counts[word]} {word}" for word in _ORDER if counts[word])
        return Group(table, Text(summary, "dim"))


def _describe_status(record: Record, place: str) -> str:
    if record.status == "running":
        return f"running ({place})" if place else "running"
    if record.status == "failed":
        return f"failed at step {record.step}: {record.cause()}"
    return f"{'waits at a rung,' if record.waits_at_rung() else record.status} at step {record.step}"
