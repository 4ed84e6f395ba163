"""A model's buffers, which a forward pass may change, replace or add: undoing that, and restoring them."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import nn

from onward.engine import modules

# A buffer that is larger and not persistent is taken for a mask or a table, and is not copied at every update.
_LARGEST_COPIED = 1 << 16


class _Place(NamedTuple):
    module: nn.Module
    name: str
    persistent: bool


# For each place, the tensor that was there and a copy of its values.
Snapshot = list[tuple[_Place, torch.Tensor | None, torch.Tensor | None]]


class Buffers:
    def __init__(self, owner: object) -> None:
        """`owner` is a model, or a task, which need not be a module."""
        self._owner = owner if isinstance(owner, nn.Module) else nn.Module()
        self._places: dict[str, _Place] = {}
        self.find()

    def find(self) -> None:
        """Note the places that hold a tensor now. One that is set to None later stays known."""
        saved = nn.Module.state_dict(self._owner, keep_vars=True)  # a task's own may take no arguments
        for prefix, module in self._owner.named_modules():
            for name, _ in module.named_buffers(recurse=False, remove_duplicate=False):
                path = f"{prefix}.{name}".lstrip(".")
                self._places[modules.plain(path)] = _Place(module, name, path in saved)

    def persistent(self) -> list[torch.Tensor]:
        found = (_value(place) for place in self._places.values() if place.persistent)
        return [each for each in found if each is not None]

    def snapshot(self) -> Snapshot:
        taken: Snapshot = []
        for place in self._places.values():
            tensor, copy = _value(place), None
            if tensor is not None and (place.persistent or tensor.numel() <= _LARGEST_COPIED):
                copy = tensor.detach().clone() if modules.is_writable(tensor) else None
            taken.append((place, tensor, copy))
        return taken

    def state_dict(self) -> dict[str, torch.Tensor | None]:
        """Those that are not persistent too. Of several names for one tensor, only the first."""
        self.find()
        emptied = {key: None for key, place in self._places.items() if _value(place) is None}
        return {**emptied, **{modules.plain(name): each for name, each in self._owner.named_buffers()}}

    def load(
        self, values: Mapping[str, torch.Tensor | None], persistent: Collection[str], *, cast: bool
    ) -> None:
        """In place where that can be, since other objects may hold the tensor. `cast` keeps types of float."""
        owners = {modules.plain(f"{path}.").rstrip("."): each for path, each in self._owner.named_modules()}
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
                if cast and old.is_floating_point() and value.is_floating_point():
                    value = value.to(old.dtype)
                fits = (old.shape, old.dtype, old.layout) == (value.shape, value.dtype, value.layout)
                if fits and modules.is_writable(old) and id(old) not in filled:
                    filled.add(id(old))
                    old.detach().copy_(value)
                    continue
            setattr(module, name, value)
        self.find()

    def recomputing(self) -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
        """For `checkpoint`: the second forward pass sees the buffers that the first saw, and changes none."""
        before = self.snapshot()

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


def roll_back(snapshot: Snapshot) -> None:
    for place, tensor, copy in snapshot:
        now: Any = _value(place)
        # A cache that has grown stays so, since its module may note the size elsewhere.
        if not place.persistent and (tensor is None or now is None or now.shape != tensor.shape):
            continue
        if tensor is not None and copy is not None:
            if tensor.shape == copy.shape:
                tensor.detach().copy_(copy)
            else:  # resized in place
                tensor = copy
        if now is not tensor:
            setattr(place.module, place.name, tensor)
