"""What a launcher writes in a record when the job could not, and the exit code that runs add up to."""

import signal
import socket
import time
import uuid
from pathlib import Path

from onward.runs import lifecycle, status
from onward.runs.directory import Run
from onward.runs.record import Attempt, Record, Ticket
from onward.settings import trees


def is_ours(ticket: Ticket | None) -> bool:
    """Whether this process is still the one that has undertaken to start the run."""
    own = status.own_ticket()
    return ticket is not None and (ticket.host, ticket.pid, ticket.slurm_job) == (own.host, own.pid, None)


def withdraw(runs: list[Run]) -> None:
    """Mark as paused the runs that this process queued and will not start."""
    for run in runs:
        if run.exists():
            with run.editing() as record:
                if lifecycle.allows(record, "withdraw") and is_ours(record.ticket):
                    lifecycle.apply(record, "withdraw")


def fail(run: Run, error: str, *, slurm_job: str | None = None, ranks: int = 1) -> None:
    """Record a failure that the job had no chance to. If it did record one, that came first and stays."""
    with run.editing() as record:
        if not lifecycle.allows(record, "crash"):
            return
        if record.status != "running" or not record.attempts:
            now, host = time.time(), socket.gethostname()
            attempt = Attempt(uuid.uuid4().hex, host, 0, now, now, slurm_job, ranks)
            attempt.start_step = attempt.step = record.checkpoint_step or 0
            record.attempts.append(attempt)
        lifecycle.apply(record, "crash")
        record.attempts[-1].error = trees.redact(error, run.config())


def cause(record: Record) -> str:
    """The last line of the newest attempt's error."""
    error = record.attempts[-1].error if record.attempts else None
    return error.strip().splitlines()[-1] if error and error.strip() else ""


def slurm_log(run: Run, job: str) -> Path:
    """Where the batch script sends its output. Opening it is the first thing that the script does."""
    return run.logs / f"slurm_{job}.out"


def last_words(output: Path) -> str:
    """The last line that a process printed, for a failure that came before it could record one."""
    with output.open("rb") as file:
        file.seek(max(0, output.stat().st_size - 4096))
        lines = file.read().decode(errors="replace").splitlines()
    said = [line for line in lines if line.strip() and not line.startswith(("srun:", "slurmstepd"))]
    return said[-1].removeprefix("Error: ") if said else "nothing"


def signal_name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")


def exit_code(records: list[Record], interrupt: int = 0) -> int:
    """`interrupt` is the signal that the launcher itself got."""
    unfinished = [record for record in records if record.status not in ("finished", "failed")]
    if unfinished and interrupt:
        return 128 + interrupt
    if any(record.status == "failed" for record in records):
        return 1
    numbers = (record.attempts[-1].signal for record in unfinished if record.attempts)
    return 128 + next(filter(None, numbers), signal.SIGTERM) if unfinished else 0
