import pytest
import torch

from onward import InputError
from onward.errors import RunError
from support import assert_same, curves, record, saved_steps
from support.training import Calls, fit, net, pause_at, paused


def history(model, **settings):
    states = [{key: value.clone() for key, value in model.state_dict().items()}]
    graded = {}

    def after_step(trainer):
        states.append({key: value.clone() for key, value in model.state_dict().items()})
        graded[trainer.state.step] = {
            name for name, each in model.named_parameters() if each.grad is not None
        }

    fit("run", model, hooks=[Calls(after_step=after_step)], **settings)

    def changed(key):
        return [
            step
            for step in range(1, len(states))
            if not torch.equal(states[step][key], states[step - 1][key])
        ]

    return changed, graded


def test_a_component_trains_only_inside_its_window():
    model = net(batch_norm=True)
    model.stem.bias.requires_grad_(False)
    window = {"match": ["stem.*", "norm.*"], "start_after": 3, "stop_after": "1ep", "weight_decay": 0.5}
    changed, graded = history(model, components={"front": window})
    assert changed("stem.weight") == changed("norm.running_mean") == [4, 5, 6]
    assert [step for step, names in graded.items() if "stem.weight" in names] == [4, 5, 6]
    assert changed("stem.bias") == [] and changed("head.weight") == list(range(1, 11))


@pytest.mark.filterwarnings("ignore:Detected call")  # as Onward does, outside pytest
def test_each_component_has_its_own_rate_optimizer_and_schedule():
    own = {"match": "head.*", "lr": 0.4, "optimizer": "sgd", "start_after": 2, "stop_after": 6}
    own["scheduler"] = {"_target_": "onward.schedules.linear"}
    follows = {"match": "stem.*", "lr": 2, "start_after": 8}
    scheduler = {"_target_": "torch.optim.lr_scheduler.ExponentialLR", "gamma": 0.5}
    fit("run", components={"own": own, "follows": follows}, scheduler=scheduler, lr=1)
    rates = {name: list(values.values()) for name, values in curves("run").items()}
    assert rates["lr/own"] == pytest.approx([0, 0, 0.4, 0.3, 0.2, 0.1, 0, 0, 0, 0])
    assert rates["lr/default"] == [0.5**n for n in range(10)]
    assert rates["lr/follows"] == [0] * 8 + [2 * 0.5**8, 2 * 0.5**9]


def test_the_run_finishes_when_every_component_has_stopped(capsys):
    model = net()
    model.norm.requires_grad_(False)
    first, second = ["stem.*", "spare.*"], ["blocks.*", "head.*"]
    fit(
        "run",
        model,
        components={"a": {"match": first, "stop_after": 2}, "b": {"match": second, "stop_after": "9samples"}},
    )
    assert (record("run")["status"], saved_steps("run")[-1], max(curves("run")["val/loss"])) == (
        "finished",
        3,
        3,
    )
    assert capsys.readouterr().out.count("every component") == 1 and "lr/default" not in curves("run")


@pytest.mark.parametrize(
    ("components", "words"),
    [
        ({"a": {"match": "head"}}, r"Did you mean head\.\*"),
        (
            {"a": {"match": "head.*"}, "b": {"match": "*.bias"}},
            "head.bias is matched by the components a and b",
        ),
        ({"a": {"match": "*", "start_after": 2}}, "gap"),
        ({"a": {"match": "head.*", "start_after": "1ep"}, "default": {"stop_after": 5}}, "gap"),
        ({"a": {"match": "head.*", "start_after": "2min"}, "default": {"stop_after": "1min"}}, "gap"),
        ({"a": {"match": "head.*", "start_after": 4, "stop_after": 4}}, "stops before it starts"),
        ({"a": {"match": "head.*", "optimizer": "sdg"}}, "sgd"),
        ({"a": {"match": "head.*", "optimizer": {"lr": 3}}}, "components.a.lr"),
        ({"a": {"match": "head.*", "scheduler": {"warmpu": 3}}}, "warmup"),
    ],
)
def test_components_that_cannot_work_are_refused(components, words):
    with pytest.raises(InputError, match=words):
        fit("run", components=components)


def test_a_gap_that_shows_only_in_training_saves_and_fails():
    with pytest.raises(RunError, match="Nothing is trainable after step 2"):
        fit("run", components={"a": {"match": "head.*", "start_after": "1h"}, "default": {"stop_after": 2}})
    assert saved_steps("run")[-1] == 2


@pytest.mark.parametrize("step", [2, 3, 6, 7])
def test_an_evaluation_that_a_pause_put_off_is_hidden_from_a_frozen_component(step):
    late = {"match": "head.*", "start_after": 3, "stop_after": 6, "scheduler": "plateau"}
    settings = {"components": {"late": late}, "eval": {"every": 1}, "duration": 8}
    fit("unbroken", **settings)
    with paused():
        fit("broken", hooks=[pause_at(step)], **settings)
    fit("broken", **settings)
    assert_same("broken", "unbroken")
