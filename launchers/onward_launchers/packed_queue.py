"""The queue inside a packed job: it claims runs from the backlog as its slots come free.

It is a job step, and so hears SLURM's signals and is in the user's container. It asks SLURM nothing.
"""

import json
import logging
import signal
import sys
import time
from dataclasses import replace
from typing import Any, NoReturn

from onward import signals, terminal
from onward.config import fields
from onward.config.launcher import LauncherSettings
from onward.errors import InputError
from onward.launch import launcher, outcomes
from onward.launch.supervisor import Job, outlasting, python
from onward.run import disk, files, status
from onward.run.directory import Run
from onward.search.sweep import Sweep
from onward.tracking import mirror
from onward_launchers.backlog import Contents, SweepScheduler
from onward_launchers.ending_job import EndingJob
from onward_launchers.local import LocalQueue

log = logging.getLogger("onward.launchers")

BAD_NODE = 69  # the exit code after a failure that the next run here would meet too
_POLL_SECONDS = 0.02


def command(job: Job, batch: str) -> list[str]:
    return python(main, job.code, str(job.directory), json.dumps(job.describe()), job.settings.target, batch)


def main() -> NoReturn:
    signals.catch_until_exit()
    signal.signal(signal.SIGINT, lambda number, _: signals.request(number))  # a second one must not end it
    directory, description, target, batch = sys.argv[1:]
    settings = replace(fields.fill(LauncherSettings, {}), option={"_target_": target})
    job = Job.from_description(directory, settings, json.loads(description))

    def work() -> int:
        with mirror.sharing():
            return PackedQueue(job, batch).work()

    sys.exit(terminal.exit_code(work))


class PackedQueue:
    """The runs of one batch that this job has claimed, and their handles in the local queue."""

    def __init__(self, job: Job, batch: str) -> None:
        self._job = job
        self._batch = batch
        self._id = str(status.own_slurm_job())
        ending = EndingJob(job, self._id, {})
        self._scheduler = SweepScheduler(job, self._id, ending)
        self._backlog = self._scheduler.backlog
        self._process = replace(status.this_owner(), slurm_job=self._id)
        self._queue = LocalQueue()
        self._handles: dict[Run, Any] = {}
        self._next_look = 0.0
        self._is_node_bad = False

    def work(self) -> int:
        """Until nothing is left to claim, or a signal has paused all."""
        with self._backlog.job_lock(self._id):
            outlasting(self._job, self._recover)
            cancelled = False
            while True:
                outlasting(self._job, self._advance)
                if not self._handles:
                    break
                if signals.pending() and not cancelled:
                    cancelled = True
                    self._queue.cancel(list(self._handles.values()))
                time.sleep(_POLL_SECONDS)
        return BAD_NODE if self._is_node_bad else signals.pending() and 128 + signals.pending()

    def _recover(self) -> None:
        """Give back what an earlier start of this job had no time to."""
        with self._backlog.editing() as contents:
            self._backlog.release_all(contents, self._batch, {self._id})

    def _advance(self) -> None:
        states = {run: self._queue.state(handle, run.path) for run, handle in self._handles.items()}
        ended = {run: state for run, state in states.items() if status.has_ended(state)}
        if self._handles and not ended and time.monotonic() < self._next_look:
            return
        for run, state in ended.items():
            with outcomes.unless_gone():
                self._conclude(run, state)
        contents = self._backlog.read()
        # The more jobs look at each other's locks, the less often each does.
        self._next_look = time.monotonic() + max(1, len(contents.jobs) / 2)
        is_waiting = any(
            not self._is_claimed(contents, name) for name in contents.waiting.get(self._batch, [])
        )
        if ended or not self._handles:
            self._pass_rung(contents)
        elif not (self._lost_jobs(contents) or (is_waiting and len(self._handles) < self._job.slots)):
            return
        with self._backlog.editing() as contents:
            for run in ended:
                self._backlog.release(contents, self._batch, run.path.name)
            self._backlog.release_all(contents, self._batch, self._lost_jobs(contents))
            self._handles = {run: handle for run, handle in self._handles.items() if run not in ended}
            self._fill(contents)

    def _conclude(self, run: Run, state: status.State | None) -> None:
        record = run.read()
        log.info(f"{run}: {record.status} at step {record.step}.")
        if (
            record.status != "failed"
            or record.failed_for_good()
            or not outcomes.holds_ticket(record, self._id)
        ):
            return
        if record.attempts[-1].bad_host:
            self._is_node_bad = True
            signals.request(signal.SIGTERM)
        elif state == 1 and not signals.pending():  # its supervisor has crashed, and would again
            outcomes.give_up(run)

    def _pass_rung(self, contents: Contents) -> None:
        """That reads every run, so it is left until no other could fill the slot."""
        if not contents.waiting.get(self._batch) and not signals.pending():
            with outcomes.unless_gone():
                self._scheduler.pass_rung(Sweep(self._job.directory.parent))

    def _is_claimed(self, contents: Contents, name: str) -> bool:
        """A rung's survivor waits again before the process that took it there has ended."""
        return name in contents.claims.get(self._batch, {})

    def _lost_jobs(self, contents: Contents) -> set[str]:
        others = set(contents.claims.get(self._batch, {}).values()) - {self._id}
        return {
            job
            for job in others
            if job not in contents.jobs or not self._backlog.job_lock(job).is_held(without_locks=True)
        }

    def _fill(self, contents: Contents) -> None:
        waiting = contents.waiting.get(self._batch, [])
        for name in list(waiting):
            if signals.pending() or len(self._handles) >= self._job.slots or self._id not in contents.jobs:
                return
            if not self._is_claimed(contents, name):
                run = self._backlog.run(name)
                if self._scheduler.is_waiting(run):
                    self._start(run, contents)
                waiting.remove(name)

    def _start(self, run: Run, contents: Contents) -> None:
        contents.claims.setdefault(self._batch, {})[run.path.name] = self._id
        self._backlog.write(contents)  # first, so that a kill leaves no ticket without its claim
        with run.editing() as record:
            if record.ticket and outcomes.holds_ticket(record, owner=self._job.owner):
                record.ticket.slurm_job = self._id
                record.ticket.cluster = contents.jobs[self._id].cluster
        disk.make_folder(run.logs)
        shared = outcomes.slurm_log(self._job.run, self._id)
        files.write_atomically(outcomes.slurm_log(run, self._id), f"The packed job's log is {shared}\n")
        try:
            (self._handles[run],) = self._queue.submit([self._job_of(run)])
        except InputError as error:
            outcomes.record_crash(run, str(error), slurm_job=self._id)
            self._backlog.release(contents, self._batch, run.path.name)

    def _job_of(self, run: Run) -> Job:
        job = launcher.job_of(run, launcher.settings_of(run), self._job.code, sweep=True)
        settings = replace(job.settings, max_parallel=self._job.slots)
        # It has the GPUs that a job of its own would have had, whatever it trains on.
        device = "auto" if settings.gpus_per_node else "cpu"
        job = replace(job, settings=settings, device=device, detached=False)
        return launcher.with_command(replace(job, owner=self._job.owner, pack=self._process))
