"""Makes the backward pass of fused attention deterministic.

Its kernels take their deterministic path only in torch's strict mode, where any other operation that lacks
one is an error. So they alone run in that mode. The dispatcher arranges it, since compiled code calls it too.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

CUDA_OPERATORS = (
    "_scaled_dot_product_flash_attention_backward",
    "_scaled_dot_product_efficient_attention_backward",
)
# Every call passes this key just before its kernel, and attention has no use of its own for it.
_KEY = torch.DispatchKey.BackendSelect


@contextmanager
def strictly(operators: Sequence[str]) -> Iterator[None]:
    library = torch.library.Library("aten", "IMPL")
    try:
        for name in operators:
            kernel = partial(_call_strictly, getattr(torch.ops.aten, name).default)
            library.impl(name, kernel, _KEY.name, with_keyset=True)
        yield
    finally:
        library._destroy()


def _call_strictly(operator: Any, keys: Any, *arguments: Any, **options: Any) -> Any:
    mode = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("error" if mode else "default")  # the user may have turned it off
    try:
        return operator.redispatch(keys.remove(_KEY), *arguments, **options)
    finally:
        torch.set_deterministic_debug_mode(mode)
