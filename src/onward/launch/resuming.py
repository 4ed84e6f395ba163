"""Launches runs that exist: one run, or a fork of it."""

import logging
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path

from onward.config import trees
from onward.config.composing import Composed
from onward.job import execution
from onward.launch import changing, checks, launching
from onward.launch.changing import Changer
from onward.run import changes, creation, disk
from onward.run.checkpoints import Checkpoint
from onward.run.directory import Run
from onward.search import rungs
from onward.search.sweep import Sweep
from onward.tracking import mirror

log = logging.getLogger(__name__)

# What can give a finished run more to do.
_EXTENDING = {"duration", "components", "hooks"}


def is_in_a_search(run: Run) -> bool:
    """Whether a rung has yet to decide on the run."""
    record = run.read()
    sweep = Sweep(run.path.parent)
    if record.trial is None or record.trial.passed == len(record.trial.rungs) or not sweep.spec().rungs:
        return False
    return not rungs.is_given_up(sweep, run.path.name, record)


def resume(run: Run, words: list[str]) -> int:
    composed = Changer(run, words)(run)
    if not execution.has_more_to_do(run, composed, _EXTENDING):
        checks.settings_of(composed.config)
        log.info(f"{run} has already finished, and stays as it is. A longer duration= would extend it.")
        return 0

    def claim(claims: launching.LaunchTransaction) -> Run:
        claims.reopen(run, composed)
        with run.editing() as record:
            if record.trial:
                record.trial.leave()
        return run

    code = _launch(composed, run, None, claim)
    if code == 0 and (sweep := Sweep(run.path.parent)).figure.exists() and not sweep.is_at_work():
        mirror.close_sweep(sweep.path)
    return code


def _launch(
    composed: Composed,
    source: Run,
    checkpoint: Checkpoint | None,
    claim: Callable[[launching.LaunchTransaction], Run],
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

    def claim_and_show(_: launching.Job, claims: launching.LaunchTransaction) -> Run:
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

    def claim(claims: launching.LaunchTransaction) -> Run:
        run = creation.fork(source, checkpoint, path)
        claims.made(path)
        log.info(f"Forked {source} at step {checkpoint.step} into {run}.")
        return claims.reopen(run, composed)

    return _launch(composed, source, checkpoint, claim)
