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
    start = int(os.environ.get(_SINCE) or os.environ.get("SLURM_JOB_START_TIME") or _past(job, "StartTime"))
    holding = meter.Holding(meter.place(), list(map(str, range(gpus))), cpus, cpus, start)

    def clock() -> int:
        """SLURM's stops at a requeue, a preemption or a cancel, though the job goes on until it has saved."""
        return _past(job, "EndTime") if signals.pending() else int(time.time())

    with meter.Meter(directory, holding, clock).running():
        yield
    os.environ[_SINCE] = str(int(holding.end))


def carried_on() -> dict[str, str]:
    """For a batch script that takes this process's place, so that no time is billed twice."""
    return {name: value for name, value in os.environ.items() if name == _SINCE}


def _past(job: str, field: str) -> int:
    """One of the job's times. The present, if that is still to come or the controller does not say."""
    answer = scontrol.ask("scontrol", "show", "job", job, patience=0, timeout=_ANSWER_SECONDS)
    found = re.search(rf"\b{field}=(\d[\d:T-]+)", answer.stdout)
    return int(min(time.time(), datetime.fromisoformat(found[1]).timestamp()) if found else time.time())
