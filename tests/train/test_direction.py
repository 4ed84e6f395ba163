"""Which way a metric improves: for the best checkpoint, early stopping and a plateau."""

from pathlib import Path

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau, StepLR

from onward import Data, InputError, Loss
from onward.config import direction
from onward.errors import Objections
from onward.hooks.early_stopping import EarlyStopping
from support import assert_same, curves, record
from support.training import fit, pause_at, paused

PLATEAU = {"_target_": ReduceLROnPlateau, "patience": 0, "factor": 0.5}


def gain(model, batch):
    """The loss falls, and `acc` and `score` rise, at every update."""
    value = model(batch).mean()
    return Loss.mean(1 - value, len(batch), {"acc": value, "score": value, "flat_error": 1.0})


def climb(run, hooks=(), metric="val/acc", mode=None, **settings):
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    rows = torch.ones(4, 1)
    watched = {"every": 1, "metric": metric, **({"mode": mode} if mode else {})}
    given = {"optimizer": "sgd", "duration": 6, "eval": watched, **settings}
    return fit(run, model, Data(rows, rows), gain, hooks, **given)


def rates(run):
    return list(curves(run)["lr/default"].values())


@pytest.mark.parametrize(
    ("mode", "names"),
    [
        (
            "max",
            "acc top5_acc top1 all/MulticlassF1Score mAP mIoU IoU AUROC recall/2 exact_match rougeL r2 reward",
        ),
        (
            "min",
            "loss dice_loss top1_error mape reward/loss negative_log_likelihood MeanSquaredError perplexity",
        ),
        (None, "score acceleration accuracy_drop neg_loss loss_dice reward_std accuracy/other top"),
    ],
)
def test_a_name_has_a_direction_only_where_it_is_plain(mode, names):
    assert {name: direction.of_name(f"val/{name}") for name in names.split()} == dict.fromkeys(
        names.split(), mode
    )


def test_the_best_checkpoint_early_stopping_and_a_plateau_follow_the_name():
    trainer = climb("run", [EarlyStopping(1)], scheduler=PLATEAU)
    assert trainer.settings.eval.mode == "max"
    assert record("run")["best"]["step"] == 6
    assert rates("run") == [0.01] * 6


def test_a_name_with_no_direction_is_refused_before_a_run_is_made():
    with pytest.raises(InputError, match=r"Set eval\.mode=max or eval\.mode=min"):
        climb("run", metric="val/score")
    assert not Path("run").exists()


def test_a_mode_against_the_name_holds_and_is_kept_in_sight():
    climb("run", mode="min")
    assert record("run")["best"]["step"] == 1
    assert "the lowest val/acc" in record("run")["warnings"][0]


@pytest.mark.parametrize("metric", ["val/acc", "val/score"])
def test_a_script_that_names_no_mode_carries_on_in_its_runs_direction(metric):
    with paused():
        climb("run", [pause_at(2)], metric, "min")  # which was once the default
    climb("run", [pause_at()], metric)
    assert (record("run")["step"], record("run")["best"]["step"]) == (6, 1)


def test_a_command_that_names_no_mode_carries_on_in_its_runs_direction(project):
    words = ["eval.metric=val/index", "hooks.trouble.at={step3:TERM}"]
    project.train("run", *words, "eval.mode=max", code=143)
    project.train("run", *words)
    assert (record("run")["status"], record("run")["best"]["mode"]) == ("finished", "max")


def test_a_resume_with_another_metric_starts_its_comparisons_afresh(project):
    words = [
        "hooks=[early_stopping]",
        "hooks.early_stopping.patience=2",
        "scheduler=plateau",
        "scheduler.patience=1",
    ]
    words += [
        "eval.metric=val/loss",
        "eval.mode=min",
        "eval.every=1",
        "duration=2",
        "batch_size=22",
        "lr=0.01",
    ]
    project.train("run", *words)
    refused = project.onward("resume", "run", "eval.metric=train/index", "duration=5", code=2)
    assert "eval.mode=max or" in refused.err
    project.onward("resume", "run", "eval.metric=val/error", "eval.mode=max", "duration=5")
    errors = [curves("run")["val/error"][step] for step in (3, 4, 5)]
    assert errors == sorted(errors) and errors[-1] < curves("run")["val/loss"][1]
    assert (record("run")["best"]["mode"], record("run")["best"]["step"]) == ("max", 5)
    assert record("run")["stop_reason"] is None and set(rates("run")) == {0.01}


def test_a_presets_mode_does_not_outlast_its_metric(project):
    (project / "conf/experiment/high.yaml").write_text("eval: {metric: val/accuracy, mode: max}")
    shown = project.onward("train", "experiment=high", "eval.metric=val/loss", "--cfg", "job").out
    assert "mode: null" in shown


@pytest.mark.parametrize(
    ("scheduler", "metric"),
    [
        ({**PLATEAU, "mode": "min"}, "val/acc"),
        ({**PLATEAU, "mode": "max", "metric": "val/loss"}, "val/acc"),
        (lambda optimizer: ReduceLROnPlateau(optimizer, "max"), "val/loss"),
    ],
)
def test_a_plateau_that_contradicts_its_metric_is_refused(scheduler, metric):
    with pytest.raises(
        InputError, match=r"would lower the rate while val/\w+ improves\. Set scheduler\.metric"
    ):
        climb("run", metric=metric, scheduler=scheduler)


def test_a_sweep_with_such_a_plateau_queues_nothing(project):
    words = ["scheduler=plateau", "scheduler.mode=max", "seed=0,1", "run.dir=sweep"]
    assert "scheduler.metric" in project.onward("train", "-m", "experiment=tiny", *words, code=2).err
    assert not Path("sweep").exists()


def test_a_plateau_watches_its_own_metric_through_a_pause():
    climb("loss", scheduler={**PLATEAU, "mode": "min", "metric": "val/loss"})
    assert rates("loss") == [0.01] * 6
    flat = {**PLATEAU, "metric": "val/flat_error"}
    climb("whole", scheduler=flat)
    assert rates("whole") == [0.01, 0.01, 0.005, 0.0025, 0.00125, 0.000625]
    with paused():
        climb("run", [pause_at(3)], scheduler=flat)
    climb("run", scheduler=flat)
    assert_same("run", "whole")


@pytest.mark.parametrize(
    ("scheduler", "cause"),
    [
        ({**PLATEAU, "metric": "val/score"}, r"Set scheduler\.mode=max or"),
        ({**PLATEAU, "metric": "val/los_error"}, r"scheduler\.metric=val/los_error is not among"),
        ({"metric": "val/loss"}, "a scheduler that watches one"),
        ({"_target_": StepLR, "step_size": 2, "metric": "val/loss"}, "a scheduler that watches one"),
    ],
)
def test_a_metric_that_the_scheduler_cannot_watch_is_refused(scheduler, cause):
    with pytest.raises(Exception, match=cause):
        climb("run", scheduler=scheduler)


def test_a_run_from_before_a_refusal_still_resumes_as_it_began(monkeypatch):
    contrary = {**PLATEAU, "mode": "min"}
    with monkeypatch.context() as patch:
        patch.setattr(Objections, "refuse", lambda *_: None)
        patch.setattr(Objections, "state_dict", lambda _: {"strict": False})
        climb("whole", scheduler=contrary)
        with paused():
            climb("run", [pause_at(3)], scheduler=contrary)
    climb("run", scheduler=contrary)
    assert curves("run") == curves("whole")
    assert "would lower the rate" in record("run")["warnings"][0]


def test_a_number_that_seems_to_count_epochs_is_refused_until_the_interval_is_given():
    steps = {"_target_": StepLR, "step_size": 1}
    with pytest.raises(InputError, match=r"scheduler\.interval=epoch"):
        fit("run", duration="2ep", batch_size=2, scheduler=steps)
    fit("other", duration="2ep", batch_size=2, scheduler={**steps, "interval": "epoch"})
    assert rates("other") == pytest.approx([0.01] * 11 + [0.001] * 11)
