"""What the batch script runs: one attempt under srun, and then the decision whether to try again."""

import base64
import json
import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from onward import signals, terminal
from onward.config import fields, resolvers
from onward.config.launcher import LauncherSettings
from onward.run import disk, files, lifecycle, status
from onward.run.backlog import Backlog
from onward.run.directory import Run
from onward.run.record import Record
from onward.search import rungs
from onward.search.sweep import Sweep
from onward.tracking import mirror
from onward_launchers import environment, outcomes, scontrol, srun
from onward_launchers.comeback import Requeuer
from onward_launchers.handover import SweepScheduler

log = logging.getLogger("onward.launchers")

T = TypeVar("T")

_POLL_SECONDS = 0.5
_OUTAGE_SECONDS = 600
_STOPPED = 128 + signal.SIGTERM


def main() -> NoReturn:
    path, _, _, submitter, *backlog = sys.argv[1:]
    with signals.caught():
        code = terminal.exit_code(lambda: _serve(Run(path), int(submitter), *map(Path, backlog)))
        sys.stdout.flush()
        os._exit(code)  # with the handlers in place, so that a late signal cannot replace the code


def _serve(run: Run, submitter: int, backlog: Path | None = None) -> int:
    """Train the job's run, and then any of its sweep for which SLURM has no other room."""
    settings, variables = _read_input(run)
    os.environ.pop("SLURM_CLUSTERS", None)  # the job is on one of them by now
    job = str(status.own_slurm_job())
    handover = SweepScheduler(Backlog(backlog), job, settings, variables) if backlog else None
    while True:
        comeback = Requeuer(run, job, settings, variables, handover)
        code = _Start(run, job, settings, submitter, comeback).supervise()
        if comeback.job == job:
            return code
        if comeback.job or comeback.left_to_others:
            return 0
        cancelled = signals.pending() and comeback.is_cancelled()
        if not handover or cancelled or not (following := _hand_over(run, handover)):
            if code == _STOPPED and run.stop_request.exists():
                scontrol.cancel([job])  # so that SLURM shows it as neither COMPLETED nor FAILED
            return code
        run = following
        sys.stdout.flush()
        with disk.writing(run.logs, partial(outcomes.slurm_log(run, job).open, "ab")) as output:
            os.dup2(output.fileno(), 1)
            os.dup2(output.fileno(), 2)


def _hand_over(ended: Run, handover: SweepScheduler) -> Run | None:
    """Decide the rung that waited only for this run, and launch what waits. Returns a run to train here."""
    sweep = Sweep(ended.path.parent)
    pruned = False
    if not ended.stop_request.exists():
        survivors, pruned = _outlasting(lambda: rungs.advance(sweep))
        if survivors:
            handover.take_on(survivors)
    following = handover.next_run(ended)
    if not signals.pending() and (pruned or not sweep.is_at_work()):
        mirror.close_sweep(sweep.path)
    return following


def _outlasting(work: Callable[[], T]) -> T:
    """Repeat `work` while the run's disk is away. A job that ended for that would never come back."""
    deadline = time.monotonic() + _OUTAGE_SECONDS
    while True:
        try:
            return work()
        except OSError as error:
            if error.errno not in disk.PASSING or signals.pending() or time.monotonic() > deadline:
                raise
        time.sleep(_POLL_SECONDS)


def _read_input(run: Run) -> tuple[LauncherSettings, dict[str, str]]:
    """What the batch script passes on: the settings, and its environment from before `launcher.setup`."""
    text = os.fsdecode(sys.stdin.buffer.read())
    if not text:  # the job was queued by a release that passed neither
        return fields.fill(LauncherSettings, resolvers.resolve(run.config(), "launcher")), dict(os.environ)
    chosen, end = json.JSONDecoder().raw_decode(text)
    entries = os.fsdecode(base64.b64decode(text[end:])).split("\0")
    variables = {name: value for name, _, value in (entry.partition("=") for entry in entries) if name}
    return LauncherSettings(**{**fields.defaults(LauncherSettings), **chosen}), variables


class _Start:
    """One start of a run in a SLURM job: its srun, and its count of retries."""

    def __init__(
        self, run: Run, job: str, settings: LauncherSettings, submitter: int, comeback: Requeuer
    ) -> None:
        self._run = run
        self._id = job
        self._settings = settings
        self._submitter = submitter
        self._comeback = comeback
        self._starts = run.path / ".starts.json"
        self._launch = ""  # the count goes by launch, which may take several jobs
        self._rungs_passed = 0

    def supervise(self) -> int:
        if (code := _outlasting(self._begin)) is not None:
            return code
        while True:
            _outlasting(partial(outcomes.expect_shrinking, self._run))
            ended = self._attempt()
            if signals.pending() or not _outlasting(partial(outcomes.requeue_if_shrunk, self._run)):
                break
        try:
            return _outlasting(lambda: self._handle_exit(ended))
        except OSError as error:
            # The next start counts this one, or ends the job if it has no disk either.
            if error.errno in disk.PASSING and self._comeback.requeue():
                return _STOPPED
            raise

    def _begin(self) -> int | None:
        """The job's exit code, if there is to be no attempt."""
        if not self._claim():
            return 0
        if self._run.stop_request.exists():
            return self._withdraw()
        # SLURM requeues by itself when it preempts or loses a node.
        if self._stalled_starts() > self._settings.retries:
            return self._fail_out_of_retries()
        self._count_start()
        nodes = os.environ["SLURM_JOB_NODELIST"]
        log.info(
            f"SLURM job {self._id} starts on {nodes} (restart {os.environ.get('SLURM_RESTART_COUNT', 0)})."
        )
        return None

    def _claim(self) -> bool:
        """False if there is nothing for this job to do: the run is over, or has been resumed elsewhere."""
        with self._run.editing() as record:
            ticket = record.ticket
            # A job can start before its submitter has written the job's id down.
            early = ticket is not None and not ticket.slurm_job and ticket.pid == self._submitter
            if ticket is None or not (early or outcomes.holds_ticket(record, self._id)):
                log.info(f"The run has been launched again since job {self._id}, which leaves it alone.")
                return False
            self._launch = f"{ticket.pid}_{ticket.pid_started}"
            self._rungs_passed = record.trial.passed if record.trial else 0
            if unfinished := lifecycle.allows(record, "requeue") and not record.waits_at_rung():
                self._mark_queued(record)
                ticket.slurm_job = self._id
            return unfinished

    @staticmethod
    def _mark_queued(record: Record) -> None:
        assert record.ticket
        if record.status != "queued":
            since = max(record.ticket.time, record.attempts[-1].heartbeat) if record.attempts else time.time()
            record.ticket.time = since
        lifecycle.apply(record, "requeue")

    def _last_start(self) -> dict[str, Any]:
        """The record cannot tell of it, since a start that dies while building the model leaves no attempt."""
        note = (
            json.loads(disk.read_bytes(self._starts))
            if disk.reading(self._starts, self._starts.exists)
            else {}
        )
        return note if note.get("launch") == self._launch else {}

    def _stalled_starts(self) -> int:
        """How often this launch has started the run since it last saved progress."""
        note = self._last_start()
        checkpoint = self._run.read().checkpoint_step or 0
        return note["count"] if note and checkpoint <= note["checkpoint_step"] else 0

    def _count_start(self) -> None:
        last = self._last_start()
        count = self._stalled_starts() + 1
        with self._run.editing() as record:
            if last and record.ticket:
                record.ticket.retries += all(
                    each.status != "paused" for each in record.attempts[last["attempts"] :]
                )
        note = {
            "launch": self._launch,
            "checkpoint_step": record.checkpoint_step or 0,
            "attempts": len(record.attempts),
            "count": count,
        }
        files.write_atomically(self._starts, files.to_json(note))

    def _attempt(self) -> int:
        with environment.reserved_port() as port:
            step = srun.start(self._run, self._settings, port)
            signalled = False
            requeue_tried = False
            while True:
                with suppress(subprocess.TimeoutExpired):
                    return step.wait(_POLL_SECONDS)
                try:
                    if signals.pending() and not signalled:
                        signalled = True
                        step.send_signal(signal.SIGUSR2)  # srun passes this on; SIGTERM would kill the ranks
                        if self._may_retry():
                            self._comeback.if_evicted()
                    # Once the run is saved, waiting for MLflow must not cost it its requeue.
                    if not requeue_tried and self._run.read().status == "paused" and self._may_retry():
                        requeue_tried = True
                        if self._comeback.requeue():
                            self._note_comeback()
                except OSError as error:
                    if error.errno not in disk.PASSING:  # else the ranks may well outlast it
                        raise

    def _handle_exit(self, code: int) -> int:
        record = self._run.read()
        if record.status == "finished" or self._has_reached_rung(record):
            return 0
        failure = record.attempts[-1] if record.status == "failed" else None
        if failure and not failure.transient:
            return 2 if code == 2 else 1
        if self._run.stop_request.exists():
            return self._withdraw()
        if record.status == "queued" and (refusal := srun.refusal(code, self._output())):
            self._fail(f"The job could not start: {refusal}")
            return 2
        if not self._may_retry():
            return self._withdraw() if self._comeback.is_cancelled() else self._fail_out_of_retries()
        if failure and failure.bad_host:
            self._comeback.avoid(failure.bad_host)
        if not self._comeback.arrange():
            return self._withdraw()
        self._note_comeback()
        return _STOPPED

    def _may_retry(self) -> bool:
        record = self._run.read()
        over = record.status == "finished" or record.failed_for_good() or self._has_reached_rung(record)
        return (
            not over
            and not self._run.stop_request.exists()
            and self._stalled_starts() <= self._settings.retries
        )

    def _has_reached_rung(self, record: Record) -> bool:
        """In this start. Another job may have decided the rung since, and queued the run anew."""
        return record.trial is not None and len(record.trial.arrivals) > self._rungs_passed

    def _note_comeback(self) -> None:
        job = self._comeback.job
        with self._run.editing() as record:
            unmarked = lifecycle.allows(record, "requeue") and record.status != "queued"
            if job and unmarked and not record.waits_at_rung() and outcomes.holds_ticket(record, job):
                self._mark_queued(record)
                how = "requeued" if job == self._id else "queued"
                log.info(f"Job {job} is {how}, to carry on from step {record.checkpoint_step or 0}.")

    def _output(self) -> Path:
        return outcomes.slurm_log(self._run, self._id)

    def _withdraw(self) -> int:
        outcomes.withdraw([self._run], self._id)
        return _STOPPED

    def _fail_out_of_retries(self) -> int:
        record = self._run.read()
        cure = "If memory or time ran out, resume with more launcher.memory or launcher.time."
        if record.status == "failed":
            cure = f"The last one failed with: {record.cause()}"
        elif record.status == "queued":
            cure = f"The last line was: {outcomes.last_line(self._output()).rstrip('.')}. {cure}"
        self._fail(
            f"{self._stalled_starts()} attempts in a row saved no progress "
            f"(launcher.retries={self._settings.retries}). {cure}"
        )
        return 1

    def _fail(self, error: str) -> None:
        log.error(error)
        outcomes.record_crash(self._run, error, slurm_job=self._id, ranks=self._settings.tasks_per_node)
        outcomes.give_up(self._run)
