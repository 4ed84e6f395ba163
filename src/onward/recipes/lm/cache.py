"""Work that is done once and kept on disk: it survives a kill, and many processes may ask for it at once."""

import hashlib
import json
import logging
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from contextvars import ContextVar
from datetime import timedelta
from pathlib import Path
from typing import Any

import filelock
from numpy.typing import NDArray
from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

from onward import InputError
from onward.run import files

log = logging.getLogger(__name__)

State = dict[str, Any]

FORMAT = 2  # raise it when the same sources and settings would give other bytes
COMMIT_SECONDS = 1.0
LINE_SECONDS = 10
ABANDONED_SECONDS = 300.0  # under NFSv3, a lock outlives a node that dies

# Set by the check before a launch, which runs on the login node and never trains on what it gets.
check_only = ContextVar("check_only", default=False)
NOT_PREPARED = range(1)  # what that check gets in place of a dataset
# Set by a job, to hear that the work goes on. It raises to pause the work.
keep_alive: ContextVar[Callable[[], None]] = ContextVar("keep_alive", default=lambda: None)


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps([FORMAT, *parts]).encode()).hexdigest()[:32]


class Bar:
    """Owns a progress bar. Away from a terminal it logs lines instead, ever more rarely."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._began = time.monotonic()
        self._next_line = float(LINE_SECONDS)
        self._first: float | None = None
        self._bar = None
        if sys.stderr.isatty():
            console = Console(stderr=True)
            self._bar = Progress(
                console=console, transient=True, redirect_stdout=False, redirect_stderr=False
            )
            self._task = self._bar.add_task(escape(label), total=1)

    def show(self, fraction: float) -> None:
        if self._first is None:  # not 0, if the work is resumed
            self._first = fraction
        elapsed = time.monotonic() - self._began
        if self._bar is not None:
            self._bar.update(self._task, completed=fraction)
            self._bar.start()
        elif elapsed >= self._next_line:
            self._next_line = elapsed + max(LINE_SECONDS, elapsed / 10)
            gained = fraction - self._first
            left = f", {timedelta(seconds=int(elapsed * (1 - fraction) / gained))} left" if gained > 0 else ""
            log.info(f"{self._label}: {fraction:.0%}{left}")

    def close(self) -> None:
        if self._bar is not None and self._first is not None:
            self._bar.stop()


class Entry:
    """Owns one folder of the cache: files that only grow, and a `state.json` that says how far they are sound.

    The folder's name decides every byte in it, and no file is ever cut. So two writers at once, as where locks
    do not work, only waste time.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def read(self) -> State:
        """The last state that was committed, unless its files have since been deleted or cut."""
        try:
            state: State = json.loads((self.folder / "state.json").read_bytes())
            whole = all((self.folder / name).stat().st_size >= size for name, size in state["sizes"].items())
        except (FileNotFoundError, ValueError):
            whole = False
        return state if whole else {"sizes": {}, "fraction": 0.0, "done": False}

    def complete(self, label: str, fill: Callable[["Writer"], None]) -> State:
        """The final state. Unless another process gets there, `fill` carries the work on from the last commit."""
        try:
            if (state := self.read())["done"]:
                return state
            self.folder.mkdir(parents=True, exist_ok=True)
            with closing(Bar(label)) as bar, self.turn(label, bar), ExitStack() as cleanup:
                if not (state := self.read())["done"]:
                    writer = Writer(self.folder, state, bar, cleanup)
                    fill(writer)
                    state["done"] = True
                    writer.commit()
                return state
        except OSError as error:
            raise InputError(
                f"Cannot keep the token cache in {self.folder.parent}: {error.strerror or error}. "
                "Set data.cache to a folder that can be written and has room."
            ) from error

    @contextmanager
    def turn(self, label: str, bar: Bar) -> Iterator[None]:
        """Wait for the lock, for as long as its holder shows signs of life."""
        lock = filelock.FileLock(self.folder / "lock")
        seen = None
        since = time.monotonic()
        while not self._acquire(lock) and not (state := self.read())["done"]:
            if seen is None:
                log.info(f"{label}: another process is at it, so this one waits.")
            if seen != (seen := self.folder.stat().st_mtime_ns):
                since = time.monotonic()
            elif time.monotonic() - since > ABANDONED_SECONDS:
                log.warning(
                    f"Whoever has locked {self.folder} makes no progress, so this process carries on."
                )
                break
            bar.show(state["fraction"])
            keep_alive.get()()
        try:
            yield
        finally:
            lock.release()

    @staticmethod
    def _acquire(lock: filelock.BaseFileLock) -> bool:
        try:
            lock.acquire(timeout=COMMIT_SECONDS)
        except filelock.Timeout:
            return False
        except (NotImplementedError, OSError) as error:
            log.warning(f"Cannot lock {lock.lock_file} ({error}). Runs that start together may repeat work.")
        return True


class Writer:
    """Owns an entry's open files. Its user notes in `state` where to carry on, and then calls `progressed`."""

    def __init__(self, folder: Path, state: State, bar: Bar, cleanup: ExitStack) -> None:
        self.state = state
        self._folder = folder
        self._bar = bar
        self._cleanup = cleanup
        self._files: dict[str, Any] = {}
        self._committed = time.monotonic()

    def append(self, name: str, array: NDArray[Any]) -> None:
        if name not in self._files:
            descriptor = os.open(self._folder / name, os.O_WRONLY | os.O_CREAT, 0o666)
            self._files[name] = self._cleanup.enter_context(os.fdopen(descriptor, "wb"))
            self._files[name].seek(self.state["sizes"].setdefault(name, 0))
        self.state["sizes"][name] += self._files[name].write(array.tobytes())

    def progressed(self, fraction: Callable[[], float]) -> None:
        if time.monotonic() - self._committed >= COMMIT_SECONDS:
            self.state["fraction"] = fraction()
            self.commit()
            self._bar.show(self.state["fraction"])
            keep_alive.get()()

    def commit(self) -> None:
        for file in self._files.values():
            file.flush()
            os.fsync(file.fileno())
        files.write_atomically(self._folder / "state.json", json.dumps(self.state))
        self._committed = time.monotonic()
