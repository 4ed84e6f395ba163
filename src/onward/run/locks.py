"""File locks that die with their process.

These are Linux's open file description locks, which NFS carries and which can be tested without being taken.
A plain record lock would be lost when a hook copies the file. A fork inherits these, so it closes them at once:
a loader worker must not keep the lock of a run that has died. Other systems have `flock`, which is much the same.

Under NFSv3 a lock outlives a node that dies. So a holder notes in the file which start of which SLURM job it
belongs to, and a later start of that job puts a new file in its place: SLURM has ended the earlier one.
"""

import errno
import fcntl
import logging
import os
import struct
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from onward.run import disk

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.01
# Long enough for a new holder to replace the note of one that was killed.
_CONFIRM_SECONDS = 1.0

_FLOCK = struct.Struct("hhqqi4x")  # type, whence, start, length, pid
_OFD_GETLK, _OFD_SETLK = 36, 37  # a Python that was built against an old C library lacks their names
_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)

_held: dict[str, "Lock"] = {}
_threads = threading.RLock()
_opening = threading.RLock()  # so that no fork gets a descriptor which `_held` does not list yet


class Lock:
    """The lock on one file, and its descriptor while this object holds it.

    `last_job` gives the SLURM job to suspect of a holder that left no note.
    """

    def __init__(self, path: Path, last_job: Callable[[], str | None] | None = None) -> None:
        self._path = path
        self._last_job = last_job
        self._key = os.path.realpath(path)
        self._descriptor: int | None = None

    def acquire(self, *, wait: bool = False) -> bool:
        if self._key in _held:
            return False
        since = time.monotonic()
        # Polled, since a call that blocks would wait for ever on a dead node's file.
        while not disk.writing(self._path, self._take):
            if not self._is_abandoned():
                if not wait:
                    return False
                since = time.monotonic()
            elif time.monotonic() - since > _CONFIRM_SECONDS:
                log.warning(f"{self._path} is still locked by an earlier start of this job. Taking it over.")
                disk.writing(self._path, lambda: self._path.unlink(missing_ok=True))
                since = time.monotonic()
            time.sleep(_POLL_SECONDS)
        return True

    def _take(self) -> bool:
        with _opening:
            descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
            try:
                if not _in_use(descriptor, fcntl.F_WRLCK):
                    self._descriptor = descriptor
                    _held[self._key] = self
            finally:
                if self._descriptor != descriptor:
                    os.close(descriptor)
        if self._descriptor is None:
            return False
        job, restarts = _own_start()
        with suppress(OSError):  # on a full disk the lock must still work, to record why the run ends
            os.ftruncate(descriptor, os.write(descriptor, f"{job} {restarts}".encode()))
            if job:
                os.fsync(descriptor)
        return True

    def _is_abandoned(self) -> bool:
        """Whether the holder, which is another process, belongs to an earlier start of this SLURM job."""
        job, restarts = _own_start()
        if not job or not restarts:
            return False
        try:
            note = disk.read_bytes(self._path).decode(errors="replace")
        except FileNotFoundError:
            return False
        if not note:
            return self._last_job is not None and self._last_job() == job
        holder, _, start = note.partition(" ")
        return holder == job and start.isdecimal() and int(start) < restarts

    def release(self) -> None:
        if self._descriptor is not None:
            with suppress(OSError):  # a note means nothing without the lock
                os.ftruncate(self._descriptor, 0)
            with suppress(OSError):  # a child that is about to `exec` still shares the descriptor
                _in_use(self._descriptor, fcntl.F_UNLCK)
            self._close()

    def _close(self) -> None:
        assert self._descriptor is not None
        with _opening:
            with suppress(OSError):  # NFS reports here that the note was not written, and closes all the same
                os.close(self._descriptor)
            self._descriptor = None
            _held.pop(self._key, None)

    def __enter__(self) -> None:
        self.acquire(wait=True)

    def __exit__(self, *exception: object) -> None:
        self.release()

    def is_held(self, *, without_locks: bool = False) -> bool:
        """Whether any process holds it, this one included. One that this job may take over is not held.

        `without_locks` is the answer on a file system that has none.
        """
        if self._key in _held:
            return True
        return disk.reading(self._path, lambda: self._test(without_locks)) and not self._is_abandoned()

    def _test(self, without_locks: bool) -> bool:
        try:
            descriptor = os.open(self._path, os.O_RDONLY)
        except FileNotFoundError:
            return False
        try:
            found = _in_use(descriptor, None)
        finally:
            os.close(descriptor)
        return without_locks if found is None else found


def _start_child() -> None:
    global _threads
    _threads = threading.RLock()  # its holder may be a thread that the fork does not have
    for lock in list(_held.values()):
        lock._close()
    _opening.release()


os.register_at_fork(before=_opening.acquire, after_in_parent=_opening.release, after_in_child=_start_child)


@contextmanager
def exclusively(path: Path, last_job: Callable[[], str | None] | None = None) -> Iterator[None]:
    """A short critical section, over threads and processes."""
    with _threads, Lock(path, last_job):
        yield


def _own_start() -> tuple[str, int]:
    """This process's SLURM job, as scancel takes it, and how often that has been restarted."""
    array = [os.environ.get(f"SLURM_ARRAY_{part}_ID") for part in ("JOB", "TASK")]
    job = "_".join(filter(None, array)) if all(array) else os.environ.get("SLURM_JOB_ID", "")
    return job, int(os.environ.get("SLURM_RESTART_COUNT") or 0)


def _in_use(descriptor: int, kind: int | None) -> bool | None:
    """Whether another's lock is in the way of setting this `kind`, or of any. None if the file system has none."""
    try:
        if sys.platform != "linux":
            operations = {None: fcntl.LOCK_SH, fcntl.F_WRLCK: fcntl.LOCK_EX, fcntl.F_UNLCK: fcntl.LOCK_UN}
            fcntl.flock(descriptor, operations[kind] | fcntl.LOCK_NB)
            return False
        request = _FLOCK.pack(fcntl.F_WRLCK if kind is None else kind, os.SEEK_SET, 0, 0, 0)
        answer = fcntl.fcntl(descriptor, _OFD_GETLK if kind is None else _OFD_SETLK, request)
        return kind is None and _FLOCK.unpack(answer)[0] != fcntl.F_UNLCK
    except (BlockingIOError, PermissionError):
        return True
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
    _warn_of_no_locks()
    return None


@cache
def _warn_of_no_locks() -> None:
    log.warning("This file system has no locks, so only its heartbeat shows that a run is running.")
