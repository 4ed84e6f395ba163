"""PyTorch training that resumes to the same bits. Names load on first use, so this imports no torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from onward.data.dataset import Data
    from onward.errors import InputError
    from onward.loss import Loss
    from onward.parallel.strategy import Strategy
    from onward.results.run import Run
    from onward.train.trainer import Hook, Trainer

__all__ = ["Data", "Hook", "InputError", "Loss", "Run", "Strategy", "Trainer"]

_HOMES = {
    "Data": "onward.data.dataset",
    "Hook": "onward.train.trainer",
    "InputError": "onward.errors",
    "Loss": "onward.loss",
    "Run": "onward.results.run",
    "Strategy": "onward.parallel.strategy",
    "Trainer": "onward.train.trainer",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'onward' has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)
