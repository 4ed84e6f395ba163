"""A `DataLoader`'s sampler as an order."""

import copy
import hashlib
import random
from typing import Any

import numpy as np
import torch

from onward.backend import seeds
from onward.data.batching import Batching
from onward.errors import InputError
from onward.parallel.ranks import Ranks


def is_own_generator(value: object) -> bool:
    kinds = torch.Generator, np.random.Generator, np.random.RandomState, random.Random
    stateless = isinstance(value, random.SystemRandom)
    return isinstance(value, kinds) and not stateless and value is not torch.default_generator


class SamplerOrder:
    """Iterates a sampler once for each epoch, as a plain loop does, on copies of its generators, which it owns.

    A sampler that may carry something from one epoch to the next is taken through the earlier epochs on resume.
    """

    def __init__(self, sampler: Any, batching: Batching, ranks: Ranks) -> None:
        self._sampler = sampler
        self._batching = batching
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
        seeds.apply(seeds.derive(self._batching.seed, "arrange", epoch))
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
        size = self._batching.batch_size
        if any(len(batch) != size for batch in batches[:-1]) or len(batches[-1]) > size:
            sizes = sorted({len(batch) for batch in batches})
            raise InputError(
                f"The sampler in order= gives batches of {' or '.join(map(str, sizes[-3:]))}, but batch_size is "
                f"{size}. Every batch but an epoch's last must have that size."
            )
        return [index for batch in batches for index in batch]


def _follows_from_epoch(sampler: Any) -> bool:
    return hasattr(sampler, "set_epoch") or type(sampler).__module__.split(".")[0] in (
        "torch",
        "numpy",
        "builtins",
    )
