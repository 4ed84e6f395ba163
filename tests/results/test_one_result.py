"""Every way out of a run or a sweep gives its result: the best checkpoint, as it was scored, by its own code."""

import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import onward
from onward.job.packaging import folder
from onward.run.directory import Run
from support import curves, record, weights

STUDY = """
import pathlib, torch
from onward import Data

class Line(torch.nn.Linear):
    def __init__(self, unit):
        super().__init__(1, 1)
        self.unit = unit

    def forward(self, x):
        from shaping import shape

        return shape(super().forward(x)) * {"m": 1, "km": 1000}[self.unit]

def data():
    x = torch.rand(60, 1) + 1
    slopes = zip(x.split(20), (9, 3, 3))
    train, val, test = (torch.utils.data.TensorDataset(each, each * slope) for each, slope in slopes)
    return Data(train, val, test=test, info={"unit": min(each.name for each in pathlib.Path("units").iterdir())})

def task(model, batch):
    return (model(batch[0]) - batch[1]).square().mean()
"""
JOB = [
    *("model._target_=study.Line", "data._target_=study.data", "task._target_=study.task"),
    *("duration=20", "eval.every=2", "scheduler=constant", "mlflow.live=false"),
]
AVERAGED = ["hooks=[ema]", "hooks.ema.warmup=0", "hooks.ema.decay=0.5"]
FORKED = {"FORKED_RUNS": "0"}


@pytest.fixture
def study(project):
    (project / "study.py").write_text(STUDY)
    (project / "shaping.py").write_text("def shape(y):\n    return y\n")
    (project / "units").mkdir()
    (project / "units/m").touch()
    yield project
    for name in ("study", "shaping"):
        sys.modules.pop(name, None)


def edit(study):
    (study / "shaping.py").write_text("def shape(y):\n    return y * 100\n")
    (study / "study.py").write_text(STUDY.replace(".square()", ".abs()"))
    (study / "units/km").touch()


def scores(study, *words):
    return json.loads(study.onward("eval", *words, "--json").out)


def rows(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def logged(run, name):
    return list(curves(run)[name].values())[-1]


@pytest.mark.slow
def test_every_way_out_gives_the_numbers_that_the_run_logged(study):
    import mlflow

    store = f"sqlite:///{study / 'store.db'}"
    swept = ["-m", "lr=0.01,0.3", "seed=1,2", "run.dir=sweep", f"mlflow.uri={store}"]
    study.onward("train", *JOB, *AVERAGED, *swept, env=FORKED)
    bests = {run: record(run)["best"] for run in Path("sweep").glob("run_*")}
    run = min([Path("sweep/run_2"), Path("sweep/run_3")], key=lambda each: bests[each]["value"])
    best = bests[run]
    assert 0 < best["step"] < 20
    assert best["value"] == min(each["value"] for each in bests.values())
    edit(study)

    scored = onward.Run(run).weights()
    assert not torch.equal(scored["weight"], weights(run, "best")["weight"])
    for number, name in enumerate([run, "sweep"]):
        assert scores(study, name) == {"step": best["step"], "val/loss": best["value"]}
        assert scores(study, name, "--split", "test")["test/loss"] == logged(run, "test/loss")

        said = study.onward("predict", name, "rows.jsonl").out
        assert f"step {best['step']} of {run}" in said
        predicted = torch.tensor([row["output"] for row in rows("rows.jsonl")])
        x = (predicted - scored["bias"]) / scored["weight"]
        assert float((predicted - 3 * x).square().mean()) == pytest.approx(logged(run, "test/loss"), rel=1e-3)

        assert f"step {best['step']} of {run}" in study.onward("export", name, "w.safetensors").out
        torch.testing.assert_close(load_file("w.safetensors"), scored, rtol=0, atol=0)

        assert onward.Run(name).step == best["step"]
        torch.testing.assert_close(onward.Run(name).model()(x), predicted)

        said = study.onward(
            "train", *JOB, f"init.path={name}", "lr=0", "duration=1", f"run.dir=n{number}"
        ).out
        assert f"step {best['step']} of {run}" in said
        torch.testing.assert_close(weights(f"n{number}"), scored, rtol=0, atol=0)

    study.onward("sync", run)
    uri = mlflow.MlflowClient(store).get_run(record(run)["mlflow_run_id"]).data.tags["onward.model"]
    mlflow.set_tracking_uri(store)
    try:
        np.testing.assert_allclose(mlflow.pyfunc.load_model(uri).predict(x.numpy()), predicted, rtol=1e-5)
    finally:
        mlflow.set_tracking_uri(None)


def test_other_weights_and_other_code_are_had_by_naming_them(study):
    study.onward("train", *JOB, *AVERAGED, "lr=0.3", "run.dir=run")
    best = record("run")["best"]
    edit(study)
    study.onward(
        "export", "run", "w.safetensors", "--no-ema", "--checkpoint", "latest", "--dtype", "bfloat16"
    )
    trained = {name: each.bfloat16() for name, each in weights("run").items()}
    torch.testing.assert_close(load_file("w.safetensors"), trained, rtol=0, atol=0)
    assert scores(study, "run")["val/loss"] == best["value"]
    assert scores(study, "run", "--checkpoint", "latest")["val/loss"] == logged("run", "val/loss")
    assert 100 < scores(study, "run", "--code", "current")["val/loss"] < 1000

    # Today's task, from the very module whose frozen copy gives the model.
    (study / "study.py").write_text(STUDY.replace("* {", "* 7 * {").replace(".square()", ".square().mul(2)"))
    assert scores(study, "run", "task._target_=study.task")["val/loss"] == pytest.approx(2 * best["value"])

    shutil.copytree("run/checkpoints/best", "lone")
    assert "no frozen code" in study.onward("eval", "lone").err
    shutil.rmtree("run/code")
    assert "--code current" in study.onward("eval", "run", code=2).err


@pytest.mark.parametrize("with_tree", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_folder_that_lacks_the_scored_average_gives_its_weights_only_on_request(project, with_tree):
    (project / "abc.txt").write_text("abcdefg " * 100)
    job = ["model.layers=1", "model.width=16", "model.heads=1", "data.context=8", "data.path=abc.txt"]
    job += ["duration=4", "lr=0.05", "mlflow.live=false", "task.sample_tokens=0"]
    project.onward("train", *job, *AVERAGED, "run.dir=run")
    best = Path("run/checkpoints/best")
    shutil.copytree(best, "got", ignore=shutil.ignore_patterns("state.*", "manifest.json"))
    if with_tree:  # as an upload to MLflow was, of a checkpoint that was too large to go whole
        tree = json.loads((best / "state.rank0.json").read_text())
        kept = {"model": tree["model"], "ties": tree["ties"], "buffers": {}, "loop": tree["loop"]}
        about = {"step": 4, "files": ["model.safetensors"], "unscored": True}
        Path("got/model.json").write_text(json.dumps(kept | about))
    sample = ["sample", "--tokens=20"]
    for command in (["export", "got", "w.safetensors"], [*sample, "got"]):
        assert "--no-ema" in project.onward(*command, code=2).err
    with pytest.raises(onward.InputError, match="trained weights alone"):
        onward.Run("got").weights()
    assert not Path("w.safetensors").exists()
    project.onward("export", "got", "w.safetensors", "--no-ema")
    torch.testing.assert_close(load_file("w.safetensors"), weights("run", "best"), rtol=0, atol=0)
    assert project.onward(*sample, "got", "--no-ema").out == project.onward(*sample, "run", "--no-ema").out


def test_a_logged_model_refuses_a_choice_of_weights(study):
    study.onward("train", *JOB, *AVERAGED, "duration=4", "run.dir=run")
    logged_model = study / "logged"
    logged_model.mkdir()
    folder.write(Run(study / "run"), (study / "run/checkpoints/best").resolve(), logged_model)
    os.chdir(logged_model.parent)
    export = ["export", "logged/checkpoint", "w.safetensors"]
    for flag in ("--no-ema", "--ema"):
        assert f"Leave out {flag}, or name the run" in study.onward(*export, flag, code=2).err
    study.onward(*export)
    torch.testing.assert_close(load_file("w.safetensors"), onward.Run("run").weights(), rtol=0, atol=0)


def test_a_checkpoint_from_before_an_edit_keeps_the_code_that_trained_it(study):
    study.onward("train", *JOB, "lr=0.3", "run.dir=run")
    best = record("run")["best"]
    (study / "shaping.py").write_text("def shape(y):\n    return y * 100\n")
    study.onward("resume", "run", "duration=22")
    study.onward("resume", "run", "--fork", "branch", "duration=24")
    for run in ("run", "branch"):
        assert scores(study, run) == {"step": best["step"], "val/loss": best["value"]}
        assert scores(study, run, "--checkpoint", "latest")["val/loss"] == logged(run, "val/loss")
        # Today's code gives other numbers with those weights, so its test score would not be the result's.
        assert max(curves(run).get("test/loss", [0])) <= 20
        assert "onward eval" in " ".join(record(run)["warnings"])


def test_models_of_two_runs_each_import_their_own_helper(study):
    for name, factor in [("a", 2), ("b", 300)]:
        (study / "shaping.py").write_text(f"def shape(y):\n    return y * 0 + {factor}\n")
        study.onward("train", *JOB, "duration=1", f"run.dir={name}")
    edit(study)
    models = [onward.Run(name).model() for name in "ab"]
    assert [models[index](torch.ones(1)).item() for index in (0, 1, 0)] == [2, 300, 2]
    assert "shaping" not in sys.modules


def test_a_best_checkpoint_that_is_lost_is_not_replaced_by_the_next(study):
    study.onward("train", *JOB, "lr=0.3", "run.dir=run")
    Path("run/checkpoints/best/manifest.json").write_text("{")
    assert "damaged or gone" in study.onward("export", "run", "w.safetensors", code=1).err
    study.onward("export", "run", "w.safetensors", "--checkpoint", "latest")


def test_init_path_takes_an_unfinished_run_or_sweep_only_with_a_checkpoint(project):
    trouble = "hooks.trouble.at={step6: USR1}"
    project.train("run", trouble, code=138)
    project.train("sweep", "-m", "seed=0,1", "hooks.trouble.at={step7: USR1}", env=FORKED, code=None)
    for name in ("run", "sweep"):
        error = project.train(f"after_{name}", f"init.path={name}", code=2).err
        assert "has not finished" in error and "init.checkpoint" in error
        assert not Path(f"after_{name}").exists()
    project.train("next", "init.path=run", "init.checkpoint=latest", "lr=0", "duration=1")
    torch.testing.assert_close(weights("next"), weights("run", 6), rtol=0, atol=0)


SPLIT = """
import torch
from onward import Data, Loss

def model():
    return torch.nn.Linear(1, 1)

def data():
    rows = torch.utils.data.TensorDataset(2.0 ** torch.arange(20)[:, None])
    train, val = torch.utils.data.random_split(rows, [10, 10])
    return Data(train, val)

def task(model, batch):
    return Loss(model(batch[0] * 0).sum(), 1, {"rows": batch[0].sum()})
"""


def test_a_split_follows_data_seed_alone_and_is_inherited(project):
    (project / "split.py").write_text(SPLIT)
    job = [f"{part}._target_=split.{part}" for part in ("model", "data", "task")]

    def split(run, *words):
        project.onward("train", *job, "duration=1", "mlflow.live=false", f"run.dir={run}", *words)
        return logged(run, "val/rows")

    usual = split("usual")
    assert split("seeded", "seed=1") == usual
    own = split("own", "seed=1", "data_seed=${seed}")
    assert own != usual
    project.onward("export", "own", "own.safetensors")
    assert split("child", "seed=2", "init.path=own.safetensors") == own
    assert split("grandchild", "seed=3", "init.path=child") == own
    shutil.rmtree("child")
    project.onward("resume", "grandchild", "duration=2", "seed=4")
    assert logged("grandchild", "val/rows") == own
    assert scores(project, "grandchild")["val/rows"] == own


def paint(root, colours, count=6):
    for colour in colours:
        Path(root, colour).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            Image.new("RGB", (4, 4), colour).save(Path(root, colour, f"{index}.png"))


def test_classes_stay_the_runs_own_and_a_changed_set_is_scored_only_by_name(project):
    paint("pets", ["green", "red"])
    paint("held", ["green", "red"], 2)
    job = "model=mlp data=image_folder task=classify data.path=pets data.test_path=held data.size=4"
    project.onward("train", *job.split(), "lr=0.01", "duration=20", "mlflow.live=false", "run.dir=run")
    paint("pets", ["blue"])
    assert scores(project, "run")["val/loss"] == record("run")["best"]["value"]
    shutil.rmtree("pets")
    assert scores(project, "run", "--split", "test")["test/loss"] == logged("run", "test/loss")
    project.onward("predict", "run", "rows.jsonl")
    assert [row["name"] for row in rows("rows.jsonl")] == ["green", "green", "red", "red"]

    paint("held", ["red"], 3)
    assert "has changed" in project.onward("eval", "run", "--split", "test", code=2).err
    assert scores(project, "run", "--split", "test", "data.test_path=held")["test/accuracy"] == 1


def test_an_earlier_best_reads_the_data_where_a_resume_has_named_it(project):
    paint("pets", ["green", "red"])
    paint("held", ["green", "red"], 2)
    job = "model=mlp data=image_folder task=classify data.path=pets data.size=4 lr=0 eval.every=1"
    project.onward("train", *job.split(), "duration=2", "mlflow.live=false", "run.dir=run")
    Path("pets").rename("moved")
    project.onward("resume", "run", "duration=3", "data.path=moved", "data.test_path=held")
    assert scores(project, "run") == {
        "step": 1,
        **{f"val/{n}": logged("run", f"val/{n}") for n in ("loss", "accuracy")},
    }
    assert scores(project, "run", "--split", "test")["test/loss"] == logged("run", "test/loss")


def test_labels_that_mean_other_classes_are_not_scored(study):
    named = STUDY.replace('info={"unit": min(', 'info={"unit": "m", "class_names": sorted(')
    (study / "study.py").write_text(named)
    study.onward("train", *JOB, "duration=1", "run.dir=run")
    (study / "units/km").touch()
    assert "labels mean other things" in study.onward("eval", "run", code=2).err


def test_what_no_checkpoint_can_hold_of_the_datas_info_must_not_change(study):
    boxed = STUDY.replace('{"unit": min(', '{"unit": Box(min(').replace("iterdir())}", "iterdir()))}")
    box = "class Box:\n    def __init__(self, name):\n        self.name = name\n"
    (study / "study.py").write_text(boxed.replace("= unit", "= unit.name") + box)
    study.onward("train", *JOB, "duration=1", "run.dir=run")
    study.onward("predict", "run", "rows.jsonl")
    (study / "units/km").touch()
    assert "unit is not what" in study.onward("predict", "run", "rows.jsonl", code=2).err
