"""File locks that die with their process.

These are POSIX record locks: unlike `flock`, a forked loader worker does not inherit them, and they can be
tested without being taken. A process loses one when it closes any descriptor of the file, so it
remembers what it holds and never opens those files again.
"""

import errno
import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

log = logging.getLogger(__name__)

_held: set[tuple[int, str]] = set()
_threads = threading.RLock()


class Lock:
    """The lock on one file, and its descriptor while this object holds it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._key = os.getpid(), os.path.realpath(path)
        self._descriptor: int | None = None

    def acquire(self, *, wait: bool = False) -> bool:
        if self._key in _held:
            return False
        descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
        if not _lockf(descriptor, os.F_LOCK if wait else os.F_TLOCK):
            os.close(descriptor)
            return False
        self._descriptor = descriptor
        _held.add(self._key)
        return True

    def release(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None
            _held.discard(self._key)

    def __enter__(self) -> None:
        self.acquire(wait=True)

    def __exit__(self, *exception: object) -> None:
        self.release()

    def is_held(self) -> bool:
        """Whether any process holds it, this one included."""
        if self._key in _held:
            return True
        try:
            descriptor = os.open(self._path, os.O_RDONLY)
        except FileNotFoundError:
            return False
        try:
            return not _lockf(descriptor, os.F_TEST)
        finally:
            os.close(descriptor)


@contextmanager
def exclusively(path: Path) -> Iterator[None]:
    """A short critical section, over threads and processes."""
    with _threads, Lock(path):
        yield


def _lockf(descriptor: int, command: int) -> bool:
    try:
        os.lockf(descriptor, command, 0)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            return False
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        _warn_of_no_locks()
    return True


@cache
def _warn_of_no_locks() -> None:
    log.warning(
        "This file system has no locks, so a run may show as lost while it runs. Do not resume it twice."
    )
