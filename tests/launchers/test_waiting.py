"""What those who wait for a SLURM job are told while it is retried, or its controller is away."""

import pytest
from mlflow import MlflowClient

from onward.run import status

pytestmark = [pytest.mark.slow, pytest.mark.slurm, pytest.mark.xdist_group("slurm"), pytest.mark.timeout(900)]


def test_a_run_is_failed_only_once_it_is_out_of_retries(gated, slurm, tmp_path):
    for node in ("127.0.0.1", "127.0.0.2"):
        (gated.path / f"gates/fault_{node}").write_text("CUDA error: uncorrectable ECC error encountered")
    uri = f"sqlite:///{tmp_path}/store.db"
    client = MlflowClient(uri)
    words = ["launcher=slurm", "launcher.check_data=false", "launcher.retries=1", "checkpoint.every=20"]
    gated.onward("train", "experiment=gated", *words, "mlflow.live=true", f"mlflow.uri={uri}", "run.dir=out")
    run = gated.run("out")

    def in_mlflow():
        known = run.read().mlflow_run_id
        return known and client.get_run(known).info.status

    gated.until(lambda: status.read(run) == "failed" or in_mlflow() == "FAILED")
    assert len(run.read().attempts) == 2 and run.read().failed_for_good()
    assert slurm.ends(run.read().ticket.slurm_job) == "FAILED" == in_mlflow()


def test_a_prediction_is_waited_for_while_the_controller_is_away(gated, slurm):
    gated.onward("train", "experiment=gated", "duration=2", "run.dir=run")
    words = ["launcher=slurm", "launcher.wait=true", "+launcher.sbatch.hold=true"]
    waiting = gated.start("predict", "run", "out.jsonl", *words)
    job = next(line for line in waiting.stdout if "Submitted" in line).split()[3].rstrip(".")
    slurm.controller("away")
    try:
        unanswered = (line for line in waiting.stdout if "squeue did not answer" in line)
        assert next(unanswered) and next(unanswered)
    finally:
        slurm.controller("back")
    slurm.call("scontrol", "release", job)
    gated.finish(waiting)
    assert len((gated.path / "out.jsonl").read_text().splitlines()) == 8
