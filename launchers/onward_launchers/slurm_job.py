"""What the batch script runs: one attempt under srun, and then the decision whether to requeue."""

import base64
import json
import logging
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from typing import NoReturn

from onward import signals, terminal
from onward.runs import files, lifecycle, status
from onward.runs.directory import Run
from onward.runs.record import Record
from onward.settings import fields, resolvers
from onward.settings.launcher import LauncherSettings
from onward_launchers import environment, outcomes, scontrol, srun

log = logging.getLogger("onward.launchers")

_POLL_SECONDS = 0.5
_STOPPED = 128 + signal.SIGTERM


def main() -> NoReturn:
    run = Run(sys.argv[1])
    submitter = int(sys.argv[4])
    with signals.caught():
        code = terminal.exit_code(lambda: _Job(run, _read_input(run)[0], submitter).supervise())
        sys.stdout.flush()
        os._exit(code)  # with the handlers in place, so that a late signal cannot replace the code


def _read_input(run: Run) -> tuple[LauncherSettings, dict[str, str]]:
    """What the batch script passes on: the settings, and its environment from before `launcher.setup`."""
    text = os.fsdecode(sys.stdin.buffer.read())
    if not text:  # the job was queued by a release that passed neither
        return fields.fill(LauncherSettings, resolvers.resolve(run.config(), "launcher")), dict(os.environ)
    chosen, end = json.JSONDecoder().raw_decode(text)
    entries = os.fsdecode(base64.b64decode(text[end:])).split("\0")
    variables = {name: value for name, _, value in (entry.partition("=") for entry in entries) if name}
    return LauncherSettings(**{**fields.defaults(LauncherSettings), **chosen}), variables


class _Job:
    """One start of a SLURM job: its srun, its count of retries, and whether it has been requeued."""

    def __init__(self, run: Run, settings: LauncherSettings, submitter: int) -> None:
        self._run = run
        self._settings = settings
        self._ranks = settings.ranks
        self._retries = settings.retries
        self._submitter = submitter
        self._id = str(status.own_slurm_job())
        self._restarts = int(os.environ.get("SLURM_RESTART_COUNT", 0))
        self._starts = run.path / ".starts.json"
        self._requeued = False

    def supervise(self) -> int:
        if not self._claim():
            return 0
        if self._run.stop_request.exists():
            return self._cancel()
        # SLURM requeues by itself when it preempts or loses a node.
        if self._stalled_starts() > self._retries:
            return self._fail_out_of_retries()
        checkpoint = self._run.read().checkpoint_step or 0
        note = {"job": self._id, "checkpoint_step": checkpoint, "count": self._stalled_starts() + 1}
        files.write_atomically(self._starts, files.to_json(note))
        nodes = os.environ["SLURM_JOB_NODELIST"]
        log.info(f"SLURM job {self._id} starts on {nodes} (restart {self._restarts}).")
        return self._handle_exit(self._attempt())

    def _claim(self) -> bool:
        """False if there is nothing for this job to do: the run is over, or has been resumed elsewhere."""
        with self._run.editing() as record:
            ticket = record.ticket
            # A job can start before its submitter has written the job's id down.
            early = ticket is not None and not ticket.slurm_job and ticket.pid == self._submitter
            if not early and not outcomes.holds_ticket(record, self._id):
                log.info(f"The run has been launched again since job {self._id}, which leaves it alone.")
                return False
            if unfinished := lifecycle.allows(record, "requeue"):
                self._mark_queued(record)
            return unfinished

    def _mark_queued(self, record: Record) -> None:
        assert record.ticket
        since = record.ticket.time
        if record.status != "queued":
            since = max(since, record.attempts[-1].heartbeat) if record.attempts else time.time()
        lifecycle.apply(record, "requeue")
        record.ticket = replace(record.ticket, slurm_job=self._id, time=since)

    def _stalled_starts(self) -> int:
        """How often this job has started since the run last saved progress.

        The record cannot tell, since a start that dies while building the model leaves no attempt in it.
        """
        note = json.loads(self._starts.read_bytes()) if self._starts.exists() else {}
        checkpoint = self._run.read().checkpoint_step or 0
        return note["count"] if note.get("job") == self._id and checkpoint <= note["checkpoint_step"] else 0

    def _attempt(self) -> int:
        with environment.reserved_port() as port:
            step = srun.start(self._run, self._settings, port)
            signalled = False
            requeue_tried = False
            while True:
                with suppress(subprocess.TimeoutExpired):
                    return step.wait(_POLL_SECONDS)
                if signals.pending() and not signalled:
                    signalled = True
                    step.send_signal(signal.SIGUSR2)  # srun passes this on, but kills the ranks on SIGTERM
                    # Past the limit, SIGKILL may come before the save ends. SLURM waits for either.
                    if self._timed_out(scontrol.show(self._id)) and self._may_retry():
                        self._requeued = scontrol.requeue(self._id, even_if_ended=True)
                # Once the run is saved, waiting for MLflow must not cost it its requeue.
                if not requeue_tried and self._run.read().status == "paused" and self._may_retry():
                    requeue_tried = True
                    self._requeue()

    def _handle_exit(self, code: int) -> int:
        record = self._run.read()
        if record.status == "finished":
            return 0
        if record.status == "failed" and not record.attempts[-1].transient:
            return 2 if code == 2 else 1
        if self._run.stop_request.exists():
            return self._cancel()
        output = outcomes.slurm_log(self._run, self._id)
        if record.status == "queued" and (refusal := srun.refusal(code, output)):
            self._fail(f"The job could not start: {refusal}")
            return 2
        job = scontrol.show(self._id)
        if self._may_retry() or self._cancelled(job):
            if not self._requeue():
                outcomes.withdraw([self._run], self._id)
            return _STOPPED
        return self._fail_out_of_retries()

    def _may_retry(self) -> bool:
        return not self._run.stop_request.exists() and self._stalled_starts() <= self._retries

    def _timed_out(self, job: dict[str, str]) -> bool:
        return job.get("Reason") == "TimeLimit" and not self._restarted(job)

    def _restarted(self, job: dict[str, str]) -> bool:
        return int(job.get("Restarts", 0)) > self._restarts

    def _cancelled(self, job: dict[str, str]) -> bool:
        return job.get("JobState") == "COMPLETING" and not self._restarted(job) and not self._timed_out(job)

    def _requeue(self) -> bool:
        """Requeue the job, unless SLURM has done so or a person has cancelled it."""
        if not self._requeued:
            job = scontrol.show(self._id)
            if self._cancelled(job):
                return False
            if not self._restarted(job):
                scontrol.requeue(self._id, even_if_ended=self._timed_out(job))
                job = scontrol.show(self._id)
            self._requeued = self._restarted(job)
        if self._requeued:
            with self._run.editing() as record:
                unmarked = lifecycle.allows(record, "requeue") and record.status != "queued"
                if unmarked and outcomes.holds_ticket(record, self._id):
                    self._mark_queued(record)
                    step = record.checkpoint_step or 0
                    log.info(f"Job {self._id} is requeued, to carry on from step {step}.")
        return self._requeued

    def _cancel(self) -> int:
        outcomes.withdraw([self._run], self._id)
        scontrol.cancel([self._id])  # so that SLURM shows it as neither COMPLETED nor FAILED
        return _STOPPED

    def _fail_out_of_retries(self) -> int:
        self._fail(
            f"{self._stalled_starts()} attempts in a row saved no progress (launcher.retries={self._retries}). "
            "If memory or time ran out, resume with more launcher.memory or launcher.time."
        )
        return 1

    def _fail(self, error: str) -> None:
        log.error(error)
        outcomes.record_crash(self._run, error, slurm_job=self._id, ranks=self._ranks)
