"""The live mirror's entry point: `python -m onward.tracking RUN TRAINER_PID WORKING_DIRECTORY`."""

import logging
import os
import sys
import time

from onward import terminal
from onward.run.directory import Run
from onward.tracking.live import LiveMirror


class _LogFormatter(logging.Formatter):
    """Owns the form of a line in `mirror.log`, which `runs.mirror` reads back."""

    def format(self, record: logging.LogRecord) -> str:
        return f"{time.strftime('%Y-%m-%dT%H:%M:%S')} {terminal.line(record)}"


def main() -> None:
    path, trainer, folder = sys.argv[1:]
    # Out of the trainer's group: a KILL to that group is to be recorded, and a Ctrl-Z must not stop
    # this process while it holds the lock of a store that other runs share.
    os.setpgid(0, 0)
    os.chdir(folder)
    handler = logging.StreamHandler()
    handler.setFormatter(_LogFormatter())
    terminal.log.addHandler(handler)
    terminal.log.setLevel(logging.INFO)
    terminal.log.propagate = False
    # At once: the trainer is waiting, and Python takes most of a second to unload mlflow.
    os._exit(0 if LiveMirror(Run(path), int(trainer)).follow() else 1)


if __name__ == "__main__":
    main()
