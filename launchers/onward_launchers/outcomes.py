"""What a launcher writes in a record when the job could not, and the exit code that runs add up to."""

import os
import signal
import socket
from pathlib import Path

from onward.config import trees
from onward.run import disk, lifecycle, writer
from onward.run.directory import Run
from onward.run.record import Record
from onward.tracking import mirror

MOST_EXCLUDED = 8  # nodes that one run avoids at a time


def holds_ticket(record: Record, job: str | None = None) -> bool:
    """Whether the SLURM `job`, or without one this process, is still the one that launches the run."""
    ticket = record.ticket
    if ticket is None or ticket.slurm_job != job:
        return False
    return job is not None or (ticket.host, ticket.pid) == (socket.gethostname(), os.getpid())


def withdraw(runs: list[Run], job: str | None = None) -> None:
    """Mark as paused the runs that the SLURM `job`, or this process, has queued and will not start."""
    for run in filter(Run.exists, runs):
        with run.editing() as record:
            if lifecycle.allows(record, "withdraw") and holds_ticket(record, job):
                lifecycle.apply(record, "withdraw")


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
            record.attempts[-1].error = trees.redact(error, run.config())
            record.attempts[-1].transient = transient


def give_up(run: Run) -> None:
    """Note that no further attempt will be made to get past the run's failure."""
    with run.editing() as record:
        if record.status == "failed":
            record.attempts[-1].transient = False
    mirror.catch_up(run)  # which last heard that the run was queued


def expect_shrinking(run: Run) -> None:
    """Note, before the ranks start, that `requeue_if_shrunk` will follow."""
    with run.editing() as record:
        if record.ticket:
            record.ticket.shrinks = len(record.shrinks)


def requeue_if_shrunk(run: Run) -> bool:
    if not run.read().ended_to_shrink() or run.stop_request.exists():
        return False
    with run.editing() as record:
        if wanted := record.ended_to_shrink():
            assert record.ticket
            lifecycle.apply(record, "requeue")
            record.ticket.time = record.attempts[-1].heartbeat
    return wanted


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


def signal_name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")


def exit_code(records: list[Record], interrupt: int = 0) -> int:
    """`interrupt` is the signal that the launcher itself got."""
    unfinished = [record for record in records if record.status not in ("finished", "pruned", "failed")]
    if unfinished and interrupt:
        return 128 + interrupt
    if any(record.status == "failed" for record in records):
        return 1
    numbers = (record.attempts[-1].signal for record in unfinished if record.attempts)
    return 128 + next(filter(None, numbers), signal.SIGTERM) if unfinished else 0
