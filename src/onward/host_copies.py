"""The host's side of a batch that was sent to a device, so that a task can read it without waiting."""

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

_originals = WeakTensorKeyDictionary()


def remember(moved: Tensor, original: Tensor) -> Tensor:
    """Returns `moved`. Only int64, as ids and labels are, is kept, for as long as it lives."""
    if moved.dtype == torch.int64 and original.is_cpu and not (moved.is_cpu or moved.is_inference()):
        _originals[moved] = original, moved._version
    return moved


def on_host(tensor: Tensor) -> Tensor | None:
    """None if only the device knows its values."""
    if tensor.is_cpu:
        return tensor
    original, version = _originals.get(tensor, (None, None))
    return original if original is not None and version == tensor._version else None
