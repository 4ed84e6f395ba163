"""PyTorch training that resumes to the same bits. Names load on first use, so this imports no torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from onward.engine.api import Data, Hook, Loss
    from onward.engine.trainer import Trainer
    from onward.errors import InputError

__all__ = ["Data", "Hook", "InputError", "Loss", "Trainer"]

_HOMES = {
    "Data": "onward.engine.api",
    "Hook": "onward.engine.api",
    "InputError": "onward.errors",
    "Loss": "onward.engine.api",
    "Trainer": "onward.engine.trainer",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'onward' has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)
