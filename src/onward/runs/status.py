"""Works out a run's true status, and decides who may start it."""

import logging
import os
import shutil
import socket
import subprocess
import time
from functools import cached_property

import psutil

from onward.errors import InputError
from onward.runs import lifecycle
from onward.runs.directory import Run
from onward.runs.record import Record, Status, Ticket

log = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 5
# On another host, a run is lost after this long without a heartbeat.
SILENCE_SECONDS = 60


def own_slurm_job() -> str | None:
    """The SLURM job that this process is in, as `scancel` takes it."""
    if "SLURM_ARRAY_JOB_ID" in os.environ and "SLURM_ARRAY_TASK_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ.get("SLURM_JOB_ID")


def in_same_job(record: Record) -> bool:
    """Whether this process is in the SLURM job that made the run's newest attempt."""
    job = own_slurm_job()
    return job is not None and bool(record.attempts) and record.attempts[-1].slurm_job == job


def own_ticket() -> Ticket:
    return Ticket(time.time(), socket.gethostname(), os.getpid(), psutil.Process().create_time())


class Queue:
    """SLURM's queue, asked at most once however many runs are looked up in it."""

    @cached_property
    def _jobs(self) -> dict[str, str] | None:
        return _ask_slurm()

    def state(self, job: str) -> str | None:
        """SLURM's state for the job, `GONE` if it has left the queue, or None if SLURM cannot be asked."""
        return None if self._jobs is None else self._jobs.get(job, "GONE")


def _ask_slurm() -> dict[str, str] | None:
    if shutil.which("squeue") is None:
        return None
    command = ["squeue", "--noheader", "--array", "--all", "--format=%i %T"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    try:
        answer = subprocess.run(
            command, capture_output=True, text=True, timeout=15, check=True, env=environment
        )
    except subprocess.SubprocessError:
        log.warning("squeue did not answer, so the statuses of SLURM runs come from their directories alone.")
        return None
    return {job: state for job, _, state in (line.partition(" ") for line in answer.stdout.splitlines())}


def read(run: Run, record: Record | None = None, queue: Queue | None = None) -> Status:
    """The stored status, corrected by what the lock, the heartbeat and SLURM's queue show."""
    record = record or run.read()
    if record.status in ("finished", "failed"):
        return record.status
    if record.status == "running" and run.writer_lock.is_held():
        return "running"
    ticket = record.ticket
    job = (queue or Queue()).state(ticket.slurm_job) if ticket and ticket.slurm_job else None
    if record.status == "paused":
        return "queued" if job == "PENDING" and not run.stop_request.exists() else "paused"
    if record.status == "queued":
        alive = ticket is not None and (job != "GONE" if ticket.slurm_job else _is_alive(ticket))
        return "queued" if alive else "lost"
    attempt = record.attempts[-1]
    recent = time.time() - attempt.heartbeat < SILENCE_SECONDS
    if attempt.host != socket.gethostname() and recent and job in (None, "RUNNING", "COMPLETING"):
        return "running"
    if job in ("PENDING", "CONFIGURING", "RUNNING", "REQUEUED"):
        return "queued"
    # It may have ended in good order between the reading of its record and the test of its lock.
    again = run.read()
    return "lost" if again == record else read(run, again, queue)


def _is_alive(ticket: Ticket) -> bool:
    if ticket.host != socket.gethostname():
        return True
    try:
        process = psutil.Process(ticket.pid)
        same = abs(process.create_time() - ticket.pid_started) < 2  # a pid can be reused
        return same and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def enqueue(run: Run, queue: Queue | None = None) -> None:
    """Queue an existing run for this process to launch, unless someone else is running it or about to."""
    with run.editing() as record:
        now = read(run, record, queue)
        # A batch script that SLURM requeued may come back on another node before the heartbeat has aged.
        requeued = in_same_job(record) and "SLURM_RESTART_COUNT" in os.environ
        if now in ("running", "queued") and not (requeued and not run.writer_lock.is_held()):
            raise InputError(f"{run} is already {now}. Wait for it, or end it with `onward stop {run}`.")
        run.stop_request.unlink(missing_ok=True)
        lifecycle.apply(record, "queue")
        record.ticket = own_ticket()
