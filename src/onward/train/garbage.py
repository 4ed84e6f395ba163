"""Python's full garbage collections, at the same update on every rank."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from onward.config.spans import parse_span

# One takes a tenth of a second or more, and all ranks wait for any that makes one.
EVERY = parse_span("60s", "garbage")
_NEVER = 1 << 30


@contextmanager
def collected_by_hand() -> Iterator[None]:
    """Young objects are still collected by Python, which takes microseconds."""
    thresholds = gc.get_threshold()
    gc.set_threshold(*thresholds[:2], _NEVER)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
