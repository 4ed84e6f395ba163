"""Wraps torch's operators in the dispatcher.

Compiled code passes there too, and unlike a dispatch mode this changes neither what is compiled nor which
kernels are chosen.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

# Called with the operator's name, a function that runs it, and its positional arguments.
Wrapper = Callable[[str, Callable[[], Any], Sequence[Any]], Any]

# Every call passes this key just before its kernel, and only operators that take no tensor have a use for it.
_KEY = torch.DispatchKey.BackendSelect
_wrappers: dict[str, list[Wrapper]] = {}  # a key holds one kernel, so they share it


@contextmanager
def wrapped(names: Sequence[str], wrapper: Wrapper) -> Iterator[None]:
    """Inside, all calls of these aten operators go through `wrapper`, on every thread."""
    with ExitStack() as undo:
        library = torch.library.Library("aten", "IMPL")
        undo.callback(library._destroy)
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
