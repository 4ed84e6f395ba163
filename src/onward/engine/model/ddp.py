"""A replica of the model on every rank."""

import gc

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from onward.engine.core import compat
from onward.engine.model.strategies import Strategy


class DDP(Strategy):
    """Every rank holds a replica, and gradients are exchanged once per update."""

    def _distribute(self, unit: nn.Module) -> None:
        if unit is self._joint:
            self._joint.anchor = nn.Parameter(torch.zeros((), device=self._device.torch))
            # Finding no unused parameter, DDP would tell the user to stop looking for them.
            self._joint.unused = nn.Parameter(torch.zeros((), device=self._device.torch))

    def rewrap(self) -> None:
        """DDP exchanges the gradients of what was trainable when it was made, so it is made again."""
        super().rewrap()
        self._wrapped = self._joint
        gc.collect()
        # Looking for unused parameters also keeps DDP from reordering its buckets after an attempt's
        # first update, which on three ranks or more would change the rounding of a resumed run.
        self._wrapped = DistributedDataParallel(
            self._joint, find_unused_parameters=True, init_sync=False, **compat.without_buffer_sync()
        )
