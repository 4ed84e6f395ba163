"""`Mixture`: datasets in fixed shares, where the position alone decides the sample."""

import copy
import hashlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Dataset, IterableDataset

from onward import InputError
from onward.errors import abridge
from onward.recipes.checks import number, whole

Integers = NDArray[np.int64]

BLOCK = 1024  # positions that are worked out together
KEPT_BLOCKS = 256


def scramble(words: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """A 64-bit hash (SplitMix64's last step), since NumPy's own shuffles may change between its releases."""
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))


def permute(places: Integers, sizes: Integers, keys: NDArray[np.uint64]) -> Integers:
    """For each element, what stands at its place in the permutation of `range(size)` that its key chooses."""
    # A Feistel network permutes the cells of a square. It is repeated on whatever lands beyond the size.
    sides = np.sqrt(sizes).astype(np.int64) + 1
    values = places.copy()
    outside = np.arange(len(values))
    while len(outside):
        side = sides[outside]
        key = keys[outside]
        row, column = np.divmod(values[outside], side)
        for turn in range(4):
            noise = scramble(key + (4 * column + turn).view(np.uint64)) >> np.uint64(32)
            # Scaling the noise to the side, and one subtraction, spare two slow divisions.
            moved = row + (noise.view(np.int64) * side >> 32)
            row = column
            column = moved - side * (moved >= side)
        values[outside] = row * side + column
        outside = outside[values[outside] >= sizes[outside]]
    return values


class Draws:
    """Owns the rule from a position to a dataset and an index in it, and the blocks that it last worked out."""

    def __init__(self, sizes: Sequence[int], shares: NDArray[np.float64], seed: int) -> None:
        self._sizes = np.array(sizes, np.int64)
        self._shares = shares
        self._keys = scramble(np.arange(1, len(sizes) + 1, dtype=np.uint64) + np.uint64(seed))
        self._blocks: dict[int, Integers] = {}

    def __call__(self, positions: Sequence[int]) -> list[list[int]]:
        """The number of each position's dataset, and the index there."""
        places = [divmod(position, BLOCK) for position in positions]
        missing = {block for block, _ in places if block not in self._blocks}
        if len(missing) > 2:
            scattered: list[list[int]] = self._locate(np.array(positions, np.int64)).tolist()
            return scattered
        if len(self._blocks) > KEPT_BLOCKS:
            self._blocks = {}
            return self(positions)
        for block in missing:
            self._blocks[block] = self._locate(np.arange(BLOCK, dtype=np.int64) + block * BLOCK)
        return [self._blocks[block][offset].tolist() for block, offset in places]

    def _locate(self, positions: Integers) -> Integers:
        # A dataset takes each position at which its rounded share of the positions so far goes up. The rest
        # are numbered again for the next. So in any stretch of positions, each is off by a few samples at most.
        *smaller, largest = np.argsort(self._shares, kind="stable").tolist()
        which = np.full(len(positions), largest)
        draws = positions.copy()
        for rank, source in enumerate(smaller):
            rate = self._shares[source] / math.fsum(self._shares[[*smaller[rank:], largest]])
            before = (draws * rate + 0.5).astype(np.int64)
            after = ((draws + 1) * rate + 0.5).astype(np.int64)
            free = which == largest
            taken = free & (after > before)
            which[taken] = source
            draws = np.where(taken, before, draws - before * free)
        sizes = self._sizes[which]
        passes, places = np.divmod(draws, sizes)
        keys = scramble(self._keys[which] + passes.view(np.uint64))
        return np.stack([which, permute(places, sizes, keys)], axis=1)


class Mixture(Dataset[Any]):
    """Map-style datasets, as a list or a dict, mixed in proportion to `weights` (by default, their lengths).

    Each is read in shuffled passes, which go on from one epoch to the next. An epoch has `length` samples: by
    default, as many as the datasets in use. If all have a `tokens_per_sample`, the weights count tokens.
    """

    def __init__(
        self,
        datasets: Sequence[Any] | Mapping[str, Any],
        weights: Sequence[float] | Mapping[str, float] | None = None,
        length: int | None = None,
    ) -> None:
        if not isinstance(datasets, Sequence | Mapping) or not datasets:
            raise InputError("Mixture needs a list or a dict of datasets, with at least one in it.")
        named: dict[Any, Any] = dict(datasets) if isinstance(datasets, Mapping) else dict(enumerate(datasets))
        self.names = list(named)
        self.datasets = list(named.values())
        for name, each in named.items():
            if isinstance(each, IterableDataset) or not (
                hasattr(each, "__len__") and hasattr(each, "__getitem__")
            ):
                raise InputError(
                    f"Dataset {name} of the Mixture is a {type(each).__name__}, which has no indices. "
                    "Give it __len__ and __getitem__."
                )
        self._sizes = [len(each) for each in self.datasets]
        self._counts_tokens = all(hasattr(each, "tokens_per_sample") for each in self.datasets)
        self._units = np.array(
            [each.tokens_per_sample if self._counts_tokens else 1 for each in self.datasets]
        )
        given = self._sizes * self._units if weights is None else self._listed(weights)
        if not any(given):
            raise InputError(
                "The Mixture has nothing to draw from. Give a dataset with samples a weight above 0."
            )
        for name, size, weight in zip(self.names, self._sizes, given, strict=True):
            if weight and not size:
                raise InputError(
                    f"Dataset {name} of the Mixture is empty. Check its source, or leave it out."
                )
        in_samples = np.divide(given, self._units)
        self.shares = in_samples / math.fsum(in_samples)  # of the samples
        in_use = sum(size for size, share in zip(self._sizes, self.shares, strict=True) if share)
        self._length = in_use if length is None else whole("length", length)
        self._start = 0
        self._draws = Draws(self._sizes, self.shares, 0)

    def _listed(self, weights: Sequence[float] | Mapping[str, float]) -> list[float]:
        keyed = isinstance(weights, Mapping)
        fits = hasattr(weights, "__len__") and len(weights) == len(self.names)
        if not fits or (keyed and set(weights) != set(self.names)):
            raise InputError(f"Mixture needs one weight for each of its datasets: {abridge(self.names)}.")
        values: list[Any] = [weights[name] for name in self.names] if keyed else list(weights)
        plain = [value.item() if hasattr(value, "item") else value for value in values]
        return [number(f"weights[{name!r}]", value) for name, value in zip(self.names, plain, strict=True)]

    @property
    def fingerprint(self) -> str | None:
        """None unless every dataset has one, so that Onward then looks at the data itself."""
        parts = [getattr(each, "fingerprint", None) for each in self.datasets]
        if any(part is None for part in parts):
            return None
        text = repr([self._sizes, self.shares.tolist(), [str(p() if callable(p) else p) for p in parts]])
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def shuffled_copy(self, seed: int) -> "Mixture":
        """Onward reads this copy from first to last. Its own shuffle would leave each batch's shares to chance."""
        shuffled = copy.copy(self)
        shuffled._draws = Draws(self._sizes, self.shares, seed)
        return shuffled

    def set_epoch(self, epoch: int) -> None:
        self._start = epoch * self._length
        for each in self.datasets:
            if hasattr(each, "set_epoch"):
                each.set_epoch(epoch)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Any:
        return Mixture.__getitems__(self, [index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        epoch = range(self._start, self._start + self._length)
        return [self.datasets[which][index] for which, index in self._draws([epoch[i] for i in indices])]

    def describe_repeats(self, samples: float | None, tokens: float | None) -> list[str]:
        """Lines for the start summary of a run whose length is known in samples, in tokens, or not at all."""
        units = self.shares * self._units
        what = "tokens" if self._counts_tokens else "samples"
        if tokens is not None and self._counts_tokens:
            samples = tokens / units.sum()
        span = "an epoch" if samples is None else "in this run"
        samples = self._length if samples is None else samples
        lines = []
        for name, size, each, share in zip(self.names, self._sizes, self._units, self.shares, strict=True):
            passes = samples * share / max(size, 1)
            times = f"{passes:.2g}" if 0 < passes < 0.1 else f"{passes:,.2f}"
            lines.append(
                f"Source {name}: {size * each:,.0f} {what}, {share * each / units.sum():.1%} of the mixture, "
                f"repeated {times} times {span}"
            )
        return lines
