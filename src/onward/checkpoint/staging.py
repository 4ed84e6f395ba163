"""The host's copy of the state, from which a checkpoint is written while training goes on."""

import logging
import mmap
import os
import weakref
from collections.abc import Container, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch

from onward.backend.device import Device

log = logging.getLogger(__name__)

Tables = Mapping[str, Mapping[str, torch.Tensor]]  # file name -> key -> tensor
_Place = tuple[str, str, torch.Size, torch.dtype]

# Bytes. torch's allocator rounds pinned memory up to a power of two, so it serves only what is smaller.
_LARGE = 1 << 16
_PORTABLE = 1  # cudaHostRegisterPortable


class Staging:
    """Owns a reused buffer for each tensor, and the thread that pins those of a GPU's tensors."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._buffers: dict[_Place, Future[torch.Tensor]] = {}
        self._pinner = ThreadPoolExecutor(1, "onward-pin")
        self._refused = False

    def reserve(self, tables: Tables) -> None:
        """Start pinning, which takes seconds that a preempted job does not have. Returns at once."""
        wanted = {place: tensor for *_, place, tensor in _places(tables)}
        self._buffers = {place: each for place, each in self._buffers.items() if place in wanted}
        for place, tensor in wanted.items():
            if place not in self._buffers and _on_gpu(tensor):
                self._buffers[place] = self._pinner.submit(self._pinned, tensor.shape, tensor.dtype)

    def copy(
        self, tables: Tables, lent: Container[tuple[str, str]] = ()
    ) -> dict[str, dict[str, torch.Tensor]]:
        """Returns once the tensors may change again. Those `lent`, by file and key, are passed on as they are."""
        self.reserve(tables)
        staged: dict[str, dict[str, torch.Tensor]] = {name: {} for name in tables}
        for name, key, place, tensor in _places(tables):
            if place[:2] in lent:
                staged[name][key] = staged[name].get(place[1], tensor.detach())
                continue
            if place not in self._buffers:
                self._buffers[place] = Future()
                self._buffers[place].set_result(torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu"))
            staged[name][key] = buffer = self._buffers[place].result()
            if place[1] == key:
                buffer.copy_(tensor, non_blocking=tensor.is_cuda)
        self._device.synchronize()
        return staged

    def close(self) -> None:
        self._pinner.shutdown(cancel_futures=True)
        self._buffers = {}

    def _pinned(self, shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
        """Only on the pinner's thread: CUDA keeps a thread's last error, and blames its next kernel for it."""
        torch.cuda.set_device(self._device.torch)
        size = shape.numel() * dtype.itemsize
        if size < _LARGE:
            return _small(shape, dtype)
        # Shared, since a fork copies private pages that are pinned, and loader workers are forked each epoch.
        memory = mmap.mmap(-1, size, flags=mmap.MAP_SHARED)
        np.frombuffer(memory, np.uint8)[:: mmap.PAGESIZE] = 0  # or CUDA makes the pages, holding its lock
        buffer = torch.frombuffer(memory, dtype=torch.uint8).view(dtype).view(shape)
        if self._refused:
            return buffer
        if code := int(torch.cuda.cudart().cudaHostRegister(buffer.data_ptr(), size, _PORTABLE)):
            self._refused = True
            log.warning(
                f"Memory for checkpoints could not be pinned (CUDA error {code}), so saves are slower."
            )
        else:
            weakref.finalize(buffer, _unpin, buffer.data_ptr(), memory, os.getpid()).atexit = False
        return buffer


def _places(tables: Tables) -> Iterator[tuple[str, str, _Place, torch.Tensor]]:
    """Each tensor's file, key and buffer. Tied weights share the first one's."""
    for name, table in tables.items():
        first: dict[object, str] = {}
        for key, tensor in table.items():
            memory = tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
            yield name, key, (name, first.setdefault(memory, key), tensor.shape, tensor.dtype), tensor


def _on_gpu(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda


def _small(shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)


def _unpin(address: int, memory: mmap.mmap, owner: int) -> None:
    """`memory` is given so that it outlives its pinning. A fork must not call CUDA."""
    if os.getpid() == owner:
        torch.cuda.cudart().cudaHostUnregister(address)
