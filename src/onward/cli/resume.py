"""`onward resume`."""

import logging
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

from onward.cli import launching
from onward.errors import InputError
from onward.job import checks, execution
from onward.job.changing import Changer
from onward.job.composing import Composed
from onward.runs import creation, status
from onward.runs.directory import Run, find_runs
from onward.settings import trees, yaml_files

log = logging.getLogger(__name__)

# What can give a finished run more to do.
_EXTENDING = {"duration", "components", "hooks"}


def run(arguments: Namespace) -> int:
    path = Run(arguments.path).path
    if arguments.fork is not None:
        code = _fork(Run.open(arguments.path), Run(arguments.fork).path, arguments)
    elif arguments.checkpoint is not None:
        raise InputError(
            "Going back to a checkpoint would discard what follows it. Add --fork DIR to branch."
        )
    elif (path / "sweep.json").exists():
        code = _resume_sweep(path, arguments.overrides)
    else:
        code = _resume(Run.open(arguments.path), arguments.overrides)
    return execution.concluded(code)


def _has_more_to_do(run: Run, composed: Composed, extending: set[str]) -> bool:
    changed = {trees.section(key) for key in trees.diff(execution.stored_config(run), composed.config)}
    return run.read().status != "finished" or bool(changed & extending)


def _resume(run: Run, words: list[str]) -> int:
    composed = Changer(run, words)(run)
    if not _has_more_to_do(run, composed, _EXTENDING):
        checks.settings_of(composed.config)
        log.info(f"{run} has already finished, and stays as it is. A longer duration= would extend it.")
        return 0
    return _start_one(composed, run, launching.Claims(), lambda: run)


def _start_one(composed: Composed, source: Run, claims: launching.Claims, make: Callable[[], Run]) -> int:
    (job,) = launching.check([composed], [source], sweep=False)
    if launching.print_scripts([job]):
        return 0

    def claim() -> Run:
        run = make()
        claims.reopen(run, composed)
        return run

    def work() -> int:
        job.run = launching.on_first_rank(claim)
        assert job.run is not None
        return launching.start([job], job.run.path, sweep=False)

    return launching.or_undo(claims, work)


def _fork(source: Run, path: Path, arguments: Namespace) -> int:
    checkpoint = source.checkpoints.choose(arguments.checkpoint or "latest")
    composed = Changer(source, arguments.overrides)(source, yaml_files.load(checkpoint.path / "config.yaml"))
    claims = launching.Claims()

    def make() -> Run:
        run = creation.fork(source, checkpoint, path)
        claims.made(path)
        log.info(f"Forked {source} at step {checkpoint.step} into {run}.")
        return run

    return _start_one(composed, source, claims, make)


def _resume_sweep(path: Path, words: list[str]) -> int:
    from onward.cli import sweeping

    runs, queue = find_runs(path), status.Queue()
    if not runs:
        raise InputError(f"{path} holds no runs. Start the sweep again with `onward train -m`.")
    change, wanted = Changer(runs[0], words), {}
    for run in runs:
        if (now := status.read(run, queue=queue)) in ("running", "queued"):
            log.info(f"{run} is {now}, and is left alone.")
        elif _has_more_to_do(run, composed := change(run), {"duration"}):
            wanted[run] = composed
    if not wanted:
        log.info(f"No run in {Run(path)} is left to resume.")
        return 0
    jobs, claims = launching.check(list(wanted.values()), list(wanted), sweep=True), launching.Claims()
    if launching.print_scripts(jobs):
        return 0

    def work() -> int:
        for run, composed in wanted.items():
            claims.reopen(run, composed)
        return launching.start(jobs, path, sweep=True)

    code = launching.or_undo(claims, work)
    sweeping.conclude(runs, path)
    return code
