"""Randomness by position: every use of the global generators is seeded afresh, so none is ever saved."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

import numpy as np
import torch

# Odd, so that neighbouring positions differ in the low 32 bits, which are all that some generators use.
_STRIDE = 0x9E3779B97F4A7C15


@lru_cache(maxsize=256)
def _key(*stream: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(stream).encode(), digest_size=8).digest(), "little")


def derive(*stream: object, position: int = 0) -> int:
    """The seed of a position in a stream. A stream is named by the run's seed and any plain values."""
    return (_key(*stream) + position * _STRIDE) % (1 << 63)


def apply(seed: int) -> None:
    """Seed Python, NumPy and torch on the CPU."""
    random.seed(seed)
    # torch takes the low 32 bits. It has NumPy's algorithm, so with those the two would draw the same numbers.
    np.random.seed((seed >> 31) & 0xFFFFFFFF)
    torch.default_generator.manual_seed(seed)


@contextmanager
def preserved(device: torch.device) -> Iterator[None]:
    """Leave the global generators, and that of `device`, as they were found."""
    python = random.getstate()
    numpy = np.random.get_state(legacy=False)
    try:
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
