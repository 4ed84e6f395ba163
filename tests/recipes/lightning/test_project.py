"""The project of docs/lightning.md, from its configs to its results."""

import functools
import json
import runpy
import shlex
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import onward
from support import assert_equal, assert_same, curves, record, weights
from support.manual import blocks, save_if_named

pytestmark = pytest.mark.slow

PAGE = "docs/lightning.md"
QUICK = ["duration=2ep", "mlflow.live=false"]

MORE = """
import os, signal, torch, signs
from pathlib import Path
from torch.utils.data import DataLoader, DistributedSampler

def note(text):
    with open("calls", "a") as file:
        print(text, file=file)

class Points(signs.Points):
    served = 0

    def prepare_data(self):
        note("begin")
        super().prepare_data()
        note("end")

    def setup(self, stage):
        note(stage)
        super().setup(stage)

    def train_dataloader(self):
        sampler = DistributedSampler(self.train, self.trainer.world_size, self.trainer.global_rank)
        return DataLoader(self.train, 48, sampler=sampler, drop_last=True)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        if self.trainer.training:
            self.served += 1
            if self.served == 6 and self.trainer.global_rank and Path("pause").exists():
                Path("pause").unlink()
                os.kill(os.getpid(), signal.SIGTERM)
        return batch[0] * (1 + self.served / 10), batch[1]

    def state_dict(self):
        return {"served": self.served}

    def load_state_dict(self, state):
        self.served = state["served"]

class Late(signs.Classifier):
    def setup(self, stage):
        self.net = torch.nn.Linear(self.trainer.datamodule.train[0][0].numel(), 2)
"""


@pytest.fixture
def signs(project, monkeypatch):
    pytest.importorskip("lightning")
    monkeypatch.setenv("XDG_CACHE_HOME", str(project / "cache"))
    monkeypatch.setenv("PROJECT_ROOT", str(project / "root"))
    for text in [*blocks(PAGE, "python"), *blocks(PAGE, "yaml")]:
        save_if_named(text)
    Path("more.py").write_text(MORE)
    return runpy.run_path("signs.py")


def commands(block):
    lines = [shlex.split(line) for line in blocks(PAGE, "sh")[block].splitlines()]
    return [words[1:] for words in lines if words[0] == "onward"]


def job(model="signs.Classifier", data="signs.Points"):
    return ["train", "experiment=lightning", f"model._target_={model}", f"data._target_={data}", *QUICK]


def test_a_tree_of_configs_is_kept_and_its_run_gives_results(project, signs):
    project.onward(*commands(1)[0], *QUICK)
    run = onward.Run("third")
    assert run.config["model"]["optimizer"]["lr"] == 0.01
    assert (record("third")["step"], record("third")["best"]["metric"]) == (50, "val_acc")
    assert record("third")["best"]["value"] > 0.8
    points = torch.load("root/data/points.pt")
    assert (run.model()(points).argmax(1) == (points.sum(1) > 0)).float().mean() > 0.8


@pytest.mark.exhaustive
def test_the_pages_commands_and_mlflows_model_agree(project, signs):
    import mlflow

    train, evaluate, *others = commands(0)
    project.onward(*train, *QUICK, "eval.metric=val_acc", "eval.mode=max")
    accuracy = max(curves("first")["val_acc"].values())
    assert json.loads(project.onward(*evaluate, "--json").out)["val_acc"] == accuracy
    for words in others:
        project.onward(*words)
    module = signs["Classifier"]()
    module.load_state_dict(load_file("model.safetensors"))
    assert_equal(dict(module.state_dict()), weights("first", "best"))
    rows = [json.loads(line) for line in Path("predictions.jsonl").read_text().splitlines()]
    assert len(rows) == 100
    assert {row["output"] for row in rows} == {0, 1}

    project.onward("sync", "first")
    client = mlflow.MlflowClient(f"sqlite:///{project / 'mlflow.db'}")
    assert client.get_run(record("first")["mlflow_run_id"]).data.metrics["best/val_acc"] == accuracy
    (logged,) = client.search_logged_models([each.experiment_id for each in client.search_experiments()])
    points = torch.load("data/points.pt")
    served = mlflow.pyfunc.load_model(logged.artifact_location).predict(points.numpy())
    torch.testing.assert_close(torch.tensor(served), module(points).detach())


@pytest.mark.exhaustive
def test_the_pages_sweep_and_script_train(project, signs, monkeypatch):
    project.onward(*commands(1)[1], *QUICK, "run.dir=sweep")
    assert list(onward.Run("sweep").metrics()["status"]) == ["finished"] * 2
    monkeypatch.syspath_prepend(project.path)
    exec(blocks(PAGE, "python")[1].replace("run=", "mlflow={'live': False}, run="))
    assert list(curves("second")["val_acc"]) == list(range(13, 131, 13))


def test_a_run_starts_from_a_checkpoint_that_lightning_wrote(signs, monkeypatch):
    import lightning
    from omegaconf import OmegaConf

    module = signs["Classifier"](optimizer=functools.partial(torch.optim.SGD, lr=0.1))
    module.hparams.update(config=OmegaConf.create({"a": [1]}), loss=torch.nn.MSELoss())
    trainer = lightning.Trainer(max_steps=3, logger=False, enable_checkpointing=False)
    trainer.fit(module, signs["Points"]())
    trainer.save_checkpoint("last.ckpt")
    still = signs["Classifier"](optimizer=functools.partial(torch.optim.SGD, lr=0.0))
    settings = {"init": {"path": "last.ckpt"}, "run": {"dir": "run"}, "mlflow": {"live": False}}
    onward.Trainer(still, signs["Points"](), duration=1, **settings).fit()
    assert_equal(weights("run"), dict(module.state_dict()))


@pytest.mark.exhaustive
def test_two_ranks_prepare_once_and_resume_the_data_modules_state(project, signs):
    def ranks(run, code):
        for each in project.start_ranks(2, *job(data="more.Points"), f"run.dir={run}"):
            each.wait(code)

    ranks("unbroken", 0)
    assert record("unbroken")["step"] == 8
    assert Path("calls").read_text().split()[-4:] == ["begin", "end", "fit", "fit"]
    Path("pause").touch()
    ranks("broken", 143)
    ranks("broken", 0)
    assert_same("broken", "unbroken")


@pytest.mark.exhaustive
def test_a_model_that_setup_completes_is_loaded(project, signs):
    project.onward(*job(model="more.Late"), "run.dir=run")
    assert_equal(dict(onward.Run("run").model().state_dict()), weights("run"))
