"""ESTALE and EIO at random, on Python's opens, reads, writes, syncs, listings and renames below one folder.

    with disk_faults.injected(run, seed=0, rate=0.05) as faults: ...       # in this process
    project.start(..., env=disk_faults.environment(run, seed=0, rate=0.05))  # in a command and all its children

As on NFS, a write that fails may have been done in part, and a rename that fails may have been done.
"""

import builtins
import errno
import io
import json
import os
import random
import sys
from collections import Counter
from contextlib import contextmanager
from functools import cache

VARIABLE = "ONWARD_TEST_DISK_FAULTS"
_AUDITED = ("open", "os.listdir", "os.scandir", "os.mkdir", "os.truncate", "os.symlink", "os.rename")
_active = []


class Faults:
    """`counts` has the faults of this process by call. `tally` names a file that gets a line for each."""

    def __init__(self, folder, seed, rate, tally=None):
        self.folder, self.rate, self.tally = os.path.abspath(folder), rate, tally
        self.chance = random.Random(seed)
        self.counts = Counter()

    def covers(self, path):
        whole = os.path.abspath(path) + os.sep if isinstance(path, str | os.PathLike) else ""
        # Frozen code is left out: it is Python that reads it, and Python does not try an import again.
        return whole.startswith(self.folder + os.sep) and "/code/" not in whole.removeprefix(self.folder)

    def strike(self, call, path):
        if self.covers(path) and self.chance.random() < self.rate:
            self.counts[call] += 1
            if self.tally:
                with open(self.tally, "a") as file:
                    file.write(f"{call}\n")
            number = self.chance.choice([errno.ESTALE, errno.EIO])
            raise OSError(number, os.strerror(number))


def _strike(call, path):
    for faults in _active:
        faults.strike(call, path)


class _File(io.FileIO):
    def read(self, *size):
        _strike("read", self.name)
        return super().read(*size)

    def readall(self):
        _strike("read", self.name)
        return super().readall()

    def readinto(self, buffer):
        _strike("read", self.name)
        return super().readinto(buffer)

    def write(self, data):
        try:
            _strike("write", self.name)
        except OSError:
            super().write(data[: len(data) // 2])
            raise
        return super().write(data)


@cache
def _patch():
    """Once, for good: an audit hook cannot be removed."""
    plain_open, plain_fsync, plain_replace = io.open, os.fsync, os.replace

    def audit(event, arguments):
        if _active and event in _AUDITED:
            _strike(event.removeprefix("os."), arguments[1 if event == "os.symlink" else 0])

    def faulty_open(file, mode="r", buffering=-1, encoding=None, errors=None, newline=None, *rest, **more):
        if rest or more or not any(faults.covers(file) for faults in _active):
            return plain_open(file, mode, buffering, encoding, errors, newline, *rest, **more)
        stream = _File(os.fspath(file), mode.replace("t", ""))
        if buffering:
            kind = (
                io.BufferedRandom if "+" in mode else io.BufferedReader if "r" in mode else io.BufferedWriter
            )
            stream = kind(stream)
        return stream if "b" in mode else io.TextIOWrapper(stream, encoding, errors, newline)

    def faulty_fsync(descriptor):
        if _active and os.path.exists(link := f"/proc/self/fd/{descriptor}"):
            _strike("fsync", os.readlink(link))
        plain_fsync(descriptor)

    def faulty_replace(source, target, **more):
        plain_replace(source, target, **more)
        _strike("rename, once done", target)

    sys.addaudithook(audit)
    builtins.open = io.open = faulty_open
    os.fsync, os.replace, os.rename = faulty_fsync, faulty_replace, faulty_replace


@contextmanager
def injected(folder, seed, rate):
    _patch()
    _active.append(faults := Faults(folder, seed, rate))
    try:
        yield faults
    finally:
        _active.remove(faults)


def environment(folder, seed, rate, tally=None):
    """`tally` must lie outside `folder`."""
    site = os.path.join(os.path.dirname(os.path.abspath(__file__)), "faulty_site")
    return {
        VARIABLE: json.dumps([os.path.abspath(folder), seed, rate, tally and os.path.abspath(tally)]),
        "PYTHONPATH": os.pathsep.join(filter(None, [site, os.environ.get("PYTHONPATH")])),
    }


def install():
    """Do as the environment says, if it says anything."""
    if VARIABLE in os.environ:
        folder, seed, rate, tally = json.loads(os.environ[VARIABLE])
        _patch()
        _active.append(Faults(folder, f"{seed} {os.environ.get('RANK')}", rate, tally))
