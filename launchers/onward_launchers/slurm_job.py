"""What the batch script runs: the supervisor, with srun for its ranks and SLURM's queue for its next start."""

import logging
import os
import shlex
import signal
import subprocess
import sys
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Literal, NoReturn

from onward import signals, terminal
from onward.errors import InputError
from onward.launch import outcomes
from onward.launch.ranks import reserved_port
from onward.launch.supervisor import STOPPED, Job, Supervisor, outlasting, python, supervise
from onward.retrying import backoff, tries
from onward.run import disk, lifecycle, oom, status
from onward.run.directory import Run
from onward.run.record import Record
from onward.search.sweep import Sweep
from onward.tracking import mirror
from onward_launchers import resources, sbatch, scontrol, srun
from onward_launchers.backlog import Contents, Submitter, SweepScheduler

log = logging.getLogger("onward.launchers")

_POLL_SECONDS = 0.5
_RESUBMIT_SECONDS = 600


def in_batch_script(job: Job) -> Job:
    """The job with the command that a batch script runs, which adds the directory."""
    return replace(job, command=python(main, job.code))


def main() -> NoReturn:
    with signals.caught():
        job, variables = sbatch.read_input(sys.argv[1], sys.stdin.buffer.read())
        code = terminal.exit_code(lambda: _serve(in_batch_script(job), variables))
        sys.stdout.flush()
        os._exit(code)  # with the handlers in place, so that a late signal cannot replace the code


def _serve(job: Job, variables: Mapping[str, str]) -> int:
    """See the job through, and then any run of its sweep for which SLURM has no other room."""
    os.environ.pop("SLURM_CLUSTERS", None)  # the job is on one of them by now
    number = str(status.own_slurm_job())
    scheduler = SweepScheduler(job, number, variables) if job.in_sweep else None
    while True:
        host = Allocation(job, number, variables, scheduler)
        try:
            code = supervise(job, host)
        except OSError as error:
            # The next start counts this one, or ends the job if it has no disk either.
            if error.errno in disk.PASSING and host.has_trained and host.requeue():
                return STOPPED
            raise
        if host.successor == number:
            return code
        if host.successor or host.left_to_others:
            return 0
        cancelled = signals.pending() and host.is_cancelled()
        if not scheduler or cancelled or not (following := _hand_over(job, scheduler)):
            if code == STOPPED and job.run.stop_request.exists():
                scontrol.cancel([number])  # so that SLURM shows it as neither COMPLETED nor FAILED
            return code
        job = replace(job, directory=following.path)
        sys.stdout.flush()
        with disk.writing(
            following.logs, partial(outcomes.slurm_log(following, number).open, "ab")
        ) as output:
            os.dup2(output.fileno(), 1)
            os.dup2(output.fileno(), 2)


def _hand_over(job: Job, scheduler: SweepScheduler) -> Run | None:
    """Decide the rung that waited only for this run, and launch what waits. Returns a run to train here."""
    sweep = Sweep(job.directory.parent)
    pruned = False
    if not job.run.stop_request.exists():
        ticket = outlasting(job, job.run.read).ticket
        cluster = ticket.cluster if ticket else None
        owner = replace(job.owner, backlog=scheduler.backlog.path.name, cluster=cluster)
        survivors, pruned = outlasting(job, lambda: outcomes.pass_rung(sweep, owner))
        if survivors:
            scheduler.take_on(survivors, cluster)
    following = scheduler.next_run(job.run)
    if not signals.pending() and (pruned or not sweep.is_at_work()):
        mirror.close_sweep(sweep.path)
    return following


class Allocation:
    """The `Host` of one start of a SLURM job. Its run comes back by a requeue, or in a new job."""

    def __init__(
        self, job: Job, number: str, variables: Mapping[str, str], scheduler: SweepScheduler | None
    ) -> None:
        self._job = job
        self._run = job.run
        self._id = number
        self._variables = variables
        self._scheduler = scheduler
        self._restarts = int(os.environ.get("SLURM_RESTART_COUNT", 0))
        self._may_requeue = True
        self._excluded: list[str] | None = None  # None: as the job has it
        self.slurm_job: str | None = number
        self.output = outcomes.slurm_log(self._run, number)
        self.has_trained = False
        self.successor: str | None = None  # the job in which the run goes on: this one again, or a new one
        self.left_to_others = False

    def run_ranks(self, command: list[str], supervisor: Supervisor | None) -> int:
        log.info(
            f"SLURM job {self._id} starts on {os.environ['SLURM_JOB_NODELIST']} (restart {self._restarts})."
        )
        start = outlasting(self._job, self.output.stat).st_size  # it also holds the job's earlier starts
        with reserved_port() as port:
            step = srun.start(self._job, command, port)
            if supervisor is None:  # work that cannot be saved has no use for a warning of the time limit
                return step.wait()
            self.has_trained = True
            code = self._watch(step, supervisor)
        if code and not self.successor and outlasting(self._job, lambda: oom.is_reported(self.output, start)):
            more = resources.more_memory(self._job.settings, shlex.quote(str(self._run)))
            outlasting(self._job, lambda: supervisor.fail_for_memory(oom.describe(more)))
        return outlasting(self._job, lambda: self._fail_if_refused(code, supervisor))

    def _watch(self, step: "subprocess.Popen[bytes]", supervisor: Supervisor) -> int:
        signalled = False
        requeue_tried = False
        while True:
            with suppress(subprocess.TimeoutExpired):
                return step.wait(_POLL_SECONDS)
            try:
                if signals.pending() and not signalled:
                    signalled = True
                    step.send_signal(signal.SIGUSR2)  # srun passes this on; SIGTERM would kill the ranks
                    if supervisor.may_retry():
                        self._return_if_evicted()
                # Once the run is saved, waiting for the tracker must not cost it its requeue.
                if not requeue_tried and self._run.read().status == "paused" and supervisor.may_retry():
                    requeue_tried = True
                    if self.requeue():
                        self._note_successor()
            except OSError as error:
                if error.errno not in disk.PASSING:  # else the ranks may well outlast it
                    raise

    def _fail_if_refused(self, code: int, supervisor: Supervisor) -> int:
        record = self._run.read()
        unstarted = record.status == "queued" and outcomes.holds_ticket(record, self._id)
        if unstarted and not self._run.stop_request.exists() and (refusal := srun.refusal(code, self.output)):
            supervisor.fail(f"The job could not start: {refusal}")
            return 2
        return code

    def would_restart(self, record: Record) -> bool:
        return not self.is_cancelled()

    def restart(self, supervisor: Supervisor) -> Literal["elsewhere"] | None:
        """Try every way, for a while."""
        record = self._run.read()
        if record.status == "failed" and (node := record.attempts[-1].bad_host):
            self._avoid(node)
        for _ in tries(backoff(_RESUBMIT_SECONDS)):
            if not self.requeue():
                ours = outcomes.holds_ticket(self._run.read(), self._id)
                if self._run.stop_request.exists() or not ours or self.is_cancelled():
                    return None
                # A new job would run beside the array's next task, and so past `max_parallel`.
                throttled = self._job.settings.max_parallel and self._put_back(if_array_waits=True)
                if not (throttled or self._resubmit() or self._put_back()):
                    continue
            self._note_successor()
            return "elsewhere"
        log.warning(f"SLURM takes the run neither back nor anew. `onward resume {self._run}` carries on.")
        return None

    def _show(self) -> dict[str, str]:
        return scontrol.show(self._id, patience=scontrol.JOB_PATIENCE)

    def _restarted(self, job: dict[str, str]) -> bool:
        return int(job.get("Restarts", 0)) > self._restarts

    def _evicted(self, job: dict[str, str]) -> bool:
        """Whether SLURM is ending the job for good: at its time limit, or by a preemption that cancels."""
        preempted_at = job.get("PreemptTime", "None")
        preempted = preempted_at[0].isdigit() and preempted_at >= job.get("StartTime", "")
        ending = job.get("Reason") == "TimeLimit" or (preempted and job.get("JobState") == "COMPLETING")
        return ending and not self._restarted(job)

    def _cancelled(self, job: dict[str, str]) -> bool:
        return job.get("JobState") == "COMPLETING" and not self._restarted(job) and not self._evicted(job)

    def is_cancelled(self) -> bool:
        return self.successor is None and self._cancelled(self._show())

    def _return_if_evicted(self) -> None:
        """SIGKILL may come before the save ends. The next start waits for either."""
        if self.successor is None and self._evicted(self._show()) and not self.requeue():
            self._resubmit()

    def requeue(self) -> bool:
        """Requeue the job, unless SLURM has done so, a person has cancelled it, or the site forbids it."""
        if self.successor is None:
            job = self._show()
            if self._may_requeue and not self._restarted(job) and not self._cancelled(job):
                self._may_requeue = scontrol.requeue(self._id, even_if_ended=self._evicted(job))
                job = self._show()
            if self._restarted(job):
                self.successor = self._id
                if self._excluded is not None:
                    scontrol.exclude(self._id, self._excluded)
        return self.successor is not None

    def _resubmit(self) -> bool:
        job = self._show()
        nodes = self._excluded or scontrol.hostnames(job.get("ExcNodeList", ""))
        options = {"exclude": ",".join(nodes) or None, "dependency": f"afterany:{self._id}" if job else None}
        submitter = Submitter(self._job, self._variables, in_job=True)
        try:
            with submitter.backlog.editing() if submitter.backlog else nullcontext(Contents()) as contents:
                (self.successor,) = submitter.submit([self._run], contents, replacing=self._id, **options)
                contents.jobs.pop(self._id, None)
        except InputError as error:
            log.warning(error)
        return self.successor is not None

    def _put_back(self, *, if_array_waits: bool = False) -> bool:
        if self._scheduler:
            self.left_to_others = self._scheduler.put_back(self._run, if_array_waits=if_array_waits)
        return self.left_to_others

    def _note_successor(self) -> None:
        with self._run.editing() as record:
            unfinished = lifecycle.allows(record, "requeue") and not record.waits_at_rung()
            if (
                self.successor
                and unfinished
                and record.ticket
                and outcomes.holds_ticket(record, self.successor)
            ):
                if record.status != "queued":
                    how = "requeued" if self.successor == self._id else "queued"
                    log.info(
                        f"Job {self.successor} is {how}, to carry on from step {record.checkpoint_step or 0}."
                    )
                outcomes.requeue(record)
                record.ticket.requeued = True

    def _avoid(self, node: str) -> None:
        """Exclude `node`. The oldest exclusions give way to the cap, and to the job's need for nodes."""
        job = self._show()
        settings = self._job.settings
        ticket = self._run.read().ticket
        ours = ticket.excluded if ticket else []
        given = [name for name in scontrol.hostnames(job.get("ExcNodeList", "")) if name not in ours]
        wanted = [*(name for name in ours if name != node), node][-outcomes.MOST_EXCLUDED :]
        usable = scontrol.nodes_of(job.get("Partition", "")) - set(given)
        while wanted and (
            len(usable - set(wanted)) < settings.nodes
            or not sbatch.could_run(settings, self._variables, [*given, *wanted])
        ):
            del wanted[0]
        if not wanted:
            log.warning(f"The job cannot do without node {node}, so it is not excluded.")
            return
        log.info(f"The failure is that of node {node}, which the job avoids from now on.")
        self._excluded = [*given, *wanted]
        with self._run.editing() as record:
            if record.ticket and outcomes.holds_ticket(record, self._id):
                record.ticket.excluded = wanted
