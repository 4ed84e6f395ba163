"""What a job does as it ends: it launches the survivors of its rung, and the stages that waited for its own."""

import json
import logging
import os
import signal
import sys
from collections.abc import Callable, Collection
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NoReturn

from onward import signals, terminal
from onward.config import fields, secrets
from onward.config.launcher import LauncherSettings
from onward.errors import InputError, NoRoomError
from onward.launch import devices, launcher, outcomes, supervisor
from onward.launch.ranks import ThisMachine
from onward.launch.supervisor import Job
from onward.run import disk, lifecycle, status
from onward.run.directory import Run
from onward.run.pipeline import AT_WORK, Contents, Pipeline, Stage, StageFolder
from onward.run.record import LaunchOwner
from onward.search import rungs
from onward.search.sweep import Sweep
from onward.tracking import mirror

log = logging.getLogger(__name__)

_SIDE_BY_SIDE = 4  # attached stages, each of which takes the threads and memory that it would alone


def serve() -> NoReturn:
    """The process that `job.command` starts. After an attached one, the launching process hands over."""
    job = Job.from_description(sys.argv[1], fields.fill(LauncherSettings, {}), json.loads(sys.argv[2]))
    os.chdir(job.workdir)

    def work() -> int:
        with (
            StageFolder(job.directory, {}).program_lock if job.program and job.in_pipeline else nullcontext()
        ):
            code = supervisor.supervise(job, ThisMachine(job))
        if not job.detached:
            return code
        sweep = Sweep(job.directory.parent)
        decides = job.in_sweep and not signals.pending()
        pruned = decides and _pass_rung(job, sweep)
        hand_over(job.directory)
        if pruned or (decides and not sweep.is_at_work()):
            mirror.close_sweep(sweep.path)
        return code

    signals.catch_until_exit()
    # A second Ctrl-C is for the launching process alone.
    signal.signal(signal.SIGINT, lambda number, _: signals.request(number))
    sys.exit(terminal.exit_code(work))


def _pass_rung(job: Job, sweep: Sweep) -> bool:
    """Returns whether any run was pruned."""
    ticket = job.run.read().ticket
    if not ticket or ticket.pid != job.owner.pid or job.run.stop_request.exists():
        return False
    # Until they have jobs of their own, this one answers for them.
    survivors, pruned = outcomes.pass_rung(sweep, replace(job.owner, job=ticket.job))
    if survivors:
        launcher.see_through(survivors, job.code, sweep=True, waits=lambda _: False)
    return pruned


def hand_over(directory: Path) -> None:
    """Submit what is ready in the pipeline that a run or stage belongs to, if any. It may be repeated."""
    if found := Pipeline.around(directory):
        pipeline, stage = found
        for refusal in launch_ready(pipeline).values():
            log.error(refusal)
        if stage.is_program and not (signals.pending() or _is_at_work(pipeline, pipeline.read())):
            mirror.close_sweep(pipeline.path)  # no run's mirror is left to tell of this end


def launch_ready(
    pipeline: Pipeline, attach: Callable[[Stage, list[Job]], None] | None = None, busy: Collection[str] = ()
) -> dict[str, InputError]:
    """Launch each stage whose parents have finished, once. Returns why a launcher refused those that it did.

    Jobs that end with their launching process are given to `attach`, or else left to one that stays.
    The `busy` stages still have such jobs, and so may yet fail.
    """
    refusals = {}
    with pipeline.editing() as contents:

        @cache
        def has_finished(name: str) -> bool:
            return name not in busy and pipeline.is_finished(contents.stages[name])

        for stage in contents.stages.values():
            if (
                stage.launched
                or stage.error
                or stage.name in busy
                or not all(map(has_finished, stage.parents))
            ):
                continue
            if has_finished(stage.name) or pipeline.folder(stage).stop_request.exists():
                continue
            try:
                if launcher.is_detached(launcher.settings_of(pipeline.first(stage))):
                    _submit(pipeline, stage, _queue(pipeline, contents, stage))
                elif attach and not signals.pending() and len(busy) < max(_SIDE_BY_SIDE, len(devices.gpus())):
                    attach(stage, _queue(pipeline, contents, stage))
                    stage.launched = True
            except InputError as error:
                cause = secrets.redact(str(error), pipeline.first(stage).config())
                if not isinstance(error, NoRoomError):
                    stage.error = cause
                elif _is_at_work(pipeline, contents):
                    continue  # that job's end makes room, and hands over
                refusals[stage.name] = InputError(f"The stage {stage.name} was not launched: {cause}")
            if stage.launched:
                pipeline.write(contents)
    return refusals


def _is_at_work(pipeline: Pipeline, contents: Contents) -> bool:
    queue = status.Queue()
    return any(pipeline.state(stage, queue) in AT_WORK for stage in reversed(contents.stages.values()))


def _queue(pipeline: Pipeline, contents: Contents, stage: Stage) -> list[Job]:
    """Make what is left of the stage this process's. A job that a killed hand-over submitted then stands back."""
    folder = pipeline.folder(stage)
    queue = status.Queue()
    earlier = stage.ticket
    if stage.is_program and earlier and earlier.handle and pipeline.state(stage, queue) in AT_WORK:
        return []
    stage.ticket = owner = status.this_owner()
    pipeline.write(contents)
    if stage.is_program:
        disk.writing(folder.path, lambda: folder.exit_file.unlink(missing_ok=True))
        return [_program(pipeline, stage)]
    rungs.advance(Sweep(folder.path))  # a kill may have come between the last arrival and the verdict
    runs = [run for run in pipeline.runs(stage) if _take(run, owner, earlier, queue)]
    return jobs_of(runs)


def jobs_of(runs: list[Run]) -> list[Job]:
    return [launcher.job_of(run, launcher.settings_of(run), run.frozen_path(), sweep=True) for run in runs]


def _take(run: Run, owner: LaunchOwner, earlier: LaunchOwner | None, queue: status.Queue) -> bool:
    with run.editing() as record:
        over = record.status == "finished" or rungs.is_given_up(Sweep(run.path.parent), run.path.name, record)
        if over or record.waits_at_rung() or run.stop_request.exists():
            return False
        # On another host, only the pipeline's lock tells that the process of an earlier hand-over has died.
        dropped = earlier and earlier.host != owner.host and record.ticket == earlier
        if status.read(run, record, queue) in AT_WORK and not (dropped and record.status == "queued"):
            return False
        lifecycle.apply(record, "queue")
        if record.attempts and record.checkpoint_step is None:  # it starts afresh, perhaps with causes mended
            record.warnings.clear()
        record.ticket = owner
    return True


def _program(pipeline: Pipeline, stage: Stage) -> Job:
    folder = pipeline.folder(stage)
    code = [os.path.normpath(pipeline.path / each) for each in stage.code]
    ours = supervisor.python("onward.cli.main", code, stage.kind) if stage.kind != "run" else []
    ours += ["--out", str(folder.path / "scores.json")] if stage.kind == "eval" else []
    details = {"workdir": Path(stage.workdir), "owner": stage.ticket, "program": [*ours, *stage.arguments]}
    job = launcher.new_job(folder.path, launcher.settings_of(folder), stage.name, code, **details)
    device = job.device if stage.kind in ("eval", "predict") else "cpu"  # the others lease no GPU
    return launcher.with_command(replace(job, in_pipeline=True, device=device))


def _submit(pipeline: Pipeline, stage: Stage, jobs: list[Job]) -> None:
    """The stage counts as launched only once all is in a queue, so the next hand-over mends a broken one."""
    for chosen, group in launcher.grouped(jobs):
        if stage.is_program and stage.ticket:
            disk.make_folder(group[0].run.logs)
            (handle,) = chosen.submit(group)
            stage.ticket.job = None if handle is None else str(handle)
            placed = handle is not None
        else:
            placed = launcher.place(chosen, group)
        if not placed:
            return
    stage.launched = True
