"""Reads and collates samples of a map-style dataset, in one call where that gives the same."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import StackDataset, Subset, TensorDataset, default_collate

from onward.data.dataset import Split
from onward.data.order import Indices
from onward.errors import abridge

log = logging.getLogger(__name__)

# `index_select` has no kernel for some of the others.
_SELECTABLE = {
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.complex128, torch.complex64),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool),
}


class Fetching:
    """Owns the choice of how a split's samples are read."""

    def __init__(self, split: Split) -> None:
        self._split = split
        dataset = split.dataset
        self._at_once = _fetches_at_once(dataset)
        plain = type(dataset).__getitem__ is TensorDataset.__getitem__ and split.collate is None
        usable = plain and not self._at_once and all(map(_is_selectable, dataset.tensors))
        self._tensors = dataset.tensors if usable else None

    def __call__(self, indices: Indices) -> Any:
        name = self._split.name
        dataset = self._split.dataset
        if self._tensors is not None and self._tensors is dataset.tensors:
            rows = torch.from_numpy(indices)
            return [t.index_select(0, rows if t.is_cpu else rows.to(t.device)) for t in self._tensors]
        keys = indices.tolist()
        suspects = keys
        try:
            if self._at_once:
                samples = dataset.__getitems__(keys)
            else:
                samples = []
                for key in keys:
                    suspects = key
                    samples.append(dataset[key])
            suspects = keys
            return collated(samples, self._split.collate)
        except Exception as error:
            which = f"samples {abridge(keys, 64)}" if suspects is keys else f"sample {suspects}"
            add_note(error, f"This happened while loading {which} of the {name} dataset.")
            raise


def collated(samples: Any, collate: Callable[[Any], Any] | None) -> Any:
    if collate is not None:
        return collate(samples)
    try:
        return default_collate(samples)
    except (TypeError, RuntimeError) as error:
        add_note(
            error, "Samples that torch cannot stack, such as graphs or ragged ones, need Data(collate=...)."
        )
        raise


def add_note(error: Exception, note: str) -> None:
    """Say more under the traceback, and leave the error what it is."""
    if hasattr(error, "add_note"):
        error.add_note(note)
    else:  # Python 3.10
        log.error(note)


def _is_selectable(tensor: Any) -> bool:
    plain = type(tensor) is torch.Tensor and tensor.layout is torch.strided and not tensor.is_nested
    return plain and tensor.dtype in _SELECTABLE


def _fetches_at_once(dataset: Any) -> bool:
    """Whether it has a `__getitems__` that knows of its `__getitem__`.

    One that is inherited from above an override does not, and nor does one that `__getattr__` finds elsewhere.
    """
    if not callable(getattr(dataset, "__getitems__", None)):
        return False
    for owner in (dataset, *type(dataset).__mro__):
        own = getattr(owner, "__dict__", {})
        if "__getitems__" in own:
            # These two call the `__getitems__` of what they hold.
            held = [dataset.dataset] if owner is Subset else dataset.datasets if owner is StackDataset else []
            held = held.values() if isinstance(held, dict) else held
            return all(_fetches_at_once(each) for each in held if hasattr(each, "__getitems__"))
        if "__getitem__" in own:
            break
    return False
