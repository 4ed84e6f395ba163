"""Launches runs that exist: one run, a fork of it, or the unfinished runs of a sweep."""

import logging
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path

from onward.errors import InputError
from onward.job import changing, checks, execution, launching
from onward.job.changing import Changer
from onward.job.composing import Composed
from onward.runs import changes, creation, disk, status
from onward.runs.checkpoints import Checkpoint
from onward.runs.directory import Run, find_runs
from onward.settings import trees

log = logging.getLogger(__name__)

# What can give a finished run more to do.
_EXTENDING = {"duration", "components", "hooks"}


def _has_more_to_do(run: Run, composed: Composed, extending: set[str]) -> bool:
    changed = {trees.section(key) for key in trees.diff(execution.stored_config(run), composed.config)}
    return run.read().status != "finished" or bool(changed & extending)


def resume(run: Run, words: list[str]) -> int:
    composed = Changer(run, words)(run)
    if not _has_more_to_do(run, composed, _EXTENDING):
        checks.settings_of(composed.config)
        log.info(f"{run} has already finished, and stays as it is. A longer duration= would extend it.")
        return 0
    return _launch(composed, run, None, lambda claims: claims.reopen(run, composed))


def _launch(
    composed: Composed, source: Run, checkpoint: Checkpoint | None, claim: Callable[[launching.Claims], Run]
) -> int:
    """From `checkpoint`, or else the latest. A job in this terminal shows its own rates as it starts."""
    differences = trees.diff(execution.stored_config(source), composed.config)
    settings = checks.settings_of(composed.config)

    def show_rates() -> None:
        # Finding the latest reads all of it, so not where training is unchanged.
        start = checkpoint or (
            source.checkpoints.latest() if trees.keys_affecting_training(differences) else None
        )
        if start is not None:
            changing.show_rates(start, composed, settings)

    def claim_and_show(_: launching.Job, claims: launching.Claims) -> Run:
        run = claim(claims)
        if settings.launcher.kind != "local":
            show_rates()
        return run

    code = launching.launch_one(composed, source, claim_and_show)
    if settings.launcher.dry_run:
        with redirect_stdout(sys.stderr):  # stdout is the script
            changes.show(differences)
            show_rates()
    return code


def fork(source: Run, choice: str | None, path: Path, words: list[str]) -> int:
    checkpoint = source.checkpoints.choose(choice or "latest")
    composed = Changer(source, words)(source, disk.read_yaml(checkpoint.path / "config.yaml"))

    def claim(claims: launching.Claims) -> Run:
        run = creation.fork(source, checkpoint, path)
        claims.made(path)
        log.info(f"Forked {source} at step {checkpoint.step} into {run}.")
        return claims.reopen(run, composed)

    return _launch(composed, source, checkpoint, claim)


def resume_sweep(path: Path, words: list[str]) -> tuple[int, list[Run]]:
    """Returns the exit code, and all of the sweep's runs if any was launched."""
    runs = find_runs(path)
    if not runs:
        raise InputError(f"{path} holds no runs. Start the sweep again with `onward train -m`.")
    queue = status.Queue()
    change = Changer(runs[0], words)
    wanted = {}
    for run in runs:
        if (now := status.read(run, queue=queue)) in ("running", "queued"):
            log.info(f"{run} is {now}, and is left alone.")
        elif _has_more_to_do(run, composed := change(run), {"duration"}):
            wanted[run] = composed
    if not wanted:
        log.info(f"No run in {Run(path)} is left to resume.")
        return 0, []
    jobs = launching.check(list(wanted.values()), list(wanted), sweep=True)
    if launching.print_scripts(jobs):
        return 0, []
    claims = launching.Claims()

    def work() -> int:
        for run, composed in wanted.items():
            claims.reopen(run, composed)
        return launching.start(jobs, path, sweep=True)

    return claims.undo_if_refused(work), runs
