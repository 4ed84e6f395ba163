"""The launcher for a SLURM cluster.

A handle is a job as `sbatch --parsable` gives it, or the backlog in which a run waits for one.
"""

import logging
import os
import shutil
import tempfile
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

from onward import signals
from onward.config.schema import Settings
from onward.errors import InputError, NoRoomError
from onward.launch import outcomes
from onward.launch.supervisor import Job
from onward.run import oom
from onward.run.directory import Run
from onward.run.status import State
from onward.search.sweep import Sweep
from onward_launchers import packing, resources, sbatch, scontrol, slurm_job
from onward_launchers.backlog import Backlog, Contents, Submitter
from onward_launchers.ending_job import EndingJob
from onward_launchers.outlook import Outlook

log = logging.getLogger("onward.launchers")

_IN_BACKLOG = ".backlog/"


class Slurm:
    """Remembers what the queue has answered, so one that follows a job makes another from time to time."""

    spans_nodes = True

    def __init__(self) -> None:
        self._listing = scontrol.Listing()
        self._outlooks: dict[Path, Outlook] = {}
        self._packed: set[str] = set()

    def check(self, settings: Settings) -> None:
        packing.check(settings.launcher)
        sbatch.check(settings.launcher)

    def try_out(self, settings: Settings) -> None:
        if not shutil.which("sbatch"):
            return
        lacks_nodes = scontrol.lacks_nodes()  # asked first, since they may be back once sbatch has answered
        if not (reason := sbatch.objection(settings.launcher, os.environ)):
            return
        # sbatch says the same of nodes that are only away for now, for which a job may wait.
        if (lacks_nodes and "not available" in reason) or scontrol.is_away(reason):
            log.warning(f"SLURM could not run one of the jobs just now: {reason}.")
        else:
            raise InputError(f"sbatch would refuse the job: {reason}. Correct the launcher's settings.")

    def script(self, jobs: Sequence[Job]) -> str:
        jobs = packing.preview([slurm_job.in_batch_script(job) for job in jobs])
        _advise(jobs[0])
        return sbatch.script(jobs)

    def submit(self, jobs: Sequence[Job]) -> list[str | None]:
        """A run's ticket is kept here and by its jobs, since it may move from one to another."""
        jobs = [slurm_job.in_batch_script(job) for job in jobs]
        settings = jobs[0].settings
        if not EndingJob.current:
            _advise(packing.preview(jobs)[0])
        if jobs[0].program:
            return [_submit_program(job) for job in jobs]
        for _, batch in groupby(jobs, lambda job: (job.directory.parent, job.workdir)):
            if not _is_interrupted():
                _submit_runs(list(batch))
        if settings.gpus is None and not any(key.startswith(("gpu", "gres")) for key in settings.sbatch):
            log.info(
                f"No GPUs were asked for. launcher.gpus={settings.tasks_per_node} would give each rank one."
            )
        _warn_if_not_shared(jobs[0].directory)
        return [ticket.handle if (ticket := job.run.read().ticket) else None for job in jobs]

    def state(self, handle: str, directory: Path) -> State | None:
        run = Run(directory)
        if handle.startswith(_IN_BACKLOG):
            return self._outlook(run, handle).of_waiting(run)
        job, cluster = _parse(handle)
        state = self._listing.state(job, cluster, directory)
        if _packed_log(run, job).exists():
            self._packed.add(handle)
            if not (run.exists() and (ticket := run.read().ticket) and ticket.backlog):
                return "cancelled"
            return self._outlook(run, _IN_BACKLOG + ticket.backlog).of_packed(run, job, state)
        never_started = state == "ended" and not outcomes.slurm_log(run, job).exists()
        return "cancelled" if never_started else state

    def _outlook(self, run: Run, backlog: str) -> Outlook:
        if (path := run.path.parent / backlog) not in self._outlooks:
            self._outlooks[path] = Outlook(Backlog(path), self._listing, run)
        return self._outlooks[path]

    def cancel(self, handles: Sequence[str]) -> None:
        """After `state`, which tells a run's own job from one that it shares."""
        own = (each for each in handles if not each.startswith(_IN_BACKLOG) and each not in self._packed)
        jobs = dict(map(_parse, own))
        for outlook in self._outlooks.values():
            jobs |= outlook.needless
        for cluster in set(jobs.values()):
            scontrol.cancel([job for job in jobs if jobs[job] == cluster], only_pending=True, cluster=cluster)

    def explain(self, handle: str, directory: Path) -> str:
        job, cluster = _parse(handle)
        logs = (_packed_log(Run(directory), job), outcomes.slurm_log(Run(directory), job))
        if not (output := next(filter(Path.exists, logs), None)):
            return (
                f"SLURM job {job} could not see {directory}. Set run.root to a folder that all nodes share."
            )
        state = scontrol.show(job, cluster=cluster).get("JobState", "gone")
        if state == "OUT_OF_MEMORY" or oom.is_reported(output):
            return oom.describe("Ask for more launcher.memory")
        return f"SLURM job {job} ended early ({state}) after: {outcomes.last_line(output)}"


def _advise(job: Job) -> None:
    resources.advise(job.settings)
    gpus = job.settings.gpus_per_node
    busy = job.ranks * (job.slots or 1)
    if packing.is_packed(job.settings) and gpus > busy:  # `check` has said it of any other
        log.warning(
            f"The job has {gpus} GPUs and work for {busy}. Lower launcher.gpus, or the rest stand idle."
        )


def _packed_log(run: Run, job: str) -> Path:
    """It exists if `job` is a packed one of the run's sweep, and has started."""
    return outcomes.slurm_log(Run(Sweep(run.path.parent).jobs), job)


def _parse(handle: str) -> tuple[str, str | None]:
    job, _, cluster = handle.partition(";")
    return job, cluster or None


def _is_interrupted() -> bool:
    """A job that is being ended still hands over, since nobody else would."""
    return bool(signals.pending()) and not EndingJob.current


def _submit_program(job: Job) -> str:
    ending = EndingJob.current
    (number,), cluster = (
        ending.submit([job], {}) if ending else sbatch.submit([job], {}, os.environ, in_job=False)
    )
    log.info(f"Submitted SLURM job {number}. Its log is {outcomes.slurm_log(job.run, number)}")
    return sbatch.handle(number, cluster)


def _submit_runs(jobs: list[Job]) -> None:
    """Give each run a job, or a place in the backlog."""
    ending = EndingJob.current
    submitter = Submitter(jobs[0], dict(os.environ), in_job=ending is not None, ending=ending)
    if (backlog := submitter.backlog) is None:
        for job in jobs:
            submitter.submit([job.run], Contents())
        return
    waiting = [job.directory.name for job in jobs]
    with backlog.editing() as contents:
        contents.forget_ended()
        try:
            submitter.fill(waiting, contents)
        except InputError as error:
            if len(waiting) == len(jobs) and not (isinstance(error, NoRoomError) and contents.jobs):
                raise
        if not waiting or _is_interrupted():
            return
        for run in map(backlog.run, waiting):
            with run.editing() as record:
                if record.ticket and outcomes.holds_ticket(record, owner=jobs[0].owner):
                    record.ticket.backlog = backlog.path.name
        contents.waiting.setdefault(submitter.batch, []).extend(waiting)
    if not submitter.packs:
        log.info(
            f"{len(waiting)} more do not fit the site's limits yet. The jobs will launch them as they end."
        )


def _warn_if_not_shared(path: Path) -> None:
    for folder in (tempfile.gettempdir(), "/tmp", "/var/tmp", "/dev/shm"):
        if path.is_relative_to(folder):
            log.warning(
                f"The runs are under {folder}, which other nodes usually cannot see. "
                "If the jobs end without a log, set run.root to a folder that all nodes share."
            )
            return
