"""Reads a run's logs and raw output as they grow."""

import logging
import sys
from pathlib import Path

from onward import terminal
from onward.run import disk
from onward.run.directory import Run

log = logging.getLogger("onward.launchers")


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
                print(terminal.printable(error), file=sys.stderr)
            else:
                log.error(error)
