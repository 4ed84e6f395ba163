"""The bill of real launches, against the clock and against SLURM's own log of its jobs."""

import json
import os
import re
import signal
import time
from datetime import datetime

import pytest

TRAIN = ("train", "experiment=gated")


def billed(project, *words):
    """Seconds by unit, and the CPU's by part."""
    rows = json.loads(project.onward("status", *words, "--json"))
    seconds = {unit: 3600 * sum(row[unit] for row in rows) for unit in ("gpu_hours", "cpu_hours")}
    parts = rows[0]["bill"]["cpu_hours"]
    return seconds, {part: 3600 * sum(row["bill"]["cpu_hours"][part] for row in rows) for part in parts}


@pytest.fixture
def charged(slurm, tmp_path):
    """SLURM's run times, a line for each start of a job, times the CPUs and the given count of GPUs."""
    path = tmp_path / "completed_jobs"

    def add_up(gpus, starts):
        lines = path.read_text().splitlines()
        assert len(lines) == starts
        jobs = [dict(re.findall(r"(\w+)=(\S*)", line)) for line in lines]
        times = [
            (datetime.fromisoformat(job["EndTime"]) - datetime.fromisoformat(job["StartTime"])).seconds
            for job in jobs
        ]
        cpus = sum(int(job["ProcCnt"]) * seconds for job, seconds in zip(jobs, times, strict=True))
        close = max(0.05, starts / sum(times))  # a job's last moment may fall in SLURM's next second
        return pytest.approx({"gpu_hours": gpus * sum(times), "cpu_hours": cpus}, rel=close + 1e-6)

    with slurm.configured(f"JobCompType=jobcomp/filetxt\nJobCompLoc={path}"):
        yield add_up


def drained(project, slurm):
    project.until(lambda: not slurm.call("squeue", "--noheader"))


@pytest.mark.slow
def test_two_local_runs_on_one_gpu_pay_for_it_once(gated):
    words = ("-m", "seed=0,1", "launcher.runs_per_gpu=2", "run.dir=sweep", "hooks.gate.steps=[3]")
    began = time.time()
    sweep = gated.start(*TRAIN, *words, CUDA_VISIBLE_DEVICES="66")  # leased, though there is no such GPU
    for seed in (0, 1):
        gated.at_gate(3, seed=seed)
    for seed in (0, 1):
        gated.open_gate(3, seed=seed)
    gated.finish(sweep)
    whole = time.time() - began
    seconds, parts = billed(gated, "sweep")
    attempts = [gated.run(f"sweep/run_{n}").read().attempts[0] for n in (0, 1)]
    assert max(each.heartbeat - each.started for each in attempts) < seconds["gpu_hours"] < whole
    assert parts["starting"] > 0 and parts["training"] > 0


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.slurm
@pytest.mark.xdist_group("slurm")
@pytest.mark.timeout(600)
def test_a_run_costs_what_slurm_says_through_a_requeue_a_kill_and_a_cancel(gated, slurm, charged):
    sizes = ("launcher.nodes=2", "launcher.gpus=2", "launcher.cpus=3", "launcher.setup=['sleep 3']")
    gates = ("hooks.gate.steps=[3,7,13]", "hooks.gate.linger=3")
    gated.onward(*TRAIN, "launcher=slurm", "device=cpu", "run.dir=run", *sizes, *gates)
    job = gated.run("run").read().ticket.slurm_job
    gated.at_gate(3)
    slurm.call("scancel", "--signal=USR2", job)
    about = gated.at_gate(7)
    gated.until(lambda: gated.run("run").read().step == 7)
    os.kill(about["pid"], signal.SIGKILL)
    gated.at_gate(13)
    slurm.call("scancel", job)
    drained(gated, slurm)
    seconds, parts = billed(gated, "run")
    assert seconds == charged(gpus=4, starts=3)
    assert parts["starting"] > 3 * 3 * 6 and parts["redone"] > 0


@pytest.mark.slow
@pytest.mark.slurm
@pytest.mark.xdist_group("slurm")
@pytest.mark.timeout(600)
def test_a_packed_sweeps_runs_add_up_to_its_job_through_a_requeue(gated, slurm, charged):
    sizes = ("launcher.gpus=1", "launcher.runs_per_gpu=2", "launcher.jobs=1", "launcher.setup=['sleep 2']")
    words = ("-m", "seed=0,1,2", "launcher=slurm", "device=cpu", "run.dir=sweep", "hooks.gate.steps=[3]")
    (gated.path / "gates/2_3_0.json").touch()
    gated.onward(*TRAIN, *words, *sizes)
    for seed in (0, 1):
        gated.at_gate(3, seed=seed)
    slurm.call("scancel", "--signal=USR2", gated.run("sweep/run_0").read().ticket.slurm_job)
    drained(gated, slurm)
    assert set(gated.statuses("sweep").values()) == {"finished"}
    seconds, parts = billed(gated, "sweep")
    assert seconds == charged(gpus=1, starts=2)
    assert parts["training"] > 0 and parts["starting"] > 2 * 2 * 2  # the setup, twice and on two CPUs


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.slurm
@pytest.mark.xdist_group("slurm")
@pytest.mark.timeout(600)
@pytest.mark.parametrize(("order", "starts"), [("scancel", 1), ("scontrol requeue", 2)])
def test_an_ended_job_does_not_pay_for_the_wait_until_it_is_killed(gated, slurm, charged, order, starts):
    stuck = ("hooks.gate.steps=[3]", "hooks.gate.linger=200")
    gated.onward(*TRAIN, "launcher=slurm", "launcher.gpus=1", "device=cpu", "run.dir=run", *stuck)
    gated.at_gate(3)
    slurm.call(*order.split(), gated.run("run").read().ticket.slurm_job)
    drained(gated, slurm)
    assert billed(gated, "run")[0] == charged(gpus=1, starts=starts)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.slurm
@pytest.mark.xdist_group("slurm")
@pytest.mark.timeout(600)
def test_a_pipeline_on_slurm_pays_for_each_stage(gated, slurm, charged):
    stages = {
        "pre": "train experiment=gated",
        "wait": "run sleep 3",
        "model": "export ${stage:pre} ${stage:model}/m.safetensors",
    }
    (gated.path / "study.yaml").write_text(json.dumps(stages))
    gated.onward("pipeline", "study.yaml", "run.dir=study", "launcher=slurm", "launcher.gpus=1", "device=cpu")
    drained(gated, slurm)
    seconds, parts = billed(gated, "study", "--stages")
    assert seconds == charged(gpus=1, starts=3)
    assert parts["programs"] >= 3
