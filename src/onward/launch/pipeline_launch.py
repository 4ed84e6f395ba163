"""From a pipeline's wanted stages to its folder: which are reused, the dry run, and the making of the rest."""

import logging
import os
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from onward import signals
from onward.config import pipeline_file, secrets, trees
from onward.errors import InputError, abridge
from onward.launch import frozen_code, launcher, launching, outcomes, pipelines, preview, stage_checks
from onward.launch.plan import plan
from onward.launch.stages import StageComposer, WantedStage
from onward.run import changes, creation, disk, status
from onward.run.directory import Run, find_runs
from onward.run.pipeline import AT_WORK, Contents, Pipeline, Stage
from onward.search import growth
from onward.tracking import destinations

log = logging.getLogger(__name__)


@dataclass
class Verdict:
    """Whether a stage is made anew, and why."""

    reason: str = ""  # empty: it is reused
    differences: trees.Diff = field(default_factory=dict)
    is_left_alone: bool = False  # it has finished, or is at work


def make(composer: StageComposer) -> Pipeline | None:
    """Check all the stages, and make those that are new or changed. None after a dry run, or a signal."""
    pipeline = Pipeline(creation.next_folder(composer.place, "pipeline"))
    creation.require_free(pipeline.path, pipeline.file.name)
    wanted = composer.compose(pipeline.path)
    contents = pipeline.read() if pipeline.exists() else Contents()
    verdicts = _judge(pipeline, contents, wanted)
    for name, each in wanted.items():
        if not verdicts[name].is_left_alone:
            with pipeline_file.naming(name):
                stage_checks.check(each, is_new=bool(verdicts[name].reason))
        if signals.pending():
            return None
    if any(each.is_dry for each in wanted.values()):
        _show_changes(contents, wanted, verdicts)
        _show_stages(wanted, verdicts)
        return None

    folder = creation.claim(composer.place, "pipeline")
    if folder != pipeline.path and composer.place.dir is None:  # another launch took the number
        pipeline = Pipeline(folder)
        wanted = composer.compose(pipeline.path)
    is_new = False
    try:
        with creation.writing(pipeline.path), pipeline.editing() as contents:
            is_new = not pipeline.exists()
            contents.name = contents.name or str(composer.place.name)
            contents.command = composer.command
            _apply(pipeline, contents, wanted)
    except InputError:
        if is_new:
            creation.discard(pipeline.path)
        raise
    return pipeline


def _judge(pipeline: Pipeline, contents: Contents, wanted: Mapping[str, WantedStage]) -> dict[str, Verdict]:
    """For the stages that are wanted, and for those that are no more."""
    queue = status.Queue()
    states = {name: pipeline.state(stage, queue) for name, stage in contents.stages.items()}
    verdicts: dict[str, Verdict] = {}
    for name, each in wanted.items():
        if name not in contents.stages:
            verdicts[name] = Verdict("is new")
        elif not each.folder.is_dir():
            verdicts[name] = Verdict("has lost its folder")
        elif differences := _differences(pipeline, contents, each):
            verdicts[name] = Verdict("has changed", differences)
        elif redone := [parent for parent in each.stage.parents if verdicts[parent].reason]:
            verdicts[name] = Verdict(f"follows {abridge(redone)}")
        else:
            verdicts[name] = Verdict(is_left_alone=states[name] in ("finished", *AT_WORK))
    verdicts |= {name: Verdict("has left the pipeline") for name in contents.stages if name not in wanted}
    for name, state in states.items():
        if verdicts[name].reason and state in AT_WORK:
            raise InputError(
                f"Stage {name} {verdicts[name].reason}, but is still {state}. "
                f"Wait for it, or end it with `onward stop {shlex.quote(str(Run(pipeline.path / name)))}`."
            )
    return verdicts


def _differences(pipeline: Pipeline, contents: Contents, each: WantedStage) -> trees.Diff:
    """Only what bears on its result, so that other resources, or a move of the whole, repeat nothing."""
    stage = each.stage
    before = contents.stages[stage.name]
    anywhere = partial(pipeline_file.with_references, places=[*contents.places, str(pipeline.path)])
    words = {"words": (shlex.join([before.kind, *before.words]), shlex.join([stage.kind, *stage.words]))}
    words = words if _less_resources(before) != _less_resources(stage) else {}
    if before.kind != stage.kind or each.runs is None:
        old, new = (shlex.join([one.kind, *anywhere(one.arguments)]) for one in (before, stage))
        return {} if old == new else words or {"words": (old, new)}
    runs = {name: Run(each.folder / name) for name in each.runs.configs}
    there = len(pipeline.runs(before))
    # Under the same words, further runs are those that `onward resume` has added.
    if not all(run.exists() for run in runs.values()) or (words and there != len(runs)):
        return {**words, "runs": (there, len(runs))}
    changed = (_run_differences(run, each.runs.configs[name].config, anywhere) for name, run in runs.items())
    return next((words | found for found in changed if found), {})


def _run_differences(run: Run, config: Mapping[str, Any], anywhere: Callable[[Any], Any]) -> trees.Diff:
    """From the config that it was made with, or began to train with. A later resume is no change of its stage."""
    record = run.read()
    current = trees.flatten(run.config(), lists=True)
    later = [
        each for each in record.config_history if any(one.step for one in record.attempts[: each["attempt"]])
    ]
    made, begun = (
        _bearing(trees.diff(anywhere(growth.as_launched(current, each)), anywhere(config)))
        for each in (record, replace(record, config_history=later))
    )
    return made and begun


def _less_resources(stage: Stage) -> list[str]:
    return [word for word in (stage.kind, *stage.words) if not word.lstrip("+").startswith("launcher")]


def _bearing(differences: trees.Diff) -> trees.Diff:
    keys = trees.keys_affecting_training(differences)
    return {key: pair for key, pair in differences.items() if key in keys or trees.section(key) == "search"}


def _show_changes(
    contents: Contents, wanted: Mapping[str, WantedStage], verdicts: Mapping[str, Verdict]
) -> None:
    for name, verdict in verdicts.items() if contents.stages else ():
        again = ", and runs again" * (name in wanted and name in contents.stages)
        heading = f"Stage {name} {verdict.reason}{again}" if verdict.reason else f"Stage {name} is reused"
        if verdict.differences:
            changes.show(verdict.differences, f"{heading}:")
        else:
            log.info(f"{heading}.")


def _show_stages(wanted: Mapping[str, WantedStage], verdicts: Mapping[str, Verdict]) -> None:
    for number, (name, each) in enumerate(wanted.items(), 1):
        stage = each.stage
        after = f", after {', '.join(stage.parents)}" if stage.parents else ""
        cost = preview.cost(each.planned) if each.planned else "One job."
        cost = "Reused." if verdicts[name].is_left_alone else f"{cost} {_describe_resources(each)}"
        line = shlex.join([stage.kind, *(word for word in stage.words if "launcher.dry_run" not in word)])
        log.info(secrets.blank(f"{number}. {name}{after}\n   {line}\n   {cost}"))
    planned = [
        each.planned for name, each in wanted.items() if each.planned and not verdicts[name].is_left_alone
    ]
    if planned:
        updates = [preview.total_updates(each) for each in planned]
        runs = sum(len(each.runs) for each in planned)
        unknown = ", and those that depend on the data or the clock" * (None in updates)
        log.info(f"In all: {runs:,} run{'s' * (runs != 1)}, {sum(filter(None, updates)):,} updates{unknown}.")


def _describe_resources(each: WantedStage) -> str:
    asked = each.settings.launcher
    keys = ("partition", "gpus", "cpus", "memory", "time") if launcher.is_detached(each.settings) else ()
    given = [f"{key}={getattr(asked, key)}" for key in keys if getattr(asked, key) is not None]
    given += [f"{key}={getattr(asked, key)}" for key in ("nodes", "ranks") if getattr(asked, key) != 1]
    return f"Launcher: {', '.join([asked.option.get('_target_', asked.kind), *given])}."


def _apply(pipeline: Pipeline, contents: Contents, wanted: Mapping[str, WantedStage]) -> None:
    """While folders move and are made, the record lists only what is reused, so a kill mixes nothing up."""
    pipelines.follow_move(pipeline, contents)
    verdicts = _judge(pipeline, contents, wanted)  # again, since only now is the lock held
    due = {name: each for name, each in wanted.items() if not verdicts[name].is_left_alone}
    configs = [
        composed.config for each in due.values() if each.runs for composed in each.runs.configs.values()
    ]
    modules = trees.target_modules([*configs, *(each.config or each.stage.config for each in due.values())])
    _show_changes(contents, wanted, verdicts)
    if not pipeline.exists():
        contents.unmade = list(wanted)
        pipeline.write(contents)
    code = frozen_code.take(Path.cwd(), pipeline.path, modules) if due else None
    contents.unmade = [name for name in wanted if verdicts[name].reason]
    contents.stages = {name: stage for name, stage in contents.stages.items() if not verdicts[name].reason}
    pipeline.write(contents)
    for name, verdict in verdicts.items():
        if verdict.reason:
            _set_aside(pipeline.path / name)

    runs = []
    for name, each in due.items():
        runs += _create(each) if verdicts[name].reason else _amend(each)
        if code and each.stage.is_program:
            each.stage.code = [os.path.relpath(path, pipeline.path) for path in code.python_path]
        if before := contents.stages.get(name):
            each.stage.launched = before.launched
            each.stage.ticket = before.ticket
    if code and runs:
        code.assign(runs)
        destinations.announce(runs[0])
    contents.stages = {name: due[name].stage if name in due else contents.stages[name] for name in wanted}
    for name, stage in contents.stages.items():  # one that is reused may name others in its resources
        stage.parents = wanted[name].stage.parents
    contents.unmade = []


def _set_aside(folder: Path) -> None:
    if disk.names(folder):
        kept = next(path for n in count(1) if not os.path.lexists(path := Path(f"{folder}.old_{n}")))
        disk.rename(folder, kept)
        log.info(f"What {folder.name} held is kept in {Run(kept)}.")


def _create(each: WantedStage) -> list[Run]:
    """Returns its runs, which wait unlaunched."""
    if each.runs is None:
        disk.make_folder(each.folder)
        return []
    launching.apply(plan(each.runs, {}), launching.LaunchTransaction())
    runs = [Run(each.folder / name) for name in each.runs.configs]
    outcomes.withdraw(runs)
    return runs


def _amend(each: WantedStage) -> list[Run]:
    """Give the unfinished runs of a reused stage the settings that leave their bits alone. Returns those runs."""
    if each.runs is None:
        return []
    runs = [run for run in find_runs(each.folder) if run.read().status not in ("finished", "pruned")]
    for name, (config, _) in each.runs.configs.items():
        run = Run(each.folder / name)
        if run in runs and not _bearing(trees.diff(run.config(), config)):
            run.change_config(config)
    return runs
