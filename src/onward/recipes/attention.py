"""Attention within each document of a packed row: by flash's variable-length kernel on a GPU, or else by a mask."""

import logging
from typing import Any

import torch
from torch import Tensor

from onward.host_copies import on_host

log = logging.getLogger(__name__)

TOKENS_PER_BOUND = 32
SPARE_BOUNDS = 32


def document_bounds(positions: Tensor, compiled: bool) -> Tensor | None:
    """Where each document begins in the rows end to end, and then their end. For the compiler, empty ones follow.

    None if counting them would take a wait, or if they are too many: the kernel needs memory for each.
    """
    known = on_host(positions)
    room = positions.numel() // TOKENS_PER_BOUND + SPARE_BOUNDS
    if known is None or (count := int((known == 0).sum())) > room:
        return None
    numbers = torch.arange(1, (room if compiled else count) + 2, device=positions.device)
    return torch.searchsorted((positions == 0).flatten().cumsum(0), numbers, out_int32=True)


def document_mask(positions: Tensor) -> Tensor:
    """Which keys each query sees, as (batch, 1, query, key): those of its own document, up to itself."""
    return _within((positions == 0).cumsum(1))


def mask_of_bounds(bounds: Tensor, query: Tensor) -> Tensor:
    places = torch.arange(query.size(0) * query.size(2), device=bounds.device, dtype=bounds.dtype)
    return _within(torch.searchsorted(bounds, places, right=True).view(len(query), -1))


def _within(documents: Tensor) -> Tensor:
    return (documents[:, None, :, None] == documents[:, None, None, :]).tril()


def has_kernel(device: torch.device) -> bool:
    """It computes only in half precision."""
    if not (device.type == "cuda" and torch.version.cuda and torch.__version__ >= "2.11"):
        return False
    built = torch.backends.cuda.is_flash_attention_available() and torch.backends.cuda.flash_sdp_enabled()
    return built and torch.cuda.get_device_capability(device) >= (8, 0) and torch.is_autocast_enabled("cuda")


def passes_trial(device: torch.device) -> bool:
    """Whether the kernel's result and gradients are the mask's. The numbers are fixed, so attempts decide alike."""
    positions = torch.cat([torch.arange(length) for length in (150, 1, 41, 192)]).view(2, -1)
    bounds: Any = document_bounds(positions, compiled=True)
    numbers = torch.randn(4, 2, 2, 192, 64, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    *given, slope = (each.to(device).requires_grad_() for each in numbers)

    def with_gradients(mixed: Tensor) -> Tensor:
        return torch.stack([mixed, *torch.autograd.grad((mixed * slope).sum(), given)]).flatten(1)

    with torch.enable_grad(), torch.autocast(device.type, enabled=False):
        query, key, value = given
        scores = (query @ key.mT / 4).where(document_mask(positions).to(device), -torch.inf)
        expected = with_gradients(scores.softmax(-1) @ value)
        try:
            found = with_gradients(
                attend(query, key, value, bounds.to(device), 1 / 4).transpose(1, 2).float()
            )
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError) as error:
            log.warning(
                "Packed rows take a mask, since torch's variable-length attention fails here: %s", error
            )
            return False
    if not (agrees := bool(((found - expected).norm(dim=1) < 0.05 * expected.norm(dim=1)).all())):
        log.warning("Packed rows take a mask, since torch's variable-length attention is wrong here.")
    return agrees


def suits_kernel(query: Tensor, value: Tensor, dropout: float) -> bool:
    """Some GPUs have no backward pass for larger heads."""
    size = query.size(-1)
    return not dropout and size == value.size(-1) and size % 8 == 0 and size <= 192


def attend(query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, scale: float | None = None) -> Tensor:
    """From (batch, head, position, size) to (batch, position, head, size)."""
    from torch.nn.attention import varlen

    rows, heads, length, size = query.shape
    half = torch.get_autocast_dtype("cuda")

    def flat(each: Tensor) -> Tensor:
        shared = each.to(half).transpose(1, 2)[:, :, :, None].expand(-1, -1, -1, heads // each.size(1), -1)
        return shared.reshape(rows * length, heads, size).contiguous()

    mixed: Any = varlen.varlen_attn(
        flat(query), flat(key), flat(value), bounds, bounds, length, length, scale=scale, window_size=(-1, 0)
    )
    return torch.unflatten(mixed, 0, (rows, length))
