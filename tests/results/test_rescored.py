"""A run's result is chosen among scores that can be compared, and checkpoints that it has."""

import json
from pathlib import Path

import pytest
from PIL import Image

import onward
from support import curves, record

SLOPES = """
import torch
from onward import Data

def model():
    return torch.nn.Linear(1, 1)

def data(slope=3.0, noise=0.0, spoilt=0.0):
    x = torch.rand(32, 1) + 1
    y = x * slope + noise * torch.randn(32, 1)
    sets = [(x[:16], y[:16] + spoilt), (x[16:], y[16:])]
    train, val = (torch.utils.data.TensorDataset(*each) for each in sets)
    return Data(train, val, test=val)

def task(model, batch):
    return (model(batch[0]) - batch[1]).square().mean()
"""
FILED = """
import pathlib, slopes

def data(path):
    return slopes.data(float(pathlib.Path(path).read_text()))
"""
JOB = [
    *(f"{part}._target_=slopes.{part}" for part in ("model", "data", "task")),
    *("duration=20", "eval.every=2", "lr=0.3", "batch_size=4", "scheduler=constant", "mlflow.live=false"),
]


@pytest.fixture
def slopes(project):
    (project / "slopes.py").write_text(SLOPES)
    return project


def least_after(run, start):
    scores = {step: value for step, value in curves(run)["val/loss"].items() if step >= start}
    return min(scores, key=scores.get)


def test_scores_on_an_earlier_validation_set_choose_nothing(slopes):
    slopes.onward("train", *JOB, "hooks=[early_stopping]", "hooks.early_stopping.patience=9", "run.dir=run")
    first = record("run")["best"]
    slopes.onward("resume", "run", "duration=22", "+data.spoilt=50")
    assert record("run")["best"] == first

    slopes.onward("resume", "run", "duration=40", "+data.slope=-3", "+data.noise=2", "data.spoilt=0")
    assert record("run")["step"] == 40
    slopes.onward("resume", "run", "duration=42")
    best = record("run")["best"]
    assert best["value"] > first["value"]
    assert best["step"] == least_after("run", 24) == onward.Run("run").step
    assert list(curves("run")["test/loss"].values())[-1] == best["value"]
    earlier = slopes.onward("eval", "run", "--checkpoint", first["step"], "--json")
    assert json.loads(earlier.out)["val/loss"] == first["value"]


def test_data_that_a_later_resume_has_moved_is_still_checked_for_changes(slopes):
    (slopes / "filed.py").write_text(FILED)
    Path("old").write_text("3")
    slopes.onward("train", *JOB, "data._target_=filed.data", "+data.path=old", "duration=2", "run.dir=run")
    Path("old").rename("new")
    slopes.onward("resume", "run", "data.path=new", "duration=4")
    first = ["eval", "run", "--checkpoint", 2, "--json"]
    assert json.loads(slopes.onward(*first).out)["val/loss"] == curves("run")["val/loss"][2]
    Path("new").write_text("4")
    assert "The data has changed" in slopes.onward(*first, code=2).err


def test_a_fork_does_not_count_on_a_best_checkpoint_that_its_source_has_pruned(slopes):
    slopes.onward("train", *JOB, "checkpoint.keep_every=1", "run.dir=all")
    losses = curves("all")["val/loss"]
    best = record("all")["best"]["step"]
    worse = next(step for step in range(4, best, 2) if losses[step] > losses[step - 2])
    slopes.onward("train", *JOB, f"checkpoint.keep_every={worse}", "run.dir=run")
    assert min(Path("run/checkpoints").glob("step_*")).name == f"step_{worse:08d}"
    slopes.onward("resume", "run", "--fork", "branch", "--checkpoint", worse, "lr=0")
    assert record("branch")["best"]["step"] == worse == onward.Run("branch").step


def test_a_test_folder_that_would_also_choose_the_checkpoint_is_refused(project):
    for part in ("train", "test"):
        for colour in ("green", "red"):
            Path("pets", part, colour).mkdir(parents=True)
            for index in range(3):
                Image.new("RGB", (4, 4), colour).save(f"pets/{part}/{colour}/{index}.png")
    job = "model=mlp data=image_folder task=classify data.size=4 duration=1 mlflow.live=false run.dir=run"
    job = [*job.split(), "data.test_path=./pets/test/"]
    assert "data.path=pets/train" in project.onward("train", *job, "data.path=pets", code=2).err
    project.onward("train", *job, "data.path=pets/train")
    assert "test/accuracy" in curves("run")
