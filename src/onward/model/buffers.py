"""A model's buffers, which a forward pass may change, replace or add: undoing that, and restoring them."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import nn

from onward.backend import compat
from onward.backend.tensors import copy_into, is_writable, plain_key, with_precision

# A buffer that is larger and not persistent is taken for a mask or a table, and is not copied at every update.
_LARGEST_COPIED = 1 << 16


class _Place(NamedTuple):
    """Where a buffer is registered."""

    module: nn.Module
    name: str
    persistent: bool


class Snapshot(NamedTuple):
    """What `roll_back` returns to."""

    # For each place, the tensor that was there and a copy of its values.
    tensors: list[tuple[_Place, torch.Tensor | None, torch.Tensor | None]]
    attributes: dict[nn.Module, dict[str, Any]]  # of the modules with a buffer that is not persistent


class Buffers:
    """Owns a module's buffers. One that is not persistent is often a cache with its size in an attribute, too."""

    def __init__(self, owner: object) -> None:
        """`owner` is a model, or a task, which need not be a module."""
        self._owner = owner if isinstance(owner, nn.Module) else nn.Module()
        self._as_built = {module: dict(vars(module)) for module in self._owner.modules()}
        self._declared = {module: compat.buffer_names(module) for module in self._owner.modules()}
        self._places: dict[str, _Place] = {}
        self.find()
        self._built_keys = set(self._places)
        self.added: set[str] = set()  # inside `building`
        self._assigned: dict[nn.Module, list[str]] = {}  # attributes, likewise

    def find(self) -> None:
        """Note the places that hold a tensor now. One that is set to None later stays known."""
        saved = nn.Module.state_dict(self._owner, keep_vars=True)  # a task's own may take no arguments
        for prefix, module in self._owner.named_modules():
            for name, _ in module.named_buffers(recurse=False, remove_duplicate=False):
                path = f"{prefix}.{name}".lstrip(".")
                self._places[plain_key(path)] = _Place(module, name, path in saved)
        self._caching = {
            key.rpartition(".")[0]: place.module
            for key, place in self._places.items()
            if not place.persistent
        }

    @contextmanager
    def building(self) -> Iterator[None]:
        """What is registered or assigned inside counts as built, so no restore takes it away."""
        known = set(self._places)
        before = {module: dict(vars(module)) for module in self._caching.values()}
        yield
        for module, attributes in before.items():
            self._assigned.setdefault(module, []).extend(_changed(module, attributes))
        self.find()
        self.added |= self._places.keys() - known

    def persistent(self) -> list[torch.Tensor]:
        found = (_value(place) for place in self._places.values() if place.persistent)
        return [each for each in found if each is not None]

    def shapes(self) -> dict[str, tuple[torch.Size, torch.dtype]]:
        """Of the persistent ones."""
        found = {key: _value(place) for key, place in self._places.items() if place.persistent}
        return {key: (each.shape, each.dtype) for key, each in found.items() if each is not None}

    def snapshot(self) -> Snapshot:
        tensors = []
        for place in self._places.values():
            tensor = _value(place)
            copy = None
            if tensor is not None and (place.persistent or tensor.numel() <= _LARGEST_COPIED):
                copy = tensor.detach().clone() if is_writable(tensor) else None
            tensors.append((place, tensor, copy))
        return Snapshot(tensors, {module: dict(vars(module)) for module in self._caching.values()})

    def attributes(self) -> dict[str, dict[str, Any]]:
        """Those that go with a buffer, where they are no longer as they were built."""
        changed = {
            path: {name: vars(module).get(name) for name in _changed(module, self._as_built.get(module, {}))}
            for path, module in self._caching.items()
        }
        return {path: values for path, values in changed.items() if values}

    def load_attributes(self, saved: Mapping[str, Mapping[str, Any]]) -> None:
        for path, module in self._caching.items():
            built = self._as_built.get(module, {})
            for name in set(_changed(module, built)).difference(self._assigned.get(module, ())):
                del vars(module)[name]
                vars(module).update({name: built[name]} if name in built else {})
            vars(module).update(saved.get(path, {}))

    def tensors(self) -> dict[str, torch.Tensor | None]:
        """Those that are not persistent too. Of several names for one tensor, only the first."""
        self.find()
        emptied = {key: None for key, place in self._places.items() if _value(place) is None}
        return {**emptied, **{plain_key(name): each for name, each in self._owner.named_buffers()}}

    def load(
        self, values: Mapping[str, torch.Tensor | None], persistent: Collection[str], *, cast: bool
    ) -> None:
        """In place where that can be, since other objects may hold the tensor. `cast` keeps types of float."""
        owners = {plain_key(f"{path}.").rstrip("."): each for path, each in self._owner.named_modules()}
        self._forget_later_ones({*values, *persistent})
        filled: set[int] = set()
        for key, value in values.items():
            prefix, _, name = key.rpartition(".")
            if (module := owners.get(prefix)) is None:
                continue
            if not hasattr(module, name):  # a forward pass made it
                module.register_buffer(name, None, persistent=key in persistent)
            if not isinstance(old := getattr(module, name), torch.Tensor | None):
                continue
            if old is not None and value is not None:
                if cast and old.dtype.to_real().is_floating_point:
                    value = with_precision(value, old.dtype.to_real())
                fits = (old.shape, old.dtype, old.layout) == (value.shape, value.dtype, value.layout)
                if fits and is_writable(old) and id(old) not in filled:
                    filled.add(id(old))
                    copy_into(old, value)
                    continue
            setattr(module, name, None if value is None else value.clone())  # `values` may be loaded again
        self.find()

    def _forget_later_ones(self, saved: Collection[str]) -> None:
        """A forward pass may have made buffers since the state was saved."""
        self.find()
        for key in self._places.keys() - self._built_keys - self.added - set(saved):
            module, name, _ = self._places.pop(key)
            if name in self._declared.get(module, ()):
                setattr(module, name, None)
            elif hasattr(module, name):
                delattr(module, name)

    def recomputing(self) -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
        """For `checkpoint`: the second forward pass sees the buffers that the first saw, and changes none."""
        before = self.snapshot().tensors

        @contextmanager
        def again() -> Iterator[None]:
            now = [_value(place) for place, _, _ in before]
            for place, tensor, copy in before:
                setattr(place.module, place.name, tensor if copy is None else copy.clone())
            try:
                yield
            finally:
                for (place, _, _), tensor in zip(before, now, strict=True):
                    setattr(place.module, place.name, tensor)

        return nullcontext(), again()


def _value(place: _Place) -> torch.Tensor | None:
    return getattr(place.module, place.name, None)


def _changed(module: nn.Module, before: Mapping[str, Any]) -> list[str]:
    """The attributes that hold another number or tensor than they did."""
    return [
        name
        for name, value in vars(module).items()
        if isinstance(value, int | float | torch.Tensor | None) and value is not before.get(name)
        if name != "training"
    ]


def roll_back(*snapshots: Snapshot) -> None:
    for tensors, attributes in snapshots:
        # A cache that has grown stays so, since another module may have noted its size.
        grown = {
            place.module
            for place, tensor, _ in tensors
            if not place.persistent
            and getattr(tensor, "shape", None) != getattr(_value(place), "shape", None)
        }
        for place, tensor, copy in tensors:
            if not place.persistent and place.module in grown:
                continue
            if tensor is not None and copy is not None:
                if tensor.shape == copy.shape:
                    tensor.data.copy_(copy)  # keeps its version, for a graph that is still to be used
                else:  # resized in place
                    tensor = copy
            if _value(place) is not tensor:
                setattr(place.module, place.name, tensor)
                if not place.persistent:
                    before = attributes[place.module]
                    names = before.keys() & _changed(place.module, before)
                    vars(place.module).update({name: before[name] for name in names})
