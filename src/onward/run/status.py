"""Works out a run's true status, and decides who may start it."""

import logging
import os
import pwd
import shutil
import socket
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil

from onward.errors import InputError
from onward.run import disk, lifecycle
from onward.run.backlog import Backlog
from onward.run.directory import Run
from onward.run.record import LaunchOwner, Record, Status

log = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 5
# On another host, a run is lost after this long without a heartbeat.
SILENCE_SECONDS = 60
# One controller serves a whole site, so a process that follows the queue asks ever less often.
_LONGEST_QUEUE_SECONDS = 32
ENDED = {"BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY"}
ENDED |= {"PREEMPTED", "REVOKED", "TIMEOUT"}


def own_slurm_job() -> str | None:
    """The SLURM job that this process is in, as `scancel` takes it."""
    if "SLURM_ARRAY_JOB_ID" in os.environ and "SLURM_ARRAY_TASK_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ.get("SLURM_JOB_ID")


def in_same_job(record: Record) -> bool:
    """Whether this process is in the SLURM job that made the run's newest attempt."""
    job = own_slurm_job()
    return job is not None and bool(record.attempts) and record.attempts[-1].slurm_job == job


def this_owner() -> LaunchOwner:
    return LaunchOwner(time.time(), socket.gethostname(), os.getpid(), psutil.Process().create_time())


class Queue:
    """SLURM's queue, asked once for each cluster and user, however many runs are looked up in it."""

    def __init__(self) -> None:
        self._listings: dict[tuple[str | None, int], dict[str, str] | None] = {}
        self._backlogs: dict[Path, bool] = {}
        self._since = time.time()
        self._interval = 1

    def refresh(self) -> bool:
        """For a process that follows the queue: forget the answers if they are due, each time after longer."""
        if abs(time.time() - self._since) < self._interval:
            return False
        self._listings.clear()
        self._backlogs.clear()
        self._since = time.time()
        self._interval = min(2 * self._interval, _LONGEST_QUEUE_SECONDS)
        return True

    def expect_change(self) -> None:
        self._interval = 1

    def _listed(self, job: str, cluster: str | None, run: Run | None) -> str | None:
        """SLURM lists a job for some minutes after its end. From then on it is `FORGOTTEN`."""
        key = cluster, os.getuid() if run is None else _owner(run)
        if key not in self._listings:
            if not self._listings:
                self._since = time.time()
            self._listings[key] = _ask_slurm(*key)
        jobs = self._listings[key]
        return None if jobs is None else jobs.get(job, "FORGOTTEN")

    def state(
        self, job: str, cluster: str | None = None, run: Run | None = None, submitted: float = 0
    ) -> str | None:
        """SLURM's state for the job, `GONE` if it has left the queue, or None if that is not known."""
        listed = self._listed(job, cluster, run)
        if listed == "FORGOTTEN":
            return None if submitted > self._since else "GONE"
        return "GONE" if listed in ENDED else listed

    def state_of(self, run: Run, ticket: LaunchOwner) -> str | None:
        return self.state(ticket.slurm_job, ticket.cluster, run, ticket.time) if ticket.slurm_job else None

    def was_cancelled(self, run: Run, ticket: LaunchOwner) -> bool:
        """Whether the job of a queued run was taken out of the queue, as opposed to failing at its start."""
        listed = self._listed(str(ticket.slurm_job), ticket.cluster, run)
        if listed != "FORGOTTEN":
            return listed == "CANCELLED"
        # A job that never started has no log, and one that waited to start again said so last.
        output = run.logs / f"slurm_{ticket.slurm_job}.out"
        return (
            not output.exists()
            or b"to carry on from step" in disk.read_bytes(output).rpartition(b" starts on ")[2]
        )

    def will_launch(self, run: Run, ticket: LaunchOwner) -> bool:
        """Whether a run that waits in a backlog has a job left to launch it."""
        if ticket.backlog is None:
            return False
        backlog = Backlog.beside(run, ticket.backlog)
        if backlog.path not in self._backlogs:
            jobs = backlog.read().jobs
            states = (self.state(name, job.cluster, run, job.time) for name, job in jobs.items())
            self._backlogs[backlog.path] = any(state != "GONE" for state in states)
        return self._backlogs[backlog.path]


def _owner(run: Run) -> int:
    """Whoever wrote the record last, who may be a colleague."""
    with suppress(KeyError, OSError):
        return pwd.getpwuid((run.path / "run.json").stat().st_uid).pw_uid
    return os.getuid()


def _ask_slurm(cluster: str | None, owner: int) -> dict[str, str] | None:
    if shutil.which("squeue") is None:
        return None
    users = ",".join(map(str, {os.getuid(), owner}))  # some mounts give every file one owner
    command = [
        "squeue",
        "--noheader",
        "--array",
        "--all",
        "--states=all",
        f"--user={users}",
        "--format=%i %T",
    ]
    if cluster:
        command.append(f"--clusters={cluster}")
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
    if record.status in ("finished", "pruned"):
        return record.status
    if record.status == "failed":
        return "queued" if _will_be_retried(run, record, queue or Queue()) else "failed"
    if record.status == "running" and run.writer_lock.is_held(without_locks=_beats_here(record)):
        return "running"
    ticket = record.ticket
    queue = queue or Queue()
    job = queue.state_of(run, ticket) if ticket else None
    if record.status == "paused":
        comes_back = job == "PENDING" and not run.stop_request.exists() and not record.waits_at_rung()
        return "queued" if comes_back else "paused"
    if record.status == "queued":
        return _read_queued(run, ticket, queue) if ticket else "lost"
    attempt = record.attempts[-1]
    recent = time.time() - attempt.heartbeat < SILENCE_SECONDS
    if attempt.host != socket.gethostname() and recent and job in (None, "RUNNING", "COMPLETING"):
        return "running"
    if job in ("PENDING", "CONFIGURING", "RUNNING", "REQUEUED"):
        return "queued"
    # It may have ended in good order between the reading of its record and the test of its lock.
    again = run.read()
    return "lost" if again == record else read(run, again, queue)


def _will_be_retried(run: Run, record: Record, queue: Queue) -> bool:
    """A rank records its failure some seconds before its launcher queues the run again, or gives up."""
    ticket = record.ticket
    if ticket is None or record.failed_for_good() or run.stop_request.exists():
        return False
    if not ticket.slurm_job:  # a search starts a trial again, since its rung waits for it
        return (record.ended_to_shrink() or record.trial is not None) and is_alive(ticket)
    if (job := queue.state_of(run, ticket)) is None:
        return time.time() - record.attempts[-1].heartbeat < SILENCE_SECONDS
    return job != "GONE"


def _beats_here(record: Record) -> bool:
    return any(
        attempt.host == socket.gethostname()
        and time.time() - attempt.heartbeat < SILENCE_SECONDS
        and psutil.pid_exists(attempt.pid)
        for attempt in record.attempts[-1:]
    )


def _read_queued(run: Run, ticket: LaunchOwner, queue: Queue) -> Status:
    if ticket.slurm_job:
        if queue.state_of(run, ticket) != "GONE":
            return "queued"
        return "paused" if queue.was_cancelled(run, ticket) else "lost"
    if ticket.backlog:
        return "queued" if queue.will_launch(run, ticket) else "paused"
    return "queued" if is_alive(ticket) else "lost"


def is_alive(ticket: LaunchOwner) -> bool:
    """Whether the ticket's process lives, as far as this host can tell."""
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
        if record.checkpoint_step is None:  # it starts afresh, perhaps with their causes mended
            record.warnings.clear()
        record.ticket = this_owner()
