"""File operations that leave either the old content or the new, whenever the process dies."""

import errno
import glob
import hashlib
import json
import math
import os
import shutil
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from onward import signals
from onward.errors import InputError
from onward.run import disk, locks

FORMAT_VERSION = 1

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def replace(
    path: Path, write: Callable[[Path], object], *, durable: bool = True, alone: bool = False
) -> None:
    """Have `write` make a file, folder or link under a hidden name, and then rename it to `path`.

    After a passing fault of the disk `write` is called again. With `durable`, it is synced before it is renamed.
    A caller who is `alone`, by a lock, always gets the same hidden name, so killed writers' drafts never pile up.
    """
    draft = path.with_name(f".{path.name[:50]}.{'' if alone else uuid.uuid4().hex[:12]}tmp")

    def write_anew() -> None:
        _discard(draft)
        write(draft)
        if durable:
            _sync_all(draft)

    try:
        disk.writing(path, write_anew)
        disk.rename(draft, path)
    finally:
        _discard(draft)  # it also stays where it was a hard link to `path`


def _discard(draft: Path) -> None:
    with suppress(OSError):  # there is none, or an earlier error is the one to tell
        try:
            draft.unlink()
        except (IsADirectoryError, PermissionError):  # as Linux and macOS say it
            shutil.rmtree(draft)


def write_atomically(path: Path, text: str, *, durable: bool = True) -> None:
    replace(path, lambda draft: draft.write_text(text, encoding="utf-8"), durable=durable)


def holds_result(name: object) -> bool:
    """Whether a model's name is the folder of a run, a sweep, a checkpoint or a logged model."""
    folder = os.path.expanduser(str(name))
    names = set(disk.names(Path(folder))) if os.path.isdir(folder) else set()
    is_ours = names & {"run.json", "sweep.json", "MLmodel"} or {"config.yaml", "manifest.json"} <= names
    return bool(is_ours) and "config.json" not in names


@contextmanager
def appearing(target: Path, source: Path | None = None) -> Iterator[Path]:
    """A hidden path for a file or folder, which becomes `target` once it is whole, and else leaves no trace.

    A folder takes the place of an empty one only. A signal raises `signals.Interrupted`.
    It is no more readable than the `source` that it is made from.
    """
    place = target.resolve() if os.path.isdir(target) else target.absolute()
    if place == Path.cwd() or os.path.ismount(place):
        raise InputError(f"{target} is in use, so nothing can take its place. Name a new folder inside it.")
    prefix = f".{place.name[:50]}."  # the name may be as long as a name can be
    hidden = place.with_name(f"{prefix}{uuid.uuid4().hex[:8]}.partial")
    path = hidden / f"new{target.suffix}"
    ours = True
    try:
        with signals.raising(), ExitStack() as cleanup:
            for left in place.parent.glob(f"{glob.escape(prefix)}????????.partial"):
                with suppress(OSError):  # it is someone else's
                    if not locks.Lock(left / "lock").is_held(without_locks=True):  # its writer was killed
                        shutil.rmtree(left)
            cleanup.callback(shutil.rmtree, hidden, ignore_errors=True)
            disk.writing(target, lambda: hidden.mkdir(parents=True, exist_ok=True))
            if source:
                keep_private(source, hidden)
            closed = 0o077 & ~hidden.stat().st_mode if source else 0
            cleanup.enter_context(locks.Lock(hidden / "lock"))
            ours = False
            yield path
            ours = True
            if closed:
                path.chmod(path.stat().st_mode & ~closed)
            _put_in_place(path, place)
    except Exception as error:
        # Libraries that are written in Rust give the system's error as text.
        if full := [number for number in _NO_ROOM if os.strerror(number) in str(error)]:
            raise InputError(str(disk.explained(OSError(full[0], ""), target))) from None
        if isinstance(error, OSError) and (ours or str(hidden) in str(error)):
            raise InputError(f"{target} cannot be written: {error.strerror}. Name another place.") from None
        raise


def _put_in_place(path: Path, place: Path) -> None:
    _sync_all(path)
    if number := signals.pending():
        raise signals.Interrupted(128 + number)
    if place.exists():  # it may have been closed to others
        path.chmod(place.stat().st_mode & (path.stat().st_mode | ~0o077))
    disk.rename(path, place)


def _sync_all(path: Path) -> None:
    for each in (*path.rglob("*"), path):
        if not each.is_symlink():
            sync(each)


def sync(path: Path) -> None:
    """Put a file's content, or a folder's list of names, on the disk. If this fails, write the content again."""
    descriptor = disk.writing(path, lambda: os.open(path, os.O_RDONLY))
    try:
        os.fsync(descriptor)
    except OSError as error:
        error.filename = path
        raise
    finally:
        os.close(descriptor)


def link_or_copy(source: Path, target: Path) -> None:
    """A second name for a file that never changes, or a copy where the file system has no hard links."""

    def once() -> None:
        try:
            os.link(source, target)
        except OSError:
            target.unlink(missing_ok=True)  # NFS may link and lose its answer
            shutil.copy(source, target)
        sync(target)

    disk.writing(target, once)


def keep_private(source: Path, copy: Path, top: Path | None = None) -> None:
    """Close `copy` to whoever cannot read `source`, by its own mode or that of a folder on the way to it.

    The folders above `top` do not count. By default those are the ones that guard the copy too.
    """
    source = source.resolve()
    guarding = (top or copy).resolve().parents
    own = copy.stat()
    mode = own.st_mode
    for path, bit in [(source, 0o4), *((each, 0o1) for each in source.parents if each not in guarding)]:
        found = path.stat()
        if not found.st_mode & bit:
            same_group = found.st_gid == own.st_gid and found.st_mode & bit << 3
            mode &= ~0o007 if same_group else ~0o077
    if mode != own.st_mode:
        copy.chmod(mode)


def sha256(path: Path, start: int = 0, size: int = sys.maxsize) -> str:
    digest = hashlib.sha256()
    done = 0

    def read_on() -> None:
        nonlocal done
        with path.open("rb") as file:
            file.seek(start + done)
            while chunk := file.read(min(size - done, 1 << 22)):
                digest.update(chunk)
                done += len(chunk)

    disk.reading(path, read_on)
    return digest.hexdigest()


def strict(value: Any) -> Any:
    """`value` with each non-finite float spelt as a string, which strict JSON needs and `float()` reads."""
    if isinstance(value, dict):
        return {key: strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict(item) for item in value]
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value


def to_json(value: Any) -> str:
    return json.dumps(strict(value), indent=1, allow_nan=False) + "\n"


def check_format(content: dict[str, Any], path: Path, newest: int = FORMAT_VERSION) -> None:
    version = content["format_version"]
    if version > newest:
        raise InputError(
            f"{path} has format version {version}, newer than this Onward's {newest}. "
            "Upgrade Onward to open it."
        )
