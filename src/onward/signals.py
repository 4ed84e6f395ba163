"""The signals that pause a run. The handler only sets a flag, which the loop reads between updates."""

import atexit
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

PAUSING = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP)

# Wrappers such as `timeout` signal both the child and its group: that is one Ctrl-C, not two.
_DUPLICATE_SECONDS = 0.02

_pending = 0
_interrupted_at: float | None = None
_depth = 0


def pending() -> int:
    """The first pausing signal that arrived, or 0."""
    return _pending


def request(number: int) -> None:
    """Act as if the signal had arrived."""
    global _pending
    _pending = _pending or number


def _handle(number: int, frame: FrameType | None) -> None:
    global _interrupted_at
    if number == signal.SIGINT:
        if _interrupted_at is None:
            _interrupted_at = time.monotonic()
        elif time.monotonic() - _interrupted_at > _DUPLICATE_SECONDS:
            os._exit(128 + number)
    request(number)


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return False
    return True


def _install() -> dict[signal.Signals, Any]:
    """Returns the handlers that were there."""
    if threading.current_thread() is not threading.main_thread():
        return {}
    # Under nohup the run is meant to outlive its terminal. Without a terminal, a HUP is sent on purpose.
    nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN and _has_terminal()
    previous = {n: signal.signal(n, _handle) for n in PAUSING if not (nohup and n == signal.SIGHUP)}
    # A launcher may start us with these blocked, so that none is lost before this point.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, PAUSING)
    return previous


@contextmanager
def caught() -> Iterator[None]:
    """Turn the pausing signals into the flag. Nested uses share it; the outermost clears it."""
    global _pending, _interrupted_at, _depth
    previous = _install()
    _depth += 1
    try:
        yield
    finally:
        _depth -= 1
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if not _depth:
            _pending = 0
            _interrupted_at = None


class Interrupted(SystemExit):
    """A signal has ended work that cannot be carried on. The code is 128 plus its number."""


@contextmanager
def raising() -> Iterator[None]:
    """A pausing signal that would kill the process raises `Interrupted` instead, so that it can tidy up."""

    def interrupt(number: int, frame: FrameType | None) -> None:
        raise Interrupted(128 + number)

    in_main = threading.current_thread() is threading.main_thread()
    fatal = [number for number in PAUSING if in_main and signal.getsignal(number) is signal.SIG_DFL]
    try:
        for number in fatal:
            signal.signal(number, interrupt)
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)


@contextmanager
def blocked() -> Iterator[None]:
    """Processes started inside inherit the mask, so a signal to the whole group cannot kill them."""
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, PAUSING)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def catch_until_exit() -> None:
    """For a process that trains. Call it before importing torch, which takes seconds."""
    global _depth
    _install()
    _depth += 1
    # Python puts the default handlers back as it shuts down, and a late signal would replace the exit code.
    atexit.register(lambda: [signal.signal(number, signal.SIG_IGN) for number in PAUSING])
