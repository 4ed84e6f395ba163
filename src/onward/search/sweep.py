"""A sweep's directory: its runs, and what `sweep.json` says of how it was launched."""

import json
import os
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from onward.errors import InputError
from onward.run import disk, files, locks, status
from onward.run.directory import Run, find_runs
from onward.run.record import LaunchOwner, Record, Trial


@dataclass
class SweepSpec:
    """What a sweep was asked for: enough to add runs to it, and to rank them."""

    overrides: list[str] = field(default_factory=list)  # with those of later resumes
    folders: list[str] = field(default_factory=list)  # searched for configs
    primary: str | None = None
    repeated: list[str] = field(default_factory=lambda: ["seed"])  # keys that tell no two settings apart
    is_search: bool = False
    rungs: list[str] = field(default_factory=list)  # as they were typed
    reduction: float = 3
    mode: str = "min"
    sweeper: str | None = None  # Hydra's, where it chooses the runs
    driver: dict[str, Any] | None = None  # that sweeper's process, until it has asked for its last run

    def is_repeated(self, key: str) -> bool:
        """Another split is a repeat too: the luckiest one is no better setting."""
        return any(f"{key}.".startswith(f"{each}.") for each in (*self.repeated, "data_seed"))

    def was_cut_short(self) -> bool:
        """Whether its sweeper ended before it had asked for all its runs."""
        if self.driver is None:
            return False
        ticket = LaunchOwner(**self.driver)
        return ticket.pid == os.getpid() or not status.is_alive(ticket)


@dataclass
class Axes:
    """What was typed to be swept, which the configs do not tell."""

    keys: list[str] = field(default_factory=list)  # those that were given several values
    options: dict[str, dict[str, Any]] = field(default_factory=dict)  # by run, such as `optimizer=sgd`
    followers: list[str] = field(default_factory=list)  # keys that differ only as a result of those

    def has(self, key: str) -> bool:
        return any(f"{key}.".startswith(f"{each}.") for each in self.keys)


@dataclass
class SweepLayout:
    """What a launch brings to a sweep besides configs. None leaves that part of `sweep.json` as it is."""

    spec: SweepSpec | None = None
    axes: Axes | None = None
    labels: dict[str, list[str]] = field(default_factory=dict)  # each new run's swept overrides
    trials: dict[str, Trial] = field(default_factory=dict)  # each new run's place among the rungs


class Sweep:
    """The paths in one sweep's directory. For any other folder of runs it gives the defaults."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.file = path / "sweep.json"
        self.figure = path / "sweep.png"
        self.jobs = self.path / "jobs"  # what its packed jobs write

    def __str__(self) -> str:
        return str(Run(self.path))

    def exists(self) -> bool:
        return disk.reading(self.file, self.file.is_file)

    def read(self) -> dict[str, Any]:
        with suppress(FileNotFoundError, NotADirectoryError, ValueError):  # the runs are whole without it
            return dict(json.loads(disk.read_bytes(self.file)))
        return {}

    def update(self, **entries: Any) -> None:
        with locks.exclusively(self.path / ".record.lock"):
            content = {**json.loads(disk.read_bytes(self.file)), **entries}
            files.write_atomically(self.file, files.to_json(content))

    def spec(self) -> SweepSpec:
        stored = self.read().get("plan", {})
        return SweepSpec(overrides=stored.pop("words", []), **stored)

    def store(self, spec: SweepSpec) -> None:
        stored = asdict(spec)
        self.update(plan={"words": stored.pop("overrides"), **stored})

    def require_same_rungs(self, spec: SweepSpec) -> None:
        before = self.spec() if self.exists() else spec
        if before.rungs != spec.rungs or (spec.rungs and before.reduction != spec.reduction):
            raise InputError(
                f"{self} was started with other search.rungs or search.reduction. Name another run.dir."
            )

    def run(self, name: str) -> Run:
        return Run(self.path / name)

    def runs(self) -> list[Run]:
        """With run_9 before run_10."""
        return [run for run in find_runs(self.path) if run.path.parent == self.path]

    def records(self) -> dict[str, Record]:
        return {run.path.name: run.read() for run in self.runs()}

    def is_at_work(self) -> bool:
        """By the stored statuses. The newest runs are read first, since they are the last to end."""
        for name in sorted(disk.names(self.path), key=lambda name: (len(name), name), reverse=True):
            with suppress(InputError):  # a damaged record, which `onward status` reports
                run = self.run(name)
                if name.startswith("run_") and run.exists() and run.read().status in ("queued", "running"):
                    return True
        return False
