"""The result of a run or a sweep. Everything that uses trained weights finds them here."""

import math
import os
from pathlib import Path
from typing import Any, NamedTuple

from onward.errors import InputError, abridge
from onward.run import disk, journal, status, upgrade
from onward.run.checkpoints import Checkpoint, DamagedError, is_checkpoint
from onward.run.directory import Run
from onward.run.record import Record, read_if_sound
from onward.search import ranking
from onward.search.sweep import Sweep


class Result(NamedTuple):
    """A verified checkpoint, and its run if it lies in one."""

    checkpoint: Checkpoint
    run: Run | None

    def __str__(self) -> str:
        return f"step {self.checkpoint.step} of {self.run or Run(self.checkpoint.path)}"

    def origin(self) -> dict[str, Any] | None:
        """The `started_from` of a run that starts from this."""
        if self.run is None or (record := read_if_sound(self.run.path / "run.json")) is None:
            return None
        return {"id": record.id, "step": self.checkpoint.step, "dir": str(self.run.path)}


def find(given: str | Path, which: str | int | None = None) -> Result:
    """`given` is a run, a sweep, a checkpoint or a logged model. `which` names another checkpoint than the result."""
    path = unwrapped(given)
    if Run(path).exists() or not is_checkpoint(path):
        run = run_of(given)
        return Result(checkpoint_of(run, which), run)
    checkpoint = Checkpoint.open(path.resolve())
    if which is not None and str(which).removeprefix("step_").lstrip("0") != str(checkpoint.step).lstrip("0"):
        raise InputError(f"{given} is one checkpoint, so there is no {which} to choose. Name its run.")
    around = Run(checkpoint.path.parent.parent)
    in_a_run = checkpoint.path.parent == around.checkpoints.path and around.exists()
    return Result(checkpoint, around if in_a_run else None)


def finished(given: str | Path) -> Result:
    """A result that is no longer changing, to build on."""
    if unfinished := describe_unfinished(given):
        raise InputError(f"{unfinished}. Let it finish, or name a folder in its checkpoints")
    try:
        return find(given)
    except DamagedError as error:
        raise InputError(str(error)) from None


def unwrapped(given: str | os.PathLike[str]) -> Path:
    """The absolute path, or the checkpoint inside it if it is a logged model."""
    path = Run(given).path
    return path / "data/checkpoint" if not Run(path).exists() and (path / "MLmodel").is_file() else path


def run_of(given: str | Path) -> Run:
    """The run itself, or a sweep's winner."""
    sweep = Sweep(Run(given).path)
    if not sweep.exists():
        return Run.open(given)
    if (winner := ranking.winner(sweep.path)) is None:
        raise InputError(
            f"{given} has no winner: its runs have no scores, or not by one metric. Name one of them."
        )
    return winner.run


def checkpoint_of(run: Run, which: str | int | None = None) -> Checkpoint:
    """The one named, or else the best, or the last if none has a score."""
    if which in (None, "best"):
        record = run.read()
        at_rung = record.status == "pruned" or record.waits_at_rung()
        if at_rung and record.best and record.best["step"] == record.step:
            which = record.step  # a rung's score is in no manifest
        elif which is None:
            _require_best_kept(run, record)
            which = "best" if run.checkpoints.ranked() else "latest"
    else:
        _require_not_cleaned_away(run, str(which))
    return run.checkpoints.choose(str(which))


def _require_not_cleaned_away(run: Run, which: str) -> None:
    """The result must not pass for the latest."""
    step = str(run.read().checkpoint_step) if which == "latest" else which.removeprefix("step_")
    if step.isdecimal() and run.checkpoints.are_cleaned():
        steps = [each.step for each in run.checkpoints.all()]
        if int(step) not in steps:
            raise InputError(
                f"{run} has no checkpoint {which}: `onward clean` has left only step {abridge(steps)}. "
                "Name none, to take its result."
            )


def _require_best_kept(run: Run, record: Record) -> None:
    """The next best must not take the place of a checkpoint that is damaged or was deleted."""
    if record.best is None or record.best["step"] in (each.step for each in run.checkpoints.all()):
        return
    folder = run.checkpoints.path / f"step_{record.best['step']:08d}"
    was_kept = record.status == "finished" and run.config()["checkpoint"]["keep_best"]
    if was_kept or folder.exists():
        raise DamagedError(
            f"{folder}, the run's best checkpoint, is damaged or gone. Name another checkpoint"
        )


def scores_of(run: Run, record: Record) -> dict[str, float]:
    """What was logged of the result of a run that has ended, or stands at a rung. No weights are read."""
    content = disk.read_bytes(run.journal) if disk.reading(run.journal, run.journal.exists) else b""
    step, own = _result_step(run, record)
    scores = {name: value for line, _ in journal.at(content, step) for name, value in line.items()}
    if record.best and not own:  # a rollback has replaced the weights that were validated at this step
        void = ("val/", record.best["metric"])
        scores = {name: v for name, v in scores.items() if not (name.startswith(void) and math.isfinite(v))}
    if record.status == "finished":
        tested = upgrade.tested(content, record.step) if record.tested is None else record.tested
        scores.update({name: float(value) for name, value in tested.items()})
    return {**scores, **own}


def _result_step(run: Run, record: Record) -> tuple[int, dict[str, float]]:
    """With its value of `eval.metric`. The record's best is no result unless its checkpoint was kept."""
    best = record.best
    if best is None:
        return record.step, {}
    kept = [each.step for each in run.checkpoints.all()] if record.status == "finished" else []
    if best["step"] in kept or (kept and not run.config()["checkpoint"]["keep_best"]):
        for first in run.checkpoints.ranked()[:1]:
            return first.step, {first.metric: first.score or 0.0}
        return kept[-1], {}
    return best["step"], {best["metric"]: float(best["value"])}


def describe_unfinished(given: str | Path) -> str | None:
    """Why the result of a run or sweep may yet change, or is not that of a whole run."""
    sweep = Sweep(Run(given).path)
    if sweep.exists():
        records = sweep.records().items()
        ended = ("finished", "pruned")
        left = [name for name, each in records if each.status not in ended and not each.failed_for_good()]
        if left or sweep.spec().driver:
            return f"{given} has not finished: {abridge(left, 3) or 'its sweeper'} has more to do"
        if any(each.status == "finished" and ranking.score_of(each) is not None for _, each in records):
            return None  # such a run ranks above any that is unfinished
    elif not Run(given).exists():
        return None
    run = run_of(given)
    state = status.read(run)
    return None if state == "finished" else f"{run} has not finished: it is {state} at step {run.read().step}"
