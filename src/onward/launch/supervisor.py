"""A job, and the one process that sees it through: it starts the ranks, and decides whether they start again."""

import json
import logging
import shutil
import signal
import sys
from collections.abc import Callable
from dataclasses import asdict, astuple, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal, Protocol, TypeVar

from onward import signals
from onward.config.launcher import LauncherSettings
from onward.job import __main__ as rank
from onward.launch import outcomes
from onward.retrying import backoff, retry
from onward.run import disk, files, lifecycle, meter, neighbours, status
from onward.run.directory import Run
from onward.run.pipeline import INTERRUPTED, Pipeline
from onward.run.record import LaunchOwner, Record

log = logging.getLogger(__name__)

T = TypeVar("T")

STOPPED = 128 + signal.SIGTERM
CROWDED = 75  # the run is queued, and is to start again with more to itself
_OUTAGE_SECONDS = 600


def python(function: Callable[[], object] | str, code: list[str], *arguments: str) -> list[str]:
    """A command that calls `function` with the folders `code` on its path, in place of the working directory.

    PYTHONPATH cannot hold a folder with a colon, such as that of a run named after the time of day.
    """
    path = f"sys.path[:] = [*{json.dumps(code, ensure_ascii=False)}, *filter(None, sys.path)]"
    dotted = function if isinstance(function, str) else f"{function.__module__}.{function.__name__}"
    module, _, name = dotted.rpartition(".")
    call = f"from {module} import {name}; {name}()"
    return [sys.executable, "-u", "-c", f"import sys; {path}; {call}", *arguments]


@dataclass(frozen=True)
class Job:
    """A command and a directory. A launcher starts the command once, on a machine that sees the directory."""

    directory: Path  # a run's, or a plain folder
    settings: LauncherSettings
    name: str
    workdir: Path
    code: list[str]  # the frozen code of the launch, which supervises the job
    owner: LaunchOwner
    ranks: int  # on each node
    device: str
    detached: bool
    retries: int | None = None  # None: a failure is left to the person who sees it
    in_sweep: bool = False
    in_pipeline: bool = False
    program: list[str] = field(default_factory=list)  # what each rank runs, if it is not to train the run
    command: list[str] = field(default_factory=list)
    slots: int = 0  # of a packed job: how many of the sweep's runs it trains at a time
    pack: LaunchOwner | None = None  # of a run inside one: the process of that job's queue

    @property
    def slurm_job(self) -> str | None:
        return self.pack.slurm_job if self.pack else None

    @property
    def run(self) -> Run:
        return Run(self.directory)

    @property
    def exit_file(self) -> Path:
        """Holds a program's exit code once it has ended. A run has its record."""
        return self.directory / "exit_code"

    @property
    def is_as_typed(self) -> bool:
        """Whether it stands for a command that would have run in the terminal, with the shell's own variables."""
        return self.in_pipeline and self.ranks == 1 and not (self.detached or self.in_sweep)

    @property
    def has_log(self) -> bool:
        """Else it prints to the terminal of the launching process."""
        return self.in_pipeline or not self.program

    def record_exit(self, code: int, *, interrupted: bool) -> None:
        files.write_atomically(self.exit_file, INTERRUPTED if code and interrupted else str(code))

    def describe(self) -> dict[str, Any]:
        """As plain data, without the directory, and without the settings, which may hold a secret."""
        plain = {**asdict(self), "workdir": str(self.workdir), "owner": astuple(self.owner)[:4]}
        plain["pack"] = self.pack and astuple(self.pack)[:5]
        return {key: value for key, value in plain.items() if key not in ("directory", "settings", "command")}

    @classmethod
    def from_description(cls, directory: str, settings: LauncherSettings, plain: dict[str, Any]) -> "Job":
        rich = {"workdir": Path(plain["workdir"]), "owner": LaunchOwner(*plain["owner"])}
        rich["pack"] = plain["pack"] and LaunchOwner(*plain["pack"])
        return cls(Path(directory), settings, **{**plain, **rich})


class Host(Protocol):
    """Where a job's ranks run: on this machine, or in a SLURM job."""

    slurm_job: str | None
    output: Path  # of rank 0

    def run_ranks(self, command: list[str], supervisor: "Supervisor | None") -> int:
        """Run each rank's `command` to its end, and pass on a pause. A program has no `supervisor`."""

    def would_restart(self, record: Record) -> bool:
        """Whether a run that has ended so should go on, if it has retries left."""

    def restart(self, supervisor: "Supervisor") -> Literal["here", "elsewhere"] | None:
        """Arrange the run's next start. None if there is no way."""


def supervise(job: Job, host: Host) -> int:
    """Returns the job's exit code. A program keeps no state, and so gets one start."""
    if not job.program:
        return Supervisor(job, host).see_through()
    if job.in_pipeline and not outlasting(job, lambda: claim_stage(job, host.slurm_job)):
        return 0
    code = STOPPED if job.run.stop_request.exists() else host.run_ranks(job.program, None)
    orphaned = not (job.detached or status.is_alive(job.owner))
    job.record_exit(code, interrupted=bool(signals.pending()) or orphaned or job.run.stop_request.exists())
    return code


def claim_stage(job: Job, handle: str | None) -> bool:
    """At each start of a pipeline's program. False if it is over, or has been launched again since this job was."""
    pipeline = Pipeline(job.directory.parent)
    with pipeline.editing() as contents:
        stage = contents.stages.get(job.directory.name)
        ticket = stage and stage.ticket
        if not stage or not ticket or astuple(ticket)[:4] != astuple(job.owner)[:4]:
            log.info("The stage has been launched again since this job was, which leaves it alone.")
            return False
        if pipeline.folder(stage).exit_code() not in (None, INTERRUPTED):
            return False
        # Its submitter may have been killed before it could write these down.
        stage.launched = True
        ticket.job = handle or ticket.job
        job.exit_file.unlink(missing_ok=True)
    if stage.kind == "export":  # which refuses the folder that a start before this one may have completed
        for name in set(disk.names(job.directory)) - {job.run.logs.name, meter.FOLDER}:
            if (job.directory / name).is_dir():
                shutil.rmtree(job.directory / name)
    return True


def outlasting(job: Job, work: Callable[[], T]) -> T:
    """Repeat `work` while the disk is away. A detached job that ended for that would never come back."""

    def may_pass(error: Exception) -> bool:
        return isinstance(error, OSError) and error.errno in disk.PASSING and not signals.pending()

    return retry(work, may_pass, backoff(_OUTAGE_SECONDS if job.detached else 0))


class Supervisor:
    """One job's starts of its run, and their count."""

    def __init__(self, job: Job, host: Host) -> None:
        self._job = job
        self._run = job.run
        self._host = host
        self._starts = job.directory / ".starts.json"
        self._launch = f"{job.owner.pid}_{job.owner.pid_started}"  # it may take several jobs
        self._rungs_passed = 0

    def see_through(self) -> int:
        while (code := outlasting(self._job, self._begin)) is None:
            if (code := outlasting(self._job, partial(self._conclude, self._train()))) is not None:
                break
        return code

    def _begin(self) -> int | None:
        """The job's exit code, if there is to be no attempt."""
        if not self._claim():
            return 0
        if self._run.stop_request.exists():
            return self._withdraw()
        if self._job.retries is not None:
            # SLURM requeues by itself when it preempts or loses a node.
            if self._stalled_starts() > self._job.retries:
                return self._fail_out_of_retries()
            self._count_start()
        return None

    def _claim(self) -> bool:
        """False if there is nothing for this job to do: the run is over, or has been resumed elsewhere."""
        with self._run.editing() as record:
            ticket = record.ticket
            # A job can start before its submitter has written its handle down.
            early = outcomes.holds_ticket(record, owner=self._job.owner)
            if ticket is None or not (early or self._holds(record)):
                log.info("The run has been launched again since this job was, which leaves it alone.")
                return False
            self._rungs_passed = record.trial.passed if record.trial else 0
            if unfinished := lifecycle.allows(record, "requeue") and not record.waits_at_rung():
                outcomes.requeue(record)
                ticket.slurm_job = self._host.slurm_job
                ticket.requeued = False
            return unfinished

    def _holds(self, record: Record) -> bool:
        return outcomes.holds_ticket(record, self._host.slurm_job, self._job.owner)

    def _train(self) -> int:
        """Run the ranks, and again at once whenever they have ended only to halve their micro-batches."""
        command = python(rank.main, outlasting(self._job, self._run.frozen_path), str(self._run.path))
        while True:
            outlasting(self._job, self._expect_shrinking)
            code = self._host.run_ranks(command, self)
            if not outlasting(self._job, self._requeue_if_shrunk) or signals.pending():
                return code

    def _expect_shrinking(self) -> None:
        with self._run.editing() as record:
            if record.ticket:
                record.ticket.shrinks = len(record.shrinks)

    def _requeue_if_shrunk(self) -> bool:
        if not self._run.read().ended_to_shrink() or self._run.stop_request.exists():
            return False
        with self._run.editing() as record:
            if wanted := record.ended_to_shrink():
                outcomes.requeue(record)
        return wanted

    def _conclude(self, code: int) -> int | None:
        """The job's exit code after that of its ranks, or None if they are to start again here."""
        record = self._run.read()
        if record.status == "finished" or self._has_reached_rung(record):
            return 0
        if record.failed_for_good():
            return self._note_refusal() if code == 2 else 1
        if self._run.stop_request.exists():
            return self._withdraw()
        if record.ended_crowded():
            return self._give_back()
        if not self._host.would_restart(record):
            self._withdraw()
            return code or STOPPED
        if not self.may_retry():
            return self._fail_out_of_retries()
        if (place := self._host.restart(self)) is None:
            return self._withdraw()
        return None if place == "here" else STOPPED

    def may_retry(self) -> bool:
        record = self._run.read()
        over = record.status == "finished" or record.failed_for_good() or self._has_reached_rung(record)
        if over or self._job.retries is None or self._run.stop_request.exists():
            return False
        return self._stalled_starts() <= self._job.retries

    def _has_reached_rung(self, record: Record) -> bool:
        """In this start. Another job may have decided the rung since, and queued the run anew."""
        return record.trial is not None and len(record.trial.arrivals) > self._rungs_passed

    def _last_start(self) -> dict[str, Any]:
        """The record cannot tell of it, since a start that dies while building the model leaves no attempt."""
        if not disk.reading(self._starts, self._starts.exists):
            return {}
        note: dict[str, Any] = json.loads(disk.read_bytes(self._starts))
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
                since = record.attempts[last["attempts"] :]
                record.ticket.retries += all(each.status != "paused" for each in since)
        note = {
            "launch": self._launch,
            "checkpoint_step": record.checkpoint_step or 0,
            "attempts": len(record.attempts),
            "count": count,
        }
        files.write_atomically(self._starts, files.to_json(note))

    def _give_back(self) -> int:
        """To the queue. It uses no retry, since the memory may have been a neighbour's to take."""
        with self._run.editing() as record:
            outcomes.requeue(record)
        self._starts.unlink(missing_ok=True)
        return CROWDED

    def _withdraw(self) -> int:
        outcomes.withdraw([self._run], self._host.slurm_job, self._job.owner)
        return STOPPED

    def _note_refusal(self) -> int:
        with self._run.editing() as record:
            if record.ticket and self._holds(record):
                record.ticket.refused = True
        return 2

    def _fail_out_of_retries(self) -> int:
        record = self._run.read()
        cure = "If memory or time ran out, resume with more launcher.memory or launcher.time."
        if record.status == "failed":
            cure = f"The last one failed with: {record.cause()}"
        elif record.status == "queued":
            cure = f"The last line was: {outcomes.last_line(self._host.output).rstrip('.')}. {cure}"
        self.fail(
            f"{self._stalled_starts()} attempts in a row saved no progress "
            f"(launcher.retries={self._job.retries}). {cure}"
        )
        return 1

    def fail_for_memory(self, error: str) -> None:
        """A failure that a rank took for a passing one has this cause.

        It is final in a SLURM job that saved nothing, which would be killed at the same place again. A leak is
        got past by starting anew, and a machine's memory may have gone to another run. If that may have been
        one of its own queue, the next start is alone.
        """
        with self._run.editing() as record:
            if record.status == "failed":
                if record.failed_for_good() or record.attempts[-1].bad_host or record.ended_to_shrink():
                    return
                record.attempts[-1].error = f"{record.attempts[-1].error}\n{error}"
            elif record.status not in ("queued", "running") or not self._holds(record):
                return
        slurm_job = self._host.slurm_job
        crowded = neighbours.shares("host")
        if not crowded and (
            self._job.retries is None or (slurm_job and not self._job.pack and self._stalled_starts())
        ):
            self.fail(error)
            return
        log.warning("Killed for memory beside other runs, so it starts again alone." if crowded else error)
        outcomes.record_crash(self._run, error, slurm_job=slurm_job, ranks=self._job.ranks, transient=True)
        if crowded:
            with self._run.editing() as record:
                record.attempts[-1].crowded = "host"

    def fail(self, error: str) -> None:
        """End the run for good."""
        log.error(error)
        outcomes.record_crash(self._run, error, slurm_job=self._host.slurm_job, ranks=self._job.ranks)
        outcomes.give_up(self._run)
