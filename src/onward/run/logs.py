"""Each rank's log file, and the warnings that are kept with the run."""

import io
import logging
import re
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from onward import capture, terminal
from onward.config import secrets
from onward.errors import InputError
from onward.run import disk
from onward.run.directory import Run

log = logging.getLogger(__name__)

_MOST_KEPT = 50
_MOST_KEPT_ALIKE = 5  # that differ only in their numbers
_LONGEST_KEPT = 1000


class _LogFile(logging.Handler):
    """One rank's open log file, in which each line starts with the time. No run ends for the sake of its log."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path
        self._file = disk.writing(path, self._open)
        self._failing = False

    def _open(self) -> io.FileIO:
        self._path.parent.mkdir(exist_ok=True)
        return self._path.open("ab", buffering=0)

    def emit(self, record: logging.LogRecord) -> None:
        try:
            data = (self.format(record) + "\n").encode(errors="backslashreplace")
        except Exception:  # a message that does not fit its arguments
            self.handleError(record)
            return

        def write() -> None:
            nonlocal data
            if self._file.closed:
                self._file = self._open()
            try:
                while data:
                    data = data[self._file.write(data) :]
            except OSError:
                self._file.close()
                raise

        try:
            # Waiting for the disk once is enough: there may be a line for each update.
            if self._failing:
                write()
            else:
                disk.writing(self._path, write)
            self._failing = False
        except OSError as error:
            if not self._failing:
                self._failing = True
                log.warning(f"{self._path} is missing lines: {error.strerror}.", extra={"screen_only": True})

    def close(self) -> None:
        with suppress(OSError):
            self._file.close()
        super().close()

    def format(self, record: logging.LogRecord) -> str:
        return f"{time.strftime('%Y-%m-%d %H:%M:%S')} {terminal.line(record)}"


class _Keeper(logging.Handler):
    """Stores each warning that has `kept` in its `extra` in the run's record, once."""

    def __init__(self, run: Run) -> None:
        super().__init__()
        self._run = run
        self._seen: dict[str, set[str]] = defaultdict(set)  # by shape
        self.addFilter(lambda record: getattr(record, "kept", False))

    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage()
        seen = self._seen[_shape(text)]
        if text in seen or len(seen) >= _MOST_KEPT_ALIKE or len(self._seen) > _MOST_KEPT:
            return
        seen.add(text)
        keep(self._run, text)


def keep(run: Run, warning: str) -> None:
    """Store a warning with the run, if it is new and there is room. No run ends for the sake of that."""
    try:
        text = secrets.redact(warning, run.config())[:_LONGEST_KEPT]
        with run.editing() as record:
            alike = [each for each in record.warnings if _shape(each) == _shape(text)]
            if text not in alike and len(alike) < _MOST_KEPT_ALIKE and len(record.warnings) < _MOST_KEPT:
                record.warnings.append(text)
    except (OSError, InputError) as error:
        log.warning(f"That warning could not be kept with the run: {error}")


def _shape(text: str) -> str:
    return re.sub(r"\d[\d.,]*", "0", text)[:200]


@contextmanager
def keeping(run: Run) -> Iterator[None]:
    """Inside, a warning with `extra={"kept": True}` is stored with `run`, unless that has its result already."""
    keeper = _Keeper(run)
    if run.read().status != "finished":
        terminal.log.addHandler(keeper)
    try:
        yield
    finally:
        terminal.log.removeHandler(keeper)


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
    has_secrets = "oc.env" in repr(config) or secrets.in_config(config)
    without_secrets = secrets.redactor(config)

    def redact(record: logging.LogRecord) -> bool:
        if has_secrets:
            record.msg = without_secrets(record.getMessage())
            record.args = None
        return True

    def shown(record: logging.LogRecord) -> bool:
        wanted = rank == 0 or record.levelno >= logging.ERROR
        return wanted and not hasattr(record, "file_only") and redact(record)

    file = _LogFile(run.log_file(rank))
    file.addFilter(lambda record: not hasattr(record, "screen_only") and redact(record))
    screen.addFilter(shown)
    terminal.log.addHandler(file)

    def copy(line: str) -> None:
        file.handle(logging.makeLogRecord({"msg": line, "levelno": logging.INFO}))

    try:
        with keeping(run), terminal.showing_user_logging(), capture.copying(copy):
            yield
    finally:
        terminal.log.removeHandler(file)
        screen.removeFilter(shown)
        file.close()
