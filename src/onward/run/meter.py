"""Writes down which devices are held for a run, a packed sweep or a program, and from when to when."""

import json
import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from onward import signals
from onward.run import disk, files, status

log = logging.getLogger(__name__)

FOLDER = ".bill"
# A kill loses the time since the last note: this part of the whole, within these bounds in seconds.
_LOST = 0.02
_SHORTEST = 0.5
_LONGEST = 60


@dataclass
class Holding:
    """One stretch of time on one set of devices."""

    place: str  # the machine, or the start of a SLURM job, in which the GPUs have their names
    gpus: list[str]
    cpus: int
    cpus_in_place: int
    start: float
    end: float = 0.0  # renewed while it lasts


def place() -> str:
    job = status.own_slurm_job()
    return f"{job}.{os.environ.get('SLURM_RESTART_COUNT', 0)}" if job else socket.gethostname()


class Meter:
    """Owns one holding's file. A disk that fails or hangs costs the bill its accuracy, and the run nothing."""

    def __init__(self, directory: Path, holding: Holding, clock: Callable[[], float] = time.time) -> None:
        self._path = directory / FOLDER / uuid.uuid4().hex[:12]  # no suffix, for a stage whose *.json is read
        self._holding = holding
        self._clock = clock
        self._has_ended = threading.Event()
        self._has_warned = False

    @contextmanager
    def running(self) -> Iterator["Meter"]:
        thread = threading.Thread(target=self._keep_noting, name="onward-meter", daemon=True)
        with signals.blocked():
            thread.start()
        try:
            yield self
        finally:
            self._has_ended.set()
            thread.join(status.HEARTBEAT_SECONDS)

    def discard(self) -> None:
        with suppress(OSError):  # as when it could not be written, which has been said
            self._path.unlink()

    def _keep_noting(self) -> None:
        self._note()
        while not self._has_ended.wait(
            min(max(_LOST * (time.time() - self._holding.start), _SHORTEST), _LONGEST)
        ):
            self._note()
        self._note()

    def _note(self) -> None:
        self._holding.end = max(self._clock(), self._holding.start)
        try:
            disk.make_folder(self._path.parent)
            files.write_atomically(self._path, json.dumps(asdict(self._holding)), durable=False)
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                log.info(f"The bill may lack some time: {error}")


def read(directory: Path) -> list[Holding]:
    """The earliest first."""
    found = []
    for name in disk.names(directory / FOLDER):
        path = directory / FOLDER / name
        try:
            if not name.startswith("."):
                found.append(Holding(**json.loads(disk.read_bytes(path))))
        except (FileNotFoundError, ValueError, TypeError):
            log.warning(f"{path} is damaged, so the bill may lack some time.")
    return sorted(found, key=lambda each: each.start)
