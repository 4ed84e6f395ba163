"""Ready-made models, data and tasks. They use only the public API, so each can be copied and changed."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__all__ = ["Mixture"]

if TYPE_CHECKING:
    from onward.recipes.mixture import Mixture
else:

    def __getattr__(name: str) -> Any:  # so that the readers of files need no torch
        if name != "Mixture":
            raise AttributeError(f"module 'onward.recipes' has no attribute {name!r}")
        return import_module("onward.recipes.mixture").Mixture
