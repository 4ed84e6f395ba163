"""Meters a job's ranks on this machine, in or outside a packed job."""

import os
import time
from collections.abc import Callable

from onward.config import resolvers
from onward.launch import devices
from onward.launch.supervisor import Job
from onward.run import meter


def metered(job: Job, work: Callable[[], int]) -> int:
    """The exit code of `work`, which lasts as long as the ranks. Their leased GPUs are the first in sight."""
    if not job.has_log:  # it has no folder of its own
        return work()
    named = [] if job.device.lower() == "cpu" else [job.device]
    gpus = devices.gpus()[: job.ranks] if devices.wants_gpus(job.device) else named
    cpus = resolvers.cpu_count()
    threads = os.environ.get("OMP_NUM_THREADS", "")
    used = job.ranks * int(threads) if threads.isdigit() else cpus
    holding = meter.Holding(meter.place(), gpus, max(1, used), cpus, time.time())
    with meter.Meter(job.directory, holding).running() as running:
        code = work()
    if code == 2 and not job.program:  # a refusal leaves the run as it was
        running.discard()
    return code
