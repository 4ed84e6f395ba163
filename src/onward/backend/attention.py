"""Makes the backward pass of fused attention deterministic.

Its kernels take their deterministic path only in torch's strict mode, where any other operation that lacks
one is an error. So they alone run in that mode. The dispatcher arranges it, since compiled code calls it too.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from onward.backend import operators

CUDA_OPERATORS = (
    "_scaled_dot_product_flash_attention_backward",
    "_scaled_dot_product_efficient_attention_backward",
)


def strictly(names: Sequence[str]) -> AbstractContextManager[None]:
    return operators.wrapped(names, _call_strictly)


def _call_strictly(name: str, run: Callable[[], Any], arguments: Sequence[Any]) -> Any:
    mode = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("error" if mode else "default")  # the user may have turned it off
    try:
        return run()
    finally:
        torch.set_deterministic_debug_mode(mode)
