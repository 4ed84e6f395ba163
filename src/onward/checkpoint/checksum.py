"""Tells whether tensors have changed, on their own device, and even through `.data`, which torch's versions miss."""

import hashlib
from collections.abc import Iterable
from functools import cache

import torch
from torch.nn.functional import pad

_ROW = 1 << 14  # words of four bytes
_ROWS_AT_ONCE = 128


def checksums(tensors: Iterable[torch.Tensor]) -> list[str]:
    """Of each one's type, shape and bits. They are the same on any device, which is waited for once.

    A row of words is summed with random odd factors, modulo 2**64. A plain sum would miss a swap, or two signs
    that flip. A change to one word always shows, and any other is missed once in 2**32 times at worst.
    """
    summed = [(f"{each.dtype}{list(each.shape)}", _sum_rows(each)) for each in tensors]
    on_host = {}
    for device in {sums.device for _, sums in summed}:
        there = [sums for _, sums in summed if sums.device == device]
        on_host[device] = iter(torch.cat(there).cpu().split([len(sums) for sums in there]))
    return [
        hashlib.sha256(about.encode() + next(on_host[sums.device]).numpy().tobytes()).hexdigest()[:32]
        for about, sums in summed
    ]


def _sum_rows(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.detach().resolve_conj().resolve_neg().flatten()
    if flat.stride() != (1,) or flat.storage_offset() * flat.element_size() % 4 or flat.data_ptr() % 4:
        flat = flat.clone(memory_format=torch.contiguous_format)
    raw = flat.view(torch.uint8)
    factors = _factors(tensor.device)
    rows, left = divmod(len(raw), 4 * _ROW)
    whole, last = raw.split([len(raw) - left, left])
    parts = whole.view(torch.int32).view(rows, _ROW).split(_ROWS_AT_ONCE) if rows else ()
    if left:
        parts = (*parts, (pad(last, (0, -left % 4)) if left % 4 else last).view(torch.int32)[None])
    sums = [part.long().mul_(factors[: part.size(1)]).sum(1) for part in parts]
    return torch.cat(sums) if sums else factors[:0]


@cache
def _factors(device: torch.device) -> torch.Tensor:
    """Not from a generator, whose numbers may differ in another version: checkpoints hold checksums."""
    random = bytearray(hashlib.shake_128(b"onward").digest(8 * _ROW))
    return (torch.frombuffer(random, dtype=torch.int64) | 1).to(device)
