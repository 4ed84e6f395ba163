"""What the user's code has started during an attempt and left running, and how that is ended."""

import faulthandler
import logging
import os
import sys
import threading
from collections.abc import Callable, Container
from contextlib import suppress
from typing import NamedTuple

import psutil

from onward.errors import abridge

log = logging.getLogger(__name__)

# Every program that an attempt starts inherits this variable, and keeps it when its parent ends.
MARK = "ONWARD_STARTED_BY"
# These tidy up after the process that started them, and then end.
_CLEANERS = ("resource_tracker", "multiprocessing.forkserver", "torch_shm_manager")


class ChildProcesses(NamedTuple):
    """How to tell one attempt's processes."""

    rank: int  # its process id
    mark: str
    born: float  # older children of the rank are not the attempt's
    patience: float | None  # the watchdog's seconds
    keep: Callable[[str], None] | None = None  # stores a warning with the run

    def members(self, children: Container[psutil.Process]) -> list[psutil.Process]:
        """The rank's `children`, and orphans. One that has left the process group is meant to see the end."""
        found = []
        for pid in set(psutil.pids()) - {os.getpid()}:
            with suppress(psutil.Error, OSError):
                if os.getpgid(pid) != os.getpgrp():
                    continue
                process = psutil.Process(pid)
                alive = process.create_time() >= self.born and process.status() != psutil.STATUS_ZOMBIE
                if alive and (process in children or process.environ().get(MARK) == self.mark):
                    found.append(process)
        return sorted(found, key=lambda process: process.pid)


# Of the newest attempt in this process.
newest: ChildProcesses | None = None


def end() -> None:
    """For a command that is exiting. A script goes on after `fit()`, and so keeps its processes."""
    if newest is None or newest.rank != os.getpid():
        return
    names = []
    for process in newest.members(psutil.Process().children(recursive=True)):
        with suppress(psutil.Error):
            words = process.cmdline()
            if not any(cleaner in word for word in words for cleaner in _CLEANERS):
                name = process.name()
                process.kill()
                if words != psutil.Process().cmdline():  # a fork of the rank is not worth a word
                    names.append(name)
    if names:
        text = (
            f"Ended what the run had left running: {abridge(names)}. "
            "Wait for such a process, or start it with start_new_session=True."
        )
        log.warning(text)
        if newest.keep:  # one of them may have been copying a result
            newest.keep(text)


def limit_exit(code: int) -> None:
    """Python waits for the user's threads and processes before it exits. Give them the watchdog's time."""
    if newest is None or newest.patience is None or sys.gettrace() is not None:
        return

    def leave(seconds: float) -> None:
        try:
            log.warning(f"The run ended {seconds:g}s ago, and one of these threads keeps it from exiting:")
            faulthandler.dump_traceback(2)
            end()
            sys.stdout.flush()
        finally:
            os._exit(code)

    timer = threading.Timer(newest.patience, leave, [newest.patience])
    timer.daemon = True
    timer.start()
