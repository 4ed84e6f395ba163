"""Each rank's log file."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from onward import capture, terminal
from onward.runs.directory import Run
from onward.settings import trees


class _LogFile(logging.FileHandler):
    """One rank's open log file, in which each line starts with the time."""

    def format(self, record: logging.LogRecord) -> str:
        return f"{time.strftime('%Y-%m-%d %H:%M:%S')} {terminal.line(record)}"


@contextmanager
def logging_to(run: Run, rank: int) -> Iterator[None]:
    """Copy the log and the user's output to this rank's file, free of secrets. Only rank 0 goes on printing the log.

    `file_only` or `screen_only` in a record's `extra` keeps it to one of the two.
    """
    screen = terminal.attach()
    if any(isinstance(handler, _LogFile) for handler in terminal.log.handlers):
        yield
        return
    config = run.config()
    has_secrets = "oc.env" in repr(config)

    def redact(record: logging.LogRecord) -> bool:
        if has_secrets:
            record.msg = trees.redact(record.getMessage(), config)
            record.args = None
        return True

    def shown(record: logging.LogRecord) -> bool:
        wanted = rank == 0 or record.levelno >= logging.ERROR
        return wanted and not hasattr(record, "file_only") and redact(record)

    run.logs.mkdir(exist_ok=True)
    file = _LogFile(run.log_file(rank), encoding="utf-8", errors="backslashreplace")
    file.addFilter(lambda record: not hasattr(record, "screen_only") and redact(record))
    screen.addFilter(shown)
    terminal.log.addHandler(file)

    def keep(line: str) -> None:
        file.handle(logging.makeLogRecord({"msg": line, "levelno": logging.INFO}))

    try:
        with terminal.showing_user_logging(), capture.copying(keep):
            yield
    finally:
        terminal.log.removeHandler(file)
        screen.removeFilter(shown)
        file.close()
