"""One launch from top to bottom: plan it, check it, apply it to the run directories, and submit the runs."""

import logging
import os
import shlex
from collections import Counter
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from onward import signals
from onward.backend import load_torch
from onward.config import resolvers, trees
from onward.config.composing import Composed
from onward.config.direction import describe_doubtful_mode
from onward.config.schema import NO_VALIDATION
from onward.config.spans import Span
from onward.errors import InputError, abridge
from onward.launch import checks, devices, frozen_code, launcher, preview
from onward.launch.plan import Plan, PlannedRun, Wanted, plan
from onward.run import changes, creation, disk, files, lifecycle, placement, status
from onward.run.directory import Run, find_runs
from onward.run.pipeline import Pipeline
from onward.run.record import Record
from onward.search import rungs, varying
from onward.search.sweep import Sweep
from onward.tracking import destinations, mirror

log = logging.getLogger(__name__)


class Launched(NamedTuple):
    """How a launch has ended."""

    code: int
    folder: Path | None  # the run's or the sweep's. None after a dry run


def launch(wanted: Wanted, *, for_sweeper: bool = False) -> Launched:
    """A sweeper of Hydra's waits for the runs' scores, and may then ask for more."""
    staged = Pipeline.around(wanted.folder) if wanted.folder and not wanted.resuming else None
    if staged and not staged[1].is_program:  # it would start before its parents, or change under its children
        raise InputError(
            f"run.dir belongs to the stage {staged[1].name} of a pipeline. "
            f"Name another, or use `onward resume {shlex.quote(str(staged[0]))}`."
        )
    if wanted.sweep and wanted.folder and not wanted.settings.launcher.dry_run:
        rungs.advance(Sweep(wanted.folder))  # a kill may have come between the last arrival and the verdict
    planned = plan(wanted, wanted.existing())
    check(planned)
    if planned.is_dry:
        preview.dry_run(planned)
        return Launched(0, None)
    preview.announce(planned)

    code = 0
    folder = wanted.folder
    if planned.touched:
        transaction = LaunchTransaction()
        try:
            folder = _apply_on_first_rank(planned, transaction)
            code = submit(planned, folder, wait=for_sweeper)
        except InputError:
            transaction.undo()
            raise
        if code == 2:  # the refusal came from the job's own process
            transaction.undo()

    if folder and not for_sweeper:
        sweep = Sweep(folder if wanted.sweep else folder.parent)
        concerned = (
            sweep.exists() if wanted.sweep else planned.touched and code == 0 and sweep.figure.exists()
        )
        if concerned and not (signals.pending() or sweep.is_at_work()):
            mirror.close_sweep(sweep.path)
    return Launched(code, folder)


def check(planned: Plan, is_awaited: Callable[[object], bool] | None = None) -> None:
    """Refuse all that can be known to fail, before anything is made. What needs no torch comes first.

    A pipeline's stage tells by `is_awaited` which values name what is yet to be made.
    """
    queued = planned.is_sweep or is_awaited is not None
    wanted = planned.wanted
    runs = planned.touched
    settings = [run.settings for run in runs]
    if wanted.sweep and not wanted.resuming:
        places = {(config["run"]["dir"], config["run"]["root"]) for config, _ in wanted.configs.values()}
        if len(places) > 1:
            raise InputError("Under -m, run.dir and run.root place the whole sweep. Give each one value.")
    if wanted.sweep and wanted.sweep.spec and wanted.folder:
        Sweep(wanted.folder).require_same_rungs(wanted.sweep.spec)
    if not runs:
        return
    for run in runs:
        changes.check_secrets(run.composed.config, run.source.path if run.source else wanted.folder)
    launcher.check(settings, sweep=queued)
    # A run says this too, but these say it where nobody is looking.
    scores = {(each.eval.metric, each.eval.mode) for each in settings if queued or launcher.is_detached(each)}
    for metric, mode in scores:
        if doubt := describe_doubtful_mode(metric, mode):
            log.warning(doubt)

    load_torch(optimizers=False)
    from onward.parallel import strategy

    checker = checks.Checker(is_awaited)
    for run, each in zip(runs, settings, strict=True):
        elsewhere = not launcher.in_foreground(each, sweep=queued)  # else the job finds it as soon
        launcher.check_nodes(each)
        strategy.build(each, launcher.world_size(each) if elsewhere else placement.own().size)
        build = elsewhere and each.launcher.check_data
        run.data = checker.check(run.composed.config, each, run.source, build=build)
    if wanted.sweep:
        _check_rungs(planned.to("create") if wanted.resuming else runs)
    for run in planned.to("conflict"):
        changes.show(run.changes)
        keys = trees.keys_affecting_training(run.changes)
        raise InputError(
            f"{run.source} was started with another {abridge(keys)}. To change the run, use "
            f"`onward resume {run.source} {keys[0]}=...`; for a new one, name another run.dir."
        )


def _check_rungs(runs: list[PlannedRun]) -> None:
    if not runs or not runs[0].settings.search.rungs:
        return
    if len({(run.settings.eval.metric, run.settings.eval.mode) for run in runs}) > 1:
        raise InputError(
            "search.rungs ranks all runs by one score. Give eval.metric and eval.mode one value."
        )
    for run in runs:
        if run.data and not run.data.validated:
            raise InputError(NO_VALIDATION)
        duration = run.settings.duration
        for rung in run.settings.search.rungs:
            if not _is_before(run, rung, duration):
                raise InputError(
                    f"search.rungs has {rung}, which is not before the end at duration={duration}. "
                    "Put each rung earlier, as in search.rungs=[11%,33%]."
                )
        for first, second in pairwise(run.settings.search.rungs):
            if not _is_before(run, first, second):
                raise InputError(
                    f"search.rungs has {second} after {first}, but not at a later update. "
                    "List them from early to late, and further apart."
                )
    settings = runs[0].settings
    if any(rung.of(settings.duration).unit == "seconds" for rung in settings.search.rungs):
        log.warning(rungs.BY_THE_CLOCK)


def _is_before(run: PlannedRun, first: Span, second: Span) -> bool:
    """True also where it cannot be told. A run that finishes before a rung is ranked by its last score."""
    early = run.updates(first)
    late = run.updates(second)
    if early is not None and late is not None:
        return early < late
    first = first.of(run.settings.duration)
    second = second.of(run.settings.duration)
    return first.unit != second.unit or first.amount < second.amount


def _apply_on_first_rank(planned: Plan, transaction: "LaunchTransaction") -> Path:
    """Under torchrun or srun every rank runs the command. They meet once all have planned."""
    if placement.own().size == 1:
        return apply(planned, transaction)
    from onward.parallel import ranks

    peers = ranks.join(ranks.patience(planned.wanted.settings.watchdog))
    return peers.on_first(lambda: apply(planned, transaction))


def apply(planned: Plan, transaction: "LaunchTransaction") -> Path:
    """Make or change the directories, and queue the runs for this process. Returns the launch's folder."""
    wanted = planned.wanted
    layout = wanted.sweep
    folder = wanted.folder or creation.claim(wanted.settings.run, "sweep" if layout else "run")
    sweep = None
    if layout and (layout.spec or layout.axes):
        sweep = transaction.open_sweep(folder, str(wanted.settings.run.name))
    if layout and layout.spec:
        Sweep(folder).store(layout.spec)
    threads = _choose_threads(planned, folder)
    for each in planned.touched:
        run = Run(folder / each.name)
        if each.action == "create":
            trial = layout.trials.get(each.name) if layout else None
            transaction.create(run, each.composed, sweep=sweep, trial=trial, threads=threads.get(each.name))
            continue
        if wanted.fork:
            source, checkpoint = wanted.fork
            creation.fork(source, checkpoint, folder)
            transaction.made(folder)
            log.info(f"Forked {source} at step {checkpoint.step} into {run}.")
        elif each.record and _has_ended(run.read()) and not _has_ended(each.record):
            raise InputError(f"{run} was at work as this command began, and has ended since. Run it again.")
        transaction.change(run, each.composed, queue=each.action != "amend")
        if each.name in threads:
            with run.editing() as record:
                record.threads = threads[each.name]
        if wanted.resuming and not layout:
            with run.editing() as record:
                if record.trial:
                    record.trial.leave()
    if layout and layout.axes and any(each.action == "create" or each.changes for each in planned.touched):
        varying.note(Sweep(folder), layout.axes)
    return folder


def _choose_threads(planned: Plan, folder: Path) -> dict[str, int]:
    """For the runs of a local sweep that have no count yet. They keep it, whoever starts them and beside whom."""

    def lacks_count(run: PlannedRun) -> bool:
        if run.record is None:
            return planned.is_sweep
        outdated = "launcher.ranks" in run.changes and run.record.checkpoint_step is None
        return run.record.sweep is not None and (run.record.threads is None or outdated)

    runs = [run for run in planned.touched if run.settings.launcher.is_default and lacks_count(run)]
    if not runs:
        return {}
    import torch

    alone = torch.get_num_threads()  # it heeds the variables, and may leave out hyperthreads
    needs = [devices.need(launcher.world_size(run.settings), run.settings.device) for run in runs]
    names = [run.name or folder.name for run in runs]
    if os.environ.get("OMP_NUM_THREADS"):
        return {run.name: alone for run in runs}
    records = Sweep(folder if planned.is_sweep else folder.parent).records()
    others = [record.threads_for(needs[0].ranks) for name, record in records.items() if name not in names]
    if counts := Counter(filter(None, others)):
        return {run.name: counts.most_common(1)[0][0] for run in runs}
    limits = runs[0].settings.launcher.runs_per_gpu, runs[0].settings.launcher.max_parallel
    pool = devices.Pool(needs + needs[:1] * len(others), devices.gpus(), resolvers.cpu_count(), *limits)
    return {run.name: min(alone, pool.threads) for run in runs}


def _has_ended(record: Record) -> bool:
    return record.status in ("finished", "pruned") or record.waits_at_rung()


def submit(planned: Plan, folder: Path, *, wait: bool = False) -> int:
    """Freeze the code, and hand the runs to their launcher. Returns the exit code."""
    runs = [Run(folder / each.name) for each in planned.launched]
    if not runs:
        return 0
    settings = planned.launched[0].settings
    foreground = launcher.in_foreground(settings, sweep=planned.is_sweep)
    if launcher.is_detached(settings) and not foreground:  # a job in this terminal shows its own
        preview.rates(planned)
    if placement.own().rank == 0:
        # Those that wait at a rung are to go on with the same code as the others.
        touched = [Run(folder / each.name) for each in planned.touched]
        modules = trees.target_modules(each.composed.config for each in planned.touched)
        frozen_code.freeze(touched, folder, modules, required=not foreground)
        destinations.announce(runs[0])
    return launcher.submit(runs, sweep=planned.is_sweep, wait=wait)


class LaunchTransaction:
    """Owns the list of what a launch has made or changed, so that a refusal can leave all as it was."""

    def __init__(self) -> None:
        self._made: list[Path] = []
        self._changed: list[tuple[Run, Record, str]] = []  # with the record and config from before
        self._files: dict[Path, str] = {}
        self._queue = status.Queue()

    def made(self, path: Path) -> None:
        self._made.append(path)

    def open_sweep(self, path: Path, name: str) -> dict[str, str]:
        """Returns what its runs keep as their `sweep`."""
        sweep = Sweep(path)
        is_new = not sweep.exists()
        identity = creation.open_sweep(path, name)
        if is_new:
            self.made(path)
        else:
            self._files[sweep.file] = disk.read_bytes(sweep.file).decode()
        return identity

    def create(self, run: Run, composed: Composed, **details: object) -> None:
        """`details` are fields of the record."""
        if not creation.create_run(run.path, composed.config, references=composed.references, **details):
            raise InputError(f"{run} is already made, by another launch. `onward status {run}` shows it.")
        self.made(run.path)

    def change(self, run: Run, composed: Composed, *, queue: bool = True) -> None:
        """Give a run that is not training another config, and `queue` it for this process to launch."""
        before = run.read()
        if queue:
            with creation.writing(run.path):
                status.enqueue(run, self._queue)
        self._changed.append((run, before, disk.read_bytes(run.path / "config.yaml").decode()))
        changes.show(run.change_config(composed.config))
        with run.editing() as record:
            record.references = composed.references

    def undo(self) -> None:
        """Only what has not trained is touched."""
        if not any(_is_under_way(run) for path in self._made for run in find_runs(path)):
            for file, text in self._files.items():
                files.write_atomically(file, text)
        for path in reversed(self._made):
            if not any(map(_is_under_way, find_runs(path))):
                creation.discard(path)
        for run, before, config in self._changed:
            if not run.exists():
                continue
            with run.editing() as record:
                later = record.attempts[len(before.attempts) :]
                if lifecycle.allows(record, "undo") and not any("starting" in each.seconds for each in later):
                    files.write_atomically(run.path / "config.yaml", config)
                    lifecycle.undo(record, before)


def _is_under_way(run: Run) -> bool:
    record = run.read()
    advanced = any(each.step > each.start_step for each in record.attempts)
    return advanced or record.status == "running" or launcher.is_submitted(record)
