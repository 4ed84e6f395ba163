"""The promise checks itself: steps that are done again must log what they logged before the interruption."""

import hashlib
import logging
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from onward.config import trees
from onward.run import disk, files, journal
from onward.run.checkpoints import Checkpoint
from onward.run.directory import Run
from onward.run.record import Record

log = logging.getLogger(__name__)

# No value depends on these sections, not even by rounding.
_IDLE = ("checkpoint", "launcher", "mirrors", "mlflow", "run", "search", "watchdog")
_SCHEDULING = ("duration", "scheduler", "components", "log", "eval")


def basis(config: Mapping[str, Any], record: Record, *besides: object) -> str | None:
    """A digest of what may change the curves without breaking the promise. None if they follow the clock."""
    kept = {key: value for key, value in config.items() if key not in _IDLE}
    if trees.timed({key: config.get(key) for key in _SCHEDULING}):
        return None
    code = sorted((record.code or {}).get("digests", {}).values())
    parts = sorted(trees.flatten(kept, lists=True).items()), code, len(record.shrinks), besides
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


class Redone:
    """Owns `.redone.jsonl`, which keeps the lines that a resume cuts from the journal until the run is past them.

    `.basis` has the `basis` of the journal's last lines, and the step after which they have had it.
    """

    def __init__(self, run: Run, checkpoint: Checkpoint | None, basis: str | None) -> None:
        """Make it before the journal is cut back to `checkpoint`."""
        self._run = run
        self._path = run.path / ".redone.jsonl"
        self._start, size = (checkpoint.step, checkpoint.journal_bytes) if checkpoint else (0, 0)
        record = run.read()
        self._shrinks = len(record.shrinks)
        self._note = None  # for `.basis`, if that has to change
        # With no checkpoint to refuse it, the data may have been mended since a failure.
        mended = not checkpoint and any(each.error and not each.transient for each in record.attempts[-1:])
        if basis is None or mended or not self._has_held(basis):
            self._note = f"{basis} {self._start}"
            disk.writing(self._path, lambda: self._path.unlink(missing_ok=True))
        # An attempt that was killed sooner than the one before it has less to compare with.
        elif journal.last(run.journal)["step"] > max(self._start, journal.last(self._path)["step"]):
            files.replace(
                self._path, lambda draft: _copy_from(run.journal, size, draft), durable=False, alone=True
            )
        self._lines = (line for line, _ in journal.read(self._path))
        self._ahead = next(self._lines, None)
        self._step = self._start
        self._expected: dict[str, str] = {}  # at `_step`
        self._is_over = False
        self._environment_changed = False

    def _has_held(self, basis: str) -> bool:
        with suppress(FileNotFoundError, ValueError):  # a fork has none, and a crash may leave it empty
            stored, since = disk.read_bytes(self._run.path / ".basis").decode().split()
            return stored == basis and int(since) <= self._start
        return False

    def begin(self, *, environment_changed: bool) -> None:
        """Once the journal is cut."""
        self._environment_changed = environment_changed
        if self._note:
            files.write_atomically(self._run.path / ".basis", self._note, durable=False)

    def compare(self, step: int, metrics: Mapping[str, float]) -> None:
        """The step of the checkpoint is left out: what a start or a pause logs there need not be the same."""
        if self._is_over or step <= self._start:
            return
        if step != self._step:
            if self._ahead is None:
                return self.close()
            self._step = step
            self._expected = {}
        while self._ahead and self._ahead["step"] <= step:
            if self._ahead["step"] == step:
                self._expected.update(journal.exact(self._ahead["metrics"]))
            self._ahead = next(self._lines, None)
        for name, value in journal.exact(metrics).items():
            if self._expected.get(name, value) != value:
                self._report(name, value)
                return self.close()

    def _report(self, name: str, value: str) -> None:
        if len(self._run.read().shrinks) == self._shrinks:  # else the micro-batches have been halved
            moved = " Its environment.json shows a change, which may round otherwise."
            log.warning(
                f"From step {self._step} on, the run differs from what it logged before it was interrupted: "
                f"{name} was {self._expected[name]}, and is now {value}.{moved * self._environment_changed} "
                "`onward drill`, with the run's settings, looks for unsaved state or randomness.",
                extra={"kept": True},
            )

    def close(self) -> None:
        """There is nothing more to compare with."""
        self._is_over = True
        disk.writing(self._path, lambda: self._path.unlink(missing_ok=True))


def _copy_from(source: Path, offset: int, target: Path) -> None:
    with source.open("rb") as lines, target.open("wb") as copy:
        lines.seek(offset)
        shutil.copyfileobj(lines, copy)
