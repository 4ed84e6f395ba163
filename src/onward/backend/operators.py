"""Wraps torch's operators in the dispatcher.

Compiled code passes there too, and unlike a dispatch mode this changes neither what is compiled nor which
kernels are chosen.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from onward.backend import compat

# Called with the operator's name, a function that runs it, and its positional arguments.
Wrapper = Callable[[str, Callable[[], Any], Sequence[Any]], Any]

# Every call passes this key just before its kernel, and only operators that take no tensor have a use for it.
_KEY = torch.DispatchKey.BackendSelect
CUDA_ATTENTION = (
    "_scaled_dot_product_flash_attention_backward",
    "_scaled_dot_product_efficient_attention_backward",
    "_flash_attention_backward",  # of variable length
)
_wrappers: dict[str, list[Wrapper]] = {}  # a key holds one kernel, so they share it


@contextmanager
def wrapped(names: Sequence[str], wrapper: Wrapper) -> Iterator[None]:
    """Inside, all calls of these aten operators go through `wrapper`, on every thread."""
    with ExitStack() as undo:
        library = torch.library.Library("aten", "IMPL")
        undo.callback(compat.destroy_library, library)
        for name in names:
            if not _wrappers.setdefault(name, []):
                for operator in _overloads(name):
                    kernel = torch.compiler.disable(partial(_call, name, operator))
                    library.impl(operator, kernel, _KEY.name, with_keyset=True)
            _wrappers[name].append(wrapper)
            undo.callback(_wrappers[name].remove, wrapper)
        yield


def _overloads(name: str) -> list[Any]:
    packet = getattr(torch.ops.aten, name)
    return [getattr(packet, each) for each in ("default", "out") if each in packet.overloads()]


def _call(name: str, operator: Any, keys: Any, /, *arguments: Any, **options: Any) -> Any:
    run = partial(operator.redispatch, keys.remove(_KEY), *arguments, **options)
    for wrapper in _wrappers[name]:
        run = partial(wrapper, name, run, arguments)
    return run()


def strictly(names: Sequence[str]) -> AbstractContextManager[None]:
    """Inside, these operators alone run in torch's strict deterministic mode.

    Fused attention takes its deterministic path only in that mode, where any operation that lacks one is an error.
    """
    return wrapped(names, _call_strictly)


def _call_strictly(name: str, run: Callable[[], Any], arguments: Sequence[Any]) -> Any:
    mode = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("error" if mode else "default")  # the user may have turned it off
    try:
        return run()
    finally:
        torch.set_deterministic_debug_mode(mode)
