"""Gives runs their SLURM jobs within the site's limits, and keeps those for which there is no room yet.

No process waits for room: each job that ends submits more, or trains the next run itself.
"""

import hashlib
import json
import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from onward import signals
from onward.errors import InputError
from onward.launch import launcher, outcomes
from onward.launch.supervisor import Job
from onward.retrying import backoff, tries
from onward.run import disk, files, lifecycle, locks
from onward.run.directory import Run
from onward.run.status import State, has_ended
from onward_launchers import sbatch, scontrol

log = logging.getLogger("onward.launchers")

# These said when the launch may begin, and it has.
_SPENT = dict.fromkeys(("hold", "begin", "dependency"))
# The last job waits this long for those that ended with it to stop counting against the limit.
_LAST_JOB_SECONDS = 120


@dataclass
class Submission:
    """A job of the launch that has not ended its work."""

    batch: str  # names the settings that it was submitted with
    cluster: str | None
    time: float


@dataclass
class Contents:
    """The names of the waiting runs by batch, and the jobs by id."""

    waiting: dict[str, list[str]] = field(default_factory=dict)
    jobs: dict[str, Submission] = field(default_factory=dict)

    def forget_ended(self) -> dict[str, State | None]:
        """Drop the jobs that have left SLURM's queue. Returns the states of the others."""
        listing = scontrol.Listing()
        states = {name: listing.state(name, job.cluster) for name, job in self.jobs.items()}
        self.jobs = {name: job for name, job in self.jobs.items() if not has_ended(states[name])}
        return {name: states[name] for name in self.jobs}


class Backlog:
    """One launch's folder in a sweep: `<sweep>/.backlog/<name>`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = path / "backlog.json"

    def run(self, name: str) -> Run:
        return Run(self.path.parent.parent / name)

    def read(self) -> Contents:
        if not disk.reading(self._file, self._file.exists):
            return Contents()
        content = json.loads(disk.read_bytes(self._file))
        return Contents(
            content["waiting"], {name: Submission(**job) for name, job in content["jobs"].items()}
        )

    @contextmanager
    def editing(self) -> Iterator[Contents]:
        """What was changed is kept after an error too, since jobs may have been submitted by then."""
        disk.make_folder(self.path.parent)
        disk.make_folder(self.path)
        lock = locks.Lock(self.path / "lock")
        with signals.blocked():  # a signal would end the wait for the lock with an error
            lock.acquire(wait=True)
        try:
            contents = self.read()
            try:
                yield contents
            finally:
                files.write_atomically(self._file, files.to_json(asdict(contents)))
        finally:
            lock.release()


class Submitter:
    """Submits one batch: runs whose jobs are like `job` in all but their directory."""

    def __init__(self, job: Job, variables: Mapping[str, str], *, in_job: bool) -> None:
        self._job = job
        self._variables = variables
        self._in_job = in_job
        self.backlog = Backlog(folder) if (folder := sbatch.backlog_folder(job)) else None
        self.batch = hashlib.sha256(ascii((job.settings, job.workdir)).encode()).hexdigest()[:12]

    def submit(
        self, runs: list[Run], contents: Contents, *, replacing: str | None = None, **options: Any
    ) -> list[str]:
        """One job, or one array. `replacing` is the job that has the run until now."""
        for run in runs:
            disk.make_folder(run.logs)
        options = {**_SPENT, **options} if self._in_job else options
        jobs = [replace(self._job, directory=run.path) for run in runs]
        numbers, cluster = sbatch.submit(jobs, options, self._variables, in_job=self._in_job)
        for run, number in zip(runs, numbers, strict=True):
            contents.jobs[number] = Submission(self.batch, cluster, time.time())
            with run.editing() as record:
                ticket = record.ticket
                # The job may have started already, and have written its id down.
                if ticket and ticket.pid == self._job.owner.pid and ticket.slurm_job in (replacing, number):
                    ticket.slurm_job = number
                    ticket.cluster = cluster
                    ticket.time = time.time()
        if len(runs) == 1:
            log.info(f"Submitted {runs[0]} as SLURM job {numbers[0]}.")
        else:
            log.info(f"Submitted {len(runs)} runs as SLURM jobs {numbers[0]} to {numbers[-1]}.")
        return numbers

    def fill(self, waiting: list[str], contents: Contents) -> None:
        """Submit the `waiting` runs of a sweep, until `max_parallel` is reached or sbatch refuses even one.

        Limits are found by trying, since they may be set for a user, an account or a QOS, or by a plugin.
        """
        limit = self._job.settings.max_parallel
        at_work = sum(job.batch == self.batch for job in contents.jobs.values())
        room = limit - at_work if limit else len(waiting)
        # An ending job usually finds the site's limit reached, so it starts small.
        growing = self._in_job
        size = 1 if growing or len(waiting) == 1 else scontrol.largest_array()
        while room > 0 and (self._in_job or not signals.pending()):
            # Only an array that has the whole of `max_parallel` may hold more tasks than it lets run.
            count = size if room == limit else min(size, room)
            if not (runs := self.first_waiting(waiting, count)):
                return
            try:
                self.submit(runs, contents, throttle=min(room, len(runs)))
            except sbatch.RefusedError:
                if len(runs) == 1:
                    raise
                growing = False
                size = len(runs) // 2
            else:
                del waiting[: len(runs)]
                room -= len(runs)
                size *= 2 if growing else 1

    def first_waiting(self, waiting: list[str], count: int) -> list[Run]:
        """The first `count` runs. Those that have been stopped, deleted or launched anew leave the list."""
        assert self.backlog
        runs: list[Run] = []
        while len(runs) < min(count, len(waiting)):
            if self.is_waiting(run := self.backlog.run(waiting[len(runs)])):
                runs.append(run)
            else:
                del waiting[len(runs)]
        return runs

    def is_waiting(self, run: Run) -> bool:
        if not run.exists() or run.stop_request.exists():
            return False
        try:
            record = run.read()
        except InputError as error:
            log.warning(error)
            return False
        return record.status == "queued" and outcomes.holds_ticket(record, owner=self._job.owner)


class SweepScheduler:
    """What one SLURM job does for the rest of its launch."""

    def __init__(self, job: Job, number: str, variables: Mapping[str, str]) -> None:
        self._job = job
        self._id = number
        self._variables = variables
        self._own = Submitter(job, variables, in_job=True)
        assert self._own.backlog
        self.backlog = self._own.backlog

    def _submitter_of(self, run: Run) -> Submitter:
        """With the run's own settings, if those are for SLURM too."""
        settings = launcher.settings_of(run).launcher
        if settings.target != self._job.settings.target:
            return self._own
        job = replace(self._job, settings=settings, ranks=settings.tasks_per_node, retries=settings.retries)
        return Submitter(job, self._variables, in_job=True)

    def take_on(self, survivors: list[Run], cluster: str | None) -> None:
        """Make the survivors of a rung wait in this backlog, as if they were part of its launch."""
        with self.backlog.editing() as contents:
            for run in filter(self._own.is_waiting, survivors):
                batch = self._submitter_of(run).batch
                if run.path.name not in (waiting := contents.waiting.setdefault(batch, [])):
                    waiting.append(run.path.name)
                contents.jobs.setdefault(self._id, Submission(batch, cluster, time.time()))

    def next_run(self, ended: Run) -> Run | None:
        """Submit waiting runs. If none fits, as this job still counts, returns one for it to train itself."""
        for _ in tries(backoff(_LAST_JOB_SECONDS)):
            with self.backlog.editing() as contents:
                if (own := contents.jobs.pop(self._id, None)) is None or not any(contents.waiting.values()):
                    return None
                contents.forget_ended()
                stuck = [batch for batch in contents.waiting if not self._fill(contents, batch, own.batch)]
                if signals.pending():
                    return None
                if own.batch in stuck:
                    contents.jobs[self._id] = own
                    return self._take(contents.waiting[own.batch].pop(0), ended, own.cluster)
                if contents.jobs or not stuck:
                    return None
                contents.jobs[self._id] = own
        log.warning("SLURM has no room for the rest of the sweep. `onward resume` submits it.")
        return None

    def _fill(self, contents: Contents, batch: str, own: str) -> bool:
        """False if sbatch took none of the batch's waiting runs."""
        waiting = contents.waiting[batch]
        before = len(contents.jobs)
        try:
            for first in self._own.first_waiting(waiting, 1):
                (self._own if batch == own else self._submitter_of(first)).fill(waiting, contents)
        except InputError as error:
            log.info(f"{len(waiting)} runs of the sweep go on waiting: {error}")
            return len(contents.jobs) > before
        return True

    def _take(self, name: str, ended: Run, cluster: str | None) -> Run:
        run = self.backlog.run(name)
        log.info(f"Job {self._id} goes on with {run}.")
        disk.make_folder(run.logs)
        files.write_atomically(self.backlog.path / f"job_{self._id}", str(run.path))  # for a requeued script
        with run.editing() as record:
            if record.ticket and record.ticket.backlog == self.backlog.path.name:
                record.ticket.slurm_job = self._id
                record.ticket.cluster = cluster
        with ended.editing() as record:  # or stopping that run would cancel this one's job
            if record.ticket and outcomes.holds_ticket(record, self._id) and ended.path != run.path:
                record.ticket.slurm_job = None
                record.ticket.backlog = None
        return run

    def put_back(self, run: Run, *, if_array_waits: bool = False) -> bool:
        """Leave an unfinished run to the launch's other jobs, if there are any."""
        with self.backlog.editing() as contents:
            states = contents.forget_ended()
            others = [job for job in states if job != self._id]
            if if_array_waits:
                others = [job for job in others if "_" in job and states[job] == "queued"]
            if not others or self._id not in contents.jobs:
                return False
            with run.editing() as record:
                if record.ticket and outcomes.holds_ticket(record, self._id):
                    lifecycle.apply(record, "requeue")
                    record.ticket.slurm_job = None
                    record.ticket.backlog = self.backlog.path.name
                    record.ticket.time = time.time()
                    contents.waiting.setdefault(contents.jobs[self._id].batch, []).insert(0, run.path.name)
            del contents.jobs[self._id]
        log.info("The run waits for another job of its sweep to end, and to launch it.")
        return True
