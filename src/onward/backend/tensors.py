"""Small facts about tensors: their keys, their containers, their types, their memory and their graphs."""

import copy
import dataclasses
import operator
from collections.abc import Callable, Iterable, MutableMapping
from contextlib import suppress
from types import MemberDescriptorType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

_SCALARS = {int, float, bool, str, bytes, type(None)}
_LEAVES = {*_SCALARS, torch.Tensor}


def plain_key(name: str) -> str:
    """A key as it would be had no part of the model been compiled."""
    return name.replace("_orig_mod.", "")


def map_tensors(
    value: Any, function: Callable[[torch.Tensor], Any], movable: Callable[[Any], Any] | None = None
) -> Any:
    """`value` with `function` applied to each tensor in it. What holds a changed tensor is copied, the rest shared.

    It looks inside containers, dataclasses and objects that have a `to` method. Given `movable`, it applies
    that to such an object instead.
    """
    return _map(value, function, movable, ())


def tensors_in(value: Any) -> list[torch.Tensor]:
    found = list[torch.Tensor]()
    map_tensors(value, found.append)
    return found


def _map(value: Any, function: Any, movable: Any, parents: tuple[int, ...]) -> Any:
    if isinstance(value, torch.Tensor):
        return function(value)
    if type(value) in _SCALARS or id(value) in parents or isinstance(value, type | np.ndarray):
        return value
    inner = function, movable, (*parents, id(value))
    if isinstance(value, PackedSequence):  # its batch sizes must stay on the CPU
        fields = {name: item for name, item in value._asdict().items() if name != "batch_sizes"}
        return value._replace(**_map(fields, *inner))
    has_to = callable(getattr(type(value), "to", None))
    if has_to and movable:
        return movable(value)
    if isinstance(value, list | tuple):
        items = [_map(item, *inner) for item in value]
        if all(map(operator.is_, items, value)):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, MutableMapping):
        changed = {key: new for key, item in value.items() if (new := _map(item, *inner)) is not item}
        if changed:
            value = copy.copy(value)
            for key, item in changed.items():
                value[key] = item
    elif has_to or dataclasses.is_dataclass(value) or isinstance(value, SimpleNamespace):
        # The copy is read, since its parts may point back at it, as a graph's stores do.
        record = copy.copy(value) if has_to else value
        changed = {
            name: new for name, item in _attributes(record).items() if (new := _map(item, *inner)) is not item
        }
        if changed:
            value = record if has_to else copy.copy(value)
            for name, item in changed.items():
                object.__setattr__(value, name, item)
    return value


def _attributes(value: Any) -> dict[str, Any]:
    found = dict(getattr(value, "__dict__", {}))
    for kind in type(value).__mro__:
        for name, slot in vars(kind).items() if "__slots__" in vars(kind) else ():
            if isinstance(slot, MemberDescriptorType):
                with suppress(AttributeError):  # it was never set
                    found[name] = slot.__get__(value)
    return found


def is_flat(value: Any) -> bool:
    """Whether it is a plain list, tuple or dict of tensors and scalars: a quick look that suits most batches."""
    items = value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value]
    return _LEAVES.issuperset(map(type, items))


def with_precision(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Floats as `dtype`, and complex numbers with parts of `dtype`. Any other tensor as it is."""
    if tensor.is_complex():
        return tensor.to(dtype.to_complex())
    return tensor.to(dtype) if tensor.is_floating_point() else tensor


def separate_gradients(parameters: Iterable[torch.Tensor]) -> None:
    """Give each gradient memory of its own, so that it can be scaled or added to in place.

    For `a.view(...) + b.view(...)`, autograd hands `a` and `b` two views of one tensor.
    """
    starts = set()
    for parameter in parameters:
        gradient = parameter.grad
        if gradient is not None and gradient.layout is torch.strided:
            start = gradient.data_ptr()
            if start in starts or gradient.storage_offset():
                parameter.grad = gradient.clone()
            starts.add(start)


def is_wrapper(tensor: Any) -> bool:
    """Whether it is of a subclass that has no memory of its own, and keeps its values in its attributes."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ and not tensor.data_ptr()


def copy_into(target: torch.Tensor, value: torch.Tensor) -> None:
    """A wrapper's own `copy_` may round the values anew, so its parts are copied."""
    if not (type(target) is type(value) and is_wrapper(target)):
        target.detach().copy_(value)
        return
    for name, part in vars(value).items():
        own: Any = getattr(target, name, None)
        both = isinstance(own, torch.Tensor) and isinstance(part, torch.Tensor)
        if both and (own.shape, own.dtype) == (part.shape, part.dtype):
            copy_into(own, part)
        else:
            setattr(target, name, part)


def is_writable(tensor: torch.Tensor) -> bool:
    """False for a tensor that is sparse, or expanded so that its elements share memory."""
    if tensor.layout is not torch.strided:
        return False
    return tensor.is_contiguous() or 0 not in tensor.stride()


def leaves(loss: torch.Tensor | None) -> list[torch.Tensor]:
    """The tensors that a backward pass from `loss` would give a gradient."""
    return [node.variable for node in graph(loss) if hasattr(node, "variable")]


def graph(loss: torch.Tensor | None) -> set[Any]:
    """The nodes that a backward pass from `loss` would run."""
    waiting = [None if loss is None else loss.grad_fn]
    seen = set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return seen
