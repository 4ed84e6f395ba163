"""PyTorch training that resumes to the same bits. Names load on first use, so this imports no torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from onward.engine.core.loss import Loss
    from onward.engine.data.dataset import Data
    from onward.engine.trainer import Hook, Trainer
    from onward.errors import InputError
    from onward.job.results import Run

__all__ = ["Data", "Hook", "InputError", "Loss", "Run", "Trainer"]

_HOMES = {
    "Data": "onward.engine.data.dataset",
    "Hook": "onward.engine.trainer",
    "InputError": "onward.errors",
    "Loss": "onward.engine.core.loss",
    "Run": "onward.job.results",
    "Trainer": "onward.engine.trainer",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'onward' has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)
