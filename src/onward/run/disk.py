"""Work on a disk that may falter or fill: a passing fault is retried, and a lasting one is told in a line."""

import errno
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from onward.config import yaml_files
from onward.errors import RunError
from onward.retrying import retry

T = TypeVar("T")

# What a network file system says while its server is away, or when another host has replaced an open file.
PASSING = (errno.ESTALE, errno.EIO)
# Five seconds in all, since a save that a signal began must end within SLURM's KillWait.
_PAUSES = (0.0, 0.001, 0.004, 0.015, 0.06, 0.2, 0.7, 1.5, 2.5)

_CURES = {
    errno.ENOSPC: "Free some space on that disk",
    errno.EDQUOT: "Delete some of your files there, or have your quota raised",
    errno.EFBIG: "Raise the limit on the size of a file (`ulimit -f`)",
    errno.EROFS: "Mount it for writing, or copy the run to a disk that can be written",
    errno.EACCES: "Mend the permissions",
    errno.EPERM: "Mend the permissions",
    **dict.fromkeys(PASSING, "Wait until the file system works"),
}


class DiskError(RunError, OSError):
    """The system's error, with its number, and a message that names the path and the cure."""

    def __init__(self, number: int, message: str) -> None:
        super().__init__(number, message)
        self.errno = number
        self.strerror = os.strerror(number)

    def __str__(self) -> str:
        return str(self.args[1])

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return DiskError, self.args


def reading(path: Path, work: Callable[[], T]) -> T:
    """The result of `work`, which reads `path` and can be repeated. A missing file is the caller's business."""
    return _patiently(path, work, "read")


def writing(path: Path, work: Callable[[], T]) -> T:
    """The result of `work`, which writes `path` and can be repeated.

    It must write again all that it syncs: after a failed `fsync`, a second one reports success for lost data.
    """
    return _patiently(path, work, "written")


def _patiently(path: Path, work: Callable[[], T], verb: str) -> T:
    try:
        return retry(work, _may_pass, _PAUSES)
    except OSError as error:
        if (told := explained(error, path, verb)) is error:
            raise
        raise told from error


def _may_pass(error: Exception) -> bool:
    """A `DiskError` comes from work within this work, which has had its tries."""
    return isinstance(error, OSError) and error.errno in PASSING and not isinstance(error, DiskError)


def explained(error: OSError, path: Path, verb: str = "written") -> OSError:
    """`error` as a `DiskError`, if it is one that a person can cure."""
    if isinstance(error, DiskError):
        return error
    gone = [folder for folder in path.parents if not os.path.exists(folder)]
    if error.errno == errno.ENOENT and gone and verb == "written":
        message = f"The folder {gone[-1]} has been deleted or moved. Resume a copy, or start the run again."
        return DiskError(errno.ENOENT, message)
    if error.errno is None or error.errno not in _CURES:
        return error
    cause = os.strerror(error.errno)
    return DiskError(error.errno, f"{path} cannot be {verb}: {cause}. {_CURES[error.errno]}, then try again.")


def obstacle(folder: Path) -> str | None:
    """Why a run may have ended without being able to say so, as far as its disk shows now."""
    state = reading(folder, lambda: os.statvfs(folder))
    if state.f_flag & os.ST_RDONLY:
        return f"Its disk is read-only. {_CURES[errno.EROFS]}, then resume."
    if (state.f_blocks and not state.f_bavail) or (state.f_files and not state.f_favail):
        return f"Its disk is full. {_CURES[errno.ENOSPC]}, then resume."
    return None


def read_bytes(path: Path) -> bytes:
    return reading(path, path.read_bytes)


def read_yaml(path: Path) -> dict[str, Any]:
    return reading(path, lambda: yaml_files.load(path))


def make_folder(path: Path) -> None:
    """Its parent must exist, so that a run which has been deleted is not made again."""
    writing(path, lambda: path.mkdir(exist_ok=True))


def names(folder: Path) -> list[str]:
    """What `folder` holds, or nothing if there is no such folder."""
    try:
        return reading(folder, lambda: os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []


def rename(source: Path, target: Path) -> None:
    """A server may rename, and lose its answer. So a second try first looks whether the first one worked."""
    tried = False

    def once() -> None:
        nonlocal tried
        if not tried or source.name in os.listdir(source.parent):
            tried = True
            source.rename(target)
        else:
            target.lstat()

    writing(target, once)
