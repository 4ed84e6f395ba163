"""The commands for runs that are at work: `onward stop` and `logs`."""

import logging
import re
import shlex
import socket
import time
from argparse import Namespace
from pathlib import Path

from onward import capture
from onward.cli import stages
from onward.errors import InputError
from onward.launch import pipelines
from onward.launch.progress import Tail
from onward.run import lifecycle, status
from onward.run.directory import Run, find_runs
from onward.run.pipeline import AT_WORK, Pipeline, Stage, StageFolder
from onward.run.record import LaunchOwner, Record
from onward.search.sweep import Sweep

log = logging.getLogger(__name__)

_WAIT_SECONDS = 20
_POLL_SECONDS = 0.2
_STAMP = re.compile(r"^(\d{4}-\d\d-\d\d[ T][\d:.,+-]+Z? )+")


def stop(arguments: Namespace) -> int:
    """Runs save and pause, and nothing but a person starts them again."""
    faults: list[str] = []
    _stop(arguments.path, faults)
    if faults:
        raise InputError("\n".join(["All else was told to stop, but:", *dict.fromkeys(faults)]))
    return 0


def _stop(typed: str, faults: list[str]) -> None:
    path = Run(typed).path
    held = pipelines.hold(path, faults)
    runs = find_runs(path)
    if not (runs or held or faults or Pipeline(path).exists() or Pipeline.around(path)):
        raise InputError(f"There is no run at or below {typed}. `onward status` lists the runs.")
    queue = status.Queue()
    active = [each for each in runs if _is_active(each, queue, faults)]
    # All at once, or a queue would refill the slot of one with the next.
    for each in list(active):
        try:
            each.stop_request.touch()
        except OSError as error:
            faults.append(f"{each} cannot be written: {error.strerror}. Only its owner can stop it.")
            active.remove(each)
    if not (active or held):
        if not faults:
            log.info(f"Nothing is running or queued at {typed}.")
        return
    left = active
    programs = [(pipeline, stage) for pipeline, stage in held if stage.is_program]
    deadline = time.monotonic() + _WAIT_SECONDS
    queue = status.Queue()
    while True:
        left = _withdraw(left, queue)
        programs = _withdraw_programs(programs, queue)
        if not (left or programs) or time.monotonic() > deadline:
            break
        time.sleep(_POLL_SECONDS)
        tickets = [*(_job(each, queue) for each in left), *(stage.ticket for _, stage in programs)]
        while (
            any(each and each.handle for each in tickets)
            and not queue.refresh()
            and time.monotonic() < deadline
        ):
            time.sleep(_POLL_SECONDS)
    for pipeline, stage in held:
        if not stage.launched:
            log.info(f"{pipeline.folder(stage)}: will not start.")
        elif stage.is_program:
            now = "has been told to end" if (pipeline, stage) in programs else pipeline.state(stage, queue)
            log.info(f"{pipeline.folder(stage)}: {now}.")
    for each in active:
        record = each.read()
        if each in left and record.status in ("queued", "running"):
            log.info(f"{each}: will save and stop when its current update ends.")
        else:
            log.info(f"{each}: {status.read(each, record, queue)} at step {record.step}.")
    log.info(f"`onward resume {shlex.quote(typed)}` carries on.")


def _job(run: Run, queue: status.Queue) -> LaunchOwner | None:
    """The ticket that names the run's job, if it has one."""
    record = run.read()
    if record.ticket and record.ticket.handle:
        return record.ticket
    # A script submitted by hand leaves no handle, and may have requeued itself.
    ticket = LaunchOwner(0, "", 0, 0, slurm_job=record.attempts[-1].slurm_job if record.attempts else None)
    return ticket if queue.state_of(run, ticket) == "queued" else None


def _is_in_queue(run: Run, ticket: LaunchOwner | None, queue: status.Queue) -> bool:
    state = queue.state_of(run, ticket) if ticket else None
    return state is not None and not status.has_ended(state)


def _is_active(run: Run, queue: status.Queue, faults: list[str]) -> bool:
    try:
        now = status.read(run, queue=queue)
        # A paused or failed run whose job is still in the queue may be about to be requeued.
        may_return = now not in lifecycle.OVER and _is_in_queue(run, _job(run, queue), queue)
    except InputError as error:
        faults.append(str(error))
        return False
    return now in ("running", "queued") or may_return


def _withdraw(runs: list[Run], queue: status.Queue) -> list[Run]:
    """Take out of their queues the runs that have not started. Returns those still to wait for."""
    jobs = {each: ticket for each in runs if (ticket := _job(each, queue))}
    pending = {each: ticket for each, ticket in jobs.items() if queue.state_of(each, ticket) == "queued"}
    queue.cancel(pending)
    left = []
    for each in runs:
        in_queue = _is_in_queue(each, jobs.get(each), queue)
        if each in pending or not in_queue:
            with each.editing() as record:
                if lifecycle.allows(record, "withdraw"):
                    lifecycle.apply(record, "withdraw")
                    if record.ticket:  # or it would seem to wait there again once its stop request is gone
                        record.ticket.backlog = None
        # Until a run that has saved lets go of its lock, it cannot be resumed.
        if in_queue or each.writer_lock.is_held() or status.read(each, queue=queue) == "running":
            left.append(each)
    return left


def _withdraw_programs(
    programs: list[tuple[Pipeline, Stage]], queue: status.Queue
) -> list[tuple[Pipeline, Stage]]:
    """As `_withdraw`. One that is running sees its stop request, and ends."""
    states = [pipeline.state(stage, queue) for pipeline, stage in programs]
    pending = (each for each, state in zip(programs, states, strict=True) if state == "queued")
    queue.cancel({pipeline.folder(stage): stage.ticket for pipeline, stage in pending if stage.ticket})
    return [each for each, state in zip(programs, states, strict=True) if state in AT_WORK]


def logs(arguments: Namespace) -> int:
    """Rank 0's log, and whatever the other logs and the raw output add to it."""
    path = Run(arguments.run).path
    around = Pipeline.around(path)
    # A run that is under way is followed by itself.
    if Pipeline(path).exists() or (around and not (Run(path).exists() and around[1].launched)):
        return _logs_in(around[0] if around else Pipeline(path), path, follow=arguments.follow)
    runs = find_runs(path) if Sweep(path).exists() else [Run.open(arguments.run)]
    readers = _readers([*runs, *_packed_jobs(path)])
    if arguments.follow:
        _follow(runs, readers)
    for reader in readers:
        reader.finish()
    if not any(reader.seen for reader in readers):
        log.info(f"{Run(path)} has no log yet. It is {next(map(status.read, runs), 'empty')}.")
    return 0


def _packed_jobs(sweep: Path) -> list[Run]:
    """The folder with the output of a sweep's packed jobs, if it has any."""
    folder = StageFolder(Sweep(sweep).jobs, {})
    return [folder] if folder.logs.is_dir() else []


def _readers(folders: list[Run]) -> list["_Reader"]:
    speaker: list[Run] = []
    return [_Reader(each, speaker if len(folders) > 1 else None) for each in folders]


def _logs_in(pipeline: Pipeline, path: Path, *, follow: bool) -> int:
    """Those of each run and program at or below `path`, in the order of the stages."""
    queue = status.Queue()
    own = {
        name: stage
        for name, stage in pipeline.read().stages.items()
        if path == pipeline.path or path.is_relative_to(pipeline.path / name)
    }
    folders = [
        each
        for name, stage in own.items()
        for each in (*(pipeline.runs(stage) or [pipeline.folder(stage)]), *_packed_jobs(pipeline.path / name))
    ]
    readers = _readers([each for each in folders if each.path.is_relative_to(path)])
    deadline = 0.0
    while follow:
        queue.refresh()
        rows = stages.rows_of(pipeline, queue)
        wanted = [row for row in rows if row.stage.name in own and row.state not in ("finished", "failed")]
        if any(row.state in AT_WORK for row in rows):
            deadline = time.monotonic() + status.SILENCE_SECONDS
        # Between two stages, and at a rung, nothing is at work until the job that has ended hands over.
        live = [row for row in rows if row.is_ready or row.state in (*AT_WORK, "paused")]
        is_stopped = all(row.folder.stop_request.exists() and row.state not in AT_WORK for row in live)
        if not wanted or is_stopped or time.monotonic() > deadline:
            break
        for reader in readers:
            reader.show()
        time.sleep(_POLL_SECONDS * (1 + len(readers) / 10))
    for reader in readers:
        reader.finish()
    if not any(reader.seen for reader in readers):
        states = (row.state for row in stages.rows_of(pipeline, queue) if row.stage.name in own)
        log.info(f"{Run(path)} has no log yet. It is {next(states, 'empty')}.")
    return 0


def _follow(runs: list[Run], readers: list["_Reader"]) -> None:
    queue = status.Queue()
    before = None
    while True:
        records = {run: run.read() for run in runs}
        if (now := {record.status for record in records.values()}) != before:
            queue.expect_change()
        before = now
        queue.refresh()
        if not any(_may_print(run, record, queue) for run, record in records.items()):
            return
        for reader in readers:
            reader.show()
        time.sleep(_POLL_SECONDS * (1 + len(readers) / 10))


def _may_print(run: Run, record: Record, queue: status.Queue) -> bool:
    ticket = record.ticket if record.status not in lifecycle.OVER else None
    if ticket and not ticket.handle and record.waits_at_rung() and ticket.host == socket.gethostname():
        return status.is_alive(ticket)  # which launches the rung's survivors
    at_work = status.read(run, record, queue) in AT_WORK or run.writer_lock.is_held()
    return at_work or _is_in_queue(run, ticket, queue)


class _Reader:
    """Owns how far each of a run's logs has been read, and the lines that have been shown."""

    def __init__(self, run: Run, speaker: list[Run] | None = None) -> None:
        """Readers that take turns share `speaker`, which holds the run whose lines were shown last."""
        self._run = run
        self._speaker = speaker
        self._tails: dict[Path, Tail] = {}
        self._current = None if isinstance(run, StageFolder) else run.log_file()
        self._held: dict[Path, list[str]] = {}
        self.seen: dict[str, Path] = {}  # each line, with the file that had it first

    def show(self, *, last: bool = False) -> None:
        main = self._run.log_file()
        others = [*self._run.logs.glob("rank_*.log"), *self._run.logs.glob("*.out")]
        others.sort(key=lambda path: (path.suffix, len(path.name), path.name))
        for path in dict.fromkeys([main, *others]):
            lines = self._tails.setdefault(path, Tail(path)).read(last=last)
            lines = [capture.without_escapes(line) for line in lines]
            if path != main:
                # A line may reach the raw output just before the log, so it waits for one turn.
                held = self._held.get(path, [])
                self._held[path] = lines
                lines = held + lines if last else held
            new = [
                line
                for line in lines
                if self.seen.setdefault(_STAMP.sub("", line), path) == path or path == main
            ]
            if any(line.strip() for line in new):
                self._say(new if self._current in (None, path) else [f"==> {path.name} <==", *new])
                self._current = path

    def finish(self) -> None:
        """Show the rest, and the cause of a failure that no log has."""
        self.show(last=True)
        if isinstance(self._run, StageFolder):
            return
        record = self._run.read()
        cause = record.cause() if record.status in ("failed", "running") else ""  # a lost run may have one
        if cause and not any(cause in line for line in self.seen):
            self.seen[cause] = self._run.path
            self._say([str(record.attempts[-1].error).rstrip()])

    def _say(self, lines: list[str]) -> None:
        if self._speaker is not None and self._speaker != [self._run]:
            self._speaker[:] = [self._run]
            lines = [f"==> {self._run} <==", *lines]
        log.info("\n".join(lines))
