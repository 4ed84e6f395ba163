"""What `run.json` holds, and its spare copy."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from onward.run import disk, files

DAMAGE = (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError)
# For an error message, should the spare have to take a record on a disk that has no room for a new file.
_ROOM = 16_384

Status = Literal["queued", "running", "paused", "finished", "pruned", "failed", "lost"]
Phase = Literal["training", "evaluation"]
Memory = Literal["gpu", "host"]


@dataclass
class LaunchOwner:
    """The process or SLURM job that launches this run."""

    time: float
    host: str
    pid: int
    pid_started: float
    slurm_job: str | None = None  # as scancel takes it: `12`, or `12_3` for a task of an array
    cluster: str | None = None  # the job's, if sbatch was told to choose one
    backlog: str | None = None  # of the sweep's launch, which holds the run while it has no job
    shrinks: int | None = None  # how many the run had when its supervisor last started the ranks
    retries: int = 0  # starts that followed a failure
    excluded: list[str] = field(default_factory=list)  # the nodes that it failed on, and now avoids
    job: str | None = None  # the handle that a launcher of the user's gave
    requeued: bool = False  # its job is back in the queue, and has not started since
    refused: bool = False  # its job found the input wrong
    # Of a launch that repeats another run: the `history` position at which it pauses, and a hook beside the config's.
    until: list[int] | None = None
    probe: dict[str, Any] | None = None

    @property
    def handle(self) -> str | None:
        """What the launcher knows the job by. None: the run is with the process, and ends with it."""
        if self.slurm_job:
            return f"{self.slurm_job};{self.cluster}" if self.cluster else self.slurm_job
        return f".backlog/{self.backlog}" if self.backlog else self.job


@dataclass
class Attempt:
    """One stretch of work by one set of processes."""

    id: str
    host: str
    pid: int  # rank 0's
    started: float
    heartbeat: float  # renewed while it runs; afterwards, when it ended
    slurm_job: str | None = None
    ranks: int = 1
    device: str = "cpu"
    precision: str | None = None  # never `auto`
    start_step: int = 0
    step: int = 0
    status: Status = "running"  # stays `running` if it died without recording its end
    signal: int | None = None  # the one that paused it
    error: str | None = None  # the first failure on any rank
    transient: bool = False  # the failure was a hang or the machine's, so another attempt may get past it
    bad_host: str | None = None  # the node whose fault the failure was
    crowded: Memory | None = None  # what ran out while other runs were using it too
    note: str | None = None  # why its numbers differ from those that the earlier attempts would have led to
    # Seconds spent `queued`, `starting`, `training`, `evaluating` and `saving`, and the part of
    # `training` that a later attempt has `redone`.
    seconds: dict[str, float] = field(default_factory=dict)


@dataclass
class Arrival:
    """A trial's evaluation at a rung."""

    step: int
    score: float | None  # None if it is not finite
    attempts: int  # how many the run had made by then
    metrics: dict[str, Any]  # what the journal got after the rung's checkpoint was taken


@dataclass
class Trial:
    """A run's place in a search that prunes."""

    setting: str  # shared by the runs that are repeats of each other
    rungs: list[list[Any]]  # each an amount and its unit
    arrivals: list[Arrival] = field(default_factory=list)
    passed: int = 0  # rungs that no longer stop it

    def waits(self) -> bool:
        """Whether it stands at a rung that it has not been let past."""
        return len(self.arrivals) > self.passed

    def leave(self) -> None:
        self.passed = len(self.rungs)


@dataclass
class Shrink:
    """A halving of the micro-batch size, under `micro_batch_size=auto`."""

    phase: Phase
    step: int
    place: list[int]  # the epoch and the offset in it, since several batches may be tried at one step
    size: int  # from there on


@dataclass
class Record:
    """All of `run.json`: the run's identity, status, progress and attempts."""

    id: str  # the run's identity, which a copy shares and a fork does not
    name: str
    created: float
    launch_dir: str  # relative paths in the config start here
    command: str
    format_version: int = files.FORMAT_VERSION
    status: Status = "queued"  # changed by `lifecycle` alone; `status.read` works out `lost`
    step: int = 0
    total_steps: int | None = None
    checkpoint_step: int | None = None  # of the newest checkpoint that was completed
    best: dict[str, Any] | None = None  # metric, mode, value, step
    last: float | str | None = None  # the newest value of that metric; text if it is not finite
    tested: dict[str, float | str] | None = None  # the test scores of a finished run's result
    stop_reason: str | None = None
    warning: str | None = None  # of a finished run whose loss has ended far too high
    warnings: list[str] = field(default_factory=list)  # those that were logged as `kept`, oldest first
    events: dict[str, int] = field(default_factory=dict)  # how many of each kind `events.jsonl` has
    shrinks: list[Shrink] = field(default_factory=list)
    data_seed: Any = None  # the first `seed`, once that has been changed: the data is still built with it
    threads: int | None = None  # of each rank. A local sweep's runs are made with theirs
    ticket: LaunchOwner | None = None
    attempts: list[Attempt] = field(default_factory=list)
    git_commit: str | None = None
    code: dict[str, Any] | None = None  # what the launcher froze
    sweep: dict[str, str] | None = None  # id, name
    trial: Trial | None = None
    forked_from: dict[str, Any] | None = None  # id, step
    repeats: str | None = None  # the id of the run that this one trains again
    started_from: dict[str, Any] | None = None  # id, step and dir of the run that `init.path` led to
    mlflow_uri: str | None = None  # the default at launch, used while `mlflow.uri` is null
    mlflow_run_id: str | None = None
    # The config's `${key}` references, so that an override on resume reaches the keys that follow it.
    references: dict[str, str] = field(default_factory=dict)
    # Each change of config: time, attempt (the index of the first one that used it), changes {key: [old, new]}.
    config_history: list[dict[str, Any]] = field(default_factory=list)
    # Each step from which an attempt went on with a config that changes the curves.
    rewrites: list[int] = field(default_factory=list)

    def failed_before_saving(self) -> bool:
        """Such a run has nothing that other settings could spoil."""
        return self.status == "failed" and self.checkpoint_step is None

    def cause(self) -> str:
        """The last line of the newest attempt's error."""
        error = self.attempts[-1].error if self.attempts else None
        return error.strip().splitlines()[-1] if error and error.strip() else ""

    def code_of(self, step: int) -> dict[str, Any] | None:
        """The frozen code that trained the checkpoint of `step`. A resume after an edit goes on with another."""
        earlier = self.code.get("earlier", []) if self.code else []
        return next((each for each in earlier if step <= each["until"]), self.code)

    def all_warnings(self) -> list[str]:
        return list(dict.fromkeys(filter(None, [*self.warnings, self.warning])))

    def waits_at_rung(self) -> bool:
        return self.status == "paused" and self.trial is not None and self.trial.waits()

    def failed_for_good(self) -> bool:
        """Whether it has failed in a way that no launcher will try to get past."""
        return self.status == "failed" and not (self.attempts and self.attempts[-1].transient)

    def ended_to_shrink(self) -> bool:
        """Whether the attempt has ended only to halve its micro-batches, so that another is to follow at once."""
        before = self.ticket.shrinks if self.ticket else None
        may_pass = self.status == "failed" and not self.failed_for_good() and not self.attempts[-1].bad_host
        return may_pass and before is not None and len(self.shrinks) > before

    def ended_crowded(self) -> bool:
        """Whether the attempt ran out of memory beside other runs, so that the next is to have it alone."""
        return self.status == "failed" and not self.failed_for_good() and bool(self.attempts[-1].crowded)

    def needs_alone(self) -> Memory | None:
        return next((each.crowded for each in reversed(self.attempts) if each.crowded), None)

    def threads_for(self, ranks: int) -> int | None:
        """The thread count changes the rounding, so it is kept for as long as the rank count is."""
        began = [attempt for attempt in self.attempts if "starting" in attempt.seconds]
        is_given = self.ticket is not None and self.ticket.until is not None
        return self.threads if is_given or not began or began[-1].ranks == ranks else None

    @classmethod
    def parse(cls, raw: bytes, path: Path) -> "Record":
        """Raises one of `DAMAGE` if `raw`, which is from `path`, is no record."""
        content = json.loads(raw)
        files.check_format(content, path)
        record = cls(**_known(cls, content))
        record.attempts = [Attempt(**_known(Attempt, attempt)) for attempt in content.get("attempts", [])]
        if ticket := content.get("ticket"):
            record.ticket = LaunchOwner(**_known(LaunchOwner, ticket))
        record.shrinks = [Shrink(**_known(Shrink, each)) for each in content.get("shrinks", [])]
        if trial := content.get("trial"):
            record.trial = Trial(**_known(Trial, trial))
            record.trial.arrivals = [Arrival(**_known(Arrival, each)) for each in trial["arrivals"]]
        return record


def _known(kind: type, content: dict[str, Any]) -> dict[str, Any]:
    return {item.name: content[item.name] for item in fields(kind) if item.name in content}


def read_if_sound(path: Path) -> Record | None:
    try:
        return Record.parse(disk.read_bytes(path), path)
    except (FileNotFoundError, *DAMAGE):
        return None


class Spare:
    """Owns a run's second copy of its record, which is padded to hold space on the disk."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / ".spare.json"

    def keep(self, text: str) -> None:
        with suppress(disk.DiskError):  # the record itself is written, and a run does not end for its copy
            files.write_atomically(self._path, text + " " * _ROOM, durable=False)

    def read(self) -> Record | None:
        return read_if_sound(self._path)

    def spend(self, text: str, target: Path) -> bool:
        """Make `text` the content of `target` without asking the disk for space. False if that fails too."""
        try:
            with self._path.open("r+b") as file:
                file.write(text.encode())
                file.truncate()
                os.fsync(file.fileno())
            disk.rename(self._path, target)
        except OSError:
            return False
        return True
