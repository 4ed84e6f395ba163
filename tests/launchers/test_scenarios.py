"""The slow SLURM scenarios of docs/slurm.md."""

import subprocess

import psutil
import pytest

SUBMIT = ("train", "experiment=gated", "launcher=slurm")
# A group of their own, so that two workers share the slow tests, each with its own cluster.
pytestmark = [
    pytest.mark.slow,
    pytest.mark.slurm,
    pytest.mark.xdist_group("scenarios"),
    pytest.mark.timeout(900),
]


def submit(gated, *words):
    """A run on two nodes that waits at step 7, and its job."""
    gated.onward(
        *SUBMIT, "launcher.nodes=2", "run.dir=out", "hooks.gate.steps=[7]", "hooks.gate.linger=3", *words
    )
    return "out", gated.run("out").read().ticket.slurm_job


def steps(run):
    return [(each.start_step, each.step) for each in run.read().attempts]


@pytest.mark.parametrize("layout", ["two nodes", pytest.param("array", marks=pytest.mark.exhaustive)])
def test_time_limits_preemption_with_grace_and_a_requeue_lose_no_step(gated, slurm, unbroken, layout):
    array = layout == "array"
    shape, name, ranks = (("-m", "seed=0,1"), "out/run_0", 1) if array else (("launcher.nodes=2",), "out", 2)
    for step in (3, 6, 9, 12):
        (gated.path / f"gates/1_{step}_0.json").touch()
    # Each step at a gate goes on for seconds after the signal, as a real one would.
    gates = ("hooks.gate.steps=[3,6,9,12]", "hooks.gate.linger=3")
    gated.onward(
        *SUBMIT,
        *shape,
        *gates,
        "run.dir=out",
        "launcher.partition=grace",
        "launcher.time=1h",
        "launcher.warning=10min",
    )
    job = gated.run(name).read().ticket.slurm_job

    def nodes_at(step):
        return [gated.at_gate(step, rank=rank)["env"]["SLURMD_NODENAME"] for rank in range(ranks)]

    def move_limit(change):
        restarts = slurm.field(job, "Restarts")
        slurm.call("scontrol", "update", f"JobId={job}", change)
        gated.until(
            lambda: slurm.field(job, "Restarts") != restarts and slurm.field(job, "JobState") != "COMPLETING"
        )
        slurm.call("scontrol", "update", f"JobId={job}", "TimeLimit=60")

    nodes_at(3)
    move_limit("TimeLimit=10")  # SLURM sends the warning
    nodes_at(6)
    move_limit("EndTime=now+1")  # the limit comes before the step is over
    slurm.preempt(nodes_at(9)[0])
    nodes_at(12)
    slurm.call("scontrol", "requeue", job)

    assert (slurm.ends(job), slurm.field(job, "Restarts")) == ("COMPLETED", "4")
    assert steps(gated.run(name)) == [(0, 3), (3, 6), (6, 9), (9, 12), (12, 24)]
    assert "DUE TO TIME LIMIT" in gated.onward("logs", name)
    assert gated.result(name) == unbroken(ranks)


def test_preempting_one_task_of_an_array_requeues_only_that_task(gated, slurm, unbroken):
    gated.onward(
        *SUBMIT,
        "-m",
        "seed=0,1",
        "launcher.cpus=4",
        "run.dir=out",
        "hooks.gate.steps=[7]",
        "hooks.gate.linger=3",
    )
    jobs = [gated.run(f"out/run_{index}").read().ticket.slurm_job for index in range(2)]
    nodes = [gated.at_gate(7, seed=seed)["env"]["SLURMD_NODENAME"] for seed in range(2)]
    slurm.preempt(nodes[0])
    gated.until(lambda: slurm.field(jobs[0], "Restarts") == "1")
    gated.open_gate(7, seed=1)
    assert [(slurm.ends(job), slurm.field(job, "Restarts")) for job in jobs] == [
        ("COMPLETED", "1"),
        ("COMPLETED", "0"),
    ]
    assert steps(gated.run("out/run_0")) == [(0, 7), (7, 24)]
    assert gated.result("out/run_0") == unbroken()


@pytest.mark.exhaustive
def test_signals_during_start_up_and_to_the_whole_job(gated, slurm, unbroken):
    name, job = submit(gated)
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
    name, job = submit(gated)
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


@pytest.mark.exhaustive
def test_a_hang_is_retried(gated, slurm, unbroken):
    name, job = submit(gated, "watchdog=20s")
    assert (slurm.ends(job), slurm.field(job, "Restarts")) == ("COMPLETED", "1")
    assert [each.transient for each in gated.run(name).read().attempts] == [True, False]
    assert gated.result(name) == unbroken(2)


@pytest.mark.exhaustive
def test_progress_resets_the_cap_and_mlflow_follows(gated, slurm, unbroken):
    gated.onward(*SUBMIT, "run.dir=out", "hooks.gate.steps=[3,6]", "launcher.retries=0", "mlflow.live=true")
    job = gated.run("out").read().ticket.slurm_job
    for step in (3, 6):
        gated.at_gate(step)
        slurm.call("scancel", "--signal=USR2", job)
    assert (slurm.ends(job), slurm.field(job, "Restarts")) == ("COMPLETED", "2")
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
    [
        ("launcher.gpus=2", ["0,1", "0,1"]),
        ("+launcher.sbatch.gpus-per-task=1", ["0,1", "0,1"]),
        ("+launcher.sbatch={gpus-per-task:1,gpu-bind:'per_task:1'}", ["0", "1"]),
    ],
)
@pytest.mark.exhaustive
def test_ranks_see_each_others_gpus_unless_bound_on_purpose(gated, slurm, unbroken, option, visible):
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


@pytest.mark.exhaustive
def test_the_plain_script_resumes_the_same_run_and_stays_cancelled(gated, slurm, unbroken, request):
    script = request.config.rootpath / "slurm/train.sbatch"
    command = [
        "sbatch",
        "--parsable",
        "--nodes=2",
        f"--output={slurm.home}/plain.out",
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
