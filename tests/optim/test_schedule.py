"""Schedulers against plain loops, and what a run says of its schedule."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import SGD
from torch.optim import lr_scheduler as lrs

from onward import Data, InputError
from onward.hooks.early_stopping import EarlyStopping
from support import curves, saved_steps
from support.plain_loop import AS_GIVEN, assert_trains_as, data, loss, network, plain_loop
from support.training import fit, pause_at, paused

pytestmark = pytest.mark.filterwarnings("ignore:Detected call")  # as Onward does, outside pytest


def named(name, **arguments):
    return {"_target_": f"torch.optim.lr_scheduler.{name}", **arguments}


def sequential(optimizer):
    inner = [lrs.LinearLR(optimizer, total_iters=3), lrs.CosineAnnealingLR(optimizer, 6)]
    return lrs.SequentialLR(optimizer, inner, [3])


def chained(optimizer):
    return lrs.ChainedScheduler([lrs.ConstantLR(optimizer, total_iters=3), lrs.ExponentialLR(optimizer, 0.9)])


INNER = [named("LinearLR", total_iters="1ep"), named("CosineAnnealingLR", T_max="2ep", _partial_=True)]
CASES = {
    "spans": (named("MultiStepLR", milestones=["1ep", "50%"]), partial(lrs.MultiStepLR, milestones=[3, 5])),
    "sequential": (named("SequentialLR", schedulers=INNER, milestones=["1ep"]), sequential),
    "chained": (
        named(
            "ChainedScheduler",
            schedulers=[named("ConstantLR", total_iters=3), partial(lrs.ExponentialLR, gamma=0.9)],
        ),
        chained,
    ),
    "lambda": (
        named("LambdaLR", lr_lambda="copy.copy"),
        partial(lrs.LambdaLR, lr_lambda=lambda n: n),
    ),
    "by epoch": (
        named("CosineAnnealingLR", T_max=3, interval="epoch"),
        partial(lrs.CosineAnnealingLR, T_max=3),
    ),
    "spans by epoch": (named("StepLR", step_size="2ep", interval="epoch"), partial(lrs.StepLR, step_size=2)),
    "total by epoch": (
        named("OneCycleLR", interval="epoch", cycle_momentum=False),
        partial(lrs.OneCycleLR, max_lr=1e-2, total_steps=3, cycle_momentum=False),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_scheduler_steps_as_in_a_plain_loop_through_pauses(case):
    chosen, theirs = CASES[case]
    reference = network()
    optimizer = SGD(reference.parameters(), 1e-2)
    step = theirs(optimizer).step
    plain_loop(reference, optimizer, *([None, step] if "epoch" in case else [step]))
    settings = {**AS_GIVEN, "optimizer": "sgd", "scheduler": chosen}
    for stop in (3, 4):
        with paused():
            fit("run", network(), data(), loss, [pause_at(stop)], **settings)
    assert_trains_as(reference, **settings)


def test_a_components_own_scheduler_counts_epochs_from_its_start():
    late = {
        "match": "0.*",
        "start_after": "1ep",
        "scheduler": named("ExponentialLR", gamma=0.5, interval="epoch"),
    }
    fit("run", network(), data(), loss, **AS_GIVEN, components={"late": late})
    assert list(curves("run")["lr/late"].values()) == [0] * 3 + [1e-2] * 3 + [5e-3] * 3


def test_a_share_of_the_run_follows_a_longer_duration():
    for duration in (4, 12):
        fit("run", scheduler=named("MultiStepLR", milestones=["50%"], gamma=0.5), duration=duration, lr=1)
    assert list(curves("run")["lr/default"].values()) == [1, 1, 0.5, 0.5, 1, 1] + [0.5] * 6


class Plateau(lrs.ReduceLROnPlateau):
    def __init__(self, optimizer, **arguments):
        super().__init__(optimizer, **arguments)


@pytest.mark.parametrize(
    "chosen", [partial(Plateau, patience=0), lambda optimizer: Plateau(optimizer, patience=0)]
)
def test_a_plateau_scheduler_of_any_making_follows_the_direction_of_the_metric(chosen):
    def rising(model, batch):
        return -model.weight.sum() if model.training else model.weight.sum()

    settings = {"scheduler": chosen, "eval": {"every": 1, "mode": "max"}, "optimizer": "sgd", "lr": 1}
    fit("run", nn.Linear(1, 1), Data(range(8), range(2)), rising, **settings)
    assert set(curves("run")["lr/default"].values()) == {1}


@pytest.mark.parametrize(
    ("scheduler", "words"),
    [
        (named("MultiStepLR", milestones=["5min"]), "plain number"),
        (named("MultiStepLR", milestones=["1eq"]), "not a span"),
        (named("SequentialLR", milestones=[], schedulers=["cosine"]), "cannot be nested"),
        (named("SequentialLR", milestones=[], schedulers=[named("StepLR")]), "step_size"),
        (named("ReduceLROnPlateau", interval="epoch"), "eval.every=1ep"),
        ({"interval": "epoch"}, "torch scheduler"),
        (lambda optimizer: 3, "lacks step"),
    ],
)
def test_a_scheduler_that_cannot_work_is_refused(scheduler, words):
    with pytest.raises(InputError, match=words):
        fit("run", scheduler=scheduler)


@pytest.mark.parametrize("interval", [None, "update", "epoch"])
def test_a_count_that_looks_like_epochs_gets_a_warning(interval, capsys):
    fit("run", scheduler=named("CosineAnnealingLR", T_max=2, interval=interval), duration="2ep")
    assert ("interval=epoch" in capsys.readouterr().err) == (interval is None)


@pytest.mark.parametrize("every", ["25%", 2])
@pytest.mark.parametrize("kind", ["plateau", "early stopping"])
def test_a_patience_gets_a_warning_just_when_it_cannot_act(kind, every, capsys):
    def flat(model, batch):
        return model.weight.sum() if model.training else torch.ones(())

    chosen = (
        {"scheduler": "plateau"} if kind == "plateau" else {"scheduler": None, "hooks": [EarlyStopping()]}
    )
    fit("run", nn.Linear(1, 1), Data(range(8), range(2)), flat, eval={"every": every}, **chosen)
    acted = list(curves("run")["lr/default"].values()) != [1e-2] * 10
    assert acted == (every == 2) == ("can never" not in capsys.readouterr().err)


def test_an_extension_shows_the_jump_of_the_rate_and_keeps_the_final_checkpoint(capsys):
    settings = {"scheduler": {"_target_": "onward.schedules.wsd", "warmup": "50%"}, "eval": {"every": None}}
    fit("run", duration=4, checkpoint={"keep_best": 0}, **settings)
    assert "The rate" not in capsys.readouterr().out
    fit("run", duration=20, checkpoint={"keep_best": 0, "every": 4}, **settings)
    said = capsys.readouterr().out
    assert (
        "was 0.01 before the change, at update 4, and is 0.005 after it. It is in warm-up until update 10"
        in said
    )
    assert saved_steps("run") == [4, 16, 20]


def test_a_function_of_the_clock_is_a_schedule_whoever_wrote_it():
    def halving(clock):
        return 0.5**clock.done

    fit("run", scheduler=halving, lr=0.1, duration=3)
    assert curves("run")["lr/default"] == {1: 0.1, 2: 0.05, 3: 0.025}
