"""What aa84f91 wrote: a paused and an unbroken run with frozen weights, their store, and the logged model.

Never regenerate them. Only the model's copy of Onward is left out.
"""

import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from support import ROOT, curves, record

EXACT = {"rtol": 0, "atol": 1e-9}  # in fp64, whose last bits may differ between machines


@pytest.fixture(autouse=True)
def _stored(project):
    shutil.copytree(ROOT / "tests/cli/format_2", project.path, symlinks=True, dirs_exist_ok=True)


def test_the_paused_run_resumes_to_the_unbroken_result(project):
    project.onward("resume", "paused", "mlflow.live=false")
    assert [(each["start_step"], each["step"]) for each in record("paused")["attempts"]] == [(0, 5), (5, 12)]
    found = curves("paused")
    for name, expected in curves("finished").items():
        assert found[name] == pytest.approx(expected, rel=0, abs=1e-9), name
    project.onward("export", "paused", "resumed.safetensors")
    torch.testing.assert_close(load_file("resumed.safetensors"), load_file("ema.safetensors"), **EXACT)


def test_the_finished_run_exports_and_evaluates_on_its_frozen_code(project):
    (project / "format_2.py").unlink()
    project.onward("export", "finished", "again.safetensors")
    torch.testing.assert_close(load_file("again.safetensors"), load_file("ema.safetensors"), rtol=0, atol=0)
    assert f"{curves('finished')['val/loss'][6]:.4f}" in project.onward("eval", "finished").out


@pytest.mark.slow
def test_both_runs_sync_to_the_mlflow_runs_that_they_had(project):
    from mlflow import MlflowClient

    ids = {name: record(name)["mlflow_run_id"] for name in ("paused", "finished")}
    project.onward("resume", "paused", "mlflow.live=false")
    project.onward("sync", ".")
    client = MlflowClient(f"sqlite:///{project / 'mlflow.db'}")
    experiments = [each.experiment_id for each in client.search_experiments()]
    assert {each.info.run_id for each in client.search_runs(experiments)} == set(ids.values())
    for name, run_id in ids.items():
        points = [(each.step, each.value) for each in client.get_metric_history(run_id, "train/loss")]
        assert sorted(points) == sorted(curves(name)["train/loss"].items())
        assert client.get_run(run_id).info.status == "FINISHED"


@pytest.mark.slow
def test_the_logged_model_loads_and_predicts(project):
    (project / "format_2.py").unlink()
    (folder,) = project.path.glob("mlruns/onward/models/*/artifacts")
    code = f"import mlflow, numpy; print(mlflow.pyfunc.load_model({str(folder)!r}).predict(numpy.ones((1, 3))).item())"
    said = subprocess.run([sys.executable, "-c", code], check=True, stdout=subprocess.PIPE, text=True).stdout
    saved = load_file("ema.safetensors")
    hidden = (saved["base.weight"].sum(1) + saved["base.bias"])[:8].tanh()
    assert float(said) == pytest.approx((saved["head.weight"] @ hidden + saved["head.bias"]).item(), abs=1e-9)
