"""A pipeline's directory: its stages as `pipeline.json` lists them, and how each of them stands."""

import json
import os
import socket
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from onward.errors import InputError
from onward.run import disk, files, locks, status
from onward.run.directory import Run, find_runs
from onward.run.record import DAMAGE, LaunchOwner, Record

State = Literal["waiting", "queued", "running", "paused", "finished", "failed", "lost"]

AT_WORK: tuple[State, ...] = ("running", "queued")
INTERRUPTED = "interrupted"  # in place of a program's exit code


@dataclass
class Stage:
    """One command of a pipeline. Its folder has its name."""

    name: str
    kind: str  # train, eval, predict, export or run. All but the first are programs
    words: list[str]  # those after the kind, with the overrides and with `${stage:NAME}` as it was typed
    parents: list[str] = field(default_factory=list)
    launched: bool = False  # it has been handed over, and only a resume does that again
    error: str | None = None  # why its launcher refused it
    ticket: LaunchOwner | None = None  # who handed it over. A detached program's handle is its `job`
    # The rest is a program's. A run has these in its own directory.
    arguments: list[str] = field(default_factory=list)  # the words, with folders, less those for the launcher
    config: dict[str, Any] = field(default_factory=dict)  # `launcher` and `device`, with secrets unresolved
    workdir: str = ""
    code: list[str] = field(default_factory=list)  # frozen folders to import from, relative to the pipeline

    @property
    def is_program(self) -> bool:
        return self.kind != "train"


@dataclass
class Contents:
    """All of `pipeline.json`."""

    name: str = ""
    stages: dict[str, Stage] = field(default_factory=dict)  # each after its parents
    unmade: list[str] = field(default_factory=list)  # what a launch is making, or was as it was killed
    command: list[str] = field(default_factory=list)  # what followed `onward pipeline`, less `run` keys
    places: list[str] = field(default_factory=list)  # where its folder has been, the newest last
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    created: float = field(default_factory=time.time)
    format_version: int = files.FORMAT_VERSION


class StageFolder(Run):
    """It has a run's `logs`, and what launchers and their `Queue` ask of a run's config.

    While its `stop_request` exists, the stage is not handed over.
    """

    def __init__(self, path: Path, config: dict[str, Any]) -> None:
        super().__init__(path)
        self._config = config
        self.exit_file = self.path / "exit_code"
        self.program_lock = locks.Lock(self.path / ".program.lock")  # held by an attached program's job

    def config(self) -> dict[str, Any]:
        return self._config

    def exit_code(self) -> str | None:
        try:
            return disk.read_bytes(self.exit_file).decode()
        except FileNotFoundError:
            return None


class Pipeline:
    """The paths in one pipeline's directory, and its record."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Run(path).path
        self.file = self.path / "pipeline.json"

    @classmethod
    def around(cls, path: Path) -> "tuple[Pipeline, Stage] | None":
        """The pipeline and stage of a stage's folder, or of a run in it."""
        for folder in (Run(path).path, Run(path).path.parent):
            pipeline = cls(folder.parent)
            if pipeline.exists() and (stage := pipeline.read().stages.get(folder.name)):
                return pipeline, stage
        return None

    def __str__(self) -> str:
        return str(Run(self.path))

    def exists(self) -> bool:
        """Another tool's file may have the same name, so the lock's file must be beside it."""
        return disk.reading(self.file, lambda: self.file.is_file() and (self.path / ".record.lock").exists())

    def read(self) -> Contents:
        try:
            content = json.loads(disk.read_bytes(self.file))
            files.check_format(content, self.file)
            for name, stage in content["stages"].items():
                ticket = stage["ticket"] and LaunchOwner(**stage["ticket"])
                content["stages"][name] = Stage(**{**stage, "ticket": ticket})
            return Contents(**content)
        except DAMAGE as error:
            raise InputError(
                f"{self.file} is damaged ({error}). Restore it, or name another run.dir."
            ) from None

    def write(self, contents: Contents) -> None:
        """Only while `editing`."""
        files.write_atomically(self.file, files.to_json(asdict(contents)))

    @contextmanager
    def editing(self) -> Iterator[Contents]:
        """Hold the pipeline's lock, and then write what has changed. A new pipeline has no stages."""
        with locks.exclusively(self.path / ".record.lock"):
            contents = self.read() if self.exists() else Contents()
            yield contents
            if not self.exists() or contents != self.read():
                self.write(contents)

    def folder(self, stage: Stage) -> StageFolder:
        return StageFolder(self.path / stage.name, stage.config)

    def runs(self, stage: Stage) -> list[Run]:
        return [] if stage.is_program else find_runs(self.path / stage.name)

    def first(self, stage: Stage) -> Run:
        """Whose config says how the stage is launched."""
        return next(iter(self.runs(stage)), self.folder(stage))

    def is_finished(self, stage: Stage) -> bool:
        """Asks no launcher."""
        if stage.is_program:
            return self.folder(stage).exit_code() == "0"
        records = [run.read() for run in self.runs(stage)]
        return all(map(_is_settled, records)) and any(record.status == "finished" for record in records)

    def waits_for(self, stage: Stage, contents: Contents) -> list[str]:
        """Its parents that have not finished."""
        return [name for name in stage.parents if not self.is_finished(contents.stages[name])]

    def state(self, stage: Stage, queue: status.Queue | None = None) -> State:
        """One that is `waiting` for no parent has lost its hand-over, unless that is just under way."""
        queue = queue or status.Queue()
        if self.is_finished(stage):
            return "finished"
        if stage.is_program:
            found = {self._program_state(stage, queue)}
        else:
            records = {run: run.read() for run in self.runs(stage)}
            found = {_run_state(run, record, queue) for run, record in records.items()}
        if stage.error and found.isdisjoint(AT_WORK):
            return "failed"
        order: tuple[State, ...] = ("running", "queued", "failed", "lost") if stage.launched else AT_WORK
        return next((each for each in order if each in found), "paused" if stage.launched else "waiting")

    def _program_state(self, stage: Stage, queue: status.Queue) -> str:
        folder = self.folder(stage)
        if (ticket := stage.ticket) is None:
            return "paused"
        job = queue.state_of(folder, ticket)
        code = folder.exit_code()
        if code not in (None, INTERRUPTED):  # its job may have gone on to other work
            return "running" if code == "0" else "failed"  # it has finished this moment
        if job in ("queued", "running", "ending"):
            return "queued" if job == "queued" else "running"
        is_here = ticket.host == socket.gethostname() and stage.launched and status.is_alive(ticket)
        if code is None and ticket.handle is None and (is_here or folder.program_lock.is_held()):
            return "running"
        if code is None and ticket.handle and job is None:
            return "queued"
        return "paused" if code or job == "cancelled" or folder.stop_request.exists() else "lost"


def _run_state(run: Run, record: Record, queue: status.Queue) -> str:
    """The job of a run that has paused may be about to requeue it, or to decide its rung."""
    now = status.read(run, record, queue)
    held = now in ("paused", "pruned") and record.ticket and not run.stop_request.exists()
    return "running" if held and record.ticket and queue.state_of(run, record.ticket) == "running" else now


def _is_settled(record: Record) -> bool:
    """A trial that fails before a rung has lost there. Any other run that fails might have been the best."""
    lost_at_rung = record.trial is not None and record.trial.passed < len(record.trial.rungs)
    return record.status in ("finished", "pruned") or (record.failed_for_good() and lost_at_rung)
