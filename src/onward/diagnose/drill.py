"""Trains a short stretch of the user's job, unbroken and then interrupted, and names the first difference."""

import json
import logging
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from onward import signals
from onward.config import fields, trees
from onward.config.launcher import LauncherSettings
from onward.config.schema import Settings
from onward.errors import InputError, RunError
from onward.launch import checks
from onward.run import creation, events, journal, lifecycle
from onward.run.directory import Run

log = logging.getLogger(__name__)

_HOOKS = "onward.diagnose.drill_hooks"
_UPDATES = 12
_EVAL_BATCHES = 2
_CAUSES = {
    "the starting weights": "the model is built with randomness that the seed does not reach. "
    "Draw from the global generators of torch, NumPy or Python.",
    "the batch": "the dataset has a random generator or other state of its own. Draw from the global generators, "
    "which Onward seeds by position; give a stream state_dict and load_state_dict.",
    "the learning rate": "the scheduler keeps state that its state_dict leaves out, or follows the clock.",
    "the state of the task": "the task's state_dict and load_state_dict do not cover all of its state.",
    "the gradients": "the task or the model keeps unsaved state, such as a counter or a generator of its own. "
    "Give the task state_dict and load_state_dict, and keep the model's state in buffers.",
    "the optimizer's state": "the optimizer keeps state that its state_dict leaves out.",
    "the weight": "a hook or the model changes it from unsaved state. Give the hook state_dict and load_state_dict.",
    "the state of": "its state_dict and load_state_dict do not cover all of its state, or it follows the clock.",
    "the metric": "the task or hook that logs it keeps unsaved state, or the validation set has a generator of its "
    "own. If it depends on the clock or the machine, log it under speed/ or system/.",
}


def drill(config: dict[str, Any], *, typed_duration: bool) -> int:
    """Returns the exit code. A duration in updates that the user has typed is the length of the drill."""
    settings = checks.settings_of(config)
    updates = int(settings.duration.amount) if settings.duration.unit == "updates" else None
    length = max(4, updates if typed_duration and updates else min(updates or _UPDATES, _UPDATES))
    pause_at = length // 3
    kill_at = length * 3 // 4
    here = {**fields.defaults(LauncherSettings), "ranks": settings.launcher.ranks}
    config = {**trees.merge(config, _shortened(settings, length)), "launcher": here}
    with tempfile.TemporaryDirectory(prefix="onward-drill-") as scratch:
        log.info(f"Training {length} updates unbroken.")
        unbroken = _make(Path(scratch, "unbroken"), config, {})
        _attempt(unbroken)
        log.info(f"Training them again, with a pause at step {pause_at} and a kill at step {kill_at}.")
        broken = _make(Path(scratch, "broken"), config, {"pause_at": pause_at, "kill_at": kill_at})
        while not _attempt(broken):
            continue
        difference = _first_difference(unbroken, broken)
        interruptions = len(list(broken.path.glob(".cued_*")))
        recoveries = events.summarise(broken.read().events)
    if difference is not None:
        log.info(_explain(*difference, pause_at))
        return 1
    if interruptions < 2:
        raise RunError(
            "The job ended before the drill could interrupt it. Lift its limits or early stopping."
        )
    if recoveries:
        log.info(f"Both went through {recoveries}.")
    log.info("The runs match, bit for bit: batches, weights, optimizer, task, hooks and curves.")
    return 0


def _shortened(settings: Settings, length: int) -> dict[str, Any]:
    # Between the checkpoint and the kill, so that the recoveries are met twice.
    trouble = {"_target_": f"{_HOOKS}.Trouble", "step": length // 2, "action": settings.spikes.action}
    return {
        "duration": length,
        "hooks": {"drill_trouble": trouble},
        "spikes": {"rollbacks": settings.spikes.rollbacks + 1},
        "log": {"every": 1},
        "eval": {
            "every": max(2, length // 4),
            "batches": min(settings.eval.batches or _EVAL_BATCHES, _EVAL_BATCHES),
        },
        "checkpoint": {"every": length // 2, "keep_last": 1, "keep_best": 0, "keep_every": None},
        "mlflow": {"live": False},
        "mirrors": [],
    }


def _make(path: Path, config: dict[str, Any], cues: dict[str, int]) -> Run:
    hooks = {"drill": {"_target_": f"{_HOOKS}.Probe", **cues}}
    run = creation.create_run(path, trees.merge(config, {"hooks": hooks}))
    assert run is not None
    with run.editing() as record:
        lifecycle.apply(record, "withdraw")  # another process is to start it
    return run


def _attempt(run: Run) -> bool:
    """Start the run as a user would, and return whether it has finished."""
    cued = set(run.path.glob(".cued_*"))
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as output:
        command = [sys.executable, "-m", "onward", "resume", str(run.path)]
        process = subprocess.Popen(
            command, stdout=output, stderr=output, stdin=subprocess.DEVNULL, start_new_session=True
        )
        while process.poll() is None:
            if signals.pending():
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
                sys.exit(128 + signals.pending())
            time.sleep(0.05)
        output.seek(0)
        text = output.read().strip()
    if process.returncode == 2:
        print(text, file=sys.stderr)
        raise InputError  # the job has named the cause
    finished = run.read().status == "finished"
    if not finished and set(run.path.glob(".cued_*")) == cued:  # the probe has not interrupted it
        raise RunError(f"The job failed{' on resuming' if cued else ''}:\n{text}")
    return finished


def _first_difference(unbroken: Run, broken: Run) -> tuple[int, str] | None:
    """The step, and the piece of state."""
    found = []
    for path in sorted(unbroken.path.glob("probe_*.jsonl")):
        expected = dict(_notes(path))
        for step, pieces in _notes(broken.path / path.name):
            wanted = expected.get(step, {})
            found += [(step, piece) for piece in pieces if pieces[piece] != wanted.get(piece)][:1]
    ours = journal.exact_curves(unbroken.journal)
    theirs = journal.exact_curves(broken.journal)
    points = sorted(point for point in ours.keys() | theirs.keys() if ours.get(point) != theirs.get(point))
    found += [(step, f"the metric {name}") for step, name in points]
    return min(found, key=lambda difference: difference[0], default=None)


def _notes(path: Path) -> list[tuple[int, dict[str, str]]]:
    return [(note["step"], note["pieces"]) for note in map(json.loads, path.read_text().splitlines())]


def _explain(step: int, piece: str, first_interruption: int) -> str:
    cause = next(text for start, text in _CAUSES.items() if piece.startswith(start))
    if step <= first_interruption:
        cause = (
            "this is before any interruption, so the job differs from one start to the next. Look for an "
            f"unseeded generator, the clock, a set's order or a nondeterministic kernel. Otherwise, {cause}"
        )
    return f"The runs first differ at step {step}, in {piece}. Likely cause: {cause}"
