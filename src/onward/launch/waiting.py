"""Waits for jobs to end, shows how they fare, and works out the exit code."""

import logging
import os
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from onward import signals
from onward.config import launcher as chosen
from onward.launch import outcomes
from onward.launch.progress import Board, Echo
from onward.launch.supervisor import Job
from onward.run import disk, status
from onward.run.directory import Run
from onward.run.record import Record

log = logging.getLogger(__name__)

_ATTACHED_POLL_SECONDS = 0.05
_DETACHED_POLL_SECONDS = 0.5


def for_attached(
    jobs: list[Job],
    submit: Callable[[Sequence[Job]], Iterable[Any]],
    state: Callable[[Any, Path], status.State | None],
    cancel: Callable[[Sequence[Any]], None],
) -> int:
    """Submit jobs that end with this process, and stay with them. A signal pauses them all."""
    alone = len(jobs) == 1 and not jobs[0].in_sweep
    runs = [job.run for job in jobs if not job.program]
    view = None if not runs else Echo(runs[0]) if alone else Board(runs)  # before they print anything
    left = dict(zip((job.directory for job in jobs), submit(jobs), strict=True))
    states = {directory: state(handle, directory) for directory, handle in left.items()}
    if len(jobs) == 1 and isinstance(code := states[jobs[0].directory], int):
        return code  # it has run in this process, and shown itself
    cancelled = False
    with view or nullcontext():
        while left := {path: handle for path, handle in left.items() if not status.has_ended(states[path])}:
            if signals.pending() and not cancelled:
                cancelled = True
                cancel(list(left.values()))
                if runs:
                    log.info("Saving and pausing. A second Ctrl-C quits at once.")
            if view:
                view.update({Run(path): str(left[path]) for path in left if states[path] == "running"})
            time.sleep(_ATTACHED_POLL_SECONDS)
            states |= {path: state(handle, path) for path, handle in left.items()}
    last = states[jobs[-1].directory]
    if not runs:
        return last if isinstance(last, int) and last >= 0 else 128 + signals.pending() if cancelled else 1
    return 2 if alone and last == 2 else outcomes.exit_code([run.read() for run in runs], signals.pending())


def for_program(job: Job, handle: str) -> int:
    """Wait for a detached job that trains no run."""
    queue = status.Queue()
    while not signals.pending():
        launcher = chosen.build(job.settings)  # anew, since one may remember its answers
        if status.has_ended(launcher.state(handle, job.directory)):
            if job.exit_file.exists() and disk.read_bytes(job.exit_file) == b"0":
                return 0
            log.error(_explain(launcher, handle, job.directory))
            return 1
        while not (queue.refresh() or signals.pending()):
            if job.exit_file.exists():
                queue.expect_change()
            time.sleep(_DETACHED_POLL_SECONDS)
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
            board.update({run: _place(record) for run, record in records.items()})
            over = all(record.status not in ("queued", "running") for record in records.values())
            if over and not was_over:
                queue.expect_change()
            was_over = over
            if queue.refresh():
                with signals.blocked():
                    left = [run for run in left if _goes_on(run, records[run], queue)]
                    # The last job of a rung submits the survivors before it ends.
                    left = left or [run for run in runs if _goes_on(run, run.read(), queue)]
            time.sleep(_DETACHED_POLL_SECONDS * (1 + len(left) / 100) if left else 0)
    if left:
        return None
    queue = status.Queue()
    for run in runs:
        record_silent_end(run, queue)
    first, *others = [run.read() for run in runs]
    refused = not (others or first.sweep) and first.ticket is not None and first.ticket.refused
    return 2 if refused else outcomes.exit_code([first, *others])


def _place(record: Record) -> str:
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
