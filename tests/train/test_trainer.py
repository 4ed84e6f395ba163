"""`Trainer` in a script or notebook."""

import random
from argparse import Namespace
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import Subset, default_collate

from onward import Data, InputError
from onward.hooks.ema import EMA
from support import assert_same, record, weights
from support.project import mine
from support.training import Calls, fit, net, pause_at, paused


def draws():
    return random.random(), np.random.rand(), torch.rand(()).item()


def seed_all():
    random.seed(1)
    np.random.seed(1)
    torch.manual_seed(1)


def fail(trainer):
    raise ZeroDivisionError


@pytest.mark.parametrize(
    ("hooks", "ending"),
    [([], None), ([pause_at(2)], SystemExit), ([Calls(after_step=fail)], ZeroDivisionError)],
)
def test_fit_leaves_the_callers_generators_as_they_were(hooks, ending):
    model = net()
    seed_all()
    expected = draws()
    seed_all()
    if ending:
        with pytest.raises(ending):
            fit("run", model, hooks=hooks)
    else:
        fit("run", model, duration=3)
        fit("run", model, duration=3)
    assert draws() == expected


def test_a_resume_on_the_runs_thread_count_gives_the_callers_back():
    with paused():
        fit("run", hooks=[pause_at(2)])
    seen = set()
    torch.set_num_threads(2)
    try:
        fit("run", hooks=[Calls(after_step=lambda trainer: seen.add(torch.get_num_threads()))])
        assert (seen, torch.get_num_threads()) == ({1}, 2)
    finally:
        torch.set_num_threads(1)


def scaled(model, batch, factor=1.0):
    return model(batch["x"]).square().mean() * factor


def closing_over(factor):
    return lambda model, batch: scaled(model, batch, factor)


class Scaled:
    def __init__(self, factor):
        self.factor = factor
        self.calls = 0

    def __call__(self, model, batch):
        self.calls += 1
        return scaled(model, batch, self.factor)


def by_name(name):
    return lambda model, batch: getattr(model(batch["x"]), name)().mean()


def by_key(config):
    return lambda model, batch: scaled(model, batch, config["factor"])


def by_attribute(arguments):
    return lambda model, batch: sum(scaled(model, batch, each) for each in arguments.factors)


def fold(number):
    points = mine.Points(12)
    return Data(
        Subset(points, [i for i in range(12) if i % 3 != number]), Subset(points, range(number, 12, 3))
    )


JOBS = {
    "data": lambda n: {"data": fold(n)},
    "model": lambda n: {"model": net(dropout=n / 10)},
    "model, activation": lambda n: {"model": nn.Sequential(nn.Linear(6, 3), [nn.ReLU, nn.Tanh][n]())},
    "task": lambda n: {"task": [mine.task, scaled][n]},
    "task, partial": lambda n: {"task": partial(scaled, factor=n + 1)},
    "task, closure": lambda n: {"task": closing_over(n + 1)},
    "task, object": lambda n: {"task": Scaled(n + 1)},
    "task, text": lambda n: {"task": by_name(["abs", "square"][n])},
    "task, dict": lambda n: {"task": by_key({"factor": n + 1, "began": random.random()})},
    "task, arguments": lambda n: {"task": by_attribute(Namespace(factors=(1, n), began=random.random()))},
    "val_collate": lambda n: {
        "data": replace(mine.data(), val_collate=lambda samples: default_collate(samples[: n + 1]))
    },
    "set of hooks": lambda n: {"hooks": [EMA()] * n},
    "hook EMA": lambda n: {"hooks": [EMA(decay=0.5 + n / 10)]},
    "scheduler": lambda n: {"scheduler": partial(LambdaLR, lr_lambda=lambda step: 0.5**n)},
}


@pytest.mark.parametrize("part", JOBS)
def test_a_finished_run_is_the_result_of_its_own_job_alone(part):
    fit("run", duration=2, **JOBS[part](0))
    other = {"model": net(), **JOBS[part](1)}
    untrained = {key: value.clone() for key, value in other["model"].state_dict().items()}
    with pytest.raises(InputError, match=part.partition(",")[0]):
        fit("run", duration=2, **other)
    torch.testing.assert_close(other["model"].state_dict(), untrained, rtol=0, atol=0)
    assert record("run")["status"] == "finished"

    again = fit("run", duration=2, **JOBS[part](0))
    torch.testing.assert_close(again.model.state_dict(), weights("run"), rtol=0, atol=0)
    assert again.fit().step == 2


def test_a_notebooks_other_variables_make_no_other_job():
    notebook = {"calls": 0, "counts": {"calls": 0}, "history": []}
    cell = """def task(model, batch):
        global calls
        calls += 1
        counts["calls"] += 1
        history.append(calls)
        return model(batch["x"]).square().mean()"""
    exec(cell, notebook)
    fit("run", task=notebook["task"], duration=2)
    notebook["mean"] = 0.5
    assert fit("run", task=notebook["task"], duration=2).state.step == 2


def test_a_finished_run_that_began_with_other_weights_says_so(caplog):
    fit("run", duration=2)
    fit("run", duration=2)
    assert "other weights" not in caplog.text
    fit("run", mine.Net(), duration=2)
    assert "other weights" in caplog.text


def test_a_paused_run_carries_on_with_mended_code_and_says_so(caplog):
    with paused():
        fit("run", task=closing_over(1), hooks=[pause_at(2)])
    fit("run", task=closing_over(2))
    assert "another task" in caplog.text
    assert fit("run", task=closing_over(2)).state.step == 10


def test_a_run_that_never_saved_takes_mended_settings():
    with pytest.raises(InputError):
        fit("run", eval={"metric": "val/eror", "mode": "min"})
    fit("run", eval={"metric": "val/error"})
    fit("clean", eval={"metric": "val/error"})
    assert_same("run", "clean")


def test_a_finished_run_of_release_1_has_no_digests_and_still_opens():
    fit("run", duration=2)
    Path("run/script.json").unlink()
    assert fit("run", duration=2).state.step == 2


@pytest.mark.parametrize("micro", [None, 3])
def test_hooks_see_the_batch_and_the_optimizers(micro):
    given = []
    seen = []

    def task(model, batch):
        given.append(batch["index"].tolist())
        return mine.task(model, batch)

    def look(trainer):
        seen.append(trainer.batch["index"].tolist() == given[-1])

    def outside(trainer, *_):
        assert trainer.batch is None

    hook = Calls(before_update=look, after_step=look, before_step=outside, after_eval=outside)
    components = {"head": {"match": "head.*", "optimizer": "sgd"}}
    trainer = fit("run", task=task, hooks=[hook], micro_batch_size=micro, components=components)
    assert seen == [True] * 20
    assert {type(each) for each in trainer.optimizers} == {torch.optim.SGD, torch.optim.AdamW}
