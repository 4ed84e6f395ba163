"""What the batch script runs: the supervisor, with srun for its ranks and SLURM's queue for its next start."""

import logging
import os
import shlex
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Literal, NoReturn

from onward import signals, terminal
from onward.errors import InputError, NoRoomError
from onward.launch import handover, outcomes
from onward.launch.ranks import reserved_port
from onward.launch.supervisor import STOPPED, Job, Supervisor, claim_stage, outlasting, python, supervise
from onward.run import disk, lifecycle, oom, status
from onward.run.pipeline import Pipeline
from onward.run.record import Record
from onward.search.sweep import Sweep
from onward.tracking import mirror
from onward_launchers import billing, resources, sbatch, scontrol, srun
from onward_launchers.backlog import Contents, Submitter, SweepScheduler
from onward_launchers.ending_job import EndingJob
from onward_launchers.packed_job import PackedJob
from onward_launchers.requeuer import Requeuer, count_kill, patiently

log = logging.getLogger("onward.launchers")

_POLL_SECONDS = 0.5
_TRIES_BEFORE_VACATING = 3
_preparation = attrgetter("settings.setup", "workdir", "code")


def in_batch_script(job: Job) -> Job:
    """The job with the command that a batch script runs, which adds the directory."""
    return replace(job, command=python(main, job.code))


def main() -> NoReturn:
    with signals.caught():
        job, variables = sbatch.read_input(sys.argv[1], sys.stdin.buffer.read())
        if (job.in_pipeline or job.slots) and os.environ.get("SLURM_TASK_PID") == str(os.getpid()):
            _stand_guard(job)
        code = terminal.exit_code(lambda: _serve(in_batch_script(job), variables, *sys.argv[2:]))
        sys.stdout.flush()
        os._exit(code)  # with the handlers in place, so that a late signal cannot replace the code


def _stand_guard(job: Job) -> None:
    """Returns in a child. This process requeues the job if that is killed, since SLURM would let it fail."""

    def pass_on(number: int, _: object) -> None:
        with suppress(ProcessLookupError):
            os.kill(child, signal.SIGTERM if number == signal.SIGINT else number)

    with signals.blocked():
        if not (child := os.fork()):
            return
        for each in signals.PAUSING:
            signal.signal(each, pass_on)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if code < 0 and count_kill(job, number := str(status.own_slurm_job())):
        scontrol.requeue(number)
    os._exit(code if code >= 0 else 128 - code)


def _serve(job: Job, variables: Mapping[str, str], setup_error: str = "") -> int:
    """See the job through, and then each to which it gives its place."""
    os.environ.pop("SLURM_CLUSTERS", None)  # the job is on one of them by now
    number = str(status.own_slurm_job())
    while True:
        ending = EndingJob(job, number, variables)
        payer = job.directory.parent if job.slots else job.directory
        with billing.allocation(payer) if job.has_log else nullcontext():
            code = _see_through(job, number, ending, setup_error)
        if not (heir := ending.heir) or ending.is_vacated:
            return code
        # A setup may take long, or not bear being run twice in one job.
        if setup_error or _preparation(heir) != _preparation(job):
            ending.start_over()
        job = heir
        _print_to(job, outcomes.slurm_log(job.run, number))


def _print_to(job: Job, path: Path) -> None:
    sys.stdout.flush()
    with outlasting(job, lambda: path.open("ab")) as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)


def _see_through(job: Job, number: str, ending: EndingJob, setup_error: str) -> int:
    """Then launch what has waited for the job."""
    scheduler = SweepScheduler(job, number, ending) if job.in_sweep else None
    requeuer = Requeuer(number, ending)
    host = Allocation(job, number, ending, scheduler, requeuer, setup_error)
    try:
        if job.slots and scheduler:
            code = PackedJob(job, number, ending, scheduler, requeuer).work(setup_error)
        else:
            code = supervise(job, host)
    except OSError as error:
        # The next start counts this one, or ends the job if it has no disk either.
        if error.errno in disk.PASSING and (host.has_trained or job.slots) and requeuer.requeue():
            return STOPPED
        raise
    if host.has_failed:  # though a signal may have come, such as the time limit's
        job.record_exit(code, interrupted=False)
    if requeuer.successor == number:
        return code
    if requeuer.successor or host.left_to_others:
        ending.leave()
        return 0
    if scheduler or job.in_pipeline:
        if signals.pending() and requeuer.restarted(requeuer.show()):
            return code  # its next start hands over, with time to spare
        if not (signals.pending() and requeuer.is_cancelled()):
            _hand_over(job, scheduler, ending)
        if ending.heir and ending.heir.directory != job.directory and not job.slots:
            _disown(job, number)
        ending.leave()
    if code == STOPPED and job.run.stop_request.exists() and not ending.heir:
        scontrol.cancel([number])  # so that SLURM shows it as neither COMPLETED nor FAILED
    return code


def _disown(job: Job, number: str) -> None:
    """The job goes on as another, which stopping the ended run or stage must not cancel."""
    if job.program:
        with Pipeline(job.directory.parent).editing() as contents:
            stage = contents.stages.get(job.directory.name)
            if stage and stage.ticket and (stage.ticket.job or "").partition(";")[0] == number:
                stage.ticket.job = None
        return
    with job.run.editing() as record:
        if record.ticket and outcomes.holds_ticket(record, number):
            record.ticket.slurm_job = None
            record.ticket.backlog = None


def _hand_over(job: Job, scheduler: SweepScheduler | None, ending: EndingJob) -> None:
    """Decide the rung that waited only for this run, and launch the runs and stages that wait."""
    if job.program:  # what that printed last is shown as its result
        _print_to(job, job.run.logs / "handover.log")
    if scheduler:
        sweep = Sweep(job.directory.parent)
        pruned = not job.run.stop_request.exists() and outlasting(job, partial(scheduler.pass_rung, sweep))
        scheduler.pass_on()
        if job.in_pipeline:
            # Stages that fit need not wait for the figure. A job that cancelled itself would have no time for it.
            with _handing_over(ending, offering=False):
                outlasting(job, lambda: handover.launch_ready(Pipeline(sweep.path.parent)))
        if not signals.pending() and (pruned or not sweep.is_at_work()):
            mirror.close_sweep(sweep.path)
    if job.in_pipeline:
        with _handing_over(ending, offering=True):
            outlasting(job, lambda: handover.hand_over(job.directory))


@contextmanager
def _handing_over(ending: EndingJob, *, offering: bool) -> Iterator[None]:
    """The next stage's settings are read in the launch's environment, not in what `launcher.setup` made of it."""
    EndingJob.current = ending
    ending.is_offered = offering
    try:
        with sbatch.environment({k: v for k, v in ending.variables.items() if k != "SLURM_CLUSTERS"}):
            yield
    finally:
        EndingJob.current = None


class Allocation:
    """The `Host` of one start of a SLURM job. Its run comes back by a requeue, or in a new job."""

    def __init__(
        self,
        job: Job,
        number: str,
        ending: EndingJob,
        scheduler: SweepScheduler | None,
        requeuer: Requeuer,
        setup_error: str,
    ) -> None:
        self._job = job
        self._run = job.run
        self._id = number
        self._ending = ending
        self._variables = ending.variables
        self._scheduler = scheduler
        self._setup_error = setup_error
        self._slurm = requeuer
        self._is_queue_full = False
        self.slurm_job: str | None = sbatch.handle(number, ending.cluster) if job.program else number
        self.output = outcomes.slurm_log(self._run, number)
        self.has_trained = False
        self.has_failed = False  # a pipeline's program, for good
        self.left_to_others = False

    def run_ranks(self, command: list[str], supervisor: Supervisor | None) -> int:
        log.info(
            f"SLURM job {self._id} starts on {os.environ['SLURM_JOB_NODELIST']} (restart {self._slurm.restarts})."
        )
        if self._setup_error:
            print(self._setup_error, flush=True)
            return self._fail_if_refused(2, supervisor) if supervisor else 2
        start = outlasting(self._job, self.output.stat).st_size  # it also holds the job's earlier starts
        with reserved_port() as port:
            step = srun.start(self._job, command, port)
            if supervisor is None:  # work that cannot be saved has no use for a warning of the time limit
                return (
                    self._watch_stage(step, start) if self._job.in_pipeline else self._verified(step.wait())
                )
            self.has_trained = True
            code = self._watch(step, supervisor)
        if (
            code
            and not self._slurm.successor
            and outlasting(self._job, lambda: oom.is_reported(self.output, start))
        ):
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
                    if self._slurm.requeue():
                        self._note_successor()
            except OSError as error:
                if error.errno not in disk.PASSING:  # else the ranks may well outlast it
                    raise

    def _watch_stage(self, step: "subprocess.Popen[bytes]", start: int) -> int:
        """A pipeline's program starts afresh if it was killed. Its own failure is final."""
        signalled = False
        while step.poll() is None:
            with suppress(subprocess.TimeoutExpired):
                step.wait(_POLL_SECONDS)
            if outlasting(self._job, self._run.stop_request.exists):
                step.terminate()
                return step.wait() or STOPPED
            if signals.pending() and not signalled:
                signalled = True
                if self._slurm.preempted(self._slurm.show()):
                    self._return_if_evicted()
        if not (code := self._verified(step.returncode)):
            return 0
        if self._slurm.is_cancelled():
            signals.request(signal.SIGTERM)
            return code
        job = self._slurm.show()
        displaced = self._slurm.successor or self._slurm.restarted(job) or self._slurm.preempted(job)
        killed = self._slurm.evicted(job) or code - 128 in (signal.SIGKILL, *signals.PAUSING)
        if displaced or (killed and not oom.is_reported(self.output, start) and self._count_retry()):
            signals.request(signal.SIGTERM)  # so that it is recorded as interrupted, not as failed
            self._come_back()
        else:
            self.has_failed = True
        return code

    def _verified(self, code: int) -> int:
        """srun also exits with 0 when the job is taken from under it, as when a node fails.

        So may a user's program that a preemption's grace time has told to end.
        """
        job = {} if code else self._slurm.show()
        taken = self._slurm.restarted(job) or job.get("JobState", "RUNNING") not in ("RUNNING", "SUSPENDED")
        return STOPPED if taken or (self._job.in_pipeline and self._slurm.preempted(job)) else code

    def _count_retry(self) -> bool:
        with Pipeline(self._run.path.parent).editing() as contents:
            ticket = contents.stages[self._run.path.name].ticket
            if ticket and ticket.retries < self._job.settings.retries:
                ticket.retries += 1
                return True
        log.error(
            f"The stage was killed at each of its starts (launcher.retries={self._job.settings.retries}). "
            "If memory or time ran out, give it more launcher.memory or launcher.time."
        )
        return False

    def _fail_if_refused(self, code: int, supervisor: Supervisor) -> int:
        record = self._run.read()
        unstarted = record.status == "queued" and outcomes.holds_ticket(record, self._id)
        if unstarted and not self._run.stop_request.exists() and (refusal := srun.refusal(code, self.output)):
            supervisor.fail(f"The job could not start: {refusal}")
            return 2
        return code

    def would_restart(self, record: Record) -> bool:
        return not self._slurm.is_cancelled()

    def restart(self, supervisor: Supervisor) -> Literal["elsewhere"] | None:
        record = self._run.read()
        if record.status == "failed" and (node := record.attempts[-1].bad_host):
            self._avoid(node)
        if not self._come_back():
            return None
        self._note_successor()
        return "elsewhere"

    def _come_back(self) -> bool:
        """Try every way, for a while."""
        for tried, _ in enumerate(patiently()):
            if not self._slurm.requeue():
                ours = self._job.program or outcomes.holds_ticket(self._run.read(), self._id)
                if self._run.stop_request.exists() or not ours or self._slurm.is_cancelled():
                    return False
                if tried == _TRIES_BEFORE_VACATING and self._job.in_pipeline and self._is_queue_full:
                    self._ending.vacate()
                # A new job would run beside the array's next task, and so past `max_parallel`.
                throttled = self._job.settings.max_parallel and self._put_back(if_array_waits=True)
                if not (throttled or self._resubmit() or self._put_back()):
                    continue
            return True
        log.warning(f"SLURM takes the run neither back nor anew. `onward resume {self._run}` carries on.")
        return False

    def _return_if_evicted(self) -> None:
        """The next start waits for the save, or for SIGKILL."""
        if self._slurm.is_evicted() and not self._slurm.requeue():
            self._resubmit()

    def _resubmit(self) -> bool:
        options = self._slurm.successor_options()
        submitter = Submitter(self._job, self._variables, in_job=True)
        try:
            if self._job.program:
                (self._slurm.successor,), cluster = sbatch.submit(
                    [self._job], options, self._variables, in_job=True
                )
                claim_stage(self._job, sbatch.handle(self._slurm.successor, cluster))
                return True
            with submitter.backlog.editing() if submitter.backlog else nullcontext(Contents()) as contents:
                (self._slurm.successor,) = submitter.submit(
                    [self._run], contents, replacing=self._id, **options
                )
                contents.jobs.pop(self._id, None)
        except InputError as error:
            log.warning(error)
            self._is_queue_full = isinstance(error, NoRoomError)
        return self._slurm.successor is not None

    def _put_back(self, *, if_array_waits: bool = False) -> bool:
        if self._scheduler:
            self.left_to_others = self._scheduler.put_back(self._run, if_array_waits=if_array_waits)
        return self.left_to_others

    def _note_successor(self) -> None:
        with self._run.editing() as record:
            unfinished = lifecycle.allows(record, "requeue") and not record.waits_at_rung()
            if (
                self._slurm.successor
                and unfinished
                and record.ticket
                and outcomes.holds_ticket(record, self._slurm.successor)
            ):
                if record.status != "queued":
                    how = "requeued" if self._slurm.successor == self._id else "queued"
                    log.info(
                        f"Job {self._slurm.successor} is {how}, to carry on from step {record.checkpoint_step or 0}."
                    )
                outcomes.requeue(record)
                record.ticket.requeued = True

    def _avoid(self, node: str) -> None:
        ticket = self._run.read().ticket
        if excluded := self._slurm.avoid(node, self._job.settings, ticket.excluded if ticket else []):
            with self._run.editing() as record:
                if record.ticket and outcomes.holds_ticket(record, self._id):
                    record.ticket.excluded = excluded
