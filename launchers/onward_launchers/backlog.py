"""Gives runs their SLURM jobs within the site's limits, and keeps those for which there is no room yet.

No process waits for room: each job that ends submits more, or gives its own place to the next.
The runs of a packed sweep all wait here, until a job claims them.
"""

import hashlib
import json
import logging
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from onward import signals
from onward.errors import InputError
from onward.launch import launcher, outcomes
from onward.launch.supervisor import Job
from onward.run import disk, files, lifecycle, locks
from onward.run.directory import Run
from onward.run.status import State, has_ended
from onward.search.sweep import Sweep
from onward_launchers import packing, sbatch, scontrol
from onward_launchers.ending_job import EndingJob

log = logging.getLogger("onward.launchers")


@dataclass
class Submission:
    """A job of the launch that has not ended its work."""

    batch: str  # names the settings that it was submitted with
    cluster: str | None
    time: float
    packed: bool = False


@dataclass
class Contents:
    """The names of the waiting runs by batch, the jobs by id, and by batch the packed job that has each run."""

    waiting: dict[str, list[str]] = field(default_factory=dict)
    jobs: dict[str, Submission] = field(default_factory=dict)
    claims: dict[str, dict[str, str]] = field(default_factory=dict)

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
        jobs = {name: Submission(**job) for name, job in content["jobs"].items()}
        return Contents(**{**content, "jobs": jobs})

    def write(self, contents: Contents) -> None:
        files.write_atomically(self._file, files.to_json(asdict(contents)))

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
                self.write(contents)
        finally:
            lock.release()

    def job_lock(self, job: str) -> locks.Lock:
        """A packed job's claims hold for as long as its queue has this."""
        return locks.Lock(self.path / f"job_{job}.lock")

    def release_all(self, contents: Contents, batch: str, jobs: Collection[str]) -> None:
        """Of jobs whose queues have died. A rank that outlives its queue keeps its run until it has ended."""
        for name, job in reversed(list(contents.claims.get(batch, {}).items())):
            if job in jobs and not self.run(name).writer_lock.is_held():
                self.release(contents, batch, name)

    def release(self, contents: Contents, batch: str, name: str) -> None:
        """End a claim. A run that is unfinished is the next to start."""
        waiting = contents.waiting.setdefault(batch, [])
        with outcomes.unless_gone():
            if self._take_back(self.run(name), contents.claims[batch].get(name)) and name not in waiting:
                waiting.insert(0, name)
        contents.claims[batch].pop(name, None)

    def _take_back(self, run: Run, job: str | None) -> bool:
        """Returns whether the run waits here."""
        with run.editing() as record:
            ticket = record.ticket
            if ticket is None or ticket.backlog != self.path.name:
                return False
            if (
                job
                and ticket.slurm_job == job
                and lifecycle.allows(record, "requeue")
                and not record.waits_at_rung()
            ):
                if not (record.failed_for_good() or run.stop_request.exists()):
                    ticket.slurm_job = None
                    outcomes.requeue(record)
                elif record.status in ("queued", "running"):
                    outcomes.requeue(record)
                    lifecycle.apply(record, "withdraw")
            return record.status == "queued" and ticket.slurm_job is None


class Submitter:
    """Submits one batch: runs whose jobs are like `job` in all but their directory."""

    def __init__(
        self,
        job: Job,
        variables: Mapping[str, str],
        *,
        in_job: bool,
        ending: EndingJob | None = None,
        batch: str = "",
    ) -> None:
        self._job = job
        self._variables = variables
        self._in_job = in_job
        self._ending = ending
        self.backlog = Backlog(folder) if (folder := sbatch.backlog_folder(job)) else None
        self.batch = batch or hashlib.sha256(ascii((job.settings, job.workdir)).encode()).hexdigest()[:12]

    def submit(
        self, runs: list[Run], contents: Contents, *, replacing: str | None = None, **options: Any
    ) -> list[str]:
        """One job, or one array. `replacing` is the job that has the run until now."""
        for run in runs:
            disk.make_folder(run.logs)
        jobs = [replace(self._job, directory=run.path) for run in runs]
        if self._ending:
            numbers, cluster = self._ending.submit(jobs, options)
        else:
            numbers, cluster = sbatch.submit(jobs, options, self._variables, in_job=self._in_job)
        for run, number in zip(runs, numbers, strict=True):
            contents.jobs[number] = Submission(self.batch, cluster, time.time(), bool(self._job.slots))
            if self._job.slots:
                continue
            with run.editing() as record:
                ticket = record.ticket
                # The job may have started already, and have written its id down.
                if ticket and ticket.pid == self._job.owner.pid and ticket.slurm_job in (replacing, number):
                    ticket.slurm_job = number
                    ticket.cluster = cluster
                    ticket.time = time.time()
        if self._job.slots:
            which = f"job {numbers[0]}" if len(runs) == 1 else f"jobs {numbers[0]} to {numbers[-1]}"
            log.info(
                f"Submitted SLURM {which}, with room for {self._job.slots * len(runs)} of the runs at a time."
            )
        elif len(runs) == 1:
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
        if self.packs:
            if not at_work:
                self._pack(len(waiting), contents)
            return
        room = limit - at_work if limit else len(waiting)
        # Where runs wait already, an ending job usually finds the site's limit reached, so it starts small.
        growing = self._in_job and bool(contents.waiting)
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

    @property
    def packs(self) -> bool:
        return bool(self._job.slots) or packing.is_packed(self._job.settings)

    def _pack(self, runs: int, contents: Contents) -> None:
        """Submit as many packed jobs as there is room for. Even one gets through all the runs."""
        job, wanted = (self._job, 1) if self._job.slots else packing.plan(self._job, runs)
        disk.make_folder(job.directory)
        packer = Submitter(job, self._variables, in_job=self._in_job, ending=self._ending, batch=self.batch)
        size = 1 if wanted == 1 else scontrol.largest_array()
        submitted = 0
        while size := min(size, wanted - submitted):
            try:
                submitted += len(packer.submit([job.run] * size, contents, throttle=size))
            except sbatch.RefusedError:
                if size == 1 and not submitted:
                    raise
                size //= 2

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
        with outcomes.unless_gone():
            record = run.read()
            return record.status == "queued" and outcomes.holds_ticket(record, owner=self._job.owner)
        return False


class SweepScheduler:
    """What one SLURM job does for the rest of its launch."""

    def __init__(self, job: Job, number: str, ending: EndingJob) -> None:
        self._job = job
        self._id = number
        self._ending = ending
        self._own = Submitter(job, ending.variables, in_job=True, ending=ending)
        assert self._own.backlog
        self.backlog = self._own.backlog

    def is_waiting(self, run: Run) -> bool:
        return self._own.is_waiting(run)

    def _submitter_of(self, run: Run, batch: str = "") -> Submitter:
        """With the run's own settings, if those are for SLURM too."""
        settings = launcher.settings_of(run).launcher
        job = self._job
        if settings.target == job.settings.target:
            job = replace(
                job, settings=settings, ranks=settings.tasks_per_node, retries=settings.retries, slots=0
            )
        return Submitter(job, self._ending.variables, in_job=True, ending=self._ending, batch=batch)

    def pass_rung(self, sweep: Sweep) -> bool:
        """Make a rung's survivors wait here, as if they were part of the launch. Returns whether any was pruned."""
        owner = replace(self._job.owner, backlog=self.backlog.path.name, cluster=self._ending.cluster)
        survivors, pruned = outcomes.pass_rung(sweep, owner)
        if not survivors:
            return pruned
        with self.backlog.editing() as contents:
            for run in filter(self._own.is_waiting, survivors):
                batch = self._submitter_of(run).batch
                if run.path.name not in (waiting := contents.waiting.setdefault(batch, [])):
                    waiting.append(run.path.name)
                contents.jobs.setdefault(self._id, Submission(batch, self._ending.cluster, time.time()))
        return pruned

    def pass_on(self) -> None:
        """Submit waiting runs, now that this job's own has ended."""
        with self.backlog.editing() as contents:
            if (own := contents.jobs.pop(self._id, None)) is None or not any(contents.waiting.values()):
                return
            contents.forget_ended()
            # Its own batch first, which can have its place without a wait in the queue.
            for batch in sorted(contents.waiting, key=lambda batch: batch != own.batch):
                waiting = contents.waiting[batch]
                try:
                    for first in self._own.first_waiting(waiting, 1):
                        is_like = batch == own.batch and not self._job.slots
                        submitter = self._own if is_like else self._submitter_of(first, batch)
                        submitter.fill(waiting, contents)
                except InputError as error:
                    log.info(f"{len(waiting)} runs of the sweep go on waiting: {error}")
            if any(contents.waiting.values()) and not contents.jobs:
                log.warning("SLURM has no room for the rest of the sweep. `onward resume` submits it.")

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
