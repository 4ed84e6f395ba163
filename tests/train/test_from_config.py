import pytest

from support import curves, record

SPLIT = """
import torch
from onward import Data, Loss

def model():
    return torch.nn.Linear(1, 1)

def data():
    rows = torch.utils.data.TensorDataset(2.0 ** torch.arange(12)[:, None])
    return Data(*torch.utils.data.random_split(rows, [8, 4]))

def task(model, batch):
    return Loss(model(batch[0] * 0).sum(), 1, {"rows": batch[0].sum()})
"""


def test_a_data_seed_that_splits_the_parents_data_otherwise_is_refused(project):
    (project / "split.py").write_text(SPLIT)
    job = [f"{part}._target_=split.{part}" for part in ("model", "data", "task")]
    job += ["duration=1", "mlflow.live=false"]
    project.onward("train", *job, "run.dir=parent")
    child = ["train", *job, "run.dir=child", "init.path=parent"]
    assert "Leave out data_seed" in project.onward(*child, "data_seed=1", code=2).text
    project.onward(*child)
    assert curves("child")["val/rows"] == curves("parent")["val/rows"]


def test_any_data_seed_is_accepted_for_data_that_it_does_not_split(project):
    project.train("parent", "duration=1")
    project.train("child", "duration=1", "init.path=parent", "data_seed=1")
    assert curves("child")["val/loss"].keys() == {1}


@pytest.mark.slow
def test_the_record_keeps_which_run_of_a_sweep_gave_the_first_weights(project):
    project.train("sweep", "-m", "lr=0.01,0", "duration=2")
    project.train("child", "duration=1", "init.path=sweep")
    project.onward("resume", "child", "duration=2")
    winner = min(project.path.glob("sweep/run_*"), key=lambda run: record(run)["best"]["value"])
    assert record("child")["started_from"] == {"id": record(winner)["id"], "step": 2, "dir": str(winner)}
