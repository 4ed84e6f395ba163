"""The one writer of a run: takes it over, keeps its record current, and lets it go."""

import os
import re
import socket
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from onward.config import secrets, trees
from onward.errors import InputError, RunError
from onward.run import disk, journal, lifecycle, status
from onward.run.checkpoints import Checkpoint, Verifier
from onward.run.directory import Run
from onward.run.record import Arrival, Attempt, Memory, Record, Status

_ENDINGS: dict[Status, lifecycle.Event] = {"paused": "pause", "finished": "finish"}


class BusyError(InputError):
    """Another process is writing the run."""


class DisownedError(RunError):
    """Another process has taken the run over."""


def new_attempt(step: int, **details: Any) -> Attempt:
    """An attempt that starts now at `step`, in this process unless `details` say otherwise."""
    now = time.time()
    details = {"pid": os.getpid(), "slurm_job": status.own_slurm_job(), "start_step": step, **details}
    return Attempt(
        uuid.uuid4().hex[:12], socket.gethostname(), started=now, heartbeat=now, step=step, **details
    )


class Writer:
    """The run's writer lock, and the attempt that this process adds to its record."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._lock = run.writer_lock
        self._attempt = ""
        record = run.read()
        # A requeued job may come back on another node before the heartbeat has aged.
        elsewhere = not status.in_same_job(record) and status.read(run, record) == "running"
        if elsewhere or not self._lock.acquire():
            raise BusyError(f"{run} is already running. Wait for it, or end it with `onward stop {run}`.")
        if not lifecycle.allows(run.read(), "start"):
            self.release()
            raise BusyError(f"{run} has just finished in another process, so there is nothing left to train.")

    def starting_point(self, verify: Verifier = Checkpoint.verify) -> Checkpoint | None:
        """The checkpoint to carry on from, or None for a run that never saved."""
        self._run.checkpoints.recover()
        checkpoint = self._run.checkpoints.latest(verify)
        if checkpoint is None and (saved := self._run.read().checkpoint_step) is not None:
            raise RunError(
                f"{self._run} saved step {saved}, but its checkpoints are gone. "
                "Restore them, or start a new run in another directory."
            )
        return checkpoint

    def begin(self, checkpoint: Checkpoint | None, *, trained: float, starting: float, **details: Any) -> str:
        """Cut the run back to `checkpoint`, which holds `trained` seconds of work, and add an attempt."""
        step, size = (checkpoint.step, checkpoint.journal_bytes) if checkpoint else (0, 0)
        with self._run.editing() as record:
            if self._curves_change(record):
                record.rewrites.append(step)
        self._run.checkpoints.set_aside_after(step)
        disk.make_folder(self._run.checkpoints.path)
        self._run.checkpoints.relink()
        journal.cut(self._run.journal, size, step)
        disk.writing(self._run.media, lambda: self._cut_media(step))
        with self._run.editing() as record:
            if record.attempts:
                kept = sum(a.seconds.get("training", 0) - a.seconds.get("redone", 0) for a in record.attempts)
                record.attempts[-1].seconds["redone"] = max(0.0, kept - trained)
            waited = time.time() - starting - record.ticket.time if record.ticket else 0.0
            seconds = {"queued": max(0.0, waited) if record.status == "queued" else 0.0, "starting": starting}
            record.attempts.append(new_attempt(step, seconds=seconds, **details))
            lifecycle.apply(record, "start")
            record.step = step
            self._attempt = record.attempts[-1].id
        return self._attempt

    def _cut_media(self, step: int) -> None:
        """The texts and images that were logged after `step` go with their lines of the journal."""
        for path in list(self._run.media.glob("*/**/step_*")):
            if (match := re.fullmatch(r"step_(\d{8,})\.(png|txt)", path.name)) and int(match[1]) > step:
                path.unlink(missing_ok=True)

    @staticmethod
    def _curves_change(record: Record) -> bool:
        """Whether the config has changed, since the last attempt that trained, in a way that the curves show."""
        trained = [index for index, attempt in enumerate(record.attempts) if "starting" in attempt.seconds]
        since = [entry for entry in record.config_history if entry["attempt"] > max(trained, default=-1)]
        keys = [key for entry in since for key in entry["changes"]]
        return bool(trees.keys_affecting_training(keys)) or "log.every" in keys

    @contextmanager
    def editing(self) -> Iterator[tuple[Record, Attempt]]:
        """Change the record, if this writer still owns the run. Nobody can take it over meanwhile."""
        with self._run.editing() as record:
            attempt = record.attempts[-1] if record.attempts else None
            if attempt is None or attempt.id != self._attempt:
                raise DisownedError(
                    f"Another process has taken over {self._run}, so this one stops without saving."
                )
            attempt.heartbeat = time.time()
            yield record, attempt

    def end(self, outcome: Status, signal: int | None = None) -> None:
        with self.editing() as (record, attempt):
            lifecycle.apply(record, _ENDINGS[outcome])
            attempt.signal = signal
            if outcome == "finished" and record.trial:
                record.trial.leave()

    def arrive(
        self, step: int, score: float | None, metrics: dict[str, float], best: dict[str, Any] | None
    ) -> None:
        """Pause at the run's next rung. `best` counts the rung's score in."""
        with self.editing() as (record, _):
            assert record.trial
            lifecycle.apply(record, "pause")
            record.trial.arrivals[record.trial.passed :] = [
                Arrival(step, score, len(record.attempts), metrics)
            ]
            record.best = best
            record.last = "NaN" if score is None else score

    def release(self) -> None:
        self._lock.release()


def record_failure(
    run: Run,
    error: str,
    *,
    transient: bool = False,
    bad_host: str | None = None,
    crowded: Memory | None = None,
    attempt_id: str | None = None,
) -> bool:
    """Mark the run failed, from any rank. False if another rank's failure came first, or `attempt_id` is outdated."""
    with run.editing() as record:
        outdated = attempt_id is not None and [each.id for each in record.attempts[-1:]] != [attempt_id]
        if outdated or not lifecycle.allows(record, "fail"):
            return False
        if record.status != "running":
            record.attempts.append(new_attempt(record.step))
        attempt = record.attempts[-1]
        lifecycle.apply(record, "fail")
        attempt.error = secrets.redact(error, run.config())
        attempt.transient = transient or bool(crowded)
        attempt.crowded = crowded
        attempt.bad_host = bad_host
        attempt.heartbeat = time.time()
    return True
