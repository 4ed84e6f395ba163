"""Finds any attribute of the engine that changes during training and that a checkpoint does not bring back.

A run is paused after every batch. Before each batch, all that its new engine holds must equal what the engine of an
unbroken run holds there. A difference needs a place in a `state_dict`, or a reason below.
"""

from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

import pytest
import torch

from onward import Hook
from onward.hooks.early_stopping import EarlyStopping
from onward.hooks.ema import EMA
from onward.metrics.timing import Stopwatch
from onward.train import starting
from onward.train.trainer import engine_of
from support import assert_same, record
from support.project import adversaries, mine, mishaps
from support.training import fit, interrupt, net

# A class stands for all its attributes.
REASONS = {
    "of one attempt, and not of the run": """
        Attempt Engine.checkpoint LoopState.updates RunSettings.dir
        Trainer._given Trainer._identity
        Split.watch_for_repeats Checkpointer._reader Checkpointer._writer
        Checkpointer._texts Checkpointer.saved_step
    """,
    "of the clock": """
        Console Speed MetricLogger.timings MetricLogger._credit_spent_until Journal Rewind._journal_bytes
    """,
    "set for each batch before it is read": """
        TrainStep.cursor TrainStep.data_seconds Backward.changed_by_hook TaskRunner.transfer_seconds
        Backward._buffers_before Backward.component Backward.turn Update.lost_turn Gradients.none_is_zero
        TaskRunner.place
    """,
    "worked out again from the position or the model": """
        MapLoader._workers Order._epoch Freezing.flags Freezing.held TrainStep._first
    """,
    "not read until an evaluation has set it": "BestScores._diverged",
    "kept in the run's record": "MicroBatchSizes._shrinks",
}
MAY_DIFFER = {name for names in REASONS.values() for name in names.split()}


def attributes(value, owner, path, found, seen):
    """Fills `found` with each plain value that can be reached, by its owner's `Class.attribute` and its path."""
    if isinstance(value, torch.Tensor):
        found[owner, path] = repr(value.detach().tolist())
    elif isinstance(value, int | float):
        found[owner, path] = repr(value + 0.0)
    elif isinstance(value, str | bytes | None):
        found[owner, path] = repr(value)
    elif isinstance(value, set | frozenset):
        found[owner, path] = sorted(each for each in value if isinstance(each, str))
    elif isinstance(value, Mapping):
        for index, (key, item) in enumerate(value.items()):
            if not (isinstance(key, str) and key.startswith(("speed/", "system/"))):
                attributes(item, owner, f"{path}[{key if isinstance(key, str) else index}]", found, seen)
    elif isinstance(value, list | tuple | deque) and not hasattr(value, "_fields"):
        for index, item in enumerate(value):
            attributes(item, owner, f"{path}[{index}]", found, seen)
    elif hasattr(value, "_fields"):
        attributes(value._asdict(), owner, path, found, seen)
    elif type(value).__module__.startswith(("onward.", "torch.optim", "torch.nn")) and id(value) not in seen:
        seen.add(id(value))
        kind = type(value).__name__
        for name, item in sorted(getattr(value, "__dict__", {}).items()):
            if not MAY_DIFFER & {kind, f"{kind}.{name}"}:
                attributes(item, f"{kind}.{name}", f"{path}.{name}", found, seen)


class Walk(Hook):
    loop = None

    def __init__(self, pauses):
        self.pauses = pauses
        self.found = {}

    def before_step(self, trainer):
        engine = engine_of(trainer)
        place = trainer.state.epoch, engine.progress.offset
        if self.pauses and place not in self.found:
            interrupt()
        self.found[place] = found = {}
        seen = set()
        attributes(engine, "", "engine", found, seen)
        attributes(self.loop, "", "loop", found, seen)


def spoilt(*indices):
    def task(model, batch):
        loss = mine.task(model, batch)
        bad = model.training and any(each in batch["index"] for each in indices)
        return replace(loss, total=loss.total * torch.nan) if bad else loss

    return task


def healing():
    return {
        "data": mishaps.data(size=400, poisoned=[(160, 176), (224, 256), (384, 400)]),
        "task": spoilt(80, 96, 384, 0),
        "hooks": [mishaps.Ruin([22], torch.nan), mishaps.Cramped(8, since=7), EMA(), EarlyStopping(50)],
        "spikes": {"action": "rollback", "window": 8, "lr_factor": 0.5},
        "non_finite_retries": 2,
        "micro_batch_size": "auto",
        "batch_size": 16,
        "duration": 25,
    }


def streaming():
    return {
        "model": net(batch_norm=True),
        "data": mine.data(kind="stateful", size=20),
        "task": spoilt(16, 0),
        "hooks": [EMA(every=2), EarlyStopping(50)],
        "scheduler": {
            "_target_": "torch.optim.lr_scheduler.ReduceLROnPlateau",
            "patience": 0,
            "threshold": 0.5,
        },
        "components": {"head": {"match": "head.*", "start_after": 3}},
        "precision": "fp16",
        "duration": 9,
    }


def taking_turns():
    def task(model, batch):
        for name, loss in adversaries.task(model, batch):
            yield name, loss * torch.nan if name == "generator" and model.training else loss

    return {
        "model": adversaries.networks(),
        "data": adversaries.data(),
        "task": task,
        "hooks": [],
        "components": {name: {"match": f"{name}.*"} for name in ("generator", "discriminator")},
        "precision": "fp64",
        "duration": 4,
    }


@pytest.mark.parametrize(
    ("job", "events"),
    [(healing, {"drop", "skip", "rollback", "shrink"}), (streaming, set()), (taking_turns, set())],
)
def test_a_resumed_engine_holds_all_that_an_unbroken_one_does(job, events, monkeypatch):
    def start(*arguments, start=starting.start):
        Walk.loop = start(*arguments)
        return Walk.loop

    def train(run, walk):
        given = job()
        given["hooks"] = [*given["hooks"], walk]
        return fit(run, **given, log={"every": 3}, eval={"every": 2})

    monkeypatch.setattr(starting, "start", start)
    monkeypatch.setattr(Stopwatch, "elapsed", lambda self: 0.125)
    unbroken = Walk(pauses=False)
    broken = Walk(pauses=True)
    train("unbroken", unbroken)
    for _ in range(len(unbroken.found) + 1):
        with suppress(SystemExit):
            train("broken", broken)
    assert events <= record("unbroken")["events"].keys()
    assert (
        len(record("broken")["attempts"]) > len(unbroken.found)
        and broken.found.keys() == unbroken.found.keys()
    )
    differences = {}
    for place, expected in unbroken.found.items():
        found = broken.found[place]
        for owner, path in expected.keys() | found.keys():
            if (pair := (expected.get((owner, path)), found.get((owner, path))))[0] != pair[1]:
                differences.setdefault(owner, f"{path[-60:]} at {place}: {pair!r:.100}")
    assert not differences, "\n".join(f"{owner}: {text}" for owner, text in sorted(differences.items()))
    assert_same("unbroken", "broken")
