"""What a packed sweep asks of SLURM, and how its jobs share out the runs."""

import os
import signal
from dataclasses import replace

import psutil
import pytest

from onward.config.fields import fill
from onward.config.launcher import LauncherSettings
from onward.config.schema import Settings
from onward.errors import InputError
from onward.launch import launcher

SWEEP = ["train", "experiment=gated", "-m", "run.dir=sweep", "launcher=slurm", "device=cpu"]


def on_slurm(test):
    return pytest.mark.slow(pytest.mark.slurm(pytest.mark.xdist_group("slurm")(test)))


@pytest.fixture
def asked(monkeypatch, tmp_path):
    """The sbatch options of a dry run, on a machine with no cluster to ask."""
    monkeypatch.setenv("PATH", str(tmp_path))

    def options(runs, **values):
        chosen = fill(LauncherSettings, {"kind": "slurm", "dry_run": True, **values})
        settings = [replace(fill(Settings, {}), launcher=chosen)] * runs
        launcher.check(settings, sweep=runs > 1)
        lines = launcher.scripts(settings)[0].splitlines()
        pairs = (line.removeprefix("#SBATCH --").partition("=") for line in lines if "#SBATCH" in line)
        return {name: value for name, _, value in pairs}

    return options


@pytest.mark.parametrize(
    ("runs", "values", "jobs", "tasks"),
    [
        (64, {"gpus": "4", "runs_per_gpu": 2, "jobs": 2}, 2, 8),
        (64, {"gpus": "4", "runs_per_gpu": 2}, 8, 8),
        (17, {"gpus": "4", "runs_per_gpu": 2}, 3, 8),
        (64, {"gpus": "4", "jobs": 1}, 1, 4),
        (64, {"gpus": "4", "ranks": 2, "jobs": 3}, 3, 4),
        (64, {"gpus": "2", "ranks": "auto", "runs_per_gpu": 2}, 32, 4),
        (3, {"gpus": "1", "runs_per_gpu": 8}, 1, 3),
        (2, {"jobs": 5}, 2, 1),
        (64, {"jobs": 2, "max_parallel": 7}, 2, 3),
        (64, {"gpus": "2", "runs_per_gpu": 2, "max_parallel": 9}, 2, 4),
        (64, {"runs_per_gpu": 2}, 64, 1),
        (1, {"gpus": "1", "runs_per_gpu": 2, "jobs": 2}, 1, 1),
    ],
)
def test_a_sweep_asks_for_the_jobs_and_cpus_that_its_slots_need(asked, runs, values, jobs, tasks):
    options = asked(runs, cpus=3, memory="8G", **values)
    assert options.get("array") == (f"0-{jobs - 1}%{jobs}" if jobs > 1 else None)
    assert (options["ntasks-per-node"], options["cpus-per-task"]) == (str(tasks), "3")
    assert options["mem"] == "8G" and options.get("gres", "").removeprefix("gpu:") == values.get("gpus", "")


@pytest.mark.parametrize(
    ("values", "cure"),
    [
        ({"nodes": 2, "jobs": 1}, "Set launcher.jobs=null"),
        ({"nodes": 2, "gpus": "1", "runs_per_gpu": 2}, "Set launcher.runs_per_gpu=1"),
        ({"runs_per_gpu": 2, "sbatch": {"gpus-per-task": 1}}, "with launcher.gpus"),
    ],
)
def test_what_cannot_be_packed_is_refused(asked, values, cure):
    with pytest.raises(InputError, match=cure):
        asked(4, **values)


@pytest.mark.parametrize(("runs", "busy"), [(1, 1), (3, 3), (4, None)])
def test_gpus_that_no_run_would_fill_are_warned_of(asked, caplog, runs, busy):
    asked(runs, gpus="4", jobs=1)
    said = [message.partition(".")[0] for message in caplog.messages if "idle" in message]
    assert said == ([f"The job has 4 GPUs and work for {busy}"] if busy else [])


def records(gated, count):
    return [gated.run(f"sweep/run_{n}").read() for n in range(count)]


def drained(gated, slurm):
    gated.until(lambda: not slurm.call("squeue", "--noheader"))


@on_slurm
def test_one_job_sees_a_search_through_and_is_requeued_once_at_its_warning(gated, slurm, unbroken):
    search = ["lr=1e-5,0.01,1e-3,1e-4", "search.rungs=[10,20]", "search.reduction=2", "hooks.gate.tag=${lr}"]
    gated.onward(*SWEEP, *search, "hooks.gate.steps=[14]", "launcher.gpus=2", "launcher.jobs=1")
    seen = [gated.at_gate(14, seed=rate)["env"] for rate in (0.01, 1e-3)]
    assert {each["CUDA_VISIBLE_DEVICES"] for each in seen} == {"0", "1"}
    job = seen[0]["SLURM_JOB_ID"]
    slurm.call("scancel", "--signal=USR2", job)
    drained(gated, slurm)
    assert (slurm.field(job, "JobState"), slurm.field(job, "Restarts")) == ("COMPLETED", "1")
    runs = records(gated, 4)
    ends = [("pruned", 10), ("finished", 24), ("pruned", 20), ("pruned", 10)]
    assert [(each.status, each.step) for each in runs] == ends
    assert {attempt.slurm_job for each in runs for attempt in each.attempts} == {job}
    assert [(each.start_step, each.step) for each in runs[1].attempts] == [
        (0, 10),
        (10, 14),
        (14, 20),
        (20, 24),
    ]
    assert gated.result("sweep/run_1") == unbroken()


@on_slurm
@pytest.mark.exhaustive
def test_a_job_takes_over_the_run_of_one_that_is_killed_outright(gated, slurm, unbroken):
    gated.onward(*SWEEP, "seed=0,1", "hooks.gate.steps=[6]", "launcher.jobs=2", "launcher.ranks=2")
    lost, other = (gated.at_gate(6, seed=seed)["env"]["SLURM_JOB_ID"] for seed in (0, 1))
    assert lost != other
    doomed = [each for each in gated.processes() if each.environ().get("SLURM_JOB_ID") == lost]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in doomed:
            process.send_signal(number)
    gated.reaches("sweep/run_0", "queued")
    gated.open_gate(6, seed=1)
    drained(gated, slurm)
    first, second = records(gated, 2)
    assert first.attempts[-1].slurm_job == second.attempts[0].slurm_job != first.attempts[0].slurm_job
    assert second.status == "finished" and gated.result("sweep/run_0") == unbroken(2)


@on_slurm
@pytest.mark.exhaustive
def test_a_job_whose_queue_is_killed_comes_back_and_a_job_that_is_not_needed_never_starts(
    gated, slurm, unbroken
):
    slurm.call("sbatch", "--exclusive", "--output=/dev/null", "--wrap=sleep 600")
    words = ["seed=0,1", "hooks.gate.steps=[6]", "launcher.jobs=2", "+launcher.sbatch.exclusive=true"]
    gated.onward(*SWEEP, *words, "launcher.cpus=2", OMP_NUM_THREADS=None)
    seen = [gated.at_gate(6, seed=seed)["env"] for seed in (0, 1)]  # both, since it has a whole node
    assert [each["OMP_NUM_THREADS"] for each in seen] == ["2", "2"]
    os.kill(int(seen[0]["SLURM_TASK_PID"]), signal.SIGKILL)
    gated.until(lambda: len(slurm.call("squeue", "--noheader", "--array").splitlines()) == 1)
    assert [each.status for each in records(gated, 2)] == ["finished"] * 2
    assert len(list((gated.path / "sweep/jobs/logs").glob("slurm_*.out"))) <= 2
    assert not psutil.pid_exists(gated.at_gate(6)["pid"])


@on_slurm
@pytest.mark.exhaustive
def test_a_broken_node_costs_no_run(gated, slurm, unbroken):
    broken = slurm.call("sinfo", "--noheader", "--Node", "--format=%N").split()[0]
    (gated.path / f"gates/fault_{broken}").write_text("CUDA error: uncorrectable ECC error encountered")
    gated.onward(*SWEEP, "seed=0,1", "launcher.jobs=1", "launcher.retries=1", "launcher.wait=true")
    first, second = records(gated, 2)
    assert [each.bad_host for each in first.attempts] == [broken, None] and len(second.attempts) == 1
    assert gated.result("sweep/run_0") == unbroken()


@on_slurm
@pytest.mark.exhaustive
def test_a_setup_that_fails_fails_the_runs_with_its_cause(gated, slurm):
    gated.onward(
        *SWEEP, "seed=0,1,2", "launcher.jobs=2", "launcher.setup=[false]", "launcher.wait=true", code=1
    )
    drained(gated, slurm)
    assert all("line 1 of launcher.setup failed" in each.cause() for each in records(gated, 3))
