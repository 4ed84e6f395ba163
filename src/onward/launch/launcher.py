"""What a launcher is, which one a config chooses, and the one way in which jobs are handed to it."""

import json
import logging
import os
import shlex
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

from onward import signals
from onward.config import fields, options, resolvers, secrets
from onward.config.launcher import LauncherSettings
from onward.config.schema import Settings
from onward.errors import InputError
from onward.launch import devices, outcomes, supervisor, waiting
from onward.launch.progress import Board, Echo
from onward.launch.supervisor import Job
from onward.run import disk, placement, status
from onward.run.directory import Run
from onward.run.pipeline import Pipeline
from onward.run.record import Record
from onward.search.sweep import Sweep
from onward.tracking import mirror

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05


class Launcher(Protocol):
    """Starts jobs somewhere, and knows each by a handle of its own making.

    It may also have these:

    - `detached = False`, if its jobs end with the launching process. That waits for them, and keeps the handles.
      Otherwise a handle is text, and any process may ask about it.
    - `spans_nodes = True`, if it starts ranks on several nodes, from `fewest_nodes` to `most_nodes`.
    - `script(jobs)`, the text that a dry run prints.
    - `try_out(settings)`, a costlier `check`, for a pipeline's stage that may be submitted with nobody there.
    - `explain(handle, directory)`, a sentence on a job that has ended without recording why.
    """

    def check(self, settings: Settings) -> None:
        """Raise `InputError` for what cannot work. Nothing has been made yet."""

    def submit(self, jobs: Sequence[Job]) -> Iterable[Any]:
        """Have each `job.command` started, now or later. Returns their handles, in order."""

    def state(self, handle: Any, directory: Path) -> status.State | None:
        """None if that cannot be known just now."""

    def cancel(self, handles: Sequence[Any]) -> None:
        """Detached jobs that are queued must never start. Attached ones that run must pause."""


def choose(settings: Settings, *, sweep: bool) -> Launcher:
    launcher: Launcher = options.build_launcher(
        settings.launcher, foreground=in_foreground(settings, sweep=sweep)
    )
    return launcher


def is_detached(settings: Settings) -> bool:
    """Whether the jobs outlive this process, so that nobody sees what they print."""
    return getattr(options.locate_launcher(settings.launcher), "detached", True)


def world_size(settings: Settings) -> int:
    """The ranks of a run that is launched from here, over the most nodes that it may get."""
    if is_detached(settings):
        return settings.launcher.most_nodes * settings.launcher.tasks_per_node
    return devices.ranks(settings.launcher, settings.device)


def in_foreground(settings: Settings, *, sweep: bool) -> bool:
    """Whether this very process will train the run."""
    if placement.own().size > 1:
        return True
    return settings.launcher.is_default and not sweep and world_size(settings) == 1


def is_submitted(record: Record) -> bool:
    """Whether a queued run is in the hands of a job that outlives this process."""
    return record.status == "queued" and bool(record.ticket and record.ticket.handle)


def check(runs: Sequence[Settings], *, sweep: bool) -> None:
    """Refuse what cannot be launched, before any directory is made and before torch looks for a GPU."""
    if placement.own().size > 1:
        if sweep:
            raise InputError(
                "Under torchrun or srun, all processes train one run. Start a sweep without them."
            )
        return
    for settings in {(repr(each.launcher), each.device): each for each in runs}.values():
        launcher = choose(settings, sweep=sweep)
        if settings.launcher.most_nodes > 1 and not getattr(launcher, "spans_nodes", False):
            raise InputError(
                f"launcher.nodes={settings.launcher.nodes} needs a cluster. Add launcher=slurm, "
                "or use launcher.ranks for several processes here."
            )
        if settings.launcher.dry_run and not (sweep or hasattr(launcher, "script")):
            raise InputError("launcher.dry_run shows a sweep or a batch script. Add -m, or launcher=slurm.")
        launcher.check(settings)


def check_nodes(settings: Settings) -> None:
    """Of a job that trains."""
    asked = settings.launcher
    if asked.fewest_nodes == asked.most_nodes:
        return
    if not getattr(
        options.Choice(options.of_strategy(settings.strategy), "strategy").target, "elastic", False
    ):
        raise InputError(
            f"launcher.nodes={asked.nodes} lets the rank count change between attempts, and the bits with it. "
            f"Add strategy=elastic, or name one count, as in launcher.nodes={asked.most_nodes}."
        )


def scripts(runs: Sequence[Settings]) -> dict[int, str]:
    """For a dry run: each batch script, by the index of its first run. They may hold secrets."""
    found = {}
    for group in _by_launcher([each.launcher for each in runs]):
        settings = runs[group[0]]
        if script := getattr(choose(settings, sweep=True), "script", None):
            names = [f"SWEEP_DIR/run_{n}" for n in range(len(group))] if len(group) > 1 else ["RUN_DIR"]
            first = new_job(Path(), settings, "RUN_NAME", ["FROZEN_CODE"], in_sweep=len(group) > 1)
            found[group[0]] = script([with_command(replace(first, directory=Path(name))) for name in names])
    return found


def _by_launcher(runs: Sequence[LauncherSettings]) -> list[list[int]]:
    """Those that are submitted together. Runs on this machine share one queue, whatever their settings."""
    groups: dict[str, list[int]] = {}
    for index, settings in enumerate(runs):
        key = (
            repr(settings)
            if getattr(options.locate_launcher(settings), "detached", True)
            else settings.target
        )
        groups.setdefault(key, []).append(index)
    return list(groups.values())


def new_job(directory: Path, settings: Settings, name: str, code: list[str], **details: Any) -> Job:
    """`details` are further fields of `Job`. It starts in the working directory, unless they name another."""
    detached = is_detached(settings)
    job = Job(
        directory=directory,
        settings=settings.launcher,
        name=name,
        workdir=Path.cwd(),
        code=code,
        owner=status.this_owner(),
        ranks=settings.launcher.tasks_per_node if detached else world_size(settings),
        device=settings.device,
        detached=detached,
        retries=settings.launcher.retries if detached else None,
    )
    return replace(job, **details)


def with_command(job: Job) -> Job:
    arguments = str(job.directory), json.dumps(job.describe())
    return replace(job, command=supervisor.python("onward.launch.handover.serve", job.code, *arguments))


def settings_of(run: Run) -> Settings:
    """As far as they bear on launching."""
    config = run.config()
    given = {key: resolvers.resolve(config, key) for key in ("launcher", "device") if key in config}
    return fields.fill(Settings, given)


def job_of(run: Run, settings: Settings, code: list[str], sweep: bool) -> Job:
    record = run.read()
    job = new_job(run.path, settings, record.name, code, workdir=run.launch_dir(), owner=record.ticket)
    # A trial's rung waits for it, and a kill must not change who wins.
    retries = settings.launcher.retries if sweep and record.trial else job.retries
    staged = Pipeline.around(run.path) is not None
    return with_command(replace(job, in_sweep=record.sweep is not None, in_pipeline=staged, retries=retries))


def submit(runs: Sequence[Run], *, sweep: bool, wait: bool = False) -> int:
    """Launch runs that this process has queued and frozen, each as its stored config says.

    Call it inside `signals.caught()`. It sees a search through its rungs. Returns the exit code, which is 2 if
    the only run was refused. Detached jobs are waited for under `wait` or `launcher.wait`.
    """
    if not runs:
        return 0
    with mirror.sharing() if sweep else nullcontext():
        return see_through(list(runs), runs[0].frozen_path(), sweep, lambda asked: wait or asked.wait)


def see_through(
    runs: list[Run], code: list[str], sweep: bool, waits: Callable[[LauncherSettings], bool]
) -> int:
    """Launch round after round, while the jobs are attached. Detached ones decide the rungs themselves."""
    search = Sweep(runs[0].path.parent)
    launched: set[str] = set()
    while runs:
        launched |= {run.path.name for run in runs}
        asked = [settings_of(run) for run in runs]
        codes = []
        for group in _by_launcher([each.launcher for each in asked]):
            jobs = [job_of(runs[index], asked[index], code, sweep) for index in group]
            codes.append(launch(choose(asked[group[0]], sweep=sweep), jobs, waits(jobs[0].settings)))
        if not sweep or any(map(is_detached, asked)) or not search.spec().rungs:
            return max(codes)
        if signals.pending() or any(run.stop_request.exists() for run in runs):
            break
        runs, pruned = outcomes.pass_rung(search, status.this_owner())
        if pruned and runs:
            mirror.close_sweep(search.path)
    unfinished = ("queued", "running", "paused")
    records = [
        each for name, each in search.records().items() if name in launched or each.status in unfinished
    ]
    return outcomes.exit_code(records, signals.pending())


def grouped(jobs: Sequence[Job]) -> list[tuple[Launcher, list[Job]]]:
    """The jobs that are submitted together, each group with a new launcher. None runs in this process."""
    groups = [[jobs[index] for index in group] for group in _by_launcher([job.settings for job in jobs])]
    return [(options.build_launcher(group[0].settings), group) for group in groups]


def place(launcher: Launcher, jobs: list[Job]) -> bool:
    """Submit the detached jobs of runs. False if any was left without a handle, and so is paused."""
    unplaced = {job.directory: job for job in jobs}
    try:
        for job in jobs:
            disk.make_folder(job.run.logs)
        for job, handle in zip(jobs, launcher.submit(jobs), strict=True):
            if handle is not None:
                _note_handle(unplaced.pop(job.directory), str(handle))
    finally:
        _withdraw(unplaced.values())
    return not unplaced


def _withdraw(jobs: Iterable[Job]) -> None:
    for job in jobs if placement.own().size == 1 else ():
        outcomes.withdraw([job.run], owner=job.owner)


def launch(launcher: Launcher, jobs: list[Job], wait: bool, view: Any = None) -> int:
    """`view` shows attached jobs in place of an `Echo` or a `Board`."""
    if not getattr(launcher, "detached", True):
        try:
            return _stay_with(launcher, jobs, view)
        finally:
            _withdraw(jobs)
    if not place(launcher, jobs) and signals.pending():
        return 128 + signals.pending()
    where = shlex.quote(str(Run(os.path.commonpath([job.directory for job in jobs]))))
    if not wait:
        log.info(f"Watch with `onward status {where}`, and end with `onward stop {where}`.")
        return 0
    if (code := waiting.for_runs([job.run for job in jobs])) is None:
        log.info(f"No longer waiting, but the jobs go on. `onward stop {where}` ends them.")
    return 128 + signals.pending() if code is None else code


def _stay_with(launcher: Launcher, jobs: list[Job], view: Any = None) -> int:
    """Submit jobs that end with this process, and stay with them. A signal pauses them all."""
    alone = len(jobs) == 1 and not jobs[0].in_sweep
    runs = [job.run for job in jobs if not job.program]
    if runs and view is None:
        view = Echo(runs[0]) if alone else Board(runs)  # before they print anything
    left = dict(zip((job.directory for job in jobs), launcher.submit(jobs), strict=True))
    states = {directory: launcher.state(handle, directory) for directory, handle in left.items()}
    if len(jobs) == 1 and isinstance(code := states[jobs[0].directory], int):
        return code  # it has run in this process, and shown itself
    cancelled = False
    with view or nullcontext():
        while left := {path: handle for path, handle in left.items() if not status.has_ended(states[path])}:
            if signals.pending() and not cancelled:
                cancelled = True
                launcher.cancel(list(left.values()))
                if runs:
                    log.info("Saving and pausing. A second Ctrl-C quits at once.")
            if view:
                view.update({Run(path): str(left[path]) for path in left if states[path] == "running"})
            time.sleep(_POLL_SECONDS)
            states |= {path: launcher.state(handle, path) for path, handle in left.items()}
    last = states[jobs[-1].directory]
    if not runs and cancelled:
        return 128 + signals.pending()
    if not runs:
        return last if isinstance(last, int) and last >= 0 else 1
    return 2 if alone and last == 2 else outcomes.exit_code([run.read() for run in runs], signals.pending())


def _note_handle(job: Job, handle: str) -> None:
    """Unless the launcher has done so. One whose jobs move their runs to other jobs keeps the ticket itself."""

    def is_due(record: Record) -> bool:
        ticket = record.ticket
        return ticket is not None and (ticket.pid, ticket.handle) == (job.owner.pid, job.owner.handle)

    if is_due(job.run.read()):
        with job.run.editing() as record:
            if record.ticket and is_due(record):
                record.ticket.job = handle
        log.info(f"Submitted {job.run} as job {handle}.")


def submit_program(job: Job, config: Mapping[str, Any]) -> int:
    """Launch a job that trains no run. Returns its exit code, or 0 if it is not waited for.

    A dry run prints its script, less the secrets of `config`.
    """
    launcher = options.build_launcher(job.settings)
    job = with_command(job)
    if job.settings.dry_run:
        print(secrets.redact(launcher.script([job]), config))
        return 0
    with signals.caught():
        if not job.detached:
            return _stay_with(launcher, [job])
        disk.make_folder(job.run.logs)
        job.exit_file.unlink(missing_ok=True)
        (handle,) = launcher.submit([job])
        return waiting.for_program(job, str(handle)) if job.settings.wait else 0
