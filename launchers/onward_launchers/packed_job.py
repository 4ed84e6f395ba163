"""A job that works through the runs of a sweep: it starts their queue, and comes back while any are left."""

import logging
import os
import signal
import subprocess
from contextlib import suppress
from dataclasses import replace

from onward import signals
from onward.errors import InputError, NoRoomError
from onward.launch import outcomes
from onward.launch.supervisor import STOPPED, Job, outlasting
from onward.run import oom
from onward_launchers import packed_queue, packing, sbatch, scontrol, srun
from onward_launchers.backlog import Submitter, SweepScheduler
from onward_launchers.ending_job import EndingJob
from onward_launchers.requeuer import Requeuer, count_kill, patiently

log = logging.getLogger("onward.launchers")

_POLL_SECONDS = 0.5


class PackedJob:
    """One start of the job. Its runs wait in the backlog whenever its queue is not training them."""

    def __init__(
        self, job: Job, number: str, ending: EndingJob, scheduler: SweepScheduler, requeuer: Requeuer
    ) -> None:
        self._job = job
        self._id = number
        self._ending = ending
        self._backlog = scheduler.backlog
        self._requeuer = requeuer
        self._output = outcomes.slurm_log(job.run, number)
        self._batch = ""

    def work(self, setup_error: str) -> int:
        """Returns the job's exit code."""
        if not (batch := outlasting(self._job, self._find_batch)):
            return 0
        self._batch = batch
        start = outlasting(self._job, self._output.stat).st_size
        if setup_error:
            print(setup_error, flush=True)
        code = 2 if setup_error else self._run_queue()
        if not outlasting(self._job, self._settle) or not code:
            return 0
        if self._requeuer.is_cancelled():
            signals.request(signal.SIGTERM)
            return STOPPED
        if code == packed_queue.BAD_NODE:
            self._requeuer.avoid(os.environ["SLURMD_NODENAME"], self._job.settings, [])
        elif not (signals.pending() or code - 128 in signals.PAUSING):
            refusal = srun.refusal(code, self._output)
            if refusal or not count_kill(self._job, self._id):
                cause = refusal or f"it exited with code {code} after: {outcomes.last_line(self._output)}"
                if oom.is_reported(self._output, start):
                    cause = oom.describe("Ask for more launcher.memory, or fewer runs in a job")
                outlasting(self._job, lambda: self._give_up(f"SLURM job {self._id} could not go on: {cause}"))
                return code
        self._come_back()
        return STOPPED

    def _find_batch(self) -> str | None:
        """None if the job has done its work in an earlier start, or its submitter never learnt of it."""
        with self._backlog.editing() as contents:  # which waits for the submitter
            return contents.jobs[self._id].batch if self._id in contents.jobs else None

    def _run_queue(self) -> int:
        job = replace(self._job, slots=packing.slots(self._job))
        nodes = os.environ["SLURM_JOB_NODELIST"]
        log.info(
            f"SLURM job {self._id} starts on {nodes} (restart {self._requeuer.restarts}), "
            f"and trains up to {job.slots} of the sweep's runs at a time."
        )
        command = packed_queue.command(job, self._batch)
        with sbatch.environment(packing.step_variables(job)):
            step = srun.start(
                replace(job, settings=replace(job.settings, ranks=1), program=command), command, 0
            )
        signalled = False
        while True:
            with suppress(subprocess.TimeoutExpired):
                code = step.wait(_POLL_SECONDS)
                # srun also exits with 0 when the job is taken from under it.
                return code or (
                    0 if self._requeuer.show().get("JobState", "RUNNING") == "RUNNING" else STOPPED
                )
            if signals.pending() and not signalled:
                signalled = True
                step.send_signal(signal.SIGUSR2)  # srun passes this on; SIGTERM would kill the ranks
                if self._requeuer.is_evicted() and not self._requeuer.requeue():
                    self._resubmit()

    def _settle(self) -> bool:
        """Give back the runs of a queue that was killed. False if the batch is done, and needs no more jobs."""
        with self._backlog.editing() as contents:
            states = contents.forget_ended()
            claims = contents.claims.get(self._batch, {})
            self._backlog.release_all(
                contents, self._batch, {self._id, *(set(claims.values()) - set(states))}
            )
            if contents.waiting.get(self._batch) or claims:
                return True
            for number, job in list(contents.jobs.items()):
                if job.batch == self._batch and states[number] == "queued" and number != self._id:
                    scontrol.cancel([number], only_pending=True)
                    del contents.jobs[number]
        return False

    def _give_up(self, error: str) -> None:
        """The fault may be this node's, so only the batch's last job fails the runs."""
        log.error(error)
        with self._backlog.editing() as contents:
            if any(job.batch == self._batch and number != self._id for number, job in contents.jobs.items()):
                del contents.jobs[self._id]
                return
            for run in map(self._backlog.run, contents.waiting.pop(self._batch, [])):
                if self._submitter().is_waiting(run):
                    outcomes.record_crash(run, error, slurm_job=self._id, ranks=self._job.ranks)
                    outcomes.give_up(run)

    def _come_back(self) -> None:
        for _ in patiently():
            if self._requeuer.requeue() or self._requeuer.is_cancelled() or self._resubmit():
                break
        if successor := self._requeuer.successor:
            log.info(f"Job {successor} is {'requeued' if successor == self._id else 'queued'}, to carry on.")

    def _submitter(self) -> Submitter:
        return Submitter(self._job, self._ending.variables, in_job=True, batch=self._batch)

    def _resubmit(self) -> bool:
        try:
            with self._backlog.editing() as contents:
                options = self._requeuer.successor_options()
                (self._requeuer.successor,) = self._submitter().submit([self._job.run], contents, **options)
                contents.jobs.pop(self._id, None)
        except NoRoomError as error:
            log.warning(error)
            self._ending.vacate()  # its runs are saved, or SLURM is ending it anyway
        except InputError as error:
            log.warning(error)
        return self._requeuer.successor is not None
