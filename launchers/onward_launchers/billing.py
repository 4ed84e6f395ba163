"""Meters the SLURM job that this process is in, by SLURM's own clock, which counts whole seconds."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path

from onward import signals
from onward.run import meter, status
from onward_launchers import scontrol

# Set in a job that goes on as another. Its prefix keeps it from the jobs that this one submits.
_SINCE = "SLURM_BILLED_SINCE"
_ANSWER_SECONDS = 3


@contextmanager
def allocation(directory: Path) -> Iterator[None]:
    """Bill the job to a run, a stage or a packed sweep, from its start and so with `launcher.setup`."""
    nodes = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_JOB_CPUS_PER_NODE", "1"))
    cpus = sum(int(each) * int(count or 1) for each, count in nodes)
    gpus = int(os.environ.get("SLURM_GPUS_ON_NODE", 0)) * int(os.environ.get("SLURM_JOB_NUM_NODES", 1))
    job = str(status.own_slurm_job())
    start = os.environ.get(_SINCE) or os.environ.get("SLURM_JOB_START_TIME") or _ask(job, "StartTime")[1]
    holding = meter.Holding(meter.place(), list(map(str, range(gpus))), cpus, cpus, int(start))
    stopped_at = None

    def clock() -> int:
        """SLURM's stops at a requeue, a preemption or a cancel, though the job goes on until it has saved."""
        nonlocal stopped_at
        if signals.pending() and stopped_at is None:
            has_stopped, end = _ask(job, "EndTime")  # a requeued job has none, so the first answer is kept
            stopped_at = end if has_stopped else None
        return stopped_at or int(time.time())

    with meter.Meter(directory, holding, clock).running():
        yield
    os.environ[_SINCE] = str(int(holding.end))


def carried_on() -> dict[str, str]:
    """For a batch script that takes this process's place, so that no time is billed twice."""
    return {name: value for name, value in os.environ.items() if name == _SINCE}


def _ask(job: str, field: str) -> tuple[bool, int]:
    """Whether SLURM is ending the job, and one of its times: the present, if that is to come or unknown."""
    now = time.time()
    answer = scontrol.ask("scontrol", "show", "job", job, patience=0, timeout=_ANSWER_SECONDS).stdout
    found = re.search(rf"\b{field}=(\d[\d:T-]+)", answer)
    moment = min(now, datetime.fromisoformat(found[1]).timestamp()) if found else now
    return "JobState=COMPLETING" in answer, int(moment)
