"""The slow SLURM scenarios of docs/slurm.md. `pytest` runs them only when given this file."""

import subprocess

import psutil
import pytest

SUBMIT = ("train", "experiment=gated", "launcher=slurm")
pytestmark = [pytest.mark.slurm, pytest.mark.xdist_group("slurm"), pytest.mark.timeout(900)]
LAYOUTS = pytest.mark.parametrize("layout", ["two nodes", "array"])


def submit(gated, layout, *words):
    """A run that waits at step 7, on two nodes or as the first task of two, and its job."""
    array = layout == "array"
    shape = ("-m", "seed=0,1", "launcher.cpus=4") if array else ("launcher.nodes=2",)
    (gated.path / "gates/1_7_0.json").touch()
    gated.onward(*SUBMIT, *shape, "run.dir=out", "hooks.gate.steps=[7]", "hooks.gate.linger=3", *words)
    name = "out/run_0" if array else "out"
    return name, gated.run(name).read().ticket.slurm_job


def assert_no_step_was_lost(gated, slurm, unbroken, name, job, ranks):
    assert slurm.ends(job) == "COMPLETED"
    attempts = gated.run(name).read().attempts
    assert [(each.start_step, each.step) for each in attempts] == [(0, 7), (7, 24)]
    assert gated.result(name) == unbroken(ranks)
    if "_" in job:
        sibling = job.replace("_0", "_1")
        assert (slurm.ends(sibling), slurm.field(sibling, "Restarts")) == ("COMPLETED", "0")


@LAYOUTS
@pytest.mark.parametrize("event", ["time limit", "preemption", "preemption with grace", "requeue"])
def test_an_interruption_loses_no_step(gated, slurm, unbroken, layout, event):
    words = {
        "time limit": ["launcher.time=2min", "launcher.warning=60s"],
        "preemption with grace": ["launcher.partition=grace"],
    }
    name, job = submit(gated, layout, *words.get(event, []))
    ranks = 1 if layout == "array" else 2
    nodes = [gated.at_gate(7, rank=rank)["env"]["SLURMD_NODENAME"] for rank in range(ranks)]
    if event == "requeue":
        slurm.call("scontrol", "requeue", job)
    elif event != "time limit":
        slurm.preempt(nodes[0])
    assert_no_step_was_lost(gated, slurm, unbroken, name, job, ranks)


def test_a_limit_that_comes_without_its_warning_loses_no_step(gated, slurm, unbroken):
    name, job = submit(gated, "two nodes", "launcher.time=1h")
    for rank in range(2):
        gated.at_gate(7, rank=rank)
    # With no signal left to send before the limit, SIGTERM is the only warning.
    slurm.call("scontrol", "update", f"JobId={job}", "TimeLimit=1")
    assert_no_step_was_lost(gated, slurm, unbroken, name, job, 2)


def test_signals_during_start_up_and_to_the_whole_job(gated, slurm, unbroken):
    name, job = submit(gated, "two nodes")
    gated.until(
        lambda: any(
            "enter_slurm_task" in " ".join(p.cmdline()) and p.name() != "srun" for p in gated.processes()
        )
    )
    slurm.call("scancel", "--signal=TERM", job)
    for rank in range(2):
        gated.at_gate(7, rank=rank)
    slurm.call("scancel", "--full", "--signal=TERM", job)
    assert (slurm.ends(job), slurm.field(job, "Restarts")) == ("COMPLETED", "2")
    assert gated.run(name).read().attempts[-1].start_step == 7
    assert gated.result(name) == unbroken(2)


def test_a_lost_node_is_retried_from_the_last_checkpoint(gated, slurm, unbroken):
    name, job = submit(gated, "two nodes")
    gated.at_gate(7)
    rank = psutil.Process(gated.at_gate(7, rank=1)["pid"])
    rank.suspend()  # a node that is lost saves nothing
    slurm.call("scontrol", "update", "NodeName=127.0.0.2", "State=DOWN", "Reason=test")
    gated.until(lambda: slurm.field(job, "Restarts") == "1")
    rank.kill()
    slurm.call("scontrol", "update", "NodeName=127.0.0.2", "State=RESUME")
    assert slurm.ends(job) == "COMPLETED"
    assert gated.run(name).read().attempts[-1].start_step == 4
    assert gated.result(name) == unbroken(2)


def test_a_hang_is_retried(gated, slurm, unbroken):
    name, job = submit(gated, "two nodes", "watchdog=20s")
    assert (slurm.ends(job), slurm.field(job, "Restarts")) == ("COMPLETED", "1")
    assert [each.transient for each in gated.run(name).read().attempts] == [True, False]
    assert gated.result(name) == unbroken(2)


def test_progress_resets_the_cap_and_mlflow_follows(gated, slurm, unbroken):
    gated.onward(*SUBMIT, "run.dir=out", "hooks.gate.steps=[3,6,9]", "launcher.retries=0", "mlflow.live=true")
    job = gated.run("out").read().ticket.slurm_job
    for step in (3, 6, 9):
        gated.at_gate(step)
        slurm.call("scancel", "--signal=USR2", job)
    assert (slurm.ends(job), slurm.field(job, "Restarts")) == ("COMPLETED", "3")
    assert gated.result("out") == unbroken()
    from mlflow import MlflowClient

    client, run_id = (
        MlflowClient(f"sqlite:///{gated.path / 'mlflow.db'}"),
        gated.run("out").read().mlflow_run_id,
    )
    assert client.get_run(run_id).info.status == "FINISHED"
    assert sorted(point.step for point in client.get_metric_history(run_id, "train/loss")) == list(
        range(1, 25)
    )


@pytest.mark.parametrize(
    ("option", "visible"),
    [("launcher.gpus=2", ["0,1", "0,1"]), ("+launcher.sbatch.gpus-per-task=1", ["0", "1"])],
)
def test_gpus_may_be_bound_per_node_or_per_task(gated, slurm, unbroken, option, visible):
    gated.onward(*SUBMIT, "run.dir=out", "hooks.gate.steps=[7]", "launcher.ranks=2", "device=cpu", option)
    found = [gated.at_gate(7, rank=rank)["env"] for rank in range(2)]
    assert [(env["LOCAL_RANK"], env["CUDA_VISIBLE_DEVICES"]) for env in found] == list(
        zip("01", visible, strict=True)
    )
    gated.open_gate(7)
    assert slurm.ends(gated.run("out").read().ticket.slurm_job) == "COMPLETED"
    assert gated.result("out") == unbroken(2)


def test_a_failure_on_the_second_node_is_not_retried(gated, slurm):
    words = ("run.dir=out", "launcher.nodes=2", "hooks.gate.failing=[0,1]", "launcher.wait=true")
    assert "the user's own [bug]" in gated.onward(*SUBMIT, *words, code=1)
    job = gated.run("out").read().ticket.slurm_job
    assert (slurm.field(job, "JobState"), slurm.field(job, "Restarts")) == ("FAILED", "0")


def test_input_that_only_the_node_refuses_gives_2(gated, slurm):
    words = ("run.dir=out", "data.path=absent.txt", "launcher.check_data=false", "launcher.wait=true")
    assert "absent.txt" in gated.onward(*SUBMIT, *words, code=2)


def test_the_plain_script_resumes_the_same_run_and_stays_cancelled(gated, slurm, unbroken, request):
    script = request.config.rootpath / "slurm/train.sbatch"
    command = [
        "sbatch",
        "--parsable",
        "--nodes=2",
        "--output=plain.out",
        script,
        "experiment=gated",
        "hooks.gate.steps=[3,7,9]",
    ]
    job = subprocess.check_output(command, cwd=gated.path, env=gated.env, text=True).strip()
    for step, event in ((3, ["scancel", "--signal=USR2"]), (7, ["scontrol", "requeue"]), (9, ["scancel"])):
        for rank in range(2):
            gated.at_gate(step, rank=rank)
        slurm.call(*event, job)
    assert slurm.ends(job) == "CANCELLED"
    name = f"runs/slurm/job_{job}"
    job = subprocess.check_output(
        [*command, f"run.dir={name}"], cwd=gated.path, env=gated.env, text=True
    ).strip()
    assert slurm.ends(job) == "COMPLETED"
    assert [each.start_step for each in gated.run(name).read().attempts] == [0, 3, 7, 9]
    assert gated.result(name) == unbroken(2)
