"""Writes safetensors files straight from the tensors' memory, which lets tied weights be stored."""

import errno
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, TensorSpec, serialize_file

from onward.errors import InputError


def _spec(key: str, tensor: torch.Tensor) -> TensorSpec:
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
        raise OSError(errno.EIO, str(error).rpartition("error: ")[2]) from None
    path.chmod(mode)
