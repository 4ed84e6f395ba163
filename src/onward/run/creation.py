"""Makes run and sweep directories. A name is claimed by `mkdir`, so two launches never share one."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from onward.config import secrets, yaml_files
from onward.config.schema import RunSettings
from onward.errors import InputError, abridge
from onward.run import disk, files, history, journal, lifecycle, locks, status
from onward.run.checkpoints import Checkpoint, frozen_origin
from onward.run.directory import Run, default_root
from onward.run.record import Record

# The folders that this process has made. A refusal removes no others.
_made: set[Path] = set()


def _make_folder(path: Path) -> None:
    _made.update(folder for folder in (path, *path.parents) if not folder.exists())
    disk.writing(path, lambda: path.mkdir(parents=True, exist_ok=True))


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in disk.PASSING:  # no fault of the input
            raise disk.explained(error, path) from error
        if os.path.exists(path / "config.yaml"):  # it is too late to choose another folder
            raise InputError(str(disk.explained(error, path))) from None
        raise InputError(
            f"{path} cannot be written: {error.strerror}. Set run.root or run.dir to a folder that can."
        ) from None


def next_folder(settings: RunSettings, kind: str) -> Path:
    """The directory of a launch: `run.dir`, or the next free `<kind>_<N>` under the run's name."""
    if settings.dir is not None:
        return Path(settings.dir).expanduser().absolute()
    root = default_root() if settings.root is None else Path(settings.root).expanduser()
    parent = root.absolute() / str(settings.name)
    with writing(parent):
        matches = [re.fullmatch(rf"{kind}_(\d+)", name) for name in disk.names(parent)]
    return parent / f"{kind}_{max((int(match[1]) for match in matches if match), default=-1) + 1}"


def claim(settings: RunSettings, kind: str = "run") -> Path:
    """Make the `next_folder`."""
    path = next_folder(settings, kind)
    if settings.dir is not None:
        with writing(path):
            _make_folder(path)
        return path
    with writing(path.parent):
        _make_folder(path.parent)
        number = int(path.name.rpartition("_")[2])
        while True:
            path = path.with_name(f"{kind}_{number}")
            with suppress(FileExistsError):  # another launch has just taken it
                disk.writing(path, path.mkdir)
                _made.add(path)
                return path
            number += 1


def create_run(path: Path, config: dict[str, Any], **details: Any) -> Run | None:
    """Make `path` a run that this process is to start. None if it is a run already.

    `details` are fields of the record.
    """
    run = Run(path)
    with writing(path):
        _make_folder(path)
        forked = "forked_from" in details  # and so has checkpoints already
        if not forked:
            # Before the lock, which a finished run on a read-only disk could not give.
            if run.exists():
                return None
            require_free(path, "run.json")
        with locks.exclusively(path / ".record.lock"):
            if "run.json" in disk.names(path):
                return None
            files.write_atomically(path / "config.yaml", yaml_files.dump(config), durable=False)
            fields = {
                "id": uuid.uuid4().hex,
                "name": config["run"]["name"],
                "created": time.time(),
                "launch_dir": os.getcwd(),
                "command": secrets.redact(shlex.join(sys.orig_argv), config),
                "git_commit": _git_commit(os.getcwd()),
                "mlflow_uri": _default_mlflow_uri(),
                "ticket": status.this_owner(),
            }
            run.write(Record(**{**fields, **details}), durable=False)
    return run


def open_sweep(path: Path, name: str) -> dict[str, str]:
    """Make `path` a sweep unless it is one. Returns what its runs keep as their `sweep`."""
    marker = path / "sweep.json"
    with writing(path):
        _make_folder(path)
        require_free(path, marker.name)
        with locks.exclusively(path / ".record.lock"):
            if not marker.exists():
                content = {"format_version": files.FORMAT_VERSION, "id": uuid.uuid4().hex, "name": name}
                files.write_atomically(marker, files.to_json(content))
    content = json.loads(disk.read_bytes(marker))
    files.check_format(content, marker)
    return {"id": str(content["id"]), "name": f"{content['name']}/{path.name}"}


def fork(source: Run, checkpoint: Checkpoint, path: Path) -> Run:
    """A new run that starts with `source`'s history up to `checkpoint`."""
    if Run(path).path.is_relative_to(source.path):
        raise InputError(f"{path} is inside the run that it would branch from. Name a folder outside it.")
    with writing(path):
        require_free(path, None)
        _made.update(folder for folder in (path, *path.parents) if not folder.exists())
    original = source.read()
    kept = ("name", "launch_dir", "threads", "data_seed", "mlflow_uri", "references", "warnings")
    with files.appearing(path) as folder:
        target = Run(folder)
        disk.make_folder(folder)
        files.keep_private(source.path, folder)
        _copy_history(source, checkpoint, target)
        create_run(
            folder,
            disk.read_yaml(checkpoint.path / "config.yaml"),
            step=checkpoint.step,
            checkpoint_step=checkpoint.step,
            code=original.code and copy_code(original.code, source, target),
            forked_from={"id": original.id, "step": checkpoint.step},
            shrinks=[each for each in original.shrinks if each.step < checkpoint.step],
            **{name: getattr(original, name) for name in kept},
        )
        with target.editing() as record:
            lifecycle.apply(record, "withdraw")
    return Run(path)


def _copy_history(source: Run, checkpoint: Checkpoint, target: Run) -> None:
    scored = [each for each in source.checkpoints.ranked() if each.step < checkpoint.step]
    frozen: dict[str, Path] = {}  # copied once, so that the two runs share no file
    for earlier in (checkpoint, *scored):
        _make_folder(copy := target.checkpoints.path / earlier.path.name)
        files.keep_private(earlier.path, copy)
        for name in {*disk.names(earlier.path), *filter(frozen_origin, earlier.files)}:
            if name in frozen:
                files.link_or_copy(frozen[name], copy / name)
            elif not frozen_origin(name):
                _copy(earlier.path / name, copy / name)
            elif earlier.file(name).exists():
                _copy(earlier.file(name), frozen.setdefault(name, copy / name))
    target.checkpoints.relink()
    if source.journal.exists():
        _copy(source.journal, target.journal, shutil.copyfile)
    for path in filter(Path.exists, (source.events, source.path / history.FILE)):
        _copy(path, target.path / path.name, shutil.copyfile)  # its first attempt cuts it back
    journal.cut(target.journal, checkpoint.journal_bytes, checkpoint.step)


def copy_code(code: dict[str, Any], source: Run, target: Run) -> dict[str, Any]:
    """The code that trained the checkpoints which a fork inherits. `code` is changed to point at the copies."""
    for each in (code, *code.get("earlier", [])):
        folder = source.path / each["path"]
        each["path"] = f"code/{folder.name}"
        if folder.is_dir() and not (target.path / each["path"]).exists():
            shutil.copytree(folder, target.path / each["path"], symlinks=True)
            for inner, _, _ in os.walk(target.path / each["path"]):  # the source may be read-only
                os.chmod(inner, os.stat(inner).st_mode | 0o200)
    return code


def _copy(source: Path, target: Path, copy: Callable[[Path, Path], object] = shutil.copy2) -> None:
    if source.is_dir():  # a hook's own, which it added after the save
        shutil.copytree(source, target)
    else:
        disk.writing(target, lambda: copy(source, target))
    files.keep_private(source, target)


def discard(path: Path) -> None:
    """Undo `create_run`, `open_sweep` or `fork`, each of which found `path` free."""
    for entry in list(path.iterdir()):
        if entry.is_dir() and not entry.is_symlink():
            shutil.rmtree(entry)
        else:
            entry.unlink(missing_ok=True)  # another rank may be recording the same refusal
    for folder in (path, *path.parents):
        if folder in _made:
            with suppress(OSError):  # it holds other runs by now
                folder.rmdir()


def require_free(path: Path, marker: str | None) -> None:
    """Refuse a folder that holds anything, unless `marker` shows that it is already what is wanted."""
    names = set(disk.names(path))
    if marker in names:
        return
    if marker and ".record.lock" in names:  # another launch is half-way, or was killed there
        names = {name for name in names if name != "config.yaml" and not name.startswith(".")}
    if "pipeline.json" in names and ".record.lock" in disk.names(path):
        raise InputError(f"{path} is a pipeline. Name another folder.")
    if marker == "pipeline.json" and names & {"run.json", "sweep.json"}:
        raise InputError(f"{path} is a run or a sweep, not a pipeline. Name another run.dir.")
    if "sweep.json" in names:
        raise InputError(f"{path} is a sweep, not a single run. Add -m, or name another folder.")
    if "run.json" in names and marker:
        raise InputError(f"{path} is a single run, not a sweep. Leave out -m, or name another run.dir.")
    if names:
        raise InputError(
            f"{path} holds other files ({abridge(sorted(names), 3)}). Name a new or empty folder."
        )


def _default_mlflow_uri() -> str:
    uri = os.environ.get("MLFLOW_TRACKING_URI")
    if not uri:
        return f"sqlite:///{Path.cwd() / 'mlflow.db'}"
    return "${oc.env:MLFLOW_TRACKING_URI}" if "@" in uri or secrets.find(uri) else uri


@cache
def _git_commit(folder: str) -> str | None:
    if shutil.which("git") is None:
        return None
    answer = subprocess.run(["git", "rev-parse", "HEAD"], cwd=folder, capture_output=True, text=True)
    return answer.stdout.strip() if answer.returncode == 0 else None
