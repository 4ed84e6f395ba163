"""Reads the stacks that `faulthandler` dumps, and says where a rank hangs."""

import os
import re
import sysconfig
from traceback import FrameSummary, StackSummary

_THREAD = re.compile(r"^(?:Current thread|Thread) (0x[0-9a-f]+).*\n((?:  .*\n)*)", re.MULTILINE)
_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')
_COLLECTIVES = ("/torch/distributed/", "/torch/nn/parallel/", "/torch/autograd/")

Stack = list[FrameSummary]  # the innermost frame comes last


def parse(dump: str) -> dict[int, Stack]:
    """The stack of each thread, by its identifier."""
    return {int(thread, 16): _frames(lines) for thread, lines in _THREAD.findall(dump)}


def _frames(lines: str) -> Stack:
    plain = lines.encode("ascii", "replace").decode("unicode_escape", "replace")
    stack = [FrameSummary(file, int(line), name) for file, line, name in reversed(_FRAME.findall(plain))]
    # A forked worker still has the frames that its parent had.
    return stack[next((n for n, frame in enumerate(stack) if frame.name == "_worker_loop"), 0) :]


def show(title: str, stack: Stack) -> str:
    return f"The stack of {title}:\n{''.join(StackSummary.from_list(stack).format())}"


def in_debugger(stack: Stack) -> bool:
    return any(os.path.basename(frame.filename).startswith(("bdb.py", "pydevd")) for frame in stack)


def in_collective(stack: Stack) -> bool:
    return bool(stack) and any(folder in stack[-1].filename for folder in _COLLECTIVES)


def place(stack: Stack) -> str | None:
    """The innermost line that is neither Python's nor torch's."""
    for frame in reversed(stack):
        file = frame.filename
        pythons = file.startswith((sysconfig.get_path("stdlib"), "<frozen")) and "-packages/" not in file
        if not pythons and "/torch/" not in file:
            return f"{os.path.basename(file)}:{frame.lineno} in {frame.name}"
    return None


def culprit(rank: int, own: Stack, children: list[Stack], *, waiting: bool) -> str:
    """Who is stuck, and where. `waiting`: the rank is in an exchange with others."""
    if any(frame.filename.endswith("/utils/data/dataloader.py") for frame in own):
        for stack in children:
            if stack[0].name == "_worker_loop" and (line := place(stack)):
                return f"a loader worker of rank {rank} is stuck at {line}"
    state = "waits for another rank, the network or its device" if waiting else "is stuck"
    return f"rank {rank} {state} at {place(own) or 'a place that it could not report'}"
