"""A run's record when `run.json` is lost: the spare copy, or else what the config and checkpoints tell."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from onward.run import disk, files, lifecycle
from onward.run.checkpoints import Checkpoints
from onward.run.record import Record

# For an error message, should the spare have to take a record on a disk that has no room for a new file.
_ROOM = 16_384


def parse(raw: bytes, path: Path) -> Record:
    """Raises one of `DAMAGE` if `raw` is no record."""
    content = json.loads(raw)
    files.check_format(content, path)
    return Record.from_json(content)


DAMAGE = (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError)


class Spare:
    """Owns a run's second copy of its record, which is padded to hold space on the disk."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / ".spare.json"

    def keep(self, text: str) -> None:
        with suppress(disk.DiskError):  # the record itself is written, and a run does not end for its copy
            files.write_atomically(self._path, text + " " * _ROOM, durable=False)

    def read(self) -> Record | None:
        try:
            return parse(disk.read_bytes(self._path), self._path)
        except (FileNotFoundError, *DAMAGE):
            return None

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


def has_trained(folder: Path) -> bool:
    """Whether `folder` holds what only an attempt leaves. Other tools write a config.yaml and checkpoints too."""
    names = disk.names(folder)
    saved = (disk.names(each) for each in Checkpoints(folder / "checkpoints").folders())
    if "config.yaml" not in names:
        return False
    return {".spare.json", "metrics.jsonl"} <= set(names) or any("manifest.json" in each for each in saved)


def rebuild(folder: Path, config: dict[str, Any]) -> tuple[Record, str]:
    """The record, and a few words on where it came from."""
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
