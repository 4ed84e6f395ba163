"""What Onward asks of torch and of a device."""

import atexit
import gc
from functools import cache


@cache
def load_torch(*, optimizers: bool) -> None:
    """Import torch without collecting garbage, of which it makes none: that is a seventh of the time."""
    gc.disable()
    try:
        import torch

        if optimizers:  # the first one imports nearly as much again
            torch.optim.SGD([torch.zeros(1)])
    finally:
        gc.freeze()
        atexit.register(gc.unfreeze)  # or Triton reports what is frozen as leaked
        gc.enable()
