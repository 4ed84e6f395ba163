"""Starts or resumes a pipeline, and stays with it for as long as a stage needs this process."""

import logging
import os
import shlex
import time
from pathlib import Path
from typing import Any

from onward import signals
from onward.config import trees
from onward.launch import frozen_code, handover, launcher, outcomes, waiting
from onward.launch.launcher import Launcher
from onward.launch.progress import Board, Tail
from onward.launch.supervisor import STOPPED, Job
from onward.run import disk, status
from onward.run.directory import Run
from onward.run.pipeline import AT_WORK, Pipeline, Stage
from onward.search.sweep import Sweep
from onward.tracking import mirror

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
_LOOK_SECONDS = 0.5
_LINES_SHOWN = 20


def start(pipeline: Pipeline, only: str | None = None, *, current_code: bool = False) -> int:
    """Carry on with all that is unfinished, or with `only` that stage and what follows. Returns the exit code."""
    queue = status.Queue()
    with pipeline.editing() as contents:
        left = [stage for stage in contents.stages.values() if not pipeline.is_finished(stage)]
        for stage in (each for each in left if only in (None, each.name)):
            _release(pipeline, stage, queue, current_code)
    stays = any(_needs_company(pipeline, stage) for stage in left)
    where = shlex.quote(str(pipeline))
    with signals.caught():
        if left and not stays:
            if refusals := handover.launch_ready(pipeline):
                log.error("\n".join(map(str, refusals.values())))
            log.info(f"Watch with `onward status {where}`, and end with `onward stop {where}`.")
            return 128 + signals.pending() if signals.pending() else 2 if refusals else 0
        with Board([], pipeline.path) as board:
            _Driver(pipeline, board).see_through()
        return _conclude(pipeline)


def _release(pipeline: Pipeline, stage: Stage, queue: status.Queue, current_code: bool) -> None:
    """Let the next hand-over launch whatever of the stage is not at work."""
    folder = pipeline.folder(stage)
    if stage.is_program and pipeline.state(stage, queue) in AT_WORK:
        return
    idle = [run for run in pipeline.runs(stage) if status.read(run, queue=queue) not in AT_WORK]
    if current_code and stage.is_program:
        code = frozen_code.copy(Path(stage.workdir), pipeline.path, [])
        stage.code = [os.path.relpath(each, pipeline.path) for each in code]
    elif current_code:
        runs = [run for run in idle if run.read().status not in ("finished", "pruned")]
        frozen_code.freeze(runs, pipeline.path, trees.target_modules(run.config() for run in runs))
    for each in (folder, *idle):
        each.stop_request.unlink(missing_ok=True)
    stage.launched = False


def hold(path: Path) -> list[tuple[Pipeline, Stage]]:
    """Keep the unfinished stages at or below `path` from being handed over, and have their programs end."""
    found = Pipeline.around(path)
    held = []
    for pipeline in [found[0]] if found else [each for each in [Pipeline(path)] if each.exists()]:
        with pipeline.editing() as contents:  # so that no hand-over is half-way
            for stage in contents.stages.values():
                folder = pipeline.folder(stage)
                if folder.path.is_relative_to(path) and not pipeline.is_finished(stage):
                    folder.stop_request.touch()
                    held.append((pipeline, stage))
                elif path.parent == folder.path and not stage.launched and Run(path).exists():
                    Run(path).stop_request.touch()
                    held.append((pipeline, stage))
    return held


def _needs_company(pipeline: Pipeline, stage: Stage) -> bool:
    settings = launcher.settings_of([*pipeline.runs(stage), pipeline.folder(stage)][0])
    return settings.launcher.wait or not launcher.is_detached(settings)


class _Driver:
    """Owns the jobs that end with this process, by stage, and what has been said of each stage."""

    def __init__(self, pipeline: Pipeline, board: Board) -> None:
        self._pipeline = pipeline
        self._board = board
        self._jobs: dict[str, list[tuple[Launcher, Job, Any]]] = {}
        self._queue = status.Queue()
        self._said: dict[str, str] = {}
        self._refusals: set[str] = set()
        self._elsewhere: dict[Run, str] = {}

    def see_through(self) -> None:
        looked = -_LOOK_SECONDS
        cancelled = False
        while True:
            if signals.pending() and not cancelled:
                cancelled = True
                self._cancel()
            ended = [name for name in list(self._jobs) if self._has_ended(name)]
            if ended or time.monotonic() - looked > _LOOK_SECONDS:
                looked = time.monotonic()
                at_work = self._look()
                for sweep in (Sweep(self._pipeline.path / name) for name in ended):
                    if sweep.exists() and not signals.pending():
                        mirror.close_sweep(sweep.path)
                if not self._jobs and (cancelled or not at_work):
                    return
            self._board.update(self._elsewhere | self._places())
            time.sleep(_POLL_SECONDS)

    def _attach(self, stage: Stage, jobs: list[Job]) -> None:
        self._jobs[stage.name] = self._submit(jobs)

    def _submit(self, jobs: list[Job]) -> list[tuple[Launcher, Job, Any]]:
        return [
            (chosen, job, handle)
            for chosen, group in launcher.grouped(jobs)
            for job, handle in zip(group, chosen.submit(group), strict=True)
        ]

    def _cancel(self) -> None:
        if self._jobs:
            log.info("Saving and pausing. A second Ctrl-C quits at once.")
        for jobs in self._jobs.values():
            for chosen, _, handle in jobs:
                chosen.cancel([handle])

    def _places(self) -> dict[Run, str]:
        jobs = (each for jobs in self._jobs.values() for each in jobs if not each[1].program)
        return {job.run: str(h) for chosen, job, h in jobs if chosen.state(h, job.directory) == "running"}

    def _has_ended(self, name: str) -> bool:
        """At a rung, the stage goes on with the survivors."""
        jobs = self._jobs[name]
        if not all(status.has_ended(chosen.state(handle, job.directory)) for chosen, job, handle in jobs):
            return False
        runs = [job.run for _, job, _ in jobs if not job.program]
        outcomes.withdraw(runs)
        if runs and not (signals.pending() or any(run.stop_request.exists() for run in runs)):
            survivors, _ = outcomes.pass_rung(Sweep(self._pipeline.path / name), status.this_owner())
            if survivors:
                self._jobs[name] = self._submit(handover.jobs_of(survivors))
                return False
        del self._jobs[name]
        for _, job, _ in jobs:
            if job.program and not job.exit_file.exists():
                job.record_exit(128 + signals.pending() if signals.pending() else STOPPED, interrupted=True)
        return True

    def _look(self) -> bool:
        """Launch what is ready, and say what has changed. Returns whether any stage is at work."""
        self._queue.refresh()
        states = self._states()  # first, since a stage that ends after them is then seen at work
        if not signals.pending() and not self._refusals:
            refusals = handover.launch_ready(self._pipeline, self._attach)
            self._refusals |= refusals.keys()
            for refusal in refusals.values():
                log.error(refusal)
        return any(state in AT_WORK for state in (*states, *self._states()))

    def _states(self) -> list[str]:
        self._elsewhere = {}
        for stage in self._pipeline.read().stages.values():
            if self._said.get(stage.name) == "finished" or not (stage.launched or stage.ticket):
                continue
            own = stage.name in self._jobs
            state = "running" if own else self._pipeline.state(stage, self._queue)
            if state in AT_WORK and not own:
                self._elsewhere |= {run: waiting.place(run.read()) for run in self._pipeline.runs(stage)}
            if state not in (self._said.get(stage.name), "waiting"):
                log.info(f"Stage {stage.name}: {state}")
                self._queue.expect_change()
            self._said[stage.name] = state
        return list(self._said.values())


def _conclude(pipeline: Pipeline) -> int:
    """Show what the programs have printed last, and what is unfinished."""
    queue = status.Queue()
    stages = pipeline.read().stages.values()
    states = {stage.name: pipeline.state(stage, queue) for stage in stages}
    for stage in stages:
        shown = ("finished", "failed") if stage.kind in ("eval", "run") else ("failed",)
        logs = pipeline.folder(stage).logs
        outputs = [logs / name for name in disk.names(logs) if name.startswith(("rank_0.out", "slurm_"))]
        if stage.is_program and states[stage.name] in shown and outputs:
            output = max(outputs, key=os.path.getmtime)
            if lines := Tail(output).read(last=True)[-_LINES_SHOWN:]:
                log.info("\n".join([f"==> {Run(output)} <==", *lines]))
    if set(states.values()) <= {"finished"}:
        log.info(f"{pipeline} has finished.")
        return 0
    where = shlex.quote(str(pipeline))
    if any(state in AT_WORK for state in states.values()):
        log.info(f"No longer waiting, but the jobs go on. `onward stop {where}` ends them.")
    elif failed := [name for name, state in states.items() if state in ("failed", "lost")]:
        log.error(f"The stage {', '.join(failed)} has failed. `onward resume {where}` tries again.")
        return 128 + signals.pending() if signals.pending() else 1
    else:
        log.info(f"`onward resume {where}` carries on.")
    return 128 + signals.pending() if signals.pending() else STOPPED
