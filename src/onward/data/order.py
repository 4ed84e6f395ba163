"""The order of an epoch's samples: a function of the seed and the epoch, so that resuming is a seek."""

import copy
import hashlib
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from onward.backend import seeds
from onward.errors import InputError
from onward.parallel.ranks import Ranks

Indices = npt.NDArray[np.int64]
_Words = npt.NDArray[np.uint64]

_BLOCK = 1 << 14
_ROUNDS = 6


def _mix(words: _Words, key: int) -> _Words:
    """A 64-bit hash (the finaliser of SplitMix64). NumPy's own shuffles may change between its releases."""
    words = words + np.uint64(key)
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))


def permute(size: int, key: int, start: int, stop: int) -> Indices:
    """Places `start` to `stop` of a random permutation of `range(size)`, in memory that ignores `size`."""
    if size <= _BLOCK:  # a Feistel network mixes small ranges poorly
        return np.argsort(_mix(np.arange(size, dtype=np.uint64), key), kind="stable")[start:stop]
    half = np.uint64(((size - 1).bit_length() + 1) // 2)
    mask = np.uint64((1 << int(half)) - 1)
    values = np.arange(start, stop, dtype=np.uint64)
    outside = np.arange(len(values))
    while len(outside):  # the network permutes a power of four: repeat it on whatever lands beyond `size`
        left = values[outside] >> half
        right = values[outside] & mask
        for turn in range(_ROUNDS):
            left, right = right, left ^ (_mix(right, seeds.derive(key, position=turn)) & mask)
        values[outside] = (left << half) | right
        outside = outside[values[outside] >= size]
    return values.astype(np.int64)


class Order:
    """Slices of each epoch's indices: shuffled, as the user's function arranges them, or as they stand."""

    def __init__(
        self,
        size: int,
        seed: int,
        *,
        shuffle: bool = True,
        arrange: Callable[[int, torch.Generator], Any] | None = None,
    ) -> None:
        self._size = size
        self._seed = seed
        self._shuffle = shuffle
        self._arrange = arrange
        # The indices that are known: those of `_epoch`, from place `_start` on.
        self._epoch = 0
        self._start = 0
        self._known = np.empty(0, np.int64) if arrange is None else self._arranged(arrange, 0)
        self.length = size if arrange is None else len(self._known)

    def slice(self, epoch: int, start: int, stop: int) -> Indices:
        if epoch != self._epoch or not self._start <= start <= stop <= self._start + len(self._known):
            if self._arrange is not None:
                self._known = self._arranged(self._arrange, epoch)
                if len(self._known) != self.length:
                    raise InputError(
                        f"order() gave {len(self._known)} indices for epoch {epoch}, and {self.length} before. "
                        "Return the same number every epoch."
                    )
            else:
                self._start = start
                end = min(self._size, max(stop, start + _BLOCK))
                key = seeds.derive(self._seed, "order", epoch)
                self._known = permute(self._size, key, start, end) if self._shuffle else np.arange(start, end)
            self._epoch = epoch
        return self._known[start - self._start : stop - self._start]

    def _arranged(self, arrange: Callable[[int, torch.Generator], Any], epoch: int) -> Indices:
        seeds.apply(seeds.derive(self._seed, "arrange", epoch))
        given = arrange(epoch, torch.Generator().manual_seed(seeds.derive(self._seed, "order", epoch)))
        given = given.cpu().numpy() if isinstance(given, torch.Tensor) else given
        indices = np.array(given if isinstance(given, np.ndarray) else list(given))
        sound = indices.ndim == 1 and len(indices) and indices.dtype.kind in "iu"
        if not sound or indices.min() < 0 or indices.max() >= self._size:
            raise InputError(
                f"order() must return a flat list of indices from 0 to {self._size - 1}, at least one."
            )
        return indices.astype(np.int64)


def is_own_generator(value: object) -> bool:
    kinds = torch.Generator, np.random.Generator, np.random.RandomState, random.Random
    stateless = isinstance(value, random.SystemRandom)
    return isinstance(value, kinds) and not stateless and value is not torch.default_generator


class SamplerOrder:
    """Iterates a sampler once for each epoch, as a plain loop does, on copies of its generators, which it owns.

    A sampler that may carry something from one epoch to the next is taken through the earlier epochs on resume.
    """

    def __init__(self, sampler: Any, seed: int, batch_size: int, ranks: Ranks) -> None:
        self._sampler = sampler
        self._seed = seed
        self._batch_size = batch_size
        self._chain = [sampler]
        while hasattr(self._chain[-1], "sampler"):
            self._chain.append(self._chain[-1].sampler)
        self._originals = [
            (each, name, value)
            for each in self._chain
            for name, value in getattr(each, "__dict__", {}).items()
            if is_own_generator(value)
        ]
        self._has_memory = bool(self._originals) or not all(map(_follows_from_epoch, self._chain))
        self._generators = copy.deepcopy([value for _, _, value in self._originals])
        self._epoch = 0
        self._indices = self._draw(0)
        if len(set(ranks.gather(hashlib.sha256(self._indices.tobytes()).digest()))) > 1:
            raise InputError(
                f"The {type(sampler).__name__} in order= gives each rank other indices, but Onward deals each "
                "batch out to the ranks itself. Give it the whole dataset (num_replicas=1, rank=0) and one seed."
            )

    def __call__(self, epoch: int, generator: torch.Generator) -> Any:
        if epoch < self._epoch:
            self._generators = copy.deepcopy([value for _, _, value in self._originals])
            self._epoch = -1
        while self._epoch < epoch:
            self._epoch = self._epoch + 1 if self._has_memory else epoch
            self._indices = self._draw(self._epoch)
        return self._indices

    def _draw(self, epoch: int) -> Any:
        seeds.apply(seeds.derive(self._seed, "arrange", epoch))
        for (owner, name, _), generator in zip(self._originals, self._generators, strict=True):
            setattr(owner, name, generator)
        try:
            for told in [each for each in self._chain if hasattr(each, "set_epoch")][:1]:
                told.set_epoch(epoch)
            drawn = self._sampler.tolist() if hasattr(self._sampler, "tolist") else list(iter(self._sampler))
        finally:
            for owner, name, original in self._originals:
                setattr(owner, name, original)
        return np.array(self._joined(drawn) if drawn and np.ndim(drawn[0]) else drawn)

    def _joined(self, batches: list[Any]) -> list[Any]:
        """A batch sampler's batches end to end, where cutting them again gives the same ones."""
        size = self._batch_size
        if any(len(batch) != size for batch in batches[:-1]) or len(batches[-1]) > size:
            sizes = sorted({len(batch) for batch in batches})
            raise InputError(
                f"The sampler in order= gives batches of {' or '.join(map(str, sizes[-3:]))}, but batch_size is "
                f"{size}. Every batch but an epoch's last must have that size."
            )
        return [index for batch in batches for index in batch]


def _follows_from_epoch(sampler: Any) -> bool:
    """This only spares a resume the earlier epochs. torch's samplers have no way to say that they keep nothing."""
    library = type(sampler).__module__.partition(".")[0]
    return hasattr(sampler, "set_epoch") or library in ("torch", "numpy", "builtins")
