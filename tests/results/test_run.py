"""`onward.Run` gives what a run scored, wherever the run is."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch

import onward
from onward.hooks.ema import EMA
from support import ROOT, curves, record, wait_for, weights
from support.project import mine
from support.training import fit, net

AVERAGED = ("hooks=[ema]", "hooks.ema.warmup=0", "hooks.ema.decay=0.9")


@pytest.fixture(autouse=True)
def _forget_the_projects_modules():
    yield
    sys.modules.pop("mine", None)


def loss_of(model, size=5, seed=1):
    loss = mine.task(model, torch.utils.data.default_collate(list(mine.Points(size, seed))))
    return float(loss.total.detach() / loss.count)


def test_metrics_are_the_journal_by_step():
    fit("run")
    run = onward.Run("run")
    table = run.metrics()
    assert (run.status, run.config["duration"], table.index.name) == ("finished", 10, "step")
    for name, curve in curves("run").items():
        assert table[name].dropna().to_dict() == curve


def test_a_scripts_weights_are_those_that_were_scored():
    fit("run", hooks=[EMA(0.9, warmup=0)])
    model = net().eval()
    model.load_state_dict(onward.Run("run").weights())
    assert loss_of(model) == pytest.approx(record("run")["best"]["value"], rel=1e-5)
    with pytest.raises(onward.InputError, match=r"script.*load_state_dict"):
        onward.Run("run").model()


def test_without_a_score_the_best_is_the_latest():
    fit("run", data=mine.data(val=0))
    torch.testing.assert_close(onward.Run("run").weights(), weights("run"))
    with pytest.raises(onward.InputError, match="no checkpoint 3"):
        onward.Run("run").weights(3)
    with pytest.raises(onward.InputError, match="not a run or a sweep"):
        onward.Run("nowhere")


def test_the_model_of_a_moved_run_needs_neither_its_project_nor_its_data(
    project, tmp_path_factory, monkeypatch
):
    (project / "seed.txt").write_text("0")
    project.train("run", *AVERAGED, "model.batch_norm=true", "data.path=seed.txt")
    best = record("run")["best"]["value"]
    moved = shutil.move("run", tmp_path_factory.mktemp("elsewhere"))
    monkeypatch.chdir(os.path.dirname(moved))
    shutil.rmtree(project.path)
    before = torch.get_rng_state(), os.getcwd()
    model = onward.Run(moved).model()
    assert torch.equal(before[0], torch.get_rng_state())
    assert loss_of(model) == pytest.approx(best, rel=1e-5)
    assert not model.training
    assert before[1] == os.getcwd() and "mine" not in sys.modules


@pytest.mark.slow
def test_two_projects_with_a_module_of_one_name_each_get_their_own(project, tmp_path_factory):
    project.train("run", "duration=2")
    other = tmp_path_factory.mktemp("other") / "project"
    shutil.copytree(project.path, other, ignore=shutil.ignore_patterns("run", "__pycache__"))
    (other / "mine.py").write_text((other / "mine.py").read_text().replace("Tanh", "ReLU"))
    first, project.path = project.path, other
    project.train("run", "duration=2")
    layers = [onward.Run(each / "run").model().blocks[0][1] for each in (first, other, first)]
    assert [type(each).__name__ for each in layers] == ["Tanh", "ReLU", "Tanh"]


def test_text_in_the_datas_info_reaches_the_model(project):
    (project / "worded.py").write_text(
        "import mine\n"
        "def data():\n"
        "    return mine.Data(mine.Points(8), mine.Points(5, 1), info={'ending': 'tanh'})\n"
        "def net(ending='none', width=8):\n"
        "    return mine.nn.Sequential(mine.Net(), mine.nn.Tanh() if ending == 'tanh' else mine.nn.Identity())\n"
    )
    project.train(
        "run", "duration=2", "data._target_=worded.data", "model._target_=worded.net", "precision=fp64"
    )
    model = onward.Run("run").model()
    assert isinstance(model[1], torch.nn.Tanh)
    torch.testing.assert_close(dict(model.state_dict()), weights("run", "best"), rtol=0, atol=0)


@pytest.mark.slow
def test_a_run_is_read_while_it_trains_and_prunes(project):
    words = ("duration=100000", "checkpoint.every=1", "checkpoint.keep_last=1", "hooks.trouble.delay=0.05")
    started = project.start("train", "experiment=tiny", "run.dir=run", *words)
    wait_for(lambda: (project / "run/checkpoints/best").exists())
    run = onward.Run("run")
    for _ in range(100):
        assert run.weights("latest").keys() == run.weights().keys() == net().state_dict().keys()
    assert run.status == "running"
    assert len(run.metrics())
    project.onward("stop", "run")
    started.wait(None)
    assert run.status == "paused"


@pytest.mark.slow
def test_release_1s_run_is_read_without_torch_and_without_a_write():
    shutil.copytree(ROOT / "tests/cli/release_1/fsdp", "run", symlinks=True)
    before = {path: os.stat(path).st_mtime_ns for path, _, _ in os.walk("run")}
    code = (
        "import sys, json, onward; run = onward.Run('run'); "
        "print(json.dumps([run.status, list(run.metrics().index), 'torch' in sys.modules]))"
    )
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout
    assert json.loads(printed) == ["paused", sorted(curves("run")["train/loss"]), False]
    assert onward.Run("run").weights().keys() == weights("run").keys()
    assert before == {path: os.stat(path).st_mtime_ns for path in before}


def test_a_sweeps_table_has_its_runs_best_first():
    for name, rate in (("slow", 1e-5), ("fast", 1e-2)):
        fit(f"sweep/{name}", data=onward.Data(mine.Points(8), mine.Points(5, 1)), lr=rate)
    table = onward.Run("sweep").metrics()
    assert list(table.index) == ["fast", "slow"]
    assert list(table["lr"]) == [1e-2, 1e-5]
    assert list(table["best"]) == [record(f"sweep/{name}")["best"]["value"] for name in table.index]
    with pytest.raises(onward.InputError, match=r"several runs.*sweep/fast"):
        onward.Run("sweep").model()
