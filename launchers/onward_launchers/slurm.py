"""Submits runs to SLURM, and waits for them if asked to."""

import logging
import os
import shlex
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from onward import signals
from onward.runs import status
from onward.runs.directory import Run
from onward.settings.launcher import LauncherSettings
from onward_launchers import environment, outcomes, sbatch, scontrol

log = logging.getLogger("onward.launchers")

_POLL_SECONDS = 0.5
_QUEUE_SECONDS = 10  # the controller serves a whole site


def launch(runs: list[Run], settings: LauncherSettings, *, wait: bool) -> int:
    arrays: dict[tuple[Path, tuple[str, ...]], list[Run]] = defaultdict(list)
    for run in runs:
        arrays[run.launch_dir(), tuple(environment.frozen_path(run))].append(run)
    jobs: dict[Run, str] = {}
    try:
        for (launch_dir, python_path), members in arrays.items():
            if not signals.pending():
                jobs.update(_submit(members, settings, launch_dir, list(python_path)))
    finally:
        outcomes.withdraw([run for run in runs if run not in jobs])
    if len(jobs) < len(runs):
        return 128 + signals.pending()
    home = Run(os.path.commonpath([run.path for run in runs]))
    _warn_if_not_shared(home.path)
    where = shlex.quote(str(home))
    if not wait:
        log.info(f"Watch with `onward status {where}`, and end with `onward stop {where}`.")
        return 0
    if not _wait(jobs):
        log.info(f"No longer waiting, but the jobs go on. `onward stop {where}` ends them.")
        return 128 + signals.pending()
    codes = [record_job_exit(run, job) for run, job in jobs.items()]
    records = [run.read() for run in runs]
    return 2 if codes == [2] and not records[0].sweep else outcomes.exit_code(records)


def _submit(runs: list[Run], settings: LauncherSettings, launch_dir: Path, code: list[str]) -> dict[Run, str]:
    for run in runs:
        run.logs.mkdir(exist_ok=True)
    jobs = sbatch.submit(settings, runs[0].read().name, [str(run.path) for run in runs], launch_dir, code)
    for run, job in zip(runs, jobs, strict=True):
        with run.editing() as record:
            if record.ticket and outcomes.holds_ticket(record):  # else the job has started already
                record.ticket.slurm_job = job
                record.ticket.time = time.time()
    if len(runs) == 1:
        log.info(f"Submitted {runs[0]} as SLURM job {jobs[0]}.")
    else:
        log.info(f"Submitted {len(runs)} runs as SLURM jobs {jobs[0]} to {jobs[-1]}.")
    if settings.gpus is None and not any(key.startswith(("gpu", "gres")) for key in settings.sbatch):
        log.info(f"No GPUs were asked for. launcher.gpus={settings.ranks} would give each rank one.")
    return dict(zip(runs, jobs, strict=True))


def _warn_if_not_shared(path: Path) -> None:
    for folder in (tempfile.gettempdir(), "/tmp", "/var/tmp", "/dev/shm"):
        if path.is_relative_to(folder):
            log.warning(
                f"The runs are under {folder}, which other nodes usually cannot see. "
                "If the jobs end without a log, set run.root to a folder that all nodes share."
            )
            return


def _wait(jobs: dict[Run, str]) -> bool:
    """False if a signal ended the wait. Only the queue knows when a job is over: a failure may be retried."""
    from onward_launchers.progress import Board

    left = dict(jobs)
    asked = time.monotonic()
    with Board(list(jobs)) as board:
        while left and not signals.pending():
            board.update({run: f"job {job}" for run, job in left.items()})
            time.sleep(_POLL_SECONDS * (1 + len(left) / 100))
            over = all(run.read().status in ("finished", "failed", "paused") for run in left)
            if time.monotonic() - asked > (1 if over else _QUEUE_SECONDS):
                queue = status.Queue()
                asked = time.monotonic()
                with signals.blocked():
                    left = {run: job for run, job in left.items() if queue.state(job) != "GONE"}
    return not left


def record_job_exit(run: Run, job: str) -> int:
    """Explain a job that left the queue without recording how it ended. Returns its exit code."""
    record = run.read()
    if record.status in ("finished", "paused") or not outcomes.holds_ticket(record, job):
        return 0
    fields = scontrol.show(job)
    state = fields.get("JobState", "gone")
    if record.status == "queued" and state == "CANCELLED":
        outcomes.withdraw([run], job)
    elif record.status != "failed":
        error = f"SLURM job {job} could not see {run.path}. Set run.root to a folder that all nodes share."
        if (output := outcomes.slurm_log(run, job)).exists():
            error = f"SLURM job {job} ended early ({state}) after: {outcomes.last_line(output)}"
        log.error(error)
        outcomes.record_crash(run, error, slurm_job=job)
    return int(fields.get("ExitCode", "1").partition(":")[0])
