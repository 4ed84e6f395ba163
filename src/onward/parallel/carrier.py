"""Numbers that travel between the ranks with DDP's gradients, and so cost no collective."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from onward.parallel.ranks import Ranks

ROOM = 128  # numbers from each rank


class Carrier:
    """Owns a parameter with a row for each rank, whose gradient is the message.

    A float64 goes as four 16-bit digits, which survive being averaged with the other ranks' zeros.
    """

    def __init__(self, ranks: Ranks, like: torch.Tensor) -> None:
        """It shares a bucket with `like`, if that is wide enough."""
        self._ranks = ranks
        dtype = torch.float64 if like.dtype == torch.float64 else torch.float32
        self.parameter = nn.Parameter(torch.zeros(ranks.size, 4 * ROOM, dtype=dtype, device="cpu"))
        self._length = 0

    def load(self, numbers: Sequence[float]) -> None:
        """Before the backward pass."""
        digits = np.array(numbers, np.float64).view(np.uint16)
        self._length = len(digits)
        self.parameter.grad = rows = torch.zeros_like(self.parameter)
        rows.numpy()[self._ranks.rank, : self._length] = digits

    def unload(self) -> list[list[float]]:
        """Every rank's numbers, or nothing if none were loaded."""
        averaged = self.parameter.grad
        length = self._length
        self.parameter.grad = None
        self._length = 0
        if averaged is None or not length:
            return []
        digits = np.rint(averaged.numpy()[:, :length] * self._ranks.size).astype(np.uint16)
        rows: list[list[float]] = digits.view(np.float64).tolist()
        return rows
