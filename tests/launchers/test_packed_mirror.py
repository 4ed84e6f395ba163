"""What the trackers get of a packed sweep."""

import os
import shutil
import signal

import pytest

from onward.run import journal
from support import curves, wandb_server


def mirrors(gated):
    return [each for each in gated.processes() if each.cmdline()[2:4] == ["onward.tracking", "follow"]]


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.slurm
@pytest.mark.xdist_group("slurm")
def test_one_mirror_brings_each_run_once_through_kills_of_a_run_the_mirror_and_the_queue(gated, slurm):
    words = [
        "seed=0,1,2",
        "hooks.gate.steps=[6,14]",
        "launcher.gpus=2",
        "launcher.jobs=1",
        "mlflow.live=true",
    ]
    gated.onward("train", "experiment=gated", "-m", "run.dir=sweep", "launcher=slurm", "device=cpu", *words)
    first, _ = (gated.at_gate(6, seed=seed) for seed in (0, 1))
    (mirror,) = mirrors(gated)
    mirror.kill()
    os.kill(first["pid"], signal.SIGKILL)
    for step in (6, 14):
        gated.at_gate(step, seed=1)
        gated.open_gate(step, seed=1)
    gated.at_gate(14, seed=0)
    gated.at_gate(6, seed=2)
    os.kill(int(first["env"]["SLURM_TASK_PID"]), signal.SIGKILL)
    gated.at_gate(14, seed=2)
    gated.open_gate(14, seed=2)
    gated.until(lambda: not slurm.call("squeue", "--noheader"))

    from mlflow import MlflowClient

    # MLflow keeps a connection for each URI, so this one is not relative.
    client = MlflowClient(f"sqlite:///{shutil.copy(gated.path / 'mlflow.db', gated.path.parent)}")
    experiments = [client.get_experiment_by_name("gated").experiment_id]
    assert [each.info.status for each in client.search_runs(experiments)] == ["FINISHED"] * 4
    models = sorted(each.source_run_id for each in client.search_logged_models(experiments))
    runs = [gated.run(f"sweep/run_{number}") for number in range(3)]
    assert models == sorted(run.read().mlflow_run_id for run in runs)
    for run in runs:
        identity = run.read().mlflow_run_id
        lines = [line for line, _ in journal.read(run.journal) if "train/loss" in line["metrics"]]
        curve = sorted((each.step, each.value) for each in client.get_metric_history(identity, "train/loss"))
        assert curve == [(line["step"], line["metrics"]["train/loss"]) for line in lines]
        assert {"checkpoints", "logs"} <= {each.path for each in client.list_artifacts(identity)}


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.slurm
@pytest.mark.xdist_group("slurm")
def test_tensorboard_and_wandb_get_each_point_once_through_kills_of_a_run_and_their_mirrors(gated, slurm):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    words = ["seed=0,1,2", "hooks.gate.steps=[14]", "launcher=slurm", "launcher.gpus=2", "launcher.jobs=1"]
    words += ["device=cpu", "mirrors=[tensorboard,wandb]", "run.dir=sweep"]
    with wandb_server.serving() as server:
        gated.env = {name: value for name, value in gated.env.items() if not name.startswith("WANDB_")}
        gated.env |= wandb_server.variables(server, gated.path.parent)
        gated.onward("train", "experiment=gated", "-m", *words)
        first, _ = (gated.at_gate(14, seed=seed) for seed in (0, 1))
        gated.until(lambda: sum(bool(each.rows) for each in list(server.runs.values())) == 2)
        for mirror in mirrors(gated):
            mirror.kill()
        os.kill(first["pid"], signal.SIGKILL)
        for seed in (1, 2):
            gated.at_gate(14, seed=seed)
            gated.open_gate(14, seed=seed)
        gated.until(lambda: not slurm.call("squeue", "--noheader"))
    assert len(server.runs) == 3 and len({each.fields["groupName"] for each in server.runs.values()}) == 1
    for run in (gated.run(f"sweep/run_{number}") for number in range(3)):
        curve = curves(run.path)["train/loss"]
        stored = server.runs[run.read().id]
        assert stored.curve() == list(curve.items()) and stored.summary["onward/status"] == "finished"
        board = EventAccumulator(str(run.path / "tensorboard"), purge_orphaned_data=False).Reload()
        assert [each.step for each in board.Scalars("train/loss")] == list(curve)
