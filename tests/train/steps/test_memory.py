"""`micro_batch_size=auto`, in one process."""

from pathlib import Path

import pytest

from onward.errors import RunError
from onward.run import events
from support import assert_equal, assert_same, record, weights
from support.project import mine
from support.project.mishaps import Cramped
from support.training import Calls, fit, net, pause_at, paused


def train(run, *hooks, model=None, data=None, task=mine.task, **settings):
    given = {
        "micro_batch_size": "auto",
        "batch_size": 8,
        "precision": "fp64",
        "eval": {"every": 4},
        **settings,
    }
    return fit(run, model or net(dropout=0), data or mine.data(size=30, val=9, noise=0), task, hooks, **given)


def shrinks(run):
    return [(each["phase"], each["step"], each["size"]) for each in record(run)["shrinks"]]


@pytest.mark.parametrize("where", ["forward", "backward"])
@pytest.mark.parametrize(("since", "workers"), [(0, 0), (5, 0), (5, 1)])
def test_it_equals_a_run_with_room(where, since, workers):
    train("roomy", Cramped(8), workers=workers)
    train("cramped", Cramped(3, since, where=where), workers=workers)
    assert_same("cramped", "roomy", 1e-9)
    assert shrinks("cramped") == [("training", since, 4), ("training", since, 2)] and shrinks("roomy") == []
    assert [(each["step"], each["kind"]) for each in events.read(Path("cramped/events.jsonl"))] == [
        (since, "shrink")
    ]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["stream", "stateful"])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream_loses_no_sample(kind, workers):
    for run, hook in {"roomy": Cramped(8), "cramped": Cramped(3, 5)}.items():
        train(run, hook, data=mine.data(size=30, noise=0, kind=kind), workers=workers)
    assert_same("cramped", "roomy", 1e-9)
    assert shrinks("cramped")[-1] == ("training", 5, 2)


class Counting:
    def __init__(self):
        self.seen = []

    def __call__(self, model, batch):
        if model.training:
            self.seen += batch["index"].tolist()
        return mine.task(model, batch)

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_buffers_dropout_hooks_and_the_task_do_not_see_the_failed_try(where):
    calls = {"auto": [], 2: []}
    for size, seen in calls.items():
        hook = Calls(before_step=seen.append, before_update=seen.append, after_step=seen.append)
        job = {"model": net(batch_norm=True), "task": Counting(), "precision": "fp32"}
        job["data"] = mine.data(size=30, val=2, noise=0)  # one micro-batch at either size
        train(f"run_{size}", Cramped(3, where=where), hook, micro_batch_size=size, **job)
    assert_same("run_auto", "run_2")
    assert len(calls["auto"]) == len(calls[2]) == 30


def test_training_shrinks_alone_and_evaluation_keeps_its_size_through_a_resume():
    sizes = set()

    def task(model, batch):
        sizes.add((model.training, len(batch["x"])))
        return mine.task(model, batch)

    with paused():
        train("run", Cramped(2), pause_at(5), task=task)
    train("run", Cramped(2), Calls(), task=task)
    assert shrinks("run") == [("training", 0, 4), ("training", 0, 2)]
    assert {size for training, size in sizes if not training} == {8, 1}


def test_evaluation_shrinks_alone_and_changes_no_weight():
    train("roomy", Cramped(8), model=net())
    train("cramped", Cramped(2, where="evaluation"), model=net())
    assert_equal(weights("cramped"), weights("roomy"))
    assert_same("cramped", "roomy", 1e-9)
    assert [(phase, size) for phase, _, size in shrinks("cramped")] == [("evaluation", 4), ("evaluation", 2)]


@pytest.mark.slow
@pytest.mark.parametrize("step", [4, 5, 6])
def test_a_resume_keeps_the_size_even_with_room(step):
    train("unbroken", Cramped(3, 5), Calls(), model=net())
    with paused():
        train("broken", Cramped(3, 5), pause_at(step), model=net())
    train("broken", Cramped(3 if step < 6 else 8, 5), Calls(), model=net())
    assert_same("broken", "unbroken")
    assert Path("broken/events.jsonl").read_text() == Path("unbroken/events.jsonl").read_text()


def test_if_one_sample_does_not_fit_the_error_lists_what_else_helps():
    with pytest.raises(RunError, match=r"one sample at a time .*memory\.recompute=true"):
        train("run", Cramped(0))


def test_a_fixed_size_is_not_changed_and_the_error_names_auto():
    with pytest.raises(RunError, match="Lower micro_batch_size or set it to auto"):
        train("run", Cramped(3), micro_batch_size=4)
    assert shrinks("run") == []


def test_a_task_that_runs_out_while_it_has_frozen_the_model_is_redone_unfrozen():
    def task(model, batch):
        loss = mine.task(model, batch)
        model.requires_grad_(False).eval()
        model(batch["x"].repeat(2, 1))
        model.requires_grad_(True).train()
        return loss

    for size in ("auto", 4):
        job = {"model": net(), "data": mine.data(size=30, val=0), "task": task}
        train(f"run_{size}", Cramped(8, where="evaluation"), micro_batch_size=size, **job)
    assert_same("run_auto", "run_4")
