"""`launcher.nodes=1-2`: each attempt takes what SLURM has free, and the bits are those of one rank on this machine."""

import json
from contextlib import contextmanager

import psutil
import pytest
import yaml

from onward.run import environment

ELASTIC = ("experiment=gated", "strategy=elastic", "micro_batch_size=2")
RANGE = ("launcher=slurm", "launcher.nodes=1-2")


def on_slurm(test):
    for mark in (
        pytest.mark.slow,
        pytest.mark.slurm,
        pytest.mark.xdist_group("slurm"),
        pytest.mark.timeout(600),
    ):
        test = mark(test)
    return test


@contextmanager
def down(slurm, node):
    slurm.call("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=test")
    try:
        yield
    finally:
        slurm.call("scontrol", "update", f"NodeName={node}", "State=RESUME")


def alone(gated):
    gated.onward("train", *ELASTIC, "run.dir=alone")
    return gated.result("alone")


def ranks(gated, name):
    return [attempt.ranks for attempt in gated.run(name).read().attempts]


@pytest.mark.slow
def test_a_range_is_refused_without_elastic(project):
    said = project.train("run", *RANGE, "launcher.dry_run=true", code=2).text
    assert "launcher.nodes=1-2" in said and "strategy=elastic" in said and not (project / "run").exists()
    said = project.train("run", *RANGE, *ELASTIC[1:], "launcher.dry_run=true").text
    assert "#SBATCH --nodes=1-2" in said


@on_slurm
def test_a_run_that_loses_a_node_goes_on_with_the_other(gated, slurm):
    gated.onward("train", *ELASTIC, *RANGE, "run.dir=run", "hooks.gate.steps=[7]")
    run = gated.run("run")
    job = run.read().ticket.slurm_job
    assert gated.at_gate(7)["env"]["WORLD_SIZE"] == "2"
    about = gated.at_gate(7, rank=1)
    gated.until(lambda: run.read().checkpoint_step == 4)
    rank = psutil.Process(about["pid"])
    rank.suspend()  # a node that is lost saves nothing
    with down(slurm, about["env"]["SLURMD_NODENAME"]):
        gated.until(lambda: slurm.field(job, "Restarts") == "1")
        rank.kill()
        assert slurm.ends(job) == "COMPLETED"
    assert [(each.start_step, each.ranks) for each in run.read().attempts] == [(0, 2), (4, 1)]
    assert environment.differences(*environment.read(run)) == ["hardware.ranks: 2 -> 1"]
    assert not run.read().warnings
    assert gated.result("run") == alone(gated)


@on_slurm
@pytest.mark.exhaustive
def test_a_requeue_and_a_resume_take_what_is_free_and_are_billed_for_that(gated, slurm):
    words = (
        "launcher.gpus=2",
        "launcher.ranks=2",
        "launcher.cpus=2",
        "device=cpu",
        "run.dir=run",
        "hooks.gate.steps=[3,7]",
    )
    with down(slurm, "127.0.0.2"):
        gated.onward("train", *ELASTIC, *RANGE, *words)
        gated.at_gate(3)
    gated.until(
        lambda: "idle" in slurm.call("sinfo", "--noheader", "--nodes=127.0.0.2", "--format=%t").split()
    )
    job = gated.run("run").read().ticket.slurm_job
    slurm.call("scancel", "--signal=USR2", job)
    places = [gated.at_gate(7, rank=rank)["env"] for rank in range(4)]
    assert [(each["SLURMD_NODENAME"][-1], each["LOCAL_RANK"]) for each in places] == [
        ("1", "0"),
        ("1", "1"),
        ("2", "0"),
        ("2", "1"),
    ]
    slurm.call("scancel", job)
    slurm.ends(job)
    assert "strategy=elastic" in gated.onward("resume", "run", "strategy=ddp", code=2)
    with down(slurm, "127.0.0.1"):
        gated.onward("resume", "run", "launcher.wait=true")
        slurm.ends(gated.run("run").read().ticket.slurm_job)
    assert ranks(gated, "run") == [2, 4, 2]
    assert gated.result("run") == alone(gated)

    held = sorted(
        (json.loads(path.read_text()) for path in (gated.path / "run/.bill").iterdir()),
        key=lambda each: each["start"],
    )
    assert [len(each["gpus"]) for each in held] == [2, 4, 2]
    (row,) = json.loads(gated.onward("status", "run", "--json"))
    seconds = sum(nodes * (each["end"] - each["start"]) for nodes, each in zip([1, 2, 1], held, strict=True))
    assert (row["gpu_hours"], row["cpu_hours"]) == pytest.approx(
        (2 * seconds / 3600, 4 * seconds / 3600), rel=0.01
    )


@on_slurm
@pytest.mark.exhaustive
def test_a_pipeline_with_a_sweep_takes_a_range(gated, slurm):
    job = " ".join(ELASTIC)
    stages = {
        "sweep": f"train -m {job} seed=0,1 launcher.max_parallel=1",
        "rows": "predict ${stage:sweep} ${stage:rows}/rows.jsonl",
        "score": "eval ${stage:sweep}",
    }
    (gated.path / "conf/pipeline").mkdir()
    (gated.path / "conf/pipeline/study.yaml").write_text(yaml.safe_dump(stages, sort_keys=False))
    assert "strategy=elastic" in gated.onward("pipeline", "study", *RANGE, "sweep:strategy=ddp", code=2)
    gated.onward("pipeline", "study", *RANGE, "run.dir=study", "launcher.wait=true")
    assert [ranks(gated, f"study/sweep/run_{n}") for n in (0, 1)] == [[2], [2]]
    assert len((gated.path / "study/rows/rows.jsonl").read_text().splitlines()) == 8
    assert gated.result("study/sweep/run_0") == alone(gated)
