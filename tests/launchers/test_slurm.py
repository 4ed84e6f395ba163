import os
import signal

import pytest

from onward.run import creation
from onward.run.record import Attempt

SUBMIT = ("train", "experiment=gated", "launcher=slurm")
pytestmark = [pytest.mark.slurm, pytest.mark.xdist_group("slurm")]


def steps(record):
    return [(attempt.start_step, attempt.step) for attempt in record.attempts]


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_run_on_two_nodes_comes_back_from_each_interruption_to_the_same_bits(gated, slurm, unbroken):
    words = (
        "launcher.nodes=2",
        "launcher.gpus=1",
        "device=cpu",
        "run.dir=run",
        "hooks.gate.steps=[3,6,13,18]",
    )
    output = gated.onward(*SUBMIT, *words)
    job = gated.run("run").read().ticket.slurm_job
    assert f"job {job}" in output
    gated.set_version("edited")

    def ranks_at(step):
        return [gated.at_gate(step, rank=rank) for rank in range(2)]

    assert {about["env"]["SLURMD_NODENAME"] for about in ranks_at(3)} == {"127.0.0.1", "127.0.0.2"}
    slurm.call("scancel", "--signal=USR2", job)  # what the time warning sends
    ranks_at(6)
    slurm.preempt("127.0.0.2")
    os.kill(ranks_at(13)[1]["pid"], signal.SIGKILL)
    assert {about["version"] for about in ranks_at(18)} == {"submitted"}
    slurm.call("scancel", job)
    assert slurm.ends(job) == "CANCELLED"
    assert gated.statuses("run") == {"run": "paused"}

    gated.onward("resume", "run", "launcher.wait=true")
    record = gated.run("run").read()
    assert [start for start, _ in steps(record)] in ([0, 3, 6, saved, 18] for saved in (8, 10, 12))
    assert all(attempt.seconds["queued"] > 0 for attempt in record.attempts)
    assert slurm.field(record.ticket.slurm_job, "JobState") == "COMPLETED"
    assert gated.result("run") == unbroken(2)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_each_task_of_an_array_has_its_own_fate(gated, slurm, unbroken):
    words = ("-m", "seed=0,1,2,3", "run.dir=sweep", "hooks.gate.steps=[3]", "hooks.gate.failing=[1,0]")
    limits = ("launcher.max_parallel=3", "launcher.wait=true", "launcher.setup=['export FROM_SETUP=yes']")
    outer_job = {
        "SLURM_JOB_ID": "999",
        "SLURM_NTASKS": "7",
        "SLURM_MEM_PER_CPU": "999999",
        "SLURM_OUTER": "1",
    }
    sweep = gated.start(*SUBMIT, *words, *limits, **outer_job, FROM_SHELL="yes")
    inherited = [gated.at_gate(3, seed=seed)["env"] for seed in range(3)][-1]
    assert (inherited["FROM_SHELL"], inherited["FROM_SETUP"], inherited["SLURM_NTASKS"]) == (
        "yes",
        "yes",
        "1",
    )
    assert "SLURM_OUTER" not in inherited
    assert gated.statuses("sweep")["run_3"] == "queued"
    jobs = [gated.run(f"sweep/run_{index}").read().ticket.slurm_job for index in range(4)]

    gated.onward("stop", "sweep/run_3")
    slurm.call("scontrol", "requeue", jobs[0])
    gated.open_gate(3, seed=1)
    gated.onward("stop", "sweep/run_2")
    assert "the user's own [bug]" in gated.finish(sweep, 1)

    assert gated.statuses("sweep") == {
        "run_0": "finished",
        "run_1": "failed",
        "run_2": "paused",
        "run_3": "paused",
    }
    assert [slurm.field(job, "JobState") for job in jobs] == ["COMPLETED", "FAILED", "CANCELLED", "CANCELLED"]
    assert [slurm.field(job, "Restarts") for job in jobs[:3]] == ["1", "0", "0"]
    assert steps(gated.run("sweep/run_0").read()) == [(0, 3), (3, 24)]
    assert gated.run("sweep/run_2").read().checkpoint_step == 3
    assert gated.result("sweep/run_0") == unbroken()


@pytest.mark.slow
def test_retries_end_when_attempts_save_no_progress(gated, slurm):
    words = ("run.dir=run", "launcher.retries=1", "launcher.check_data=false", "hooks.gate.steps=[1,2,3]")
    waiting = gated.start(*SUBMIT, *words, "launcher.wait=true")
    os.kill(gated.at_gate(1)["pid"], signal.SIGKILL)
    os.kill(gated.at_gate(2)["pid"], signal.SIGKILL)
    assert "2 attempts in a row saved no progress" in gated.finish(waiting, 1)
    job = gated.run("run").read().ticket.slurm_job
    assert (slurm.field(job, "JobState"), slurm.field(job, "Restarts")) == ("FAILED", "1")
    assert "rank 0 was killed by signal 9" in gated.onward("logs", "run")


def test_a_submission_that_sbatch_rejects_leaves_nothing_behind(gated, slurm):
    output = gated.onward(*SUBMIT, "launcher.partition=nowhere", code=2)
    assert "invalid partition" in output and "Traceback" not in output
    assert not list(gated.path.rglob("run.json"))


def test_stop_reaches_a_script_that_requeued_itself(gated, slurm):
    job = slurm.call("sbatch", "--parsable", "--hold", "--wrap=true").strip()
    attempt = Attempt("a", "node", 1, 0, 0, slurm_job=job, status="paused")
    creation.create_run(gated.path / "run", {"run": {"name": "plain"}}, status="paused", attempts=[attempt])
    gated.onward("stop", "run")
    assert slurm.ends(job) == "CANCELLED"


def test_a_run_that_its_node_cannot_see_says_so(gated, slurm):
    gated.onward(*SUBMIT, "run.dir=run", "+launcher.sbatch.hold=true")
    job = gated.run("run").read().ticket.slurm_job
    (gated.path / "run").rename(gated.path / "private")
    slurm.call("scontrol", "release", job)
    assert slurm.ends(job) == "FAILED"
    (gated.path / "private").rename(gated.path / "run")
    assert "run.root must be one that all nodes share" in gated.onward("status", "run")
