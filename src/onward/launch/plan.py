"""What a launch is to do with each run, from what is wanted and what exists. Planning changes nothing."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal

from onward.config import trees
from onward.config.composing import Composed
from onward.config.schema import Settings
from onward.config.spans import Span
from onward.launch import checks
from onward.run import status, upgrade
from onward.run.checkpoints import Checkpoint
from onward.run.directory import Run
from onward.run.record import Record
from onward.search import rungs
from onward.search.sweep import Sweep, SweepLayout

Action = Literal[
    "create",
    "fork",
    "resume",
    "amend",  # it waits at a rung, so it takes the new config and is not launched
    "leave",
    "conflict",  # its folder holds a run of another config, which `check` refuses
]


@dataclass
class Wanted:
    """What a command asks for."""

    configs: dict[str, Composed]  # by the run's name in its sweep. A single run is "", the folder itself
    folder: Path | None  # None: the next number under `run.name`
    sweep: SweepLayout | None = None
    resuming: bool = False  # the configs are to replace those of the runs, and need not match them
    fork: tuple[Run, Checkpoint] | None = None
    if_idle: str = ""  # said if no run is launched

    @cached_property
    def settings(self) -> Settings:
        """The first run's, for what holds for the whole launch."""
        return checks.settings_of(next(iter(self.configs.values())).config)

    def existing(self) -> dict[str, Record]:
        """The records of those of the runs that are there already."""
        if self.folder is None or self.fork:
            return {}
        return {name: run.read() for name in self.configs if (run := Run(self.folder / name)).exists()}


@dataclass
class PlannedRun:
    """One run of a launch, and what is to become of it."""

    name: str
    composed: Composed
    action: Action = "create"
    source: Run | None = None  # the run itself if it exists, or the one that it forks from
    record: Record | None = None  # the source's, as it was planned with
    changes: trees.Diff = field(default_factory=dict)  # from the source's config
    note: str = ""  # why it is not launched
    data: checks.DataFacts | None = None  # known once it is checked

    @cached_property
    def settings(self) -> Settings:
        return checks.settings_of(self.composed.config)

    def updates(self, span: Span) -> int | None:
        """None where that shows only in training."""
        from onward.metrics.progress import Progress, State

        settings = self.settings
        length = self.data.length if self.data else None
        if length and settings.drop_last:
            length -= length % settings.batch_size
        return Progress(State(), settings.duration, settings.batch_size, length).exact_updates(span)


@dataclass
class Plan:
    """A launch that has not begun."""

    wanted: Wanted
    runs: list[PlannedRun]

    def to(self, *actions: Action) -> list[PlannedRun]:
        return [run for run in self.runs if run.action in actions]

    @property
    def launched(self) -> list[PlannedRun]:
        return self.to("create", "fork", "resume")

    @property
    def touched(self) -> list[PlannedRun]:
        return [run for run in self.runs if run.action != "leave"]

    @property
    def is_sweep(self) -> bool:
        return self.wanted.sweep is not None

    @property
    def is_dry(self) -> bool:
        settings = [self.wanted.settings, *(run.settings for run in self.touched)]
        return any(each.launcher.dry_run for each in settings)


def plan(wanted: Wanted, existing: Mapping[str, Record]) -> Plan:
    """`existing` has the record of each wanted run that is there, by its name."""
    queue = status.Queue()
    runs = []
    for name, composed in wanted.configs.items():
        if wanted.fork:
            source, _ = wanted.fork
            runs.append(PlannedRun(name, composed, "fork", source, changes=_changes(source, composed)))
        elif wanted.folder is None or name not in existing:
            config = composed.config
            if wanted.folder and wanted.sweep:
                config = upgrade.joining(config, wanted.folder)
            runs.append(PlannedRun(name, composed._replace(config=config)))
        elif wanted.resuming:
            runs.append(_resumed(name, composed, Run(wanted.folder / name), existing[name], wanted, queue))
        else:
            runs.append(_repeated(name, composed, Run(wanted.folder / name), existing[name]))
    return Plan(wanted, runs)


def _repeated(name: str, composed: Composed, run: Run, record: Record) -> PlannedRun:
    """The command that made the run has been given again."""
    stored = run.config()
    config = {**upgrade.repeated(composed.config, run.path), "run": stored["run"]}
    planned = PlannedRun(
        name, composed._replace(config=config), "leave", run, record, trees.diff(stored, config)
    )
    if trees.keys_affecting_training(planned.changes) and not record.failed_before_saving():
        planned.action = "conflict"
    elif record.status == "finished":
        planned.note = f"{run} has already finished."
    elif record.waits_at_rung() or rungs.is_given_up(Sweep(run.path.parent), run.path.name, record):
        planned.note = f"{run} has stopped at a rung of its search."
    else:
        planned.action = "resume"
    return planned


def _resumed(
    name: str, composed: Composed, run: Run, record: Record, wanted: Wanted, queue: status.Queue
) -> PlannedRun:
    """A run that is named by itself is taken past a rung's verdict, and refused if it is at work."""
    planned = PlannedRun(name, composed, "leave", run, record, _changes(run, composed))
    sweep = Sweep(run.path.parent)
    extending = {"duration"} if wanted.sweep else {"duration", "components", "hooks"}
    if wanted.sweep and (now := status.read(run, record, queue)) in ("running", "queued"):
        planned.note = f"{run} is {now}, and is left alone."
        return planned
    if wanted.sweep and record.waits_at_rung():
        planned.action = "amend"
        note = f"waits at a rung for other runs. `onward resume {shlex.quote(str(sweep))}` launches those."
    elif wanted.sweep and rungs.is_given_up(sweep, name, record):
        note = "has stopped at a rung of its search."
    elif record.status == "finished" and extending.isdisjoint(map(trees.section, planned.changes)):
        note = "has already finished, and stays as it is. A longer duration= would extend it."
    else:
        planned.action = "resume"
        return planned
    if len(wanted.configs) == 1:  # of a whole sweep, the table tells
        planned.note = f"{run} {note}"
    return planned


def _changes(run: Run, composed: Composed) -> trees.Diff:
    return trees.diff(run.config(), composed.config)
