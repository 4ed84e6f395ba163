"""`onward logs`: rank 0's log, and whatever the other logs and the raw output add to it."""

import logging
import re
import time
from argparse import Namespace
from pathlib import Path

from onward import capture
from onward.run import status
from onward.run.directory import Run
from onward_launchers.logs import Tail

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.25
_STAMP = re.compile(r"^(\d{4}-\d\d-\d\d[ T][\d:.,+-]+Z? )+")


def run(arguments: Namespace) -> int:
    target = Run.open(arguments.run)
    reader = _Reader(target)
    if arguments.follow:
        _follow(target, reader)
    reader.show(last=True)
    record = target.read()
    if record.status == "failed" and not reader.has_shown(record.cause()):
        log.info(str(record.attempts[-1].error).rstrip())
    elif not reader.seen:
        log.info(f"{target} has no log yet. It is {status.read(target)}.")
    return 0


def _follow(run: Run, reader: "_Reader") -> None:
    queue = status.Queue()
    before = run.read().status
    while True:
        record = run.read()
        if record.status != before:
            queue.expect_change()
        before = record.status
        queue.refresh()
        ticket = record.ticket if record.status not in ("finished", "pruned") else None
        in_queue = ticket is not None and queue.state_of(run, ticket) not in (None, "GONE")
        active = status.read(run, record, queue) in ("queued", "running") or run.writer_lock.is_held()
        if not active and not in_queue:
            return
        reader.show()
        time.sleep(_POLL_SECONDS)


class _Reader:
    """Owns how far each of a run's logs has been read, and the lines that have been shown."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._tails: dict[Path, Tail] = {}
        self._current = run.log_file()
        self._held: dict[Path, list[str]] = {}
        self.seen: dict[str, Path] = {}  # each line, with the file that had it first

    def has_shown(self, text: str) -> bool:
        return any(text in line for line in self.seen)

    def show(self, *, last: bool = False) -> None:
        main = self._run.log_file()
        others = sorted([*self._run.logs.glob("rank_*.log"), *self._run.logs.glob("*.out")], key=_order)
        for path in dict.fromkeys([main, *others]):
            lines = self._tails.setdefault(path, Tail(path)).read(last=last)
            lines = [capture.without_escapes(line) for line in lines]
            if path != main:
                # A line may reach the raw output just before the log, so it waits for one turn.
                held = self._held.get(path, [])
                self._held[path] = lines
                lines = held + lines if last else held
            new = [
                line
                for line in lines
                if self.seen.setdefault(_STAMP.sub("", line), path) == path or path == main
            ]
            if any(line.strip() for line in new):
                heading = [] if path == self._current else [f"==> {path.name} <=="]
                self._current = path
                log.info("\n".join([*heading, *new]))


def _order(path: Path) -> tuple[str, int, str]:
    return path.suffix, len(path.name), path.name
