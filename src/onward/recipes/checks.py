"""Refusals that recipes and hooks share. Their arguments are read as Onward's own settings are."""

import math
from importlib import import_module
from types import ModuleType
from typing import Any

from onward import InputError
from onward.config.fields import check


def whole(key: str, value: object, least: int = 1) -> int:
    return int(check(key, value, int, least=least))


def number(key: str, value: object, below: float = math.inf) -> float:
    """`value` as a float from 0 up to `below`."""
    return float(check(key, value, float, least=0, below=below))


def flag(key: str, value: object) -> bool:
    return bool(check(key, value, bool))


def pair(task: str, batch: Any) -> tuple[Any, Any]:
    """A batch's inputs and integer targets."""
    cure = "Change the dataset, or write a task for it."
    if not isinstance(batch, tuple | list) or len(batch) != 2 or not hasattr(batch[1], "is_floating_point"):
        raise InputError(
            f"task={task} needs batches of (inputs, targets), but got a {type(batch).__name__} "
            f"that is no such pair. {cure}"
        )
    if batch[1].is_floating_point():
        raise InputError(f"task={task} needs integer targets, but they are {batch[1].dtype}. {cure}")
    return batch[0], batch[1].long()


def hf_extra(module: str) -> ModuleType:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        raise InputError(
            f"This recipe needs {module}, from Onward's hf extra. "
            "In Onward's checkout, run: pip install -e '.[hf]'"
        ) from None
