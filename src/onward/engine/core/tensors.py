"""Small facts about tensors: their keys, their containers, and whether they can be written in place."""

import copy
import dataclasses
from collections.abc import Callable, MutableMapping
from typing import Any

import torch


def plain_key(name: str) -> str:
    """A key as it would be had no part of the model been compiled."""
    return name.replace("_orig_mod.", "")


def map_tensors(value: Any, function: Callable[[torch.Tensor], Any]) -> Any:
    """A copy of nested containers and dataclasses, with `function` applied to each tensor."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        items = [map_tensors(item, function) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, MutableMapping):
        mapping = copy.copy(value)
        mapping.update({key: map_tensors(item, function) for key, item in value.items()})
        return mapping
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        record = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(record, field.name, map_tensors(getattr(value, field.name), function))
        return record
    return value


def is_writable(tensor: torch.Tensor) -> bool:
    """False for a tensor that is sparse, or expanded so that its elements share memory."""
    if tensor.layout is not torch.strided:
        return False
    return tensor.is_contiguous() or 0 not in tensor.stride()
