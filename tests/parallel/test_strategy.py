"""A strategy from outside the package is chosen, and trains, as the built-in ones do."""

from functools import partial
from pathlib import Path

import pytest
import yaml

import onward
from support import assert_same, saved_steps
from support.project.replicas import AllReduce
from support.training import fit, pause_at, paused

JOB = ["precision=fp64", "batch_size=7", "micro_batch_size=2", "optimizer.weight_decay=0.1", "duration=6"]
JOB += ["components.late.match=blocks.0.*", "components.late.start_after=2", "memory.blocks=blocks.*"]


def stored(run):
    return yaml.safe_load(Path(run, "config.yaml").read_text())["strategy"]


@pytest.mark.parametrize(
    "name", ["all_reduce", *(pytest.param(each, marks=pytest.mark.slow) for each in ("ddp", "fsdp", "hsdp"))]
)
def test_two_ranks_train_as_one_does_and_to_the_same_bits_through_a_pause(project, name):
    overrides = [*JOB, f"strategy={name}"]
    project.train("one", *JOB)
    project.ranks(2, "unbroken", *overrides)
    project.ranks(2, "paused", *overrides, "hooks.trouble.at={step3:TERM}", code=143)
    assert saved_steps("paused")[-1] == 3
    first, _ = project.ranks(2, "paused", *overrides, "hooks.trouble.at={step3:TERM}")
    assert f"2 ranks under {name.upper() if name != 'all_reduce' else 'AllReduce'}" in first.text
    assert_same("paused", "unbroken")
    assert_same("unbroken", "one", 1e-9)
    assert stored("paused") == ({"_target_": "replicas.AllReduce"} if name == "all_reduce" else name)


@pytest.mark.slow
def test_a_launched_run_moves_between_strategies_however_they_are_named(project):
    project.train("one", *JOB)
    pauses = "hooks.trouble.at={step1:TERM,step2:TERM,step3:TERM}"
    project.ranks(2, "moved", *JOB, pauses, "strategy=all_reduce", "strategy.averages=true", code=143)
    assert stored("moved") == {"_target_": "replicas.AllReduce", "averages": True}
    project.ranks(2, "moved", *JOB, pauses, "strategy=fsdp", code=143)
    project.ranks(2, "moved", *JOB, pauses, "strategy=replicas.AllReduce", code=143)
    project.onward("resume", "moved", "launcher.ranks=2", "strategy._target_=replicas.AllReduce")
    assert_same("moved", "one", 1e-9)


class Doubling(onward.Strategy):
    def __init__(self, factor=2):
        self.factor = factor

    def exchange(self, parameters):
        for each in parameters:
            if each.grad is not None:
                each.grad *= self.factor
        return []


def test_a_script_may_give_a_class_an_object_or_a_mapping_and_it_acts_on_one_rank_too():
    sgd = {"optimizer": {"_target_": "torch.optim.SGD"}, "clip_norm": None, "duration": 3}
    right = fit("plain", **sgd, lr=0.02).model.head.weight
    forms = [Doubling, Doubling(), partial(Doubling, factor=2), {"_target_": Doubling, "factor": 2}]
    for number, strategy in enumerate(forms):
        assert fit(f"run_{number}", **sgd, lr=0.01, strategy=strategy).model.head.weight.equal(right)


def test_one_object_serves_a_paused_script_and_its_resume():
    strategy = AllReduce()
    fit("unbroken", duration=3)
    with paused():
        fit("paused", hooks=[pause_at(1)], duration=3, strategy=strategy)
    fit("paused", duration=3, strategy=strategy)
    assert_same("paused", "unbroken")


class Idle(onward.Strategy):
    pass


@pytest.mark.parametrize(
    ("strategy", "message"),
    [
        ("fspd", "Did you mean fsdp"),
        (Idle, "abstract class Idle .*exchange"),
        (object(), "Subclass onward.Strategy"),
        ({"_target_": Doubling, "facter": 3}, "Did you mean strategy.factor"),
        # A protocol's subclass has another signature once it has been built.
        ({"_target_": "onward.parallel.fsdp.FSDP", "factor": 3}, "FSDP.* takes|not an argument of FSDP"),
    ],
)
def test_what_is_no_strategy_is_refused_before_a_run_is_made(strategy, message):
    with pytest.raises(onward.InputError, match=message):
        fit("run", strategy=strategy)
    assert not Path("run").exists()


def test_a_strategys_own_check_refuses_at_launch(project):
    assert (
        "single cannot train on 2" in project.train("run", "launcher.ranks=2", "strategy=single", code=2).err
    )
    assert not (project / "run").exists()
