"""A pruned search under the real launchers."""

import json
import os
import signal

import pytest

pytestmark = pytest.mark.slow

# The rate of 0.01 is that of `unbroken`, and the best of these at both rungs.
SEARCH = ["train", "experiment=gated", "-m", "lr=1e-5,0.01,1e-3,1e-4", "run.dir=sweep"]
RUNGS = ["search.rungs=[10,20]", "search.reduction=2", "hooks.gate.tag=${lr}"]
ENDS = [("pruned", 10), ("finished", 24), ("pruned", 20), ("pruned", 10)]


def ends(gated):
    return [(each.status, each.step) for each in (gated.run(f"sweep/run_{n}").read() for n in range(4))]


@pytest.mark.exhaustive
def test_locally_a_killed_trial_and_a_killed_launcher_change_nothing(gated, unbroken):
    launcher = gated.start(*SEARCH, *RUNGS, "hooks.gate.steps=[6,14]", "mlflow.live=true")
    for rate in (1e-5, 0.01, 1e-3, 1e-4):
        pid = gated.at_gate(6, seed=rate)["pid"]
        os.kill(pid, signal.SIGKILL) if rate == 0.01 else gated.open_gate(6, seed=rate)
    gated.at_gate(14, seed=0.01)
    gated.at_gate(14, seed=1e-3)
    launcher.kill()
    gated.until(lambda: not gated.processes())
    assert "waits for run_1 (lost), run_2 (lost)" in gated.onward("status", "sweep")
    output = gated.onward("resume", "sweep")
    assert ends(gated) == ENDS and gated.result("sweep/run_1") == unbroken()
    assert "1 finished, 3 pruned" in output and "sweep/sweep.png" in output and "Warning" not in output

    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{os.path.relpath(gated.path)}/mlflow.db".replace("%", "%25"))
    runs = client.search_runs([client.get_experiment_by_name("gated").experiment_id])
    assert [run.info.status for run in runs] == ["FINISHED"] * 5
    assert sum("mlflow.onward.figure" in run.data.tags for run in runs) == 1


@pytest.mark.slurm
@pytest.mark.xdist_group("slurm")
def test_on_slurm_it_finishes_with_no_process_waiting_through_a_preemption(gated, slurm, unbroken):
    gated.onward(*SEARCH, *RUNGS, "hooks.gate.steps=[14]", "launcher=slurm")
    gated.at_gate(14, seed=1e-3)
    gated.open_gate(14, seed=1e-3)
    node = gated.at_gate(14, seed=0.01)["env"]["SLURMD_NODENAME"]
    gated.until(lambda: gated.run("sweep/run_2").read().waits_at_rung())
    gated.until(lambda: len(slurm.call("squeue", "--noheader", "--array").splitlines()) == 1)
    assert "Rung 20: 1 of 2 have arrived; waits for run_1 (running)" in gated.onward("status", "sweep")
    slurm.preempt(node)
    gated.reaches("sweep/run_1", "finished")
    gated.until(lambda: not slurm.call("squeue", "--noheader"))
    assert ends(gated) == ENDS and gated.result("sweep/run_1") == unbroken()
    steps = [(each.start_step, each.step) for each in gated.run("sweep/run_1").read().attempts]
    assert steps == [(0, 10), (10, 14), (14, 20), (20, 24)]
    assert (gated.path / "sweep/sweep.png").exists()


@pytest.mark.slurm
@pytest.mark.xdist_group("slurm")
@pytest.mark.exhaustive
def test_on_slurm_with_room_for_one_job_that_job_trains_the_survivors(gated, slurm, unbroken):
    gated.wrap(
        "sbatch",
        'if [[ -n $(squeue --noheader) ]] || grep -q -e "--array" "${@: -1}"; then\n'
        '  echo "sbatch: error: QOSMaxSubmitJobPerUserLimit" >&2; exit 1\nfi\nexec "$real" "$@"',
    )
    gated.onward(*SEARCH, *RUNGS, "launcher=slurm", "launcher.wait=true")
    assert ends(gated) == ENDS and gated.result("sweep/run_1") == unbroken()
    assert len(json.loads((gated.path / "sweep/rungs.json").read_text())["rungs"][1]) == 2
