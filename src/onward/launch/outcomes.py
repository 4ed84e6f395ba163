"""What those who launch a run write in its record, and the exit code that runs add up to."""

import errno
import logging
import signal
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from onward.config import secrets
from onward.errors import InputError
from onward.run import disk, lifecycle, status, writer
from onward.run.directory import Run
from onward.run.record import LaunchOwner, Record
from onward.search import rungs
from onward.search.sweep import Sweep
from onward.tracking import mirror

log = logging.getLogger(__name__)

MOST_EXCLUDED = 8  # nodes that one run avoids at a time


@contextmanager
def unless_gone() -> Iterator[None]:
    """Around a queue's work on one run. That it has been deleted or damaged must not end the others."""
    try:
        yield
    except (InputError, OSError) as error:
        if isinstance(error, OSError) and error.errno != errno.ENOENT:
            raise
        log.warning(error)


def holds_ticket(record: Record, slurm_job: str | None = None, owner: LaunchOwner | None = None) -> bool:
    """Whether the run is still with the SLURM job, or else with the launch by `owner`, or else with this process."""
    ticket = record.ticket
    if ticket is None or ticket.slurm_job != slurm_job:
        return False
    owner = owner or status.this_owner()
    return slurm_job is not None or (ticket.host, ticket.pid) == (owner.host, owner.pid)


def withdraw(runs: Iterable[Run], slurm_job: str | None = None, owner: LaunchOwner | None = None) -> None:
    """Mark as paused the runs that the holder of their ticket has queued and will not start."""
    for run in runs:
        if run.exists() and lifecycle.allows(run.read(), "withdraw"):
            with run.editing() as record:
                if lifecycle.allows(record, "withdraw") and holds_ticket(record, slurm_job, owner):
                    lifecycle.apply(record, "withdraw")


def requeue(record: Record) -> None:
    """Mark as queued a record that is being edited. It has waited since its last attempt ended."""
    assert record.ticket
    if record.status != "queued":
        since = max(record.ticket.time, record.attempts[-1].heartbeat) if record.attempts else time.time()
        record.ticket.time = since
    lifecycle.apply(record, "requeue")


def record_crash(
    run: Run, error: str, *, slurm_job: str | None = None, ranks: int = 1, transient: bool = False
) -> None:
    """Record a failure that the job had no chance to. If it did record one, that came first and stays."""
    with run.editing() as record:
        if lifecycle.allows(record, "crash"):
            if record.status != "running":
                step = record.checkpoint_step or 0
                record.attempts.append(writer.new_attempt(step, pid=0, slurm_job=slurm_job, ranks=ranks))
            lifecycle.apply(record, "crash")
            record.attempts[-1].error = secrets.redact(error, run.config())
            record.attempts[-1].transient = transient


def give_up(run: Run) -> None:
    """Note that no further attempt will be made to get past the run's failure."""
    with run.editing() as record:
        if record.status == "failed":
            record.attempts[-1].transient = False
    mirror.catch_up(run)  # which last heard that the run was queued


def pass_rung(sweep: Sweep, owner: LaunchOwner) -> tuple[list[Run], bool]:
    """Decide each rung that waits for no run, and queue its survivors for `owner` to launch.

    Returns them, and whether any run was pruned. Another process may be quicker to queue a survivor.
    """
    survivors, pruned = rungs.advance(sweep)
    queued = []
    for run in survivors:
        with run.editing() as record:
            if record.status == "paused" and rungs.is_promoted(record):
                lifecycle.apply(record, "queue")
                record.ticket = replace(owner, time=time.time())
                queued.append(run)
            elif (
                owner.backlog
            ):  # an earlier start of the job may have come this far. The backlog sorts it out
                queued.append(run)
    return queued, pruned


def slurm_log(run: Run, job: str) -> Path:
    """Where the batch script sends its output. Opening it is the first thing that the script does."""
    return run.logs / f"slurm_{job}.out"


def last_line(output: Path) -> str:
    """The last line that a process printed, for a failure that came before it could record one."""

    def read_end() -> bytes:
        with output.open("rb") as file:
            file.seek(max(0, output.stat().st_size - 4096))
            return file.read()

    lines = disk.reading(output, read_end).decode(errors="replace").splitlines()
    said = [line for line in lines if line.strip() and not line.startswith(("srun:", "slurmstepd"))]
    return said[-1].removeprefix("Error: ") if said else "nothing"


def exit_code(records: list[Record], interrupt: int = 0) -> int:
    """`interrupt` is the signal that the launcher itself got."""
    unfinished = [record for record in records if record.status not in ("finished", "pruned", "failed")]
    if unfinished and interrupt:
        return 128 + interrupt
    if any(record.status == "failed" for record in records):
        return 1
    numbers = (record.attempts[-1].signal for record in unfinished if record.attempts)
    return 128 + next(filter(None, numbers), signal.SIGTERM) if unfinished else 0
