"""Ready-made values for `Data(order=...)`."""

from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from onward import InputError
from onward.recipes.checks import whole

Numbers = Sequence[float] | NDArray[Any] | Tensor


class Weighted:
    """Draws `samples` indices an epoch, with replacement, in proportion to `weights` (by default, as many)."""

    def __init__(self, weights: Numbers, samples: int | None = None) -> None:
        values = torch.as_tensor(weights, dtype=torch.float64, device="cpu")
        if values.ndim != 1 or not values.isfinite().all() or (values < 0).any() or not values.any():
            raise InputError("Weighted needs one finite weight for each sample: none negative, not all zero.")
        self.samples = len(values) if samples is None else whole("samples", samples)
        # torch.multinomial stops at 2**24 categories.
        totals = values.cumsum(0)
        self._bounds = totals / totals[-1]

    def __call__(self, epoch: int, generator: torch.Generator) -> Tensor:
        draws = torch.rand(self.samples, generator=generator, dtype=torch.float64)
        return torch.searchsorted(self._bounds, draws, right=True)


class Bucketed:
    """Shows every sample once, in batches of similar length. It sorts `pool` batches' worth at a time."""

    def __init__(self, lengths: Numbers, batch_size: int, pool: int = 50) -> None:
        self.lengths = torch.as_tensor(lengths, device="cpu")
        if self.lengths.ndim != 1 or not len(self.lengths):
            raise InputError("Bucketed needs a flat list with one length for each sample.")
        self.batch_size = whole("batch_size", batch_size)
        self.pool = whole("pool", pool)

    def __call__(self, epoch: int, generator: torch.Generator) -> Tensor:
        shuffled = torch.randperm(len(self.lengths), generator=generator)
        # The short batch stays last, or every batch after it would straddle two buckets.
        full = len(shuffled) - len(shuffled) % self.batch_size
        pools = shuffled[:full].split(self.batch_size * self.pool)
        ranked = torch.cat([pool[self.lengths[pool].argsort(stable=True)] for pool in pools])
        batches = ranked.view(full // self.batch_size, self.batch_size)
        return torch.cat(
            [batches[torch.randperm(len(batches), generator=generator)].flatten(), shuffled[full:]]
        )
