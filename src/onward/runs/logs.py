"""Each rank's log file."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from onward import terminal
from onward.runs.directory import Run
from onward.settings import trees


class _LogFile(logging.Handler):
    def __init__(self, run: Run, rank: int) -> None:
        super().__init__()
        run.logs.mkdir(exist_ok=True)
        self._file = run.log_file(rank).open("a", encoding="utf-8", errors="backslashreplace", buffering=1)

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self._file.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {terminal.line(record)}\n")
        except OSError:  # a full disk must not hide the error that is being logged
            self.handleError(record)

    def close(self) -> None:
        super().close()
        self._file.close()


@contextmanager
def logging_to(run: Run, rank: int) -> Iterator[None]:
    """Copy the log to this rank's file, free of secrets. Only rank 0 goes on printing it.

    `file_only` or `screen_only` in a record's `extra` keeps it to one of the two.
    """
    screen = terminal.attach()
    if any(isinstance(handler, _LogFile) for handler in terminal.log.handlers):
        yield
        return
    config = run.config()
    secretive = "oc.env" in repr(config)

    def redact(record: logging.LogRecord) -> bool:
        if secretive:
            record.msg, record.args = trees.redact(record.getMessage(), config), None
        return True

    def shown(record: logging.LogRecord) -> bool:
        wanted = rank == 0 or record.levelno >= logging.ERROR
        return wanted and not hasattr(record, "file_only") and redact(record)

    file = _LogFile(run, rank)
    file.addFilter(lambda record: not hasattr(record, "screen_only") and redact(record))
    screen.addFilter(shown)
    terminal.log.addHandler(file)
    try:
        yield
    finally:
        terminal.log.removeHandler(file)
        screen.removeFilter(shown)
        file.close()
