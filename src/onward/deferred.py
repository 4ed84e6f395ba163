"""Weights that stay in their file until they are used, so that a rank can read only the rows of its shard."""

import inspect
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from types import ModuleType
from typing import Any

import torch
from safetensors import safe_open
from torch import nn

from onward.backend import compat
from onward.backend.tensors import map_tensors
from onward.run import placement

Read = Callable[[Any], torch.Tensor]  # takes a slice of the rows, or `...`

_NEED_NO_VALUES = {
    *("shape", "size", "ndim", "dim", "numel", "__len__", "stride", "is_contiguous", "layout", "nbytes"),
    *("dtype", "element_size", "is_floating_point", "is_complex", "device", "is_meta", "is_cpu", "is_cuda"),
    *("requires_grad", "requires_grad_", "grad", "grad_fn", "is_leaf", "_has_compatible_shallow_copy_type"),
}
_KEEP_ROWS = {"to", "contiguous", "clone", "detach"}
_REARRANGE = {"__getitem__", "stack", "cat", "chunk", "split", "transpose", "permute", "view", "reshape"}

files: set[str] = set()  # that this process has deferred. In the Hub's cache, a real path names its content


class Deferred(torch.Tensor):
    """A tensor on the CPU that has no memory yet. What needs its values turns it into a plain one, in place.

    Until it is a parameter, a loader may also cast and rearrange it, which gives another of its kind.
    """

    read: Read

    @classmethod
    def like(cls, meta: torch.Tensor, read: Read) -> "Deferred":
        tensor: Deferred = compat.without_memory(cls, meta)
        tensor.read = read
        return tensor

    def detach(self) -> torch.Tensor:
        detached = super().detach()
        # `nn.Parameter(weight)` requires the weight's own type of this, which reading has just changed.
        caller = inspect.currentframe().f_back.f_code  # type: ignore[union-attr]
        wraps = not isinstance(self, Deferred) and caller is nn.Parameter.__new__.__code__
        return nn.Parameter(detached, requires_grad=False) if wraps else detached

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.__self__.__name__ if func.__name__ in ("__get__", "__set__") else func.__name__
        if name in _NEED_NO_VALUES:
            with compat.subclasses_ignored():
                return func(*args, **kwargs)
        tensors: list[Any] = []
        map_tensors((args, kwargs), lambda each: tensors.append(each) or each)  # type: ignore[func-returns-value]
        if name in _KEEP_ROWS | _REARRANGE and all(map(_is_loaders, tensors)):
            return _deferred_call(func, args, kwargs)
        (torch.compiler.disable(fill) if torch.compiler.is_compiling() else fill)(tensors)
        if name in ("__deepcopy__", "__reduce_ex__"):  # a parameter has its own
            func = getattr(type(args[0]), name)
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """For the few readers that pass by `__torch_function__`, such as `torch.tensor`."""
        return _call(func, args, kwargs or {}, ...)


@torch.inference_mode(False)  # or a weight that is first used in that mode could never train
def fill(tensors: Iterable[torch.Tensor]) -> None:
    """Read the whole of those that are deferred."""
    for each in tensors:
        if isinstance(each, Deferred):
            become(each, each.read(...).clone())  # a copy, since what is read may be the file's mapping


def become(tensor: Deferred, values: torch.Tensor) -> None:
    """In place, so that ties and other objects' references hold."""
    if isinstance(tensor, nn.Parameter):
        values = nn.Parameter(values, tensor.requires_grad)
    vars(values).update({key: each for key, each in vars(tensor).items() if key not in ("read", "_is_param")})
    torch.utils.swap_tensors(tensor, values)


@contextmanager
def deferring(loader: ModuleType) -> Iterator[None]:
    """Inside, on one of several ranks, the slices that `loader` takes through its `safe_open` are `Deferred`.

    So the library still finds the files, renames and converts their keys, and ties the weights.
    """
    from unittest import mock

    with mock.patch.object(loader, "safe_open", _File) if placement.own().size > 1 else nullcontext():
        yield


class _File:
    """Stands in for an open file of safetensors."""

    def __init__(self, path: str, *_: Any, **__: Any) -> None:
        self._path = path
        self._file = safe_open(path, "pt")
        files.add(os.path.realpath(path))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def __enter__(self) -> Any:
        return self._file

    def __exit__(self, *given: Any) -> None:
        self._file.__exit__(*given)

    def get_slice(self, key: str) -> Deferred:
        meta = self._file.get_slice(key)[...].to("meta")
        return Deferred.like(meta, partial(_read, self._path, key))


def _read(path: str, key: str, rows: Any) -> torch.Tensor:
    """Mapped, since the library otherwise reads a whole tensor for a slice, and anew, so that no page stays."""
    with safe_open(path, "pt") as file:
        whole: torch.Tensor = file.get_slice(key)[...]
    return whole[rows]


def _is_loaders(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, Deferred) and not isinstance(tensor, nn.Parameter)


def _deferred_call(func: Any, args: Any, kwargs: Any) -> Any:
    def meta(each: torch.Tensor) -> torch.Tensor:
        return torch.empty_strided(each.shape, each.stride(), dtype=each.dtype, device="meta")

    if func.__name__ == "to":  # which may name the CPU
        made = meta(args[0]).to(func(torch.empty(0, dtype=args[0].dtype), *args[1:], **kwargs).dtype)
    else:
        made = func(*map_tensors(args, meta), **kwargs)
    if isinstance(made, torch.Tensor):
        return Deferred.like(made, partial(_rows_of_call, func, args, kwargs))
    return tuple(
        Deferred.like(each, lambda rows, index=index: _call(func, args, kwargs, ...)[index][rows])
        for index, each in enumerate(made)
    )


def _rows_of_call(func: Any, args: Any, kwargs: Any, rows: Any) -> Any:
    """From as few rows of the arguments as will do. A mixture's experts are stacked, and their parts joined."""
    name = func.__name__
    if name in ("stack", "cat") and rows is not ...:
        dim = args[1] if len(args) > 1 else kwargs.get("dim", 0)
        if dim > 0:
            return _call(func, args, kwargs, rows)
        if dim == 0 and name == "stack":
            return _call(func, [args[0][rows]], {}, ...)
    if name == "transpose" and all(dim > 0 for dim in [*args[1:], *kwargs.values()]):
        return _call(func, args, kwargs, rows)
    if name in _KEEP_ROWS or (name == "__getitem__" and args[1] is ...):
        return _call(func, args, kwargs, rows)
    return _call(func, args, kwargs, ...)[rows]


def _call(func: Any, args: Any, kwargs: Any, rows: Any) -> Any:
    args, kwargs = map_tensors((args, kwargs), partial(_rows_of, rows=rows))
    return func(*args, **kwargs)


def _rows_of(tensor: torch.Tensor, rows: Any) -> torch.Tensor:
    if isinstance(tensor, Deferred):
        return tensor.read(rows)
    return tensor if rows is ... else tensor[rows]
