"""The launchers of this machine: the foreground, which is the launching process itself, and a queue."""

import logging
import math
import os
import signal
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from onward import signals
from onward.config import resolvers
from onward.config.schema import Settings
from onward.job import execution
from onward.launch import devices, outcomes, warm
from onward.launch.forking import Process
from onward.launch.metering import metered
from onward.launch.ranks import output_file
from onward.launch.supervisor import CROWDED, Job
from onward.run import disk, placement
from onward.run.status import State
from onward.tracking import mirror

log = logging.getLogger("onward.launchers")

_ADVANCE_SECONDS = 0.02
_RETRY_SECONDS = 1  # another launch may have let go of a GPU
_ALL_TAKEN = (
    "Waiting for GPUs that another launch holds. To share them, set launcher.runs_per_gpu=2; "
    "to do without, device=cpu."
)


class Foreground:
    """Trains one run in this process, which may be a rank of torchrun's. A handle is the exit code."""

    detached = False

    def check(self, settings: Settings) -> None:
        """Leases a GPU if one is free, which must happen before torch has looked for any."""
        devices.lease_for_this_process(settings.device, settings.launcher.runs_per_gpu)

    def submit(self, jobs: Sequence[Job]) -> list[int]:
        (job,) = jobs
        if placement.own().size == 1 and not self._wait_for_gpu(job):
            return [128 + (signals.pending() or signal.SIGTERM)]
        train = partial(execution.execute, job.run)
        return [metered(job, train) if placement.own().size == 1 else train()]

    def _wait_for_gpu(self, job: Job) -> bool:
        """False if the run was stopped while other launches held every GPU."""
        if not devices.lease_for_this_process(job.device, job.settings.runs_per_gpu):
            log.info(_ALL_TAKEN)
        while not devices.lease_for_this_process(job.device, job.settings.runs_per_gpu):
            if signals.pending() or job.run.stop_request.exists():
                return False
            time.sleep(_RETRY_SECONDS / 2)
        return True

    def state(self, handle: int, directory: Path) -> State:
        return handle

    def cancel(self, handles: Sequence[int]) -> None:
        signals.request(signal.SIGTERM)


@dataclass(eq=False)
class _Entry:
    """A job in the queue, and the devices that it needs and has leased."""

    job: Job
    need: devices.Need
    state: State = "queued"
    gpus: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        return f"GPU {','.join(self.gpus)}" if self.gpus else ""


class LocalQueue:
    """Starts each job as the GPUs and CPUs that it needs come free. It moves on when it is asked for a state."""

    detached = False

    def __init__(self) -> None:
        self._waiting: list[_Entry] = []
        self._started: dict[_Entry, Process] = {}
        self._advanced = self._tried = -math.inf
        self._said_waiting = False
        self._mirror = mirror.shared()

    def check(self, settings: Settings) -> None:
        devices.need(devices.ranks(settings.launcher, settings.device), settings.device)

    def submit(self, jobs: Sequence[Job]) -> list[_Entry]:
        """A packed job submits its runs one by one, as it claims them."""
        entries = [_Entry(job, _need(job)) for job in jobs]
        if not hasattr(self, "_pool"):
            settings = jobs[0].settings
            needs = [entry.need for entry in entries] * ((jobs[0].pack and settings.max_parallel) or 1)
            limits = settings.runs_per_gpu, settings.max_parallel
            self._pool = devices.Pool(needs, devices.gpus(), resolvers.cpu_count(), *limits)
        self._waiting += entries
        self._tried = -math.inf
        return entries

    def state(self, handle: _Entry, directory: Path) -> State:
        if time.monotonic() - self._advanced > _ADVANCE_SECONDS:
            ended = [entry for entry, process in self._started.items() if process.poll() is not None]
            for entry in ended:
                with outcomes.unless_gone():
                    self._collect(entry, self._started.pop(entry).wait())
                if self._mirror:
                    self._mirror.end(entry.job.run)
            if self._mirror:
                self._mirror.revive()
            if not signals.pending() and (ended or time.monotonic() - self._tried > _RETRY_SECONDS):
                self._start_what_fits()
            self._advanced = time.monotonic()
        return handle.state

    def cancel(self, handles: Sequence[_Entry]) -> None:
        for entry in handles:
            if entry in self._started:
                self._started[entry].send_signal(signals.pending() or signal.SIGTERM)
            elif entry.state == "queued":
                entry.state = "cancelled"
        self._waiting = [entry for entry in self._waiting if entry.state == "queued"]

    def _start_what_fits(self) -> None:
        self._tried = time.monotonic()
        unmet = set()
        for entry in self._waiting:
            if entry.need in unmet or (gpus := self._pool.lease(entry.need)) is None:
                unmet.add(entry.need)
            elif entry.job.run.stop_request.exists() or not (entry.job.program or entry.job.run.exists()):
                self._pool.release(entry.need, gpus)
                entry.state = "cancelled"
            else:
                entry.gpus = gpus
                self._started[entry] = self._start(entry.job, entry.need, gpus)
                entry.state = "running"
        self._waiting = [entry for entry in self._waiting if entry.state == "queued"]
        if self._waiting and not self._started:
            self.cancel([entry for entry in self._waiting if entry.job.run.stop_request.exists()])
            if not self._said_waiting:
                self._said_waiting = True
                log.info(_ALL_TAKEN)

    def _start(self, job: Job, need: devices.Need, gpus: list[str]) -> Process:
        variables = {**os.environ, **devices.showing(gpus)}
        if not job.program:
            variables |= self._pool.variables(need, gpus)
            variables |= self._mirror.add(job.run, job.code) if self._mirror else {}
        if not job.is_as_typed:
            threads = need.threads or os.environ.get("OMP_NUM_THREADS") or self._pool.threads
            variables["OMP_NUM_THREADS"] = str(threads)
        if job.in_pipeline:  # stages share the CPUs, and a thread that spins would hold up the others'
            variables.setdefault("GOMP_SPINCOUNT", "10000")
        with ExitStack() as stack:
            output = None
            if job.has_log:
                disk.make_folder(job.run.logs)
                output = stack.enter_context(
                    disk.writing(job.run.logs, lambda: output_file(job, 0).open("ab"))
                )
            return warm.start(job, variables, output)

    def _collect(self, entry: _Entry, code: int) -> None:
        self._pool.release(entry.need, entry.gpus)
        entry.state = code
        job = entry.job
        if job.program or not outcomes.holds_ticket(record := job.run.read(), job.slurm_job, job.owner):
            return
        abandoned = record.status in ("queued", "running") and (code < 0 or not job.run.writer_lock.is_held())
        if abandoned and code != CROWDED:
            cause = "The process that watched over the ranks died, and they with it."
            outcomes.record_crash(job.run, cause, slurm_job=job.slurm_job, ranks=job.ranks, transient=True)
        retried = abandoned and job.retries is not None and code < 0  # the next one counts the starts
        if (retried or code == CROWDED) and not signals.pending():
            entry.need = _need(job)
            entry.state = "queued"
            self._waiting.insert(0, entry)


def _need(job: Job) -> devices.Need:
    if job.program:  # like `onward eval`, one that was typed runs beside whatever trains
        return devices.need(job.ranks, job.device if job.in_pipeline else "cpu")
    return devices.need(job.ranks, job.device, job.run.read())
