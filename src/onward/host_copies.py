"""The host's side of a batch that was sent to a device, so that a task can read it without waiting."""

from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from onward.backend import compat

_originals = WeakTensorKeyDictionary()


def remember(moved: Tensor, original: Tensor) -> Tensor:
    """Returns `moved`. Only ids are kept, for as long as it lives."""
    if original.is_cpu and not (moved.is_cpu or moved.is_floating_point() or moved.is_inference()):
        _originals[moved] = original, compat.version(moved)
    return moved


def on_host(tensor: Tensor) -> Tensor | None:
    """None if only the device knows its values."""
    if tensor.is_cpu:
        return tensor
    original, version = _originals.get(tensor, (None, None))
    return original if original is not None and version == compat.version(tensor) else None
