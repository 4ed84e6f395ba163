"""The address, CPUs and memory that a job gets, and a job that is killed for its memory."""

import json
import os
import re
import signal
import subprocess
import sys
import time

import psutil
import pytest

from onward.config.fields import fill
from onward.config.launcher import LauncherSettings
from onward.config.schema import Settings
from onward.launch import launcher
from onward.run import creation, oom, status
from onward_launchers import resources, srun

TRAIN = ("train", "experiment=gated", "launcher.check_data=false", "run.dir=out")
SUBMIT = (*TRAIN, "launcher=slurm")
MEMORY = "SelectTypeParameters=CR_CPU_Memory\n"


def on_slurm(test):
    for mark in (
        pytest.mark.slow,
        pytest.mark.slurm,
        pytest.mark.xdist_group("slurm"),
        pytest.mark.timeout(600),
    ):
        test = mark(test)
    return test


def job_of(gated):
    return gated.run("out").read().ticket.slurm_job


@on_slurm
@pytest.mark.exhaustive
def test_the_ranks_meet_where_setup_says_at_each_start(gated, slurm, unbroken):
    # Each start has another address, as it would on other nodes. The shell's must not stand in for it.
    line = "export MASTER_ADDR=${MASTER_ADDR:-127.0.1.$((7 + ${SLURM_RESTART_COUNT:-0}))}"
    (gated.path / "setup.sh").write_text(line)
    words = ("launcher.nodes=2", "launcher.setup=['source setup.sh']", "hooks.gate.steps=[3,6]")
    gated.onward(*SUBMIT, *words, MASTER_ADDR="127.0.1.1")
    assert [gated.at_gate(3, rank=rank)["env"]["MASTER_ADDR"] for rank in (0, 1)] == ["127.0.1.7"] * 2
    slurm.call("scancel", "--signal=USR2", job_of(gated))
    assert [gated.at_gate(6, rank=rank)["env"]["MASTER_ADDR"] for rank in (0, 1)] == ["127.0.1.8"] * 2
    gated.open_gate(6)
    assert slurm.ends(job_of(gated)) == "COMPLETED"
    assert gated.result("out") == unbroken(2)


@on_slurm
def test_the_warning_has_the_figures_that_slurm_then_gives(slurm, monkeypatch):
    partitions = {
        "plain": "",
        "by_gpu": "DefMemPerGPU=700 DefCpuPerGPU=2",
        "by_cpu": "DefCpuPerGPU=2 DefMemPerCPU=300",
        "by_node": "DefMemPerNode=3000",
        "whole": "OverSubscribe=EXCLUSIVE",
    }
    lines = [f"PartitionName={name} Nodes=ALL {text}" for name, text in partitions.items()]
    said = []
    monkeypatch.setattr(resources.log, "warning", said.append)

    def warning(**values):
        said.clear()
        resources.advise(fill(LauncherSettings, {"kind": "slurm", "gpus": 2, "ranks": 2, **values}))
        return "".join(said)

    def given(*options):
        job = slurm.call(
            "sbatch", "--parsable", "--ntasks-per-node=2", "--gres=gpu:2", *options, "--wrap=true"
        )
        assert slurm.ends(job.strip()) == "COMPLETED"
        return re.search(
            r"TRES=cpu=(\d+),mem=(\w+)", slurm.call("scontrol", "show", "job", job.strip())
        ).groups()

    assert "1 CPU a rank, which" in warning()  # this site does not count memory
    with slurm.configured(MEMORY + "\n".join(["DefMemPerCPU=500", *lines])):
        for name in partitions:
            cpus, memory = given(f"--partition={name}")
            assert f" {memory} of memory a node" in warning(partition=name)
            assert ("1 CPU a rank" in warning(partition=name)) == (cpus == "2")
        assert warning().endswith("launcher.cpus=2 launcher.memory=56G")
        assert given("--cpus-per-task=2", "--mem=56G") == ("4", "56G")
        assert "only 2000M of memory" in warning(cpus=2)
        assert warning(cpus=1, memory="1G") == warning(cpus=1, sbatch={"mem_per_gpu": "1G"}) == ""
        assert warning(gpus=None) == ""


# The kernel's count is taken from the project's folder, so that no test has to exhaust the machine.
COUNTER = """
import builtins, io, os

def opening(path, *arguments, real=open, **options):
    if isinstance(path, str) and path == "/proc/self/cgroup":
        return io.StringIO("0::/job\\n")
    if isinstance(path, str) and path == "/sys/fs/cgroup/job/memory.events":
        path = os.environ["GATED_PROJECT"] + "/gates/memory.events"
    return real(path, *arguments, **options)

builtins.open = opening
"""


@pytest.fixture
def kill_for_memory(gated, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(COUNTER)
    gated.env["PYTHONPATH"] = os.pathsep.join(
        filter(None, [str(tmp_path / "site"), gated.env.get("PYTHONPATH")])
    )
    events = gated.path / "gates/memory.events"
    events.write_text("oom 3\noom_kill 3\noom_group_kill 0\n")

    def kill(pid):
        events.write_text("oom 4\noom_kill 4\noom_group_kill 0\n")
        os.kill(pid, signal.SIGKILL)

    return kill


def assert_named(gated, cure):
    for command in ("status", "logs"):
        shown = " ".join(gated.onward(command, "out").split())
        assert "running out of memory" in shown and cure in shown


@on_slurm
@pytest.mark.exhaustive
def test_a_rank_that_the_kernel_kills_for_memory_is_not_retried(gated, slurm, unbroken, kill_for_memory):
    words = ("launcher.ranks=2", "launcher.memory=3G", "hooks.gate.steps=[3]", "checkpoint.every=100")
    gated.onward(*SUBMIT, *words)
    kill_for_memory(gated.at_gate(3, rank=1)["pid"])
    assert slurm.ends(job_of(gated)) == "FAILED"
    assert slurm.field(job_of(gated), "Restarts") == "0"
    assert_named(gated, "`onward resume out launcher.memory=6G`")
    gated.onward("resume", "out", "launcher.memory=6G", "launcher.wait=true")
    assert gated.result("out") == unbroken(2)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_trial_on_this_machine_is_retried_since_it_shares_the_memory(gated, unbroken, kill_for_memory):
    search = ("-m", "lr=0.01,1e-5", "search.rungs=[10]", "search.reduction=2", "launcher.max_parallel=1")
    job = gated.start(*TRAIN, *search, "hooks.gate.steps=[3]")
    kill_for_memory(gated.at_gate(3)["pid"])
    gated.finish(job, 0)
    assert oom.CAUSE in gated.run("out/run_0").read().attempts[0].error
    assert gated.result("out/run_0") == unbroken()


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_run_that_is_killed_for_memory_beside_others_starts_again_alone_and_no_other_is_blamed(
    gated, unbroken, kill_for_memory
):
    words = ("-m", "seed=0,1,2", "launcher.max_parallel=3", "hooks.gate.steps=[3]")
    sweep = gated.start(*TRAIN, *words)
    pids = [gated.at_gate(3, seed=seed)["pid"] for seed in range(3)]
    kill_for_memory(pids[0])
    os.kill(pids[1], signal.SIGSEGV)
    assert oom.CAUSE not in gated.reaches("out/run_1", "failed").attempts[0].error
    gated.open_gate(3, seed=2)
    gated.finish(sweep, 1)
    killed, again = gated.run("out/run_0").read().attempts
    assert oom.CAUSE in killed.error
    assert again.started > gated.run("out/run_2").read().attempts[0].heartbeat
    assert gated.result("out/run_0") == unbroken()


@on_slurm
def test_a_kill_for_memory_after_saved_progress_is_retried(gated, slurm, unbroken, kill_for_memory):
    gated.onward(*SUBMIT, "hooks.gate.steps=[6]", "checkpoint.every=1")
    pid = gated.at_gate(6)["pid"]
    assert gated.run("out").read().checkpoint_step
    kill_for_memory(pid)
    assert slurm.ends(job_of(gated)) == "COMPLETED"
    assert oom.CAUSE in gated.run("out").read().attempts[0].error
    assert gated.result("out") == unbroken(1)


def start_task(tmp_path, code, before=""):
    """One of srun's tasks, whose rank runs `code`."""
    (tmp_path / "run.json").touch()
    entry = "from onward_launchers import slurm_task\nslurm_task.oom.POLL_SECONDS = 0.05\nslurm_task.enter_slurm_task()"
    return subprocess.Popen(
        [sys.executable, "-u", "-c", f"{before}\n{entry}", tmp_path, json.dumps(["", "-c", code])],
        env={**os.environ, "SLURM_PROCID": "0", "SLURM_LOCALID": "0", "GATED_PROJECT": str(tmp_path)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def test_a_task_outlasts_a_suspension(tmp_path):
    with start_task(tmp_path, "print(); input()") as task:
        task.stdout.readline()
        while psutil.Process(task.pid).status() != psutil.STATUS_SLEEPING:
            time.sleep(0.01)
        task.send_signal(signal.SIGSTOP)
        time.sleep(0.3)  # at least as long as it sleeps between two looks at the kernel's count
        task.send_signal(signal.SIGCONT)
        assert task.communicate("\n")[0] == "" and task.returncode == 0


@pytest.mark.parametrize(
    ("group", "named"),
    [("/slurmstepd.scope/job_7/step_0", True), ("/system.slice/slurmd.service", False), (None, False)],
)
def test_a_task_heeds_only_its_own_jobs_count_of_kills(tmp_path, group, named):
    counter = f"/sys/fs/cgroup{group}/memory.events" if group else "/proc/vmstat"
    before = COUNTER.replace("0::/job", f"0::{group}").replace("/sys/fs/cgroup/job/memory.events", counter)
    (tmp_path / "gates").mkdir()
    events = tmp_path / "gates/memory.events"
    events.write_text("oom_kill 3\n")
    with start_task(tmp_path, "import os; print(); input(); os.kill(os.getpid(), 9)", before) as task:
        task.stdout.readline()
        events.write_text("oom_kill 4\n")
        output = task.communicate("\n")[0]
    assert "killed by signal 9" in output and (oom.CAUSE in output) == named


@on_slurm
def test_a_rank_that_slurm_kills_for_memory_is_not_retried(gated, cluster, request, tmp_path_factory):
    strict = type(cluster)(tmp_path_factory.mktemp("strict"), cluster.script)  # its sockets need a short path
    gathering = (
        "JobAcctGatherType=jobacct_gather/linux\nJobAcctGatherFrequency=1\nJobAcctGatherParams=OverMemoryKill"
    )
    request.addfinalizer(lambda: strict.call(strict.script, "down", strict.home))
    strict.call("env", f"EXTRA={MEMORY}{gathering}", strict.script, "up", strict.home)
    gated.env["SLURM_CONF"] = str(strict.conf)
    output = gated.onward(
        *SUBMIT, "launcher.srun=--mem=100M", "launcher.memory=2G", "launcher.wait=true", code=1
    )
    assert "running out of memory" in output
    assert strict.field(job_of(gated), "Restarts") == "0"
    assert_named(gated, "launcher.memory=4G")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "code"), [pytest.param(1, -signal.SIGKILL, marks=pytest.mark.exhaustive), (2, 1)]
)
def test_a_kill_for_memory_on_this_machine_is_named(gated, kill_for_memory, ranks, code):
    job = gated.start(*TRAIN, f"launcher.ranks={ranks}", "hooks.gate.steps=[3]", "mlflow.live=true")
    pid = gated.at_gate(3, rank=ranks - 1)["pid"]
    gated.until(lambda: gated.run("out").read().mlflow_run_id)
    kill_for_memory(pid)
    gated.finish(job, code)
    gated.until(lambda: gated.run("out").read().cause())
    assert not gated.run("out").read().attempts[-1].transient
    assert_named(gated, "lower workers")


@pytest.mark.parametrize(("given", "leader"), [({}, "gpu01"), ({"MASTER_ADDR": "gpu01-ib"}, "gpu01-ib")])
def test_the_first_node_leads_unless_setup_names_it_otherwise(monkeypatch, tmp_path, given, leader):
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    for name, value in {"SLURM_JOB_NUM_NODES": "2", "SLURM_JOB_NODELIST": "gpu[01-02]", **given}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(srun.scontrol, "hostnames", lambda nodes: ["gpu01", "gpu02"])
    (tmp_path / "srun").write_text('#!/bin/sh\necho "$MASTER_ADDR" >"$0.out"\n')
    (tmp_path / "srun").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert srun.start(launcher.new_job(tmp_path, fill(Settings, {}), "toy", []), ["true"], 1).wait() == 0
    assert (tmp_path / "srun.out").read_text() == f"{leader}\n"


def test_a_job_that_slurm_lists_as_out_of_memory_is_named(gated):
    run = creation.create_run(gated.path / "out", {"run": {"name": "toy"}, "launcher": {"kind": "slurm"}})
    with run.editing() as record:
        record.ticket = status.this_owner()
        record.ticket.slurm_job = "7"
    run.logs.mkdir(exist_ok=True)
    (run.logs / "slurm_7.out").touch()
    gated.wrap("squeue", "echo 7 OUT_OF_MEMORY")
    (row,) = json.loads(gated.onward("status", "out", "--json"))
    assert "running out of memory" in row["error"] and "launcher.memory" in row["error"]


@pytest.mark.parametrize(
    ("line", "reported"),
    [
        ("slurmstepd: error: Detected 1 oom-kill event(s) in StepId=7.0. Some of your processes", True),
        ("[2025-06-01T10:00:00.000] error: Detected 2 oom_kill events in StepId=7.0.", True),
        ("srun: error: gpu017: tasks 0-3: Out Of Memory", True),
        ("srun: error: gpu017: task 0: Killed", False),
        ("Error: Out of memory (CUDA out of memory).", False),
        ("sample: srun: error: gpu017: task 0: Out Of Memory", False),
    ],
)
def test_slurms_words_for_a_kill_count_only_in_their_own_start(tmp_path, line, reported):
    output = tmp_path / "slurm_7.out"
    output.write_text(f"step 1\n{line}\n")
    assert oom.is_reported(output) == reported
    assert not oom.is_reported(output, output.stat().st_size)
