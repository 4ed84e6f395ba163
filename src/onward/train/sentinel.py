"""The watchdog's side process, which needs neither the GIL nor the life of the rank that it watches.

It reports and ends a rank that makes no progress, and ends what a dead rank has left running.
"""

import ctypes
import mmap
import os
import re
import signal
import sys
import sysconfig
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from traceback import FrameSummary, StackSummary

import psutil

from onward.run import leftovers, placement

# Asks for a dump of the stacks. A process that has no handler for it ignores it.
DUMP_SIGNAL = signal.SIGURG
WORK, WAIT, LEAVE = range(3)

_POLL_SECONDS = 0.25
# For the other ranks to dump their stacks before this one's exit ends them.
_LINGER_SECONDS = 3
# For a disk or a terminal, which may be what hangs.
_PATIENCE_SECONDS = 5

_THREAD = re.compile(r"^(?:Current thread|Thread) (0x[0-9a-f]+).*\n((?:  .*\n)*)", re.MULTILINE)
_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')
_COLLECTIVES = ("/torch/distributed/", "/torch/nn/parallel/", "/torch/autograd/", "/parallel/one_host.py")

Stack = list[FrameSummary]  # the innermost frame comes last


class Shared(ctypes.Structure):
    """The memory that a rank and its sentinel share."""

    _fields_ = (
        ("progressed", ctypes.c_double),  # by the monotonic clock
        ("timeout", ctypes.c_double),  # in seconds
        ("born", ctypes.c_double),  # older children of the rank are not the run's
        ("thread", ctypes.c_uint64),  # the one that trains
        ("rank", ctypes.c_int),
        ("ranks", ctypes.c_int),
        ("order", ctypes.c_int),  # to the rank: WORK, WAIT or LEAVE
        ("attempt", ctypes.c_char * 32),  # its id, once it has one
    )

    @classmethod
    def in_file(cls, descriptor: int) -> "Shared":
        os.ftruncate(descriptor, ctypes.sizeof(cls))
        return cls.from_buffer(mmap.mmap(descriptor, ctypes.sizeof(cls)))


class Sentinel:
    """Owns the judgement that a rank hangs, and the list of the processes that the rank has started."""

    def __init__(self, run_dir: str, timeout: str, pid: int, memory: int, dumps: int) -> None:
        self._run_dir = run_dir
        self._timeout = timeout
        self._pid = pid
        self._shared = Shared.in_file(memory)
        self._shared.born = self._shared.born or psutil.Process().create_time()
        self._family = leftovers.ChildProcesses(
            pid, os.environ.get(leftovers.MARK, ""), self._shared.born, None
        )
        self._dumps = dumps
        self._children: set[psutil.Process] = set()
        self._next_search = 0.0
        self._writers: list[threading.Thread] = []

    def watch(self) -> None:
        try:
            with suppress(psutil.NoSuchProcess):
                self._rank = psutil.Process(self._pid)
                self._watch()
        finally:
            self._kill_children()
            self._wait_for_writers()  # the rank may have held the record's lock

    def _rank_lives(self) -> bool:
        return os.getppid() == self._pid

    def _watch(self) -> None:
        since = 0.0
        looked = time.monotonic()
        while self._rank_lives():
            now = time.monotonic()
            if now - looked > 1 or self._rank.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
                since += now - looked  # to be suspended is no hang
            looked = now
            since = max(since, self._shared.progressed)
            if now - since > self._shared.timeout:
                self._intervene()
                since = looked = time.monotonic()
            elif now > self._next_search:
                self._find_children()
            time.sleep(_POLL_SECONDS)

    def _find_children(self) -> None:
        start = time.process_time()
        self._children = {
            *filter(psutil.Process.is_running, self._children),
            *self._rank.children(recursive=True),
        }
        # The search reads the whole process table, and gets half a percent of a core.
        self._next_search = time.monotonic() + 200 * (time.process_time() - start)

    def _kill_children(self) -> None:
        for child in self._family.members(self._children):
            with suppress(psutil.Error):
                child.kill()

    def _dump(self, process: psutil.Process, seconds: float) -> dict[int, Stack]:
        start = size = os.fstat(self._dumps).st_size
        with suppress(psutil.Error):
            process.send_signal(DUMP_SIGNAL)
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            time.sleep(0.03)
            earlier, size = size, os.fstat(self._dumps).st_size
            if start < earlier == size:
                break
        return _parse_stacks(os.pread(self._dumps, size - start, start).decode(errors="replace"))

    def _intervene(self) -> None:
        self._shared.order = WAIT
        threads = self._dump(self._rank, 2)
        own = threads.pop(self._shared.thread, [])
        if _in_debugger(own):
            self._shared.order = WORK
            return
        try:
            self._find_children()
            self._report(own, [stack for stack in threads.values() if stack])
            time.sleep(_LINGER_SECONDS if self._shared.ranks > 1 else _POLL_SECONDS)
        finally:
            self._shared.order = LEAVE
            deadline = time.monotonic() + 2
            while self._rank_lives() and time.monotonic() < deadline:
                time.sleep(0.01)
            if self._rank_lives():  # it holds the GIL, and heeds no signal
                self._rank.kill()

    def _report(self, own: Stack, threads: list[Stack]) -> None:
        rank = self._shared.rank
        parts = [_show(f"another thread of rank {rank}", stack) for stack in threads]
        children = []
        for child in self._family.members(self._children):
            # A fork's main thread is the one that made it.
            if stack := self._dump(child, 0.3).get(self._shared.thread):
                children.append(stack)
                parts.append(_show(f"process {child.pid}, which rank {rank} started", stack))
        parts.append(_show(f"rank {rank}", own))
        waiting = self._shared.ranks > 1 and _in_collective(own)
        reason = (
            f"The watchdog saw no progress for {self._timeout} on {placement.host()}: "
            f"{_culprit(rank, own, children, waiting=waiting)}. If that is no hang, raise `watchdog`."
        )
        text = "".join(parts) + reason  # the last line is what `onward status` shows
        self._write(lambda: print(f"Error: {text}", file=sys.stderr, flush=True))
        self._write(lambda: self._record(text, delay=2 if waiting else 0))
        self._wait_for_writers()

    def _record(self, text: str, delay: float) -> None:
        from onward.run import writer
        from onward.run.directory import Run

        run = Run(self._run_dir)
        with suppress(OSError), run.log_file(self._shared.rank).open("a", errors="backslashreplace") as file:
            file.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} Error: {text}\n")
        time.sleep(delay)  # the first failure stands, and should be that of the rank which others wait for
        writer.record_failure(run, text, transient=True, attempt_id=self._shared.attempt.decode() or None)

    def _write(self, function: Callable[[], None]) -> None:
        self._writers.append(threading.Thread(target=function, daemon=True))
        self._writers[-1].start()

    def _wait_for_writers(self) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        for thread in self._writers:
            thread.join(max(0, deadline - time.monotonic()))


def _parse_stacks(dump: str) -> dict[int, Stack]:
    """The stack of each thread in what `faulthandler` has dumped, by its identifier."""
    return {int(thread, 16): _frames(lines) for thread, lines in _THREAD.findall(dump)}


def _frames(lines: str) -> Stack:
    plain = lines.encode("ascii", "replace").decode("unicode_escape", "replace")
    stack = [FrameSummary(file, int(line), name) for file, line, name in reversed(_FRAME.findall(plain))]
    # A forked worker still has the frames that its parent had.
    return stack[next((n for n, frame in enumerate(stack) if frame.name == "_worker_loop"), 0) :]


def _show(title: str, stack: Stack) -> str:
    return f"The stack of {title}:\n{''.join(StackSummary.from_list(stack).format())}"


def _in_debugger(stack: Stack) -> bool:
    return any(os.path.basename(frame.filename).startswith(("bdb.py", "pydevd")) for frame in stack)


def _in_collective(stack: Stack) -> bool:
    return bool(stack) and any(folder in stack[-1].filename for folder in _COLLECTIVES)


def _place(stack: Stack) -> str | None:
    """The innermost line that is neither Python's nor torch's."""
    for frame in reversed(stack):
        file = frame.filename
        pythons = file.startswith((sysconfig.get_path("stdlib"), "<frozen")) and "-packages/" not in file
        if not pythons and "/torch/" not in file:
            return f"{os.path.basename(file)}:{frame.lineno} in {frame.name}"
    return None


def _culprit(rank: int, own: Stack, children: list[Stack], *, waiting: bool) -> str:
    """Who is stuck, and where. `waiting`: the rank is in an exchange with others."""
    if any(frame.filename.endswith("/utils/data/dataloader.py") for frame in own):
        for stack in children:
            if stack[0].name == "_worker_loop" and (line := _place(stack)):
                return f"a loader worker of rank {rank} is stuck at {line}"
    state = "waits for another rank, the network or its device" if waiting else "is stuck"
    return f"rank {rank} {state} at {_place(own) or 'a place that it could not report'}"


if __name__ == "__main__":
    Sentinel(sys.argv[1], sys.argv[2], *map(int, sys.argv[3:])).watch()
    os._exit(0)  # a writer that is still stuck may hold the lock of standard error
