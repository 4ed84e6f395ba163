"""Log lines on the terminal, and errors turned into exit codes."""

import io
import logging
import os
import re
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from onward import capture, signals
from onward.errors import InputError, RunError

log = logging.getLogger("onward")

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_PLAIN = logging.Formatter()  # the message, and any traceback
# Libraries that report their own workings at INFO, such as each request for a pretrained model.
_TALKATIVE = ("alembic", "botocore", "httpx", "httpx2", "matplotlib", "numexpr", "torch")


def printable(text: str) -> str:
    """`text` with control characters spelt out, so that a name cannot steer the terminal."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


def line(record: logging.LogRecord) -> str:
    prefix = {logging.WARNING: "Warning: ", logging.ERROR: "Error: "}.get(record.levelno, "")
    return prefix + printable(_PLAIN.format(record))


class Terminal(logging.Handler):
    """Information goes to standard output, and warnings to standard error. `colour` in `extra` is an ANSI code."""

    def emit(self, record: logging.LogRecord) -> None:
        with capture.uncopied():  # the log file has a handler of its own
            self.write(record)

    def write(self, record: logging.LogRecord) -> None:
        stream = sys.stderr if record.levelno >= logging.WARNING else sys.stdout
        text = line(record)
        try:
            colour = getattr(record, "colour", None)
            if colour and stream.isatty() and "NO_COLOR" not in os.environ:
                text = f"\x1b[{colour}m{text}\x1b[0m"
            encoding = getattr(stream, "encoding", None) or "utf-8"
            stream.write(text.encode(encoding, "backslashreplace").decode(encoding) + "\n")
            stream.flush()
        except OSError:
            # The terminal hung up or the pipe closed. The run must still save, and its log file has the line.
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), stream.fileno())


class _UserTerminal(Terminal):
    """Shows the user's records as if they were printed, and so they reach the log file as prints do."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno < logging.WARNING and record.name.partition(".")[0] in _TALKATIVE:
            return
        try:
            self.write(record)
        except Exception:  # a message that does not fit its arguments must not end the run
            self.handleError(record)


@contextmanager
def showing_user_logging() -> Iterator[None]:
    """Show the records, from INFO on, that no handler takes.

    This adds no handler, so no line is doubled, and a later `logging.basicConfig` still has its effect.
    """
    root = logging.getLogger()
    level = root.level
    last_resort = logging.lastResort
    if isinstance(last_resort, _UserTerminal):
        yield
        return
    unconfigured = not root.handlers and level == logging.WARNING
    if unconfigured:
        root.setLevel(logging.INFO)
    logging.lastResort = _UserTerminal()
    try:
        yield
    finally:
        logging.lastResort = last_resort
        if unconfigured:
            root.setLevel(level)


def attach() -> Terminal:
    """Send the `onward` logger to the terminal, once."""
    for name, logger in list(logging.root.manager.loggerDict.items()):
        if name.partition(".")[0] == "onward" and isinstance(logger, logging.Logger):
            logger.disabled = False  # a user's `dictConfig` disables every logger that it does not name
    for handler in log.handlers:
        if isinstance(handler, Terminal):
            return handler
    handler = Terminal()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    return handler


def exit_code(command: Callable[[], int]) -> int:
    """Run a command. An exception in the user's own code passes through, with its traceback."""
    attach()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a plain locale cannot show every name
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return command()
    except (InputError, RunError) as error:
        if str(error):
            attach()
            log.error(error)
        return 2 if isinstance(error, InputError) else 1
    except signals.Interrupted as interruption:
        log.error("Interrupted, so nothing was written. Start it again.")
        return int(interruption.code or 1)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
