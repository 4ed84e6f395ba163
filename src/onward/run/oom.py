"""Tells a kill for want of the host's memory from any other. Imports little, since each of srun's tasks does."""

import math
import re
import signal
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from onward.run.record import Record

CAUSE = "Killed for running out of memory on the host"
SAVINGS = "lower workers or launcher.ranks, or hold less data in memory"
# SLURM's exit code for a task that it saw killed for memory.
CODE = 253
POLL_SECONDS = 5
_RECENT_SECONDS = 60  # a rank outlives its loader's worker by a little
# A task's own line, and SLURM's for a cgroup's kill and for its own.
_REPORT = re.compile(
    rf"Error: rank \d+: {CAUSE}|srun: error: .*: Out Of Memory$"
    r"|(slurmstepd\S*|\[\S+\]) error: .*(Detected \d+ oom.kill event|exceeded memory limit)".encode()
)


class Kills:
    """Follows the kernel's count of the processes that it has killed for memory. Ask every `POLL_SECONDS`."""

    def __init__(self, within: str = "") -> None:
        """Only a count whose path has `within` is heeded."""
        self._counter = next(
            (path for path in _counters() if within in path and _count(path) is not None), None
        )
        self._count = self._counter and _count(self._counter)
        self._last = -math.inf

    def any_recent(self) -> bool:
        if self._counter and (count := _count(self._counter)) not in (None, self._count):
            self._count = count
            self._last = time.monotonic()
        return time.monotonic() - self._last < _RECENT_SECONDS


def explains(code: int, record: "Record") -> bool:
    """Whether a rank or its loader's worker has ended as one killed for memory does. A count includes neighbours."""
    if record.status == "failed":  # the watchdog too kills, but it gives its reason first
        return "is killed by signal: Killed" in (record.attempts[-1].error or "")
    return code == -signal.SIGKILL


def _counters() -> list[str]:
    """Those of this process's cgroup, in both versions, and the machine's, which counts other people's too."""
    groups = ""
    with suppress(OSError), open("/proc/self/cgroup", errors="surrogateescape") as file:
        groups = file.read()
    return [
        *(f"/sys/fs/cgroup/memory{path}/memory.oom_control" for path in re.findall(r":memory:(.*)", groups)),
        *(f"/sys/fs/cgroup{path}/memory.events" for path in re.findall(r"(?m)^0::(.*)", groups)),
        "/proc/vmstat",
    ]


def _count(path: str) -> int | None:
    with suppress(OSError), open(path) as file:
        return next((int(line.split()[1]) for line in file if line.startswith("oom_kill ")), None)
    return None


def is_reported(output: Path, start: int = 0) -> bool:
    """Whether a SLURM job's `output` tells of one, after byte `start`."""
    with output.open("rb") as file:
        file.seek(start)
        return any(map(_REPORT.match, file))


def describe(more: str = "Give it more memory") -> str:
    return f"{CAUSE}. {more}, or {SAVINGS}."
