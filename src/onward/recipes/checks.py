"""Refusals that recipes and hooks share. Their arguments come from the config unchecked."""

import math
from importlib import import_module
from types import ModuleType
from typing import Any

from onward import InputError


def whole(key: str, value: object, least: int = 1) -> int:
    """`value` as an integer. The command line gives `1e3` as a float."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise InputError(f"{key}={value} will not do. Write a whole number, {least} or more.")
    return value


def number(key: str, value: object, below: float = math.inf) -> float:
    """`value` as a float from 0 up to `below`."""
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < below:
        limit = f" and less than {below:g}" if below < math.inf else ""
        raise InputError(f"{key}={value} will not do. Write a number that is 0 or more{limit}.")
    return float(value)


def flag(key: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"{key}={value} will not do. Write true or false.")
    return value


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
