import os
import signal
import time

import psutil
import pytest

TRAIN = ("train", "experiment=gated")
pytestmark = pytest.mark.xdist_group("local")  # so that the unbroken runs are trained once


@pytest.mark.slow
def test_a_queue_leases_gpus_runs_frozen_code_and_repairs_itself(gated, unbroken):
    words = ("-m", "seed=0,1,2,3", "run.dir=sweep", "hooks.gate.steps=[3]", "hooks.gate.failing=[1,0]")
    # No such GPUs exist, so the runs train on the CPU while holding their leases.
    sweep = gated.start(*TRAIN, *words, CUDA_VISIBLE_DEVICES="64,65", OMP_NUM_THREADS=None)
    first, second = (gated.at_gate(3, seed=seed)["env"] for seed in (0, 1))
    assert (first["CUDA_VISIBLE_DEVICES"], second["CUDA_VISIBLE_DEVICES"]) == ("64", "65")
    assert int(first["OMP_NUM_THREADS"]) == max(1, len(os.sched_getaffinity(0)) // 2)
    assert list(gated.statuses("sweep").values()) == ["running", "running", "queued", "queued"]

    gated.set_version("edited")
    gated.onward("stop", "sweep/run_3")
    gated.open_gate(3, seed=1)
    third = gated.at_gate(3, seed=2)
    assert (third["env"]["CUDA_VISIBLE_DEVICES"], third["version"]) == ("65", "submitted")
    gated.open_gate(3, seed=2)
    gated.reaches("sweep/run_2", "finished")
    gated.open_gate(3, seed=0)
    output = gated.finish(sweep, 1)
    assert "ZeroDivisionError: the user's own [bug]" in output
    assert gated.statuses("sweep") == {
        "run_0": "finished",
        "run_1": "failed",
        "run_2": "finished",
        "run_3": "paused",
    }
    assert 'raise ZeroDivisionError("the user' in gated.onward("logs", "sweep/run_1")

    gated.set_version("fixed")
    (gated.path / "gates/3_3_0.json").touch()
    assert "The code has changed since the last launch (gated.py)" in gated.onward("resume", "sweep")
    records = [gated.run(f"sweep/run_{index}").read() for index in range(4)]
    assert [(record.status, len(record.attempts)) for record in records] == [
        ("finished", n) for n in (1, 2, 1, 1)
    ]
    assert not list(gated.path.rglob("*.pkl")) and not gated.processes()


@pytest.mark.slow
def test_ctrl_c_pauses_every_run_and_a_killed_launcher_leaves_nothing_running(gated, unbroken):
    words = ("-m", "seed=0,1", "launcher.max_parallel=1", "run.dir=sweep", "hooks.gate.steps=[3,6]")
    sweep = gated.start(*TRAIN, *words)
    gated.at_gate(3)
    os.killpg(sweep.pid, signal.SIGINT)
    gated.finish(sweep, 130)
    assert not gated.processes()
    first, second = (gated.run(f"sweep/run_{index}").read() for index in range(2))
    assert (first.status, first.checkpoint_step, first.attempts[0].signal) == ("paused", 3, signal.SIGINT)
    assert (second.status, second.attempts) == ("paused", [])

    sweep = gated.start("resume", "sweep")
    gated.at_gate(6)
    sweep.kill()
    gated.until(lambda: not gated.processes(), seconds=10)
    assert gated.statuses("sweep") == {"run_0": "lost", "run_1": "lost"}
    gated.onward("resume", "sweep/run_0")
    assert gated.result("sweep/run_0") == unbroken()


@pytest.mark.slow
def test_two_ranks_survive_a_signal_to_one_a_killed_rank_and_a_killed_supervisor(gated, unbroken):
    job = gated.start(*TRAIN, "launcher.ranks=2", "run.dir=run", "hooks.gate.steps=[3,9,14]")
    gated.at_gate(3)
    os.kill(gated.at_gate(3, rank=1)["pid"], signal.SIGTERM)
    gated.open_gate(3)
    assert "onward resume" in gated.finish(job, 143)  # rank 0's output
    assert [folder.name for folder in gated.run("run").checkpoints.folders()] == ["step_00000003"]

    job = gated.start("resume", "run")
    gated.at_gate(9)
    os.kill(gated.at_gate(9, rank=1)["pid"], signal.SIGKILL)
    killed = time.monotonic()
    assert "Rank 1 was killed by SIGKILL" in gated.finish(job, 1)
    assert time.monotonic() - killed < 10
    assert gated.statuses("run") == {"run": "failed"} and not gated.processes()

    job = gated.start("resume", "run")
    psutil.Process(gated.at_gate(14)["pid"]).parent().kill()
    gated.finish(job, 1)
    gated.until(lambda: not gated.processes(), seconds=10)

    gated.onward("resume", "run")
    assert gated.result("run") == unbroken(2)


@pytest.mark.slow
def test_separate_launches_take_turns_on_a_gpu(gated):
    def start(seed, *words):
        gates = (f"seed={seed}", f"run.dir=out_{seed}", "hooks.gate.steps=[3]")
        return gated.start(*TRAIN, *words, *gates, CUDA_VISIBLE_DEVICES="66")

    first = start(0)
    gated.at_gate(3, seed=0)
    later = [start(1, "-m"), start(2)]
    for process in later:
        assert any("Waiting for GPUs" in line for line in process.stdout)
    gated.onward("stop", "out_2")
    gated.finish(later[1], 143)
    assert gated.statuses("out_1") == {"run_0": "queued"}
    first.kill()
    assert gated.at_gate(3, seed=1)["env"]["CUDA_VISIBLE_DEVICES"] == "66"
    gated.open_gate(3, seed=1)
    gated.finish(later[0])


@pytest.mark.slow
def test_a_run_that_first_starts_in_a_resume_has_the_threads_of_its_sweep(gated):
    words = ("-m", "seed=0,1,2", "launcher.max_parallel=2", "run.dir=sweep", "hooks.gate.steps=[3]")
    sweep = gated.start(*TRAIN, *words, OMP_NUM_THREADS=None)
    threads = {gated.at_gate(3, seed=seed)["env"]["OMP_NUM_THREADS"] for seed in (0, 1)}
    gated.onward("stop", "sweep/run_2")
    for seed in (0, 1):
        gated.open_gate(3, seed=seed)
    gated.finish(sweep, 143)

    rest = gated.start("resume", "sweep", OMP_NUM_THREADS=None)
    assert {gated.at_gate(3, seed=2)["env"]["OMP_NUM_THREADS"]} == threads
    gated.open_gate(3, seed=2)
    gated.finish(rest, 0)
