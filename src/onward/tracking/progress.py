"""What counts as the mirror's progress, which is what a command waits for before it exits."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager


class Progress:
    """Owns the time when the mirror last got something done."""

    def __init__(self) -> None:
        self._last = -math.inf  # having started is no progress
        self._working = False
        self.retrying = False

    def made(self) -> None:
        """Something has been stored for good."""
        self._last = time.monotonic()

    def prepared(self) -> None:
        """A step towards that. It counts only the first time round, since every retry repeats it."""
        if not self.retrying:
            self.made()

    @contextmanager
    def working(self) -> Iterator[None]:
        """For local work that is sure to end, however long a loaded machine takes over it."""
        self._working = True
        try:
            yield
            self.made()
        finally:
            self._working = False

    def idle_seconds(self) -> float:
        return 0.0 if self._working else time.monotonic() - self._last
