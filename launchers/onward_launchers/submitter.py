"""Gives runs their SLURM jobs, within the site's limits on arrays and on submitted jobs."""

import hashlib
import logging
import os
import time
from collections.abc import Mapping
from typing import Any

from onward import signals
from onward.config.launcher import LauncherSettings
from onward.errors import InputError
from onward.run import disk, status
from onward.run.backlog import Backlog, Contents, Job
from onward.run.directory import Run
from onward_launchers import sbatch, scontrol

log = logging.getLogger("onward.launchers")

# These said when the launch may begin, and it has.
_SPENT = dict.fromkeys(("hold", "begin", "dependency"))


class Submitter:
    """Submits one batch: runs that share their settings and their code."""

    def __init__(
        self, settings: LauncherSettings, first: Run, variables: Mapping[str, str], *, in_job: bool
    ) -> None:
        record = first.read()
        assert record.ticket
        self._settings = settings
        self._variables = variables
        self._in_job = in_job
        self._pid = record.ticket.pid
        name = f"{record.ticket.pid}_{record.ticket.pid_started:.0f}"
        self.backlog = Backlog.beside(first, name) if record.sweep else None
        code = first.frozen_path()
        folder = self.backlog.path if self.backlog else None
        self._script = sbatch.Script(settings, record.name, first.launch_dir(), code, self._pid, folder)
        self.batch = hashlib.sha256(ascii(self._script).encode()).hexdigest()[:12]
        self.submitted: list[Run] = []

    def submit(
        self, runs: list[Run], contents: Contents, *, replacing: str | None = None, **options: Any
    ) -> list[str]:
        """One job, or one array. `replacing` is the job that has the run until now."""
        for run in runs:
            disk.make_folder(run.logs)
        options = {**_SPENT, **options} if self._in_job else options
        patience = scontrol.JOB_PATIENCE if self._in_job else None
        jobs, cluster = self._script.submit(
            [str(run.path) for run in runs], options, self._variables, patience
        )
        for run, job in zip(runs, jobs, strict=True):
            contents.jobs[job] = Job(self.batch, cluster, time.time())
            with run.editing() as record:
                ticket = record.ticket
                # The job may have started already, and have written its id down.
                if ticket and ticket.pid == self._pid and ticket.slurm_job in (replacing, job):
                    ticket.slurm_job = job
                    ticket.cluster = cluster
                    ticket.time = time.time()
        self.submitted += runs
        if len(runs) == 1:
            log.info(f"Submitted {runs[0]} as SLURM job {jobs[0]}.")
        else:
            log.info(f"Submitted {len(runs)} runs as SLURM jobs {jobs[0]} to {jobs[-1]}.")
        return jobs

    def fill(self, waiting: list[str], contents: Contents) -> None:
        """Submit the `waiting` runs of a sweep, until `max_parallel` is reached or sbatch refuses even one.

        Limits are found by trying, since they may be set for a user, an account or a QOS, or by a plugin.
        """
        assert self.backlog
        limit = self._settings.max_parallel
        room = (
            limit - sum(job.batch == self.batch for job in contents.jobs.values()) if limit else len(waiting)
        )
        # An ending job usually finds the site's limit reached, so it starts small.
        growing = self._in_job
        size = 1 if growing or len(waiting) == 1 else scontrol.largest_array()
        while room > 0 and (self._in_job or not signals.pending()):
            # Only an array that has the whole of `max_parallel` may hold more tasks than it lets run.
            count = size if room == limit else min(size, room)
            if not (runs := first_waiting(self.backlog, waiting, count)):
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


def first_waiting(backlog: Backlog, waiting: list[str], count: int) -> list[Run]:
    """The first `count` runs. Those that have been stopped, deleted or launched anew leave the list."""
    runs: list[Run] = []
    while len(runs) < min(count, len(waiting)):
        if is_waiting(run := backlog.run(waiting[len(runs)]), backlog):
            runs.append(run)
        else:
            del waiting[len(runs)]
    return runs


def is_waiting(run: Run, backlog: Backlog) -> bool:
    if not run.exists() or run.stop_request.exists():
        return False
    try:
        record = run.read()
    except InputError as error:
        log.warning(error)
        return False
    ticket = record.ticket
    if record.status != "queued" or ticket is None or ticket.slurm_job:
        return False
    return ticket.backlog == backlog.path.name or ticket.pid == os.getpid()


def forget_ended(contents: Contents) -> dict[str, str | None]:
    """Drop the jobs that have left SLURM's queue. Returns the states of the others."""
    queue = status.Queue()
    with signals.blocked():
        states = {name: queue.state(name, job.cluster) for name, job in contents.jobs.items()}
    contents.jobs = {name: job for name, job in contents.jobs.items() if states[name] != "GONE"}
    return {name: states[name] for name in contents.jobs}
