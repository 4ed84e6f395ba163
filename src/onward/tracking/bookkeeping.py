"""The mirror's locks and ledgers. They lie in the run, or in a temporary folder if that cannot be written."""

import errno
import hashlib
import json
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from onward.errors import RunError
from onward.run import files, locks
from onward.run.directory import Run

_UNWRITABLE = (errno.EROFS, errno.EACCES, errno.EPERM, errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:10]


@contextmanager
def if_writable() -> Iterator[None]:
    """Leaves the block at a write to a run that is read-only, someone else's, or on a full disk."""
    try:
        yield
    except OSError as error:
        if error.errno not in _UNWRITABLE:
            raise


class Lock:
    """Owns the lock on a file in a run, or on its stand-in, which keeps out this user on this host."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = locks.Lock(path)

    def acquire(self, *, wait: bool = False) -> bool:
        self._lock = locks.Lock(self._path)
        with if_writable():
            self._path.parent.mkdir(exist_ok=True)
            return self._lock.acquire(wait=wait)
        with suppress(PermissionError):  # not even readable
            if not wait and self._lock.is_held():
                return False
        self._lock = locks.Lock(_stand_in(self._path))
        _make_private_folder()
        return self._lock.acquire(wait=wait)

    def release(self) -> None:
        self._lock.release()

    def __enter__(self) -> None:
        while not self.acquire(wait=True):  # another thread of this process has it
            time.sleep(0.01)

    def __exit__(self, *exception: object) -> None:
        self.release()


def failure_file(run: Run, name: str) -> Path:
    """Holds the cause, from when a mirror gives up until its tracker has caught up. See also `is_owed`."""
    return run.path / f".{name}" / "behind"


def is_owed(run: Run, name: str) -> bool:
    """Whether a queue's mirror has taken the run on, and has neither sent all of it nor given up with a cause."""
    with suppress(OSError):
        return failure_file(run, name).stat().st_size == 0
    return False


def behind(run: Run) -> list[str]:
    """The trackers that have a `failure_file`."""
    found = run.path.glob(str(failure_file(run, "*").relative_to(run.path)))
    return sorted(file.parent.name.removeprefix(".") for file in found)


def read_ledger(path: Path) -> dict[str, str]:
    """Empty if there is none, and everything is then uploaded again."""
    found = {}
    for file in (path, _stand_in(path)):
        with suppress(FileNotFoundError, PermissionError, ValueError):
            if file == path or _is_private(file.parent):
                found[file.stat().st_mtime_ns] = dict(json.loads(file.read_bytes()))
    return found[max(found)] if found else {}


def write_ledger(path: Path, entries: dict[str, str]) -> None:
    with if_writable():
        path.parent.mkdir(exist_ok=True)
        return files.write_atomically(path, json.dumps(entries), durable=False)
    _make_private_folder()
    files.write_atomically(_stand_in(path), json.dumps(entries), durable=False)


def _stand_in(path: Path) -> Path:
    return _private_folder() / digest(os.path.realpath(path))


def _private_folder() -> Path:
    return Path(tempfile.gettempdir(), f"onward-mlflow-{os.getuid()}")


def _is_private(folder: Path) -> bool:
    return folder.lstat().st_uid == os.getuid()


def _make_private_folder() -> None:
    folder = _private_folder()
    folder.mkdir(mode=0o700, exist_ok=True)
    if not _is_private(folder):
        raise RunError(f"{folder} belongs to another user. Set TMPDIR to a folder of your own.")
