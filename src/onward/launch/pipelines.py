"""Starts or resumes a pipeline, and stays with it for as long as a stage needs this process."""

import logging
import os
import re
import shlex
import time
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from onward import signals
from onward.config import pipeline_file, resolvers, trees
from onward.errors import InputError, abridge
from onward.launch import checks, frozen_code, handover, launcher, outcomes, waiting
from onward.launch.launcher import Launcher
from onward.launch.progress import Board
from onward.launch.supervisor import STOPPED, Job
from onward.run import changes, lifecycle, status
from onward.run.directory import Run, make_importable, walk
from onward.run.pipeline import AT_WORK, Contents, Pipeline, Stage
from onward.search.sweep import Sweep
from onward.tracking import mirror

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
_LOOK_SECONDS = 0.5


def start(pipeline: Pipeline, only: str | None = None, overrides: Sequence[str] | None = None) -> int:
    """Carry on with all that is unfinished, or with `only` that stage and what follows. Returns the exit code.

    A resume has `overrides`, perhaps none, and like a run's takes the current code.
    """
    queue = status.Queue()
    with pipeline.editing() as contents:
        lost = [name for name in contents.stages if not (pipeline.path / name).is_dir()]
        if contents.unmade or lost:  # only a launch also makes anew what follows them
            cause = "had its launch cut short before it made" if contents.unmade else "lacks the folder of"
            raise InputError(
                f"{pipeline} {cause} {abridge(contents.unmade or lost)}. "
                f"Launch it again: {_command(pipeline, contents)}"
            )
        follow_move(pipeline, contents)
        left = [stage for stage in contents.stages.values() if not pipeline.is_finished(stage)]
        idle = {stage.name: _idle(pipeline, stage, queue) for stage in left if only in (None, stage.name)}
        if overrides is not None:
            again = [(contents.stages[name], run) for name in idle for run in idle[name]]
            _renew(pipeline, again, _resources(pipeline, contents, only, overrides))
        for stage in (each for each in left if idle.get(each.name)):
            for run in (pipeline.folder(stage), *idle[stage.name]):
                run.stop_request.unlink(missing_ok=True)
            stage.launched = False
            stage.error = None
    wanted = {stage.name for stage in left if only in (None, stage.name)}
    for stage in left:
        if wanted.intersection(stage.parents) and not pipeline.folder(stage).stop_request.exists():
            wanted.add(stage.name)
    asked = [launcher.settings_of(pipeline.first(stage)) for stage in left if stage.name in wanted]
    with signals.caught():
        if asked and all(launcher.is_detached(each) and not each.launcher.wait for each in asked):
            refusals = handover.launch_ready(pipeline)
            for refusal in refusals.values():
                log.error(refusal)
            where = shlex.quote(str(pipeline))
            log.info(f"Watch with `onward status {where}`, and end with `onward stop {where}`.")
            return 128 + signals.pending() if signals.pending() else 2 if refusals else 0
        with Board([], pipeline.path) as board, mirror.sharing():
            _Driver(pipeline, board).see_through()
        if wanted and not signals.pending():
            mirror.close_sweep(pipeline.path)
        return _exit_code(pipeline, wanted)


def _command(pipeline: Pipeline, contents: Contents, *more: str) -> str:
    """With the overrides of the last launch, since a stage that lost one would run again."""
    folder = str(pipeline)
    folder = folder if re.fullmatch(r"[\w/.-]+", folder, re.ASCII) else resolvers.quoted(trees.escape(folder))
    return shlex.join(["onward", "pipeline", *contents.command, f"run.dir={folder}", *more])


def follow_move(pipeline: Pipeline, contents: Contents) -> None:
    """After the folder was moved or copied, have its stages name the new one. Only while `editing`.

    A run that has a checkpoint keeps its config, since another path would count as other data.
    """
    if contents.places[-1:] == [str(pipeline.path)]:
        return
    contents.places.append(str(pipeline.path))
    for stage in contents.stages.values():
        fill = pipeline_file.with_folders if stage.kind == "run" else pipeline_file.with_quoted_folders
        in_words = partial(fill, pipeline=pipeline.path)
        in_config = partial(pipeline_file.with_folders, pipeline=Path(trees.escape(str(pipeline.path))))
        stage.arguments = pipeline_file.with_references(stage.arguments, contents.places, in_words)
        stage.config = pipeline_file.with_references(stage.config, contents.places, in_config)
        if stage.is_program and not os.path.isdir(stage.workdir):
            stage.workdir = os.getcwd()
        for run in pipeline.runs(stage):
            if run.read().checkpoint_step is None and status.read(run) not in AT_WORK:
                run.change_config(pipeline_file.with_references(run.config(), contents.places, in_config))


def _idle(pipeline: Pipeline, stage: Stage, queue: status.Queue) -> list[Run]:
    """Its runs that are not at work, or a program's folder."""
    if stage.is_program:
        return [] if pipeline.state(stage, queue) in AT_WORK else [pipeline.folder(stage)]
    runs = pipeline.runs(stage)
    return [run for run in runs if status.read(run, queue=queue) not in AT_WORK]


def _resources(
    pipeline: Pipeline, contents: Contents, only: str | None, overrides: Sequence[str]
) -> dict[str, list[str]]:
    """Each stage's share of a resume's overrides."""
    plain, own = pipeline_file.route(overrides, contents.stages)
    if others := [word for word in overrides if not re.match(r"([\w-]+:)?[+~]*launcher([.=]|$)", word)]:
        typed = [f"{only}:{word}" if only and word in plain else word for word in overrides]
        raise InputError(
            f"A pipeline is resumed with launcher keys alone, and not {others[0]}. "
            f"To run stages again with it: {_command(pipeline, contents, *typed)}"
        )
    return {name: [*plain, *words] for name, words in own.items()}


def _renew(pipeline: Pipeline, idle: list[tuple[Stage, Run]], overrides: Mapping[str, list[str]]) -> None:
    """Give what is to be launched again other resources, and the current code."""
    idle = [
        (stage, run) for stage, run in idle if stage.is_program or run.read().status not in lifecycle.OVER
    ]
    if not idle:
        return
    runs = [run for stage, run in idle if not stage.is_program]
    Run.typed_in = Path.cwd()
    os.chdir(runs[0].launch_dir() if runs else idle[0][0].workdir)
    make_importable()
    changed = _with_resources(idle, overrides) if any(overrides.values()) else {}
    code = frozen_code.take(Path.cwd(), pipeline.path, trees.target_modules(run.config() for _, run in idle))
    code.assign(runs)
    for stage, run in idle:
        if stage.is_program:
            stage.code = [os.path.relpath(each, pipeline.path) for each in code.python_path]
            stage.config = changed.get(run, stage.config)
        elif run in changed:
            run.change_config(changed[run])


def _with_resources(
    idle: list[tuple[Stage, Run]], overrides: Mapping[str, list[str]]
) -> dict[Run, dict[str, Any]]:
    from onward.config.composing import Composed, Composer

    composer = Composer()
    changed = {}
    for stage, run in idle:
        config = composer.change(
            Composed(trees.with_defaults(run.config()), {}), composer.parse(overrides[stage.name])
        ).config
        if stage.is_program:
            lone = {} if stage.kind == "predict" else {"ranks": 1, "nodes": 1}
            changed[run] = {**stage.config, "launcher": config["launcher"] | lone}
        else:
            changed[run] = {**run.config(), "launcher": config["launcher"]}
            launcher.check_nodes(checks.settings_of(changed[run]))
        changes.check_secrets(changed[run], run.path)
    settings = [checks.settings_of(trees.with_defaults(config)) for config in changed.values()]
    if any(each.launcher.dry_run for each in settings):
        raise InputError(
            "launcher.dry_run is for `onward pipeline`. `onward status` shows what is left to do."
        )
    launcher.check(settings, sweep=True)
    return changed


def admit(pipeline: Pipeline, name: str, *, changing: bool = False) -> None:
    """Before a stage, or a run of it, is resumed by itself. `changing`: it may then have another result."""
    with pipeline.editing() as contents:
        stage = contents.stages[name]
        if parents := pipeline.waits_for(stage, contents):
            raise InputError(
                f"The stage {name} waits for {abridge(parents)}. "
                f"`onward resume {shlex.quote(str(pipeline))}` carries on with all."
            )
        users = [each.name for each in contents.stages.values() if name in each.parents and each.ticket]
        if changing and users:
            raise InputError(
                f"The stage {name} cannot change, since {abridge(users)} started from it. Use --fork DIR, "
                f"or run them all again: {_command(pipeline, contents, f'{name}:key=value')}"
            )
        stage.launched = True
        stage.error = None
        pipeline.folder(stage).stop_request.unlink(missing_ok=True)


def hold(path: Path, faults: list[str]) -> list[tuple[Pipeline, Stage]]:
    """Keep the unfinished stages at or below `path` from being handed over, and have their programs end.

    A damaged record is added to `faults`, since it must not keep the rest going.
    """

    def is_open(pipeline: Pipeline, stage: Stage) -> bool:
        try:
            return not pipeline.is_finished(stage)
        except InputError as error:
            faults.append(str(error))
            return True

    above = [each for each in map(Pipeline, path.parents[:2]) if each.exists()]
    below = [Pipeline(each) for each in walk(path) if isinstance(each, Path)]
    held = []
    for pipeline in (*above, *below):
        try:
            if not any(is_open(pipeline, stage) for stage in pipeline.read().stages.values()):
                continue
            with pipeline.editing() as contents:  # so that no hand-over is half-way
                for stage in contents.stages.values():
                    folder = pipeline.folder(stage)
                    is_whole = folder.path.is_relative_to(path) and folder.path.is_dir()
                    is_one_run = path.parent == folder.path and not stage.launched and Run(path).exists()
                    if (is_whole or is_one_run) and is_open(pipeline, stage):
                        (folder if is_whole else Run(path)).stop_request.touch()
                        held.append((pipeline, stage))
        except (InputError, OSError) as error:
            faults.append(str(error))
    return held


class _Driver:
    """Owns the jobs that end with this process, by stage, and what has been said of each stage."""

    def __init__(self, pipeline: Pipeline, board: Board) -> None:
        self._pipeline = pipeline
        self._board = board
        self._jobs: dict[str, list[tuple[Launcher, Job, Any]]] = {}
        self._queue = status.Queue()
        stages = pipeline.read().stages
        self._said: dict[str, str] = {
            name: "finished" for name in stages if pipeline.is_finished(stages[name])
        }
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
                    break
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
        if not signals.pending():
            for refusal in handover.launch_ready(self._pipeline, self._attach, self._jobs).values():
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


def _exit_code(pipeline: Pipeline, wanted: set[str]) -> int:
    queue = status.Queue()
    states = {
        pipeline.state(stage, queue) for name, stage in pipeline.read().stages.items() if name in wanted
    }
    if states <= {"finished"}:
        return 0
    if not states.isdisjoint(AT_WORK):
        log.info(
            f"No longer waiting, but the jobs go on. `onward stop {shlex.quote(str(pipeline))}` ends them."
        )
    return 128 + signals.pending() if signals.pending() else 1 if states & {"failed", "lost"} else STOPPED
