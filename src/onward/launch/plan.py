"""What a launch is to do with each run, from what is wanted and what exists. Planning changes nothing."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Literal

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

if TYPE_CHECKING:
    from onward.launch.build_check import DataFacts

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
    record: Record | None = None  # the run's, as it was planned with
    changes: trees.Diff = field(default_factory=dict)  # from the source's config
    note: str = ""  # why it is not launched
    data: "DataFacts | None" = None  # known once it is checked

    @cached_property
    def settings(self) -> Settings:
        return checks.settings_of(self.composed.config)

    def compare_with(self, source: Run) -> None:
        self.source = source
        self.changes = trees.diff(source.config(), self.composed.config)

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
        planned = PlannedRun(name, composed, record=existing.get(name))
        if wanted.fork:
            planned.action = "fork"
            planned.compare_with(wanted.fork[0])
        elif wanted.folder and planned.record and wanted.resuming:
            planned.compare_with(run := Run(wanted.folder / name))
            planned.action, planned.note = _resumed(wanted, run, planned.record, planned.changes, queue)
        elif wanted.folder and planned.record:
            run = Run(wanted.folder / name)
            config = {**upgrade.repeated(composed.config, run.path), "run": run.config()["run"]}
            planned.composed = composed._replace(config=config)
            planned.compare_with(run)
            planned.action, planned.note = _repeated(run, planned.record, planned.changes)
        elif wanted.folder and wanted.sweep:
            planned.composed = composed._replace(config=upgrade.joining(composed.config, wanted.folder))
        runs.append(planned)
    return Plan(wanted, runs)


def _repeated(run: Run, record: Record, changes: trees.Diff) -> tuple[Action, str]:
    """The command that made the run has been given again."""
    if trees.keys_affecting_training(changes) and not record.failed_before_saving():
        return "conflict", ""
    if record.status == "finished":
        return "leave", f"{run} has already finished."
    if record.waits_at_rung() or rungs.is_given_up(Sweep(run.path.parent), run.path.name, record):
        return "leave", f"{run} has stopped at a rung of its search."
    return "resume", ""


def _resumed(
    wanted: Wanted, run: Run, record: Record, changes: trees.Diff, queue: status.Queue
) -> tuple[Action, str]:
    """A run that is resumed apart from its sweep is taken past a rung's verdict, and refused if it is at work."""
    alone = len(wanted.configs) == 1  # of a whole sweep, the table tells
    sweep = Sweep(run.path.parent)
    if wanted.sweep and (now := status.read(run, record, queue)) in ("running", "queued"):
        return "leave", f"{run} is {now}, and is left alone."
    if wanted.sweep and record.waits_at_rung():
        cure = f"`onward resume {shlex.quote(str(sweep))}` launches those."
        return "amend", f"{run} waits at a rung for other runs. {cure}" if alone else ""
    if wanted.sweep and rungs.is_given_up(sweep, run.path.name, record):
        return "leave", f"{run} has stopped at a rung of its search." if alone else ""
    extending = {"duration"} if wanted.sweep else {"duration", "components", "hooks"}
    if record.status == "finished" and extending.isdisjoint(map(trees.section, changes)):
        cure = "A longer duration= would extend it."
        if alone and run.checkpoints.are_cleaned():
            cure = "After `onward clean` it cannot be extended."
        return "leave", f"{run} has already finished, and stays as it is. {cure}" if alone else ""
    run.require_trainable()
    return "resume", ""
