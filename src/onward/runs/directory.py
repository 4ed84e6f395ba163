"""A run directory: where its parts are, and how its record and config are read and changed."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, ClassVar

from onward.errors import InputError
from onward.runs import files, locks
from onward.runs.checkpoints import Checkpoints
from onward.runs.record import Record
from onward.settings import fields, trees, yaml_files
from onward.settings.schema import Settings

_NOT_SEARCHED = {"__pycache__", "node_modules", "site-packages", "mlruns", "mlartifacts"}


class Run:
    """The paths in one run directory, its record and its stored config."""

    # Where the command was typed, if this process has since moved to a launch directory.
    typed_in: ClassVar[Path | None] = None

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(os.path.abspath(os.path.expanduser(path)))
        self.journal = self.path / "metrics.jsonl"
        self.logs = self.path / "logs"
        self.media = self.path / "media"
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
        run.read()
        return run

    def __str__(self) -> str:
        """The path as a person would type it in the shell that started this process."""
        here = Run.typed_in or Path.cwd()
        return str(self.path.relative_to(here) if self.path.is_relative_to(here) else self.path)

    @property
    def writer_lock(self) -> locks.Lock:
        return locks.Lock(self.path / ".writer.lock")

    def log_file(self, rank: int = 0) -> Path:
        return self.logs / f"rank_{rank}.log"

    def exists(self) -> bool:
        return (self.path / "run.json").is_file()

    def read(self) -> Record:
        path = self.path / "run.json"
        try:
            content = json.loads(path.read_bytes())
            files.check_format(content, path)
            return Record.from_json(content)
        except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
            raise InputError(
                f"{path} is damaged ({error}). Restore it, or start a run from a checkpoint with init.path."
            ) from None

    def write(self, record: Record, *, durable: bool = True) -> None:
        files.write_atomically(self.path / "run.json", files.to_json(asdict(record)), durable=durable)

    @contextmanager
    def editing(self) -> Iterator[Record]:
        """Change the record. The trainer, launcher and mirror all do, each in turn."""
        with locks.exclusively(self.path / ".record.lock"):
            record = self.read()
            yield record
            self.write(record)

    def config(self) -> dict[str, Any]:
        """The stored config, in which `${oc.env:...}` is unresolved."""
        path = self.path / "config.yaml"
        if not path.is_file():
            raise InputError(f"{path} is missing. Copy it back from one of the run's checkpoints.")
        return yaml_files.load(path)

    def change_config(self, config: dict[str, Any]) -> trees.Diff:
        """Store another config in a queued run, and keep how it differs in the run's history."""
        defaults = fields.defaults(Settings)  # for settings that are newer than the run
        changes = trees.diff(trees.merge(defaults, self.config()), trees.merge(defaults, config))
        if changes:
            with self.editing() as record:
                entry = {"time": time.time(), "attempt": len(record.attempts), "changes": changes}
                record.config_history.append(entry)
                if "seed" in changes and record.data_seed is None:
                    record.data_seed = changes["seed"][0]
            files.write_atomically(self.path / "config.yaml", yaml_files.dump(config))
        return changes

    def launch_dir(self) -> Path:
        """Where relative paths start: the launch directory, or the current one if that is gone."""
        path = Path(self.read().launch_dir)
        return path if path.is_dir() else Path.cwd()


def default_root() -> Path:
    return Path(os.environ.get("ONWARD_RUNS") or "runs").expanduser()


def find_runs(path: str | os.PathLike[str]) -> list[Run]:
    """Every run at or below `path`, with run_9 before run_10."""
    found = []
    for folder, subfolders, names in os.walk(os.path.expanduser(path)):
        if "run.json" in names and ("config.yaml" in names or "checkpoints" in subfolders):
            found.append(Run(folder))
            subfolders.clear()
        skipped = _NOT_SEARCHED | {"code"} if "sweep.json" in names else _NOT_SEARCHED
        searched = [name for name in subfolders if name not in skipped and not name.startswith(".")]
        subfolders[:] = sorted(searched, key=lambda name: (name.rstrip("0123456789"), len(name), name))
    return found
