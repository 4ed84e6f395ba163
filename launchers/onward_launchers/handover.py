"""What an ending job does for the rest of its sweep. No process waits for room in SLURM's queue."""

import logging
import socket
import time
from collections.abc import Mapping

from onward import signals
from onward.config import fields, resolvers
from onward.config.launcher import LauncherSettings
from onward.errors import InputError
from onward.retrying import backoff, tries
from onward.run import disk, files, lifecycle
from onward.run.backlog import Backlog, Contents, Job
from onward.run.directory import Run
from onward.run.record import LaunchOwner
from onward.search import rungs
from onward_launchers import outcomes, submitter

log = logging.getLogger("onward.launchers")

# The last job waits this long for those that ended with it to stop counting against the limit.
_LAST_JOB_SECONDS = 120


class SweepScheduler:
    """One job's place in its launch's backlog."""

    def __init__(
        self, backlog: Backlog, job: str, settings: LauncherSettings, variables: Mapping[str, str]
    ) -> None:
        self.backlog = backlog
        self._id = job
        self._settings = settings
        self._variables = variables

    def take_on(self, survivors: list[Run]) -> None:
        """Make the survivors of a rung wait in this backlog, as if they were part of its launch."""
        pid, _, started = self.backlog.path.name.partition("_")
        with self.backlog.editing() as contents:
            for run in survivors:
                with run.editing() as record:
                    if record.status == "paused" and rungs.is_promoted(record):
                        lifecycle.apply(record, "queue")
                        cluster = record.ticket.cluster if record.ticket else None
                        record.ticket = LaunchOwner(
                            time.time(), socket.gethostname(), int(pid), float(started)
                        )
                        record.ticket.cluster = cluster
                        record.ticket.backlog = self.backlog.path.name
                # Also one that an earlier start of this job had come this far with.
                if submitter.is_waiting(run, self.backlog):
                    batch = submitter.Submitter(
                        self._settings_of(run), run, self._variables, in_job=True
                    ).batch
                    if run.path.name not in (waiting := contents.waiting.setdefault(batch, [])):
                        waiting.append(run.path.name)
                    assert record.ticket
                    contents.jobs.setdefault(self._id, Job(batch, record.ticket.cluster, time.time()))

    def _settings_of(self, run: Run) -> LauncherSettings:
        settings = fields.fill(LauncherSettings, resolvers.resolve(run.config(), "launcher"))
        return settings if settings.kind == "slurm" else self._settings

    def next_run(self, ended: Run) -> Run | None:
        """Submit waiting runs. If none fits, as this job still counts, returns one for it to train itself."""
        for _ in tries(backoff(_LAST_JOB_SECONDS)):
            with self.backlog.editing() as contents:
                if (own := contents.jobs.pop(self._id, None)) is None or not any(contents.waiting.values()):
                    return None
                submitter.forget_ended(contents)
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
            for first in submitter.first_waiting(self.backlog, waiting, 1):
                settings = self._settings if batch == own else self._settings_of(first)
                submitter.Submitter(settings, first, self._variables, in_job=True).fill(waiting, contents)
        except InputError as error:
            log.info(f"{len(waiting)} runs of the sweep go on waiting: {error}")
            return len(contents.jobs) > before
        return True

    def _take(self, name: str, ended: Run, cluster: str | None) -> Run:
        run = self.backlog.run(name)
        log.info(f"Job {self._id} goes on with {run}.")
        disk.make_folder(run.logs)
        files.write_atomically(self.backlog.pointer(self._id), str(run.path))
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
            states = submitter.forget_ended(contents)
            others = [job for job in states if job != self._id]
            if if_array_waits:
                others = [job for job in others if "_" in job and states[job] == "PENDING"]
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
