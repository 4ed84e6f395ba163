"""Submits runs to SLURM, and waits for them if asked to."""

import logging
import os
import shlex
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from onward import signals
from onward.config.launcher import LauncherSettings
from onward.errors import InputError
from onward.run import status
from onward.run.backlog import Contents
from onward.run.directory import Run
from onward.run.record import Record
from onward_launchers import outcomes, sbatch, scontrol
from onward_launchers.submitter import Submitter, forget_ended

log = logging.getLogger("onward.launchers")

_POLL_SECONDS = 0.5


def launch(runs: list[Run], settings: LauncherSettings, *, wait: bool) -> int:
    batches: dict[tuple[object, ...], list[Run]] = defaultdict(list)
    for run in runs:
        batches[run.path.parent, run.launch_dir(), tuple(run.frozen_path())].append(run)
    placed: set[Run] = set()
    try:
        for members in batches.values():
            if not signals.pending():
                placed.update(_submit(members, settings))
    finally:
        outcomes.withdraw([run for run in runs if run not in placed])
    if len(placed) < len(runs) and signals.pending():
        return 128 + signals.pending()
    if settings.gpus is None and not any(key.startswith(("gpu", "gres")) for key in settings.sbatch):
        log.info(f"No GPUs were asked for. launcher.gpus={settings.tasks_per_node} would give each rank one.")
    home = Run(os.path.commonpath([run.path for run in runs]))
    _warn_if_not_shared(home.path)
    where = shlex.quote(str(home))
    if not wait:
        log.info(f"Watch with `onward status {where}`, and end with `onward stop {where}`.")
        return 0
    if not _wait(runs):
        log.info(f"No longer waiting, but the jobs go on. `onward stop {where}` ends them.")
        return 128 + signals.pending()
    queue = status.Queue()
    codes = [record_job_exit(run, _job(run.read()), queue) for run in runs]
    records = [run.read() for run in runs]
    return 2 if codes == [2] and not records[0].sweep else outcomes.exit_code(records)


def _submit(runs: list[Run], settings: LauncherSettings) -> list[Run]:
    """Returns the runs that now have a job, or a place in the backlog."""
    submitter = Submitter(settings, runs[0], dict(os.environ), in_job=False)
    if (backlog := submitter.backlog) is None:
        for run in runs:
            submitter.submit([run], Contents())
        return runs
    waiting = [run.path.name for run in runs]
    with backlog.editing() as contents:
        forget_ended(contents)
        try:
            submitter.fill(waiting, contents)
        except InputError as error:
            full = isinstance(error, sbatch.RefusedError) and sbatch.is_full(str(error))
            if not submitter.submitted and not (full and contents.jobs):
                raise
        if not waiting or signals.pending():
            return submitter.submitted
        for run in map(backlog.run, waiting):
            with run.editing() as record:
                if record.ticket and outcomes.holds_ticket(record):
                    record.ticket.backlog = backlog.path.name
        contents.waiting.setdefault(submitter.batch, []).extend(waiting)
    log.info(f"{len(waiting)} more do not fit the site's limits yet. The jobs will launch them as they end.")
    return runs


def _warn_if_not_shared(path: Path) -> None:
    for folder in (tempfile.gettempdir(), "/tmp", "/var/tmp", "/dev/shm"):
        if path.is_relative_to(folder):
            log.warning(
                f"The runs are under {folder}, which other nodes usually cannot see. "
                "If the jobs end without a log, set run.root to a folder that all nodes share."
            )
            return


def _wait(runs: list[Run]) -> bool:
    """False if a signal ended the wait. Only the queue knows when a job is over: a failure may be retried."""
    from onward_launchers.progress import Board

    left = list(runs)
    queue = status.Queue()
    was_over = False
    with Board(runs) as board:
        while left and not signals.pending():
            records = {run: run.read() for run in left}
            board.update({run: f"job {job}" if (job := _job(each)) else "" for run, each in records.items()})
            over = all(
                record.status in ("finished", "pruned", "failed", "paused") for record in records.values()
            )
            if over and not was_over:
                queue.expect_change()
            was_over = over
            if queue.refresh():
                with signals.blocked():
                    left = [run for run in left if _goes_on(run, records[run], queue)]
                    # The last job of a rung submits the survivors before it ends.
                    left = left or [run for run in runs if _goes_on(run, run.read(), queue)]
            time.sleep(_POLL_SECONDS * (1 + len(left) / 100) if left else 0)
    return not left


def _job(record: Record) -> str | None:
    """The run's job, unless it has since been launched by another process."""
    return record.ticket.slurm_job if record.ticket and record.ticket.pid == os.getpid() else None


def _goes_on(run: Run, record: Record, queue: status.Queue) -> bool:
    ticket = record.ticket
    if ticket is None or ticket.pid != os.getpid():
        return False
    if ticket.slurm_job:
        alive = queue.state_of(run, ticket) != "GONE"
    else:
        alive = record.status == "queued" and queue.will_launch(run, ticket)
    return alive or run.read().ticket != ticket  # it may have just moved to another job


def record_job_exit(run: Run, job: str | None, queue: status.Queue | None = None) -> int:
    """Explain a job that left the queue without recording how it ended. Returns its exit code."""
    record = run.read()
    if record.status in ("finished", "pruned", "paused") or not outcomes.holds_ticket(record, job):
        return 0
    if job is None or status.read(run, record, queue) == "paused":
        outcomes.withdraw([run], job)
        return 0
    assert record.ticket
    fields = scontrol.show(job, cluster=record.ticket.cluster)
    if record.status != "failed":
        error = f"SLURM job {job} could not see {run.path}. Set run.root to a folder that all nodes share."
        if (output := outcomes.slurm_log(run, job)).exists():
            state = fields.get("JobState", "gone")
            error = f"SLURM job {job} ended early ({state}) after: {outcomes.last_line(output)}"
        log.error(error)
        outcomes.record_crash(run, error, slurm_job=job, transient=True)
    return int(fields.get("ExitCode", "1").partition(":")[0])
