"""Runs that release 1 paused on two ranks, each beside its result for an unbroken run. Never regenerate them."""

import shutil
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file

from support import curves, record

FIXTURE = Path(__file__).parent / "release_1"
SPLIT = """
import torch
from onward import Data, Loss

def model():
    return torch.nn.Linear(1, 1)

def data():
    rows = torch.rand(8, 1)
    return Data(rows, rows)

def task(model, batch):
    return Loss(model(batch).sum(), 1, {"accuracy": batch.mean()})
"""


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_paused_run_with_ema_batch_norm_and_two_components_resumes_to_the_unbroken_result(
    project, strategy
):
    shutil.copytree(FIXTURE, project.path, symlinks=True, dirs_exist_ok=True)
    unbroken = FIXTURE / f"{strategy}_unbroken"
    for rank in project.start_ranks(2, "resume", strategy):
        rank.wait()
    assert [(each["start_step"], each["step"]) for each in record(strategy)["attempts"]] == [(0, 5), (5, 12)]

    # The runs are in fp64, whose last bits may differ between machines.
    for name, flags in {"weights.safetensors": ["--no-ema"], "ema.safetensors": ["--ema"]}.items():
        project.onward("export", strategy, name, "--checkpoint", "latest", *flags)
        torch.testing.assert_close(load_file(name), load_file(unbroken / name), rtol=0, atol=1e-9)
    found = curves(strategy)
    for name, expected in yaml.safe_load((unbroken / "curves.yaml").read_text()).items():
        assert found[name] == pytest.approx(expected, rel=0, abs=1e-9), name


def test_a_run_under_fsdp_in_bf16_resumes_and_says_once_that_its_rounding_changes(project):
    fixture = FIXTURE.with_name("release_1_bf16")
    shutil.copytree(fixture, project.path, symlinks=True, dirs_exist_ok=True)
    texts = [
        "".join(rank.wait(code).text for rank in project.start_ranks(2, "resume", "fsdp"))
        for code in (143, 0)
    ]
    assert [text.count("differ from release 1's") for text in texts] == [1, 0]
    assert ["up to step 3" in (each["note"] or "") for each in record("fsdp")["attempts"]] == [
        False,
        True,
        False,
    ]
    expected = yaml.safe_load((fixture / "unbroken_losses.yaml").read_text())
    assert curves("fsdp")["train/loss"] == pytest.approx(expected, rel=0.02)
    assert curves("fsdp")["train/loss"] != expected


def test_the_command_that_began_a_run_still_fits_it_when_its_options_have_gained_keys(project):
    words = ("duration=1", "eval.batches=1", "task.sample_tokens=0", "mlflow.live=false", "run.dir=old")
    project.onward("train", "-m", "lr=0.1", *words, "~task.chunk")
    assert "already finished" in project.onward("train", "-m", "lr=0.1", *words).out
    assert "another task.chunk" in project.onward("train", "-m", "lr=0.1", *words, "task.chunk=4", code=2).err
    project.onward("resume", "old", "lr=0.1,0.2")
    assert record("old/run_1")["status"] == "finished"


def test_runs_that_join_an_older_sweep_take_its_direction_and_its_split_for_each_seed(project):
    (project / "split.py").write_text(SPLIT)
    job = [f"{part}._target_=split.{part}" for part in ("model", "data", "task")]
    job += ["-m", "eval.metric=val/accuracy", "mlflow.live=false", "run.dir=old"]
    project.onward("train", *job, "duration=1", "seed=0", "eval.mode=min", env={"FORKED_RUNS": "0"})
    stored = Path("old/run_0/config.yaml")
    config = yaml.safe_load(stored.read_text())
    del config["data_seed"]
    stored.write_text(yaml.safe_dump(config))
    project.onward("resume", "old", "duration=2", env={"FORKED_RUNS": "0"})
    said = project.onward("train", *job, "duration=2", "seed=0,1", env={"FORKED_RUNS": "0"}).out
    first, second = (record(f"old/run_{number}")["best"] for number in (0, 1))
    assert second["mode"] == "min"
    assert second["value"] != first["value"]
    assert "Winner" in said and "data_seed" not in said
