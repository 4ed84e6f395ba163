"""Waits for detached jobs to end, shows how they fare, and works out the exit code."""

import logging
import os
import time
from pathlib import Path
from typing import Any

from onward import signals
from onward.config import options
from onward.launch import outcomes
from onward.launch.progress import Board
from onward.launch.supervisor import Job
from onward.run import disk, status
from onward.run.directory import Run
from onward.run.record import Record

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5


def for_program(job: Job, handle: str) -> int:
    """Wait for a detached job that trains no run."""
    queue = status.Queue()
    while not signals.pending():
        launcher = options.build_launcher(job.settings)  # anew, since one may remember its answers
        if status.has_ended(launcher.state(handle, job.directory)):
            if job.exit_file.exists() and disk.read_bytes(job.exit_file) == b"0":
                return 0
            log.error(_explain(launcher, handle, job.directory))
            return 1
        while not (queue.refresh() or signals.pending()):
            if job.exit_file.exists():
                queue.expect_change()
            time.sleep(_POLL_SECONDS)
    log.info(f"No longer waiting, but job {handle} goes on.")
    return 128 + signals.pending()


def for_runs(runs: list[Run]) -> int | None:
    """Wait for detached jobs. None if a signal came first. Only the launcher knows that a failure is final."""
    left = list(runs)
    queue = status.Queue()
    was_over = False
    with Board(runs) as board:
        while left and not signals.pending():
            records = {run: run.read() for run in left}
            board.update({run: place(record) for run, record in records.items()})
            over = all(record.status not in ("queued", "running") for record in records.values())
            if over and not was_over:
                queue.expect_change()
            was_over = over
            if queue.refresh():
                with signals.blocked():
                    left = [run for run in left if _goes_on(run, records[run], queue)]
                    # The last job of a rung submits the survivors before it ends.
                    left = left or [run for run in runs if _goes_on(run, run.read(), queue)]
            time.sleep(_POLL_SECONDS * (1 + len(left) / 100) if left else 0)
    if left:
        return None
    queue = status.Queue()
    for run in runs:
        record_silent_end(run, queue)
    first, *others = [run.read() for run in runs]
    refused = not (others or first.sweep) and first.ticket is not None and first.ticket.refused
    return 2 if refused else outcomes.exit_code([first, *others])


def place(record: Record) -> str:
    job = record.ticket and (record.ticket.slurm_job or record.ticket.job)
    return f"job {job}" if job else ""


def _goes_on(run: Run, record: Record, queue: status.Queue) -> bool:
    ticket = record.ticket
    if ticket is None or ticket.pid != os.getpid():  # another process has launched it since
        return False
    alive = ticket.handle is not None and not status.has_ended(queue.state_of(run, ticket))
    return alive or run.read().ticket != ticket  # it may have just moved to another job


def record_silent_end(run: Run, queue: status.Queue) -> None:
    """Explain a job of this process's that has ended without recording how."""
    record = run.read()
    ticket = record.ticket
    if record.status not in ("queued", "running") or ticket is None or ticket.pid != os.getpid():
        return
    if ticket.handle is None or status.read(run, record, queue) == "paused":
        outcomes.withdraw([run], ticket.slurm_job)
        return
    error = _explain(queue.launcher_of(run, ticket), ticket.handle, run.path)
    log.error(error)
    outcomes.record_crash(run, error, slurm_job=ticket.slurm_job, transient=True)


def _explain(launcher: Any, handle: str, directory: Path) -> str:
    if hasattr(launcher, "explain"):
        return str(launcher.explain(handle, directory))
    return f"Job {handle} has ended before its work was done. See what it printed, and {Run(directory).logs}"
