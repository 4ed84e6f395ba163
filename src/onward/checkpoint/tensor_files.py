"""Writes safetensors files straight from the tensors' memory, which lets tied weights be stored."""

import errno
import logging
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, TensorSpec, serialize_file

from onward.backend.tensors import is_wrapper
from onward.errors import InputError, abridge

log = logging.getLogger(__name__)

_LARGEST_MADE_DENSE = 1 << 28  # elements
_PICKLE = 'Save the whole state with torch.save(onward.Run(RUN).weights(), "model.pt").'


def storable(weights: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """A model's state as one file can hold it, in forms that `load_weights` reads. Says what it changes."""
    tensors = {}
    changed: dict[str, list[str]] = {}
    for key, value in weights.items():
        if value is None:
            changed.setdefault("Left out, since they are None", []).append(key)
            continue
        if not isinstance(value, torch.Tensor):
            raise InputError(f"{key} is a {type(value).__name__}, which safetensors cannot hold. {_PICKLE}")
        if value.layout is not torch.strided:
            if value.numel() > _LARGEST_MADE_DENSE:
                raise InputError(f"{key} is sparse, and too large to write dense for safetensors. {_PICKLE}")
            changed.setdefault("Written dense, since safetensors has no sparse tensors", []).append(key)
            value = value.to_dense()
        if value.is_complex() and value.dtype != torch.complex64:
            changed.setdefault(
                f"Written as pairs of floats, since safetensors has no {value.dtype}", []
            ).append(key)
            value = torch.view_as_real(value)
        tensors[key] = value
    for change, keys in changed.items():
        log.warning(f"{change}: {abridge(keys)}.")
    return tensors


def _spec(key: str, tensor: torch.Tensor) -> TensorSpec:
    if is_wrapper(tensor):
        raise InputError(
            f"{key} is a {type(tensor).__name__}, which safetensors cannot hold. Make it a plain tensor."
        )
    dtype = str(tensor.dtype).removeprefix("torch.")
    try:
        return TensorSpec(dtype=dtype, shape=tensor.shape, data_ptr=tensor.data_ptr(), data_len=tensor.nbytes)
    except (SafetensorError, RuntimeError):
        raise InputError(
            f"{key} is a {tensor.dtype} tensor of a kind that safetensors cannot hold. Convert it."
        ) from None


def check(tensors: Mapping[str, torch.Tensor]) -> None:
    for key, tensor in tensors.items():
        _spec(key, tensor)


def write(path: Path, tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str] | None = None) -> None:
    """The tensors are on the CPU."""
    check(tensors)
    packed = {key: tensor.resolve_conj().contiguous() for key, tensor in tensors.items()}
    # The library leaves a file that only its owner may read, where a colleague expects the folder's rules.
    path.touch()
    mode = path.stat().st_mode
    try:
        serialize_file(
            {key: _spec(key, each) for key, each in packed.items()},
            path,
            {"format": "pt", **(metadata or {})},
        )
    except SafetensorError as error:
        # The library gives the system's error as text, and its number decides the cure.
        if found := re.search(r"\(os error (\d+)\)", str(error)):
            raise OSError(int(found[1]), os.strerror(int(found[1]))) from None
        raise OSError(errno.EIO, str(error).rpartition("error: ")[2]) from None
    path.chmod(mode)
