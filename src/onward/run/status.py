"""Works out a run's true status, and decides who may start it."""

import logging
import os
import socket
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import psutil

from onward.errors import InputError
from onward.run import lifecycle
from onward.run.directory import Run
from onward.run.record import LaunchOwner, Record, Status

log = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 5
# On another host, a run is lost after this long without a heartbeat.
SILENCE_SECONDS = 60
# One controller serves a whole site, so a process that follows the queue asks ever less often.
_LONGEST_QUEUE_SECONDS = 32

# Of a job. A number is the exit code of one that has ended, where the launcher knows it.
State = Literal["queued", "running", "ending", "cancelled", "ended"] | int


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


def has_ended(state: State | None) -> bool:
    return state not in (None, "queued", "running", "ending")


class Queue:
    """What launchers say of runs' jobs. Their answers are kept until `refresh` finds them due."""

    def __init__(self) -> None:
        self._launchers: dict[str, Any] = {}
        self._states: dict[tuple[Path, str], State | None] = {}
        self._since = time.time()
        self._interval = 1

    def refresh(self) -> bool:
        """For a process that follows the queue: forget the answers if they are due, each time after longer."""
        if abs(time.time() - self._since) < self._interval:
            return False
        self._launchers.clear()
        self._states.clear()
        self._since = time.time()
        self._interval = min(2 * self._interval, _LONGEST_QUEUE_SECONDS)
        return True

    def expect_change(self) -> None:
        self._interval = 1

    def launcher_of(self, run: Run, ticket: LaunchOwner) -> Any:
        """The `Launcher` that made the ticket's handle, or None if it cannot be had here."""
        from onward.config import fields, options, resolvers
        from onward.config.launcher import LauncherSettings

        try:
            own = ticket.handle == ticket.job
            section = resolvers.resolve(run.config(), "launcher") if own else {"kind": "slurm"}
            if (key := repr(section)) not in self._launchers:
                if not self._launchers:
                    self._since = time.time()
                self._launchers[key] = None  # so that one which cannot be built is warned of once
                built = options.build_launcher(fields.fill(LauncherSettings, section, "launcher."))
                self._launchers[key] = built if getattr(built, "detached", True) else None
        except InputError as error:
            log.warning(f"What is known of {run} comes from its directory alone: {error}")
            return None
        return self._launchers[key]

    def state_of(self, run: Run, ticket: LaunchOwner) -> State | None:
        """None if the run has no job, or nobody can say."""
        if ticket.handle is None:
            return None
        if (key := (run.path, ticket.handle)) not in self._states:
            launcher = self.launcher_of(run, ticket)
            self._states[key] = launcher and launcher.state(ticket.handle, run.path)
        # The answer may be older than the job.
        return None if has_ended(self._states[key]) and ticket.time > self._since else self._states[key]

    def cancel(self, tickets: Mapping[Run, LaunchOwner]) -> None:
        """Take jobs that are queued out of their queues."""
        launchers = {run: self.launcher_of(run, ticket) for run, ticket in tickets.items()}
        for launcher in {id(each): each for each in launchers.values()}.values():
            launcher.cancel([tickets[run].handle for run in tickets if launchers[run] is launcher])


def read(run: Run, record: Record | None = None, queue: Queue | None = None) -> Status:
    """The stored status, corrected by what the lock, the heartbeat and its launcher show."""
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
        comes_back = job == "queued" and not run.stop_request.exists() and not record.waits_at_rung()
        return "queued" if comes_back else "paused"
    if record.status == "queued":
        return _read_queued(ticket, job) if ticket else "lost"
    attempt = record.attempts[-1]
    recent = time.time() - attempt.heartbeat < SILENCE_SECONDS
    if attempt.host != socket.gethostname() and recent and job in (None, "running", "ending"):
        return "running"
    if job in ("queued", "running"):
        return "queued"
    # It may have ended in good order between the reading of its record and the test of its lock.
    again = run.read()
    return "lost" if again == record else read(run, again, queue)


def _will_be_retried(run: Run, record: Record, queue: Queue) -> bool:
    """A rank records its failure some seconds before its launcher queues the run again, or gives up."""
    ticket = record.ticket
    if ticket is None or record.failed_for_good() or run.stop_request.exists():
        return False
    if ticket.handle is None:  # a search starts a trial again, since its rung waits for it
        return bool(record.ended_to_shrink() or record.ended_crowded() or record.trial) and is_alive(ticket)
    if (job := queue.state_of(run, ticket)) is None:
        return time.time() - record.attempts[-1].heartbeat < SILENCE_SECONDS
    return not has_ended(job)


def _beats_here(record: Record) -> bool:
    return any(
        attempt.host == socket.gethostname()
        and time.time() - attempt.heartbeat < SILENCE_SECONDS
        and psutil.pid_exists(attempt.pid)
        for attempt in record.attempts[-1:]
    )


def _read_queued(ticket: LaunchOwner, job: State | None) -> Status:
    """A job that was taken out of the queue leaves its run paused, and one that failed at its start loses it."""
    if ticket.handle is None:
        return "queued" if is_alive(ticket) else "lost"
    if not has_ended(job):
        return "queued"
    return "paused" if job == "cancelled" or (job == "ended" and ticket.requeued) else "lost"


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
        run.require_trainable()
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
