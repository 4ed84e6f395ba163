"""Copies the lines that the user's code writes to standard output and error.

The streams themselves stay in place, so that a logging handler or a progress bar that holds one is heard too.
"""

import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_LONGEST_LINE = 1 << 16

_thread = threading.local()
_sinks: list[Callable[[str], None]] = []


def without_escapes(line: str) -> str:
    """`line` without colours and cursor movements."""
    return _ESCAPE.sub("", line)


@contextmanager
def uncopied() -> Iterator[bool]:
    """Inside, what this thread writes is not copied. Gives whether that was so already."""
    before = getattr(_thread, "uncopied", False)
    _thread.uncopied = True
    try:
        yield before
    finally:
        _thread.uncopied = before


@contextmanager
def copying(sink: Callable[[str], None]) -> Iterator[None]:
    _sinks.append(sink)
    try:
        with tapping():
            yield
    finally:
        _sinks.pop()


@contextmanager
def tapping() -> Iterator[None]:
    """Copy from the current streams. Call it again after putting others in their place."""
    with ExitStack() as stack:
        for stream in (sys.stdout, sys.stderr) if _sinks else ():
            if hasattr(stream, "__dict__") and not isinstance(getattr(stream.write, "__self__", None), _Tap):
                stack.callback(_Tap(stream, _sinks[-1]).close)
        yield


class _Tap:
    """Owns one stream's `write` and `flush`, and the line that it has begun."""

    def __init__(self, stream: Any, sink: Callable[[str], None]) -> None:
        self._stream = stream
        self._sink = sink
        self._write = stream.write
        self._flush = stream.flush
        self._replaced = {name: vars(stream).get(name) for name in ("write", "flush")}
        self._begun = ""
        vars(stream).update(write=self.write, flush=self.flush)

    def write(self, text: str) -> Any:
        with uncopied() as nested:
            if not nested and isinstance(text, str):
                *lines, rest = (self._begun + text).split("\n")
                # A progress bar redraws its line after a carriage return.
                self._begun = rest[max(0, rest.rfind("\r", 0, -1)) :]
                if len(self._begun) > _LONGEST_LINE:
                    lines.append(self._begun)
                    self._begun = ""
                for line in lines:
                    self._copy(line)
            return self._write(text)

    def flush(self) -> None:
        with uncopied():  # a stream may pass what it holds on to another
            self._flush()

    def _copy(self, line: str) -> None:
        if (shown := without_escapes(line).rstrip("\r").rpartition("\r")[2]).strip():
            self._sink(shown)

    def close(self) -> None:
        self._copy(self._begun)
        for name, earlier in self._replaced.items():
            vars(self._stream).pop(name, None)
            if earlier is not None:
                vars(self._stream)[name] = earlier
