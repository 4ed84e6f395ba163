"""Checks a task's own exchanges between ranks, when the ranks' micro-batches differ in size.

Given tensors of different sizes, gloo aborts the process and NCCL hangs or mixes them up. Neither can be caught.
"""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch.distributed as dist

from onward.data.batch import MicroBatch
from onward.errors import InputError
from onward.parallel.ranks import Ranks

# The methods of a process group that need one size on all ranks, and the place of that tensor in their arguments.
_METHODS = {"allgather": 1, "all_gather_single": 1, "allreduce": 0, "reduce_scatter_single": 1}
# The others that move tensors. Which of them exist depends on the release of torch.
_MOVING = re.compile(r"_?(all|broadcast|reduce|gather|scatter|send|recv)")
_ALL_METHODS = [name for name in vars(dist.ProcessGroup) if _MOVING.match(name)]
_UNCHECKED = nullcontext()


def checked_exchanges(
    micro: MicroBatch, ranks: Ranks, *, elastic: bool = False
) -> AbstractContextManager[None]:
    """Around a call of the task."""
    if elastic and ranks.size > 1:
        return _checked(None, ranks)
    return _UNCHECKED if micro.uneven is None else _checked(micro.uneven, ranks)


@contextmanager
def _checked(advice: str | None, ranks: Ranks) -> Iterator[None]:
    """Without `advice`, any exchange is refused."""
    busy = False
    task_thread = threading.get_ident()  # a save in the background has exchanges of its own

    def wrap(method: Callable[..., Any], place: int) -> Callable[..., Any]:
        def call(group: Any, *arguments: Any, **named: Any) -> Any:
            nonlocal busy
            checked = not busy and threading.get_ident() == task_thread
            if checked and advice is None:
                raise InputError(
                    "The task exchanges tensors between the ranks, so under strategy=elastic its result would "
                    "follow their number. Let it use its own micro-batch alone, or use strategy=ddp."
                )
            if checked and group.size() == ranks.size and len(arguments) > place:
                given = arguments[place]
                busy = True  # the comparison is an exchange too
                sizes = ranks.gather((given[0] if isinstance(given, list) else given).numel())
                busy = False
                if len(set(sizes)) > 1:
                    raise InputError(
                        f"The task exchanges tensors whose size differs between ranks, since {advice}"
                    )
            return method(group, *arguments, **named)

        return call

    # A torch function mode would see these calls too, but it changes which kernels the model runs.
    names = [name for name in _ALL_METHODS if advice is None or name in _METHODS]
    originals = {name: vars(dist.ProcessGroup)[name] for name in names}
    try:
        for name in originals:
            setattr(dist.ProcessGroup, name, wrap(getattr(dist.ProcessGroup, name), _METHODS.get(name, 0)))
        yield
    finally:
        for name, method in originals.items():
            setattr(dist.ProcessGroup, name, method)
