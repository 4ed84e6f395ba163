"""A run directory: where its parts are, and how its record and config are read, changed and rebuilt."""

import errno
import hashlib
import json
import logging
import os
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, ClassVar

from onward.config import trees, yaml_files
from onward.errors import InputError
from onward.run import disk, files, lifecycle, locks, upgrade
from onward.run.checkpoints import Checkpoints
from onward.run.record import DAMAGE, Record, Spare

log = logging.getLogger(__name__)

_NOT_SEARCHED = {"__pycache__", "node_modules", "site-packages", "mlruns", "mlartifacts"}
_BLANK = b" \t\r\n\0"  # a crash can leave a file of zeros
_warned: set[str] = set()


class Run:
    """The paths in one run directory, its record and its stored config."""

    # Where the command was typed, if this process has since moved to a launch directory.
    typed_in: ClassVar[Path | None] = None

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(os.path.abspath(os.path.expanduser(path)))
        self.journal = self.path / "metrics.jsonl"
        self.events = self.path / "events.jsonl"
        self.logs = self.path / "logs"
        self.media = self.path / "media"
        self.compile_cache = self.path / "compile_cache"
        self.checkpoints = Checkpoints(self.path / "checkpoints")
        # While this file exists, the run pauses and nothing starts it again but a person.
        self.stop_request = self.path / ".stop"

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "Run":
        """The run at `path`, which a user named."""
        run = cls(path)
        if not run.exists():
            inside = find_runs(run.path) if run.path.is_dir() else []
            cure = (
                f"Name one inside it, such as {inside[0]}." if inside else "`onward status` lists the runs."
            )
            raise InputError(f"{path} is not a run: it has no run.json. {cure}")
        if run._load()[1]:
            with suppress(disk.DiskError), run.editing():  # a run that cannot be written is rebuilt each time
                pass
        return run

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Run) and other.path == self.path

    def __hash__(self) -> int:
        return hash(self.path)

    def __str__(self) -> str:
        """The path as a person would type it in the shell that started this process."""
        here = Run.typed_in or Path.cwd()
        return str(self.path.relative_to(here) if self.path.is_relative_to(here) else self.path)

    @property
    def writer_lock(self) -> locks.Lock:
        return locks.Lock(self.path / ".writer.lock", self._last_job_elsewhere)

    def _last_job_elsewhere(self) -> str | None:
        """The SLURM job of the newest attempt, if that was on another host."""
        attempts = self.read().attempts
        return attempts[-1].slurm_job if attempts and attempts[-1].host != socket.gethostname() else None

    def log_file(self, rank: int = 0) -> Path:
        return self.logs / f"rank_{rank}.log"

    def exists(self) -> bool:
        path = self.path / "run.json"
        return disk.reading(path, path.is_file) or _has_trained(self.path)

    def read(self) -> Record:
        return self._load()[0]

    def _raw(self) -> bytes | None:
        try:
            return disk.read_bytes(self.path / "run.json")
        except FileNotFoundError:
            return None

    def _load(self) -> tuple[Record, bool]:
        """The record, and whether it had to be rebuilt."""
        path = self.path / "run.json"
        raw = self._raw()
        try:
            return Record.parse(raw or b"", path), False
        except DAMAGE as error:
            state = "gone" if raw is None else f"damaged ({error})" if raw.strip(_BLANK) else "empty"
        if raw is None and not self.exists():
            message = f"The run {self.path} has been deleted or moved. Resume a copy, or start it again."
            raise disk.DiskError(errno.ENOENT, message)
        if state != "empty" and not _has_trained(self.path):
            raise InputError(f"{path} is {state}. Restore it, or start the run again in another directory.")
        record, source = _rebuild(self.path, self.stored_config())
        if (warning := f"{path} is {state}, so it is rebuilt from {source}") not in _warned:
            _warned.add(warning)
            log.warning(warning)
        return record, True

    def write(self, record: Record, *, durable: bool = True, copied: bool = True) -> None:
        path = self.path / "run.json"
        text = files.to_json(asdict(record))
        spare = Spare(self.path)
        try:
            files.write_atomically(path, text, durable=durable)
        except disk.DiskError as error:
            # The spare's space is kept for the last word, which says why the run has ended.
            no_room = error.errno in (errno.ENOSPC, errno.EDQUOT)
            if not (no_room and record.status not in ("queued", "running") and spare.spend(text, path)):
                raise
        else:
            if record.attempts and copied:
                spare.keep(text)

    @contextmanager
    def editing(self, *, copied: bool = True) -> Iterator[Record]:
        """Change the record. The trainer, launcher and mirror all do, each in turn.

        A change that can be made again from other files need not be `copied` to the spare.
        """
        with locks.exclusively(self.path / ".record.lock", self._last_job_elsewhere):
            record, rebuilt = self._load()
            path = self.path / "run.json"
            if rebuilt and (damaged := self._raw()) and damaged.strip(_BLANK):  # perhaps a person's edit
                copy = path.with_name("damaged_run.json")
                disk.writing(copy, lambda: copy.write_bytes(damaged))
            yield record
            self.write(record, copied=copied)

    def config(self) -> dict[str, Any]:
        """The run's config, with every setting. `${oc.env:...}` is unresolved."""
        return upgrade.translate(self.stored_config(), self.path)

    def stored_config(self) -> dict[str, Any]:
        """Just what `config.yaml` holds, for showing it."""
        path = self.path / "config.yaml"
        if not disk.reading(path, path.is_file):
            raise InputError(f"{path} is missing. Copy it back from one of the run's checkpoints.")
        return disk.read_yaml(path)

    def change_config(self, config: dict[str, Any]) -> trees.Diff:
        """Store another config in a queued run, and keep how it differs in the run's history."""
        changes = trees.diff(self.config(), trees.with_defaults(config))
        if changes:
            with self.editing() as record:
                entry = {"time": time.time(), "attempt": len(record.attempts), "changes": changes}
                record.config_history.append(entry)
                upgrade.keep_first_seed(record, changes, self.path)
            files.write_atomically(
                self.path / "config.yaml", yaml_files.dump(upgrade.for_storing(config, self.path))
            )
        return changes

    def require_trainable(self) -> None:
        if self.checkpoints.are_cleaned():
            raise InputError(
                f"{self} cannot be extended or forked: `onward clean` has deleted its optimizer state and other "
                f"checkpoints. Start a new run from its result, with init.path={self}."
            )

    def launch_dir(self) -> Path:
        """Where relative paths start: the launch directory, or the current one if that is gone."""
        path = Path(self.read().launch_dir)
        return path if disk.reading(path, path.is_dir) else Path.cwd()

    def enter(self) -> None:
        """Stand where the run was launched, so that its relative paths and modules are found."""
        Run.typed_in = Path.cwd()
        os.chdir(self.launch_dir())
        make_importable()

    def frozen_path(self, step: int | None = None) -> list[str]:
        """The folders of the frozen code that modules are imported from: the newest, or what trained `step`."""
        record = self.read()
        code = record.code if step is None else record.code_of(step)
        if code is None:
            return [str(self.launch_dir())]
        return [os.path.normpath(self.path / code["path"] / folder) for folder in code["python_path"]]


def make_importable() -> None:
    """Let the modules in the working directory be imported."""
    if os.getcwd() not in sys.path and "" not in sys.path:
        sys.path.insert(0, os.getcwd())


def _has_trained(folder: Path) -> bool:
    """Whether `folder` holds what only an attempt leaves. Other tools write a config.yaml and checkpoints too."""
    names = disk.names(folder)
    saved = (disk.names(each) for each in Checkpoints(folder / "checkpoints").folders())
    if "config.yaml" not in names:
        return False
    return {".spare.json", "metrics.jsonl"} <= set(names) or any("manifest.json" in each for each in saved)


def _rebuild(folder: Path, config: dict[str, Any]) -> tuple[Record, str]:
    """The record of a run whose `run.json` is lost, and a few words on where it came from."""
    checkpoints = Checkpoints(folder / "checkpoints")
    saved = checkpoints.all()
    record = Spare(folder).read()
    source = "its spare copy."
    if record is None:
        record = _from_config(folder, config)
        source = (
            f"the config and checkpoints. Relative paths start at {record.launch_dir}. The list of attempts "
            "and the thread count are lost, and MLflow gets a new run with the whole history."
        )
        record.warnings.append(f"Its run.json was lost, and is rebuilt from {source}")
        if saved and "config.yaml" in disk.names(saved[0].path):
            seed = disk.read_yaml(saved[0].path / "config.yaml").get("seed")
            record.data_seed = None if seed == config.get("seed") else seed
        for best in checkpoints.ranked()[:1]:
            record.best = {"metric": best.metric, "mode": best.mode, "value": best.score, "step": best.step}
    if saved and saved[-1].step >= (record.checkpoint_step or 0):
        record.checkpoint_step = saved[-1].step
        record.step = max(record.step, saved[-1].step)
    return record, source


def _from_config(folder: Path, config: dict[str, Any]) -> Record:
    path = folder / "config.yaml"
    created = disk.reading(path, path.stat).st_mtime
    projects = (
        each for each in folder.parents if any(map(os.path.exists, (each / "conf", each / "mlflow.db")))
    )
    record = Record(
        # The same in every process, since a read-only run is rebuilt by each.
        id=hashlib.sha256(os.fsencode(f"{folder} {created}")).hexdigest()[:32],
        name=(config.get("run") or {}).get("name") or folder.parent.name,
        created=created,
        launch_dir=str(next(projects, Path.cwd())),
        command="",
        mlflow_uri="${oc.env:MLFLOW_TRACKING_URI}" if os.environ.get("MLFLOW_TRACKING_URI") else None,
    )
    lifecycle.apply(record, "withdraw")
    with suppress(FileNotFoundError, *DAMAGE):
        sweep = json.loads(disk.read_bytes(folder.parent / "sweep.json"))
        record.sweep = {"id": sweep["id"], "name": f"{sweep['name']}/{folder.parent.name}"}
    return record


def default_root() -> Path:
    return Path(os.environ.get("ONWARD_RUNS") or "runs").expanduser()


def find_runs(path: str | os.PathLike[str], *, replaced: bool = False) -> list[Run]:
    """Every run at or below `path`, with run_9 before run_10, and a pipeline's in the order of its stages.

    With `replaced`, also those in the old folders that a pipeline keeps beside its changed stages.
    """
    return [each for each in walk(path, replaced=replaced) if isinstance(each, Run)]


def walk(path: str | os.PathLike[str], *, replaced: bool = False) -> list[Run | Path]:
    """The same, and ahead of a pipeline's runs its folder."""
    folder = Path(os.path.expanduser(path))
    try:
        # Not `os.walk`, which passes over a folder in silence when the disk falters.
        names, subfolders = disk.reading(folder, lambda: _listed(folder))
    except OSError as error:
        if error.errno in disk.PASSING:
            raise
        return []
    if "run.json" in names and ("config.yaml" in names or "checkpoints" in names):
        return [Run(folder)]
    if {"config.yaml", "checkpoints"} <= names and _has_trained(folder):
        return [Run(folder)]
    is_pipeline = {"pipeline.json", ".record.lock"} <= names
    skipped = _NOT_SEARCHED | {"code"} if is_pipeline or "sweep.json" in names else _NOT_SEARCHED
    searched = [name for name in subfolders if name not in skipped and not name.startswith(".")]
    searched.sort(key=lambda name: (name.rstrip("0123456789"), len(name), name))
    if is_pipeline:
        stages = _stage_names(folder, searched)
        searched = [*stages, *(name for name in searched if replaced and name not in stages)]
    below = [each for name in searched for each in walk(folder / name, replaced=replaced)]
    return [folder, *below] if is_pipeline else below


def _stage_names(pipeline: Path, subfolders: list[str]) -> list[str]:
    try:
        return list(json.loads(disk.read_bytes(pipeline / "pipeline.json"))["stages"])
    except DAMAGE:  # which whoever reads the whole record reports
        return [name for name in subfolders if ".old_" not in name]


def _listed(folder: Path) -> tuple[set[str], list[str]]:
    """All names in `folder`, and those of them that are folders and not links."""
    entries = list(os.scandir(folder))
    folders = [entry.name for entry in entries if entry.is_dir(follow_symlinks=False)]
    return {entry.name for entry in entries}, folders
