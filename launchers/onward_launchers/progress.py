"""Shows a launch's runs while it waits: a live table on a terminal, and a line for each change elsewhere."""

import logging
import sys
import time
from collections import Counter
from contextlib import ExitStack, suppress

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from onward.run import journal, lifecycle, status
from onward.run.directory import Run
from onward.run.record import Record
from onward.terminal import printable

log = logging.getLogger("onward.launchers")

_REFRESH_SECONDS = 0.5
_COLOURS = {"running": "cyan", "finished": "green", "failed": "red", "paused": "yellow"}
_ORDER = ("running", "starting", "failed", "paused", "queued", "waiting", "finished", "pruned")


class Board:
    """The records of a launch's runs as last shown, and the live table."""

    def __init__(self, runs: list[Run]) -> None:
        self._records = {run: run.read() for run in runs}
        self._places: dict[Run, str] = {}
        self._queue = status.Queue()
        self._refreshed = 0.0
        self._stack = ExitStack()
        self._live: Live | None = None

    def __enter__(self) -> "Board":
        if sys.stdout.isatty():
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
            before = self._records[run]
            record = run.read()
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
        on_slurm = record.ticket is not None and record.ticket.slurm_job is not None
        starting = record.status == "queued" and run in self._places and not on_slurm
        return "starting" if starting else "waiting" if record.waits_at_rung() else record.status

    def _render(self, most: int) -> Group:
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
                Text(printable(run.path.name)),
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
