import json
import subprocess
import sys
import time

import pytest

from onward.run import creation
from onward.run.record import Arrival, Attempt, Trial


@pytest.fixture
def onward(tmp_path):
    def call(*words):
        command = [sys.executable, "-m", "onward", *words]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)

    return call


def make(path, status="finished", best=None, mode="min", seconds=({},), error=None, **config):
    attempts = [Attempt("a", "elsewhere", 1, 0, 0, status=status, error=error, seconds=s) for s in seconds]
    return creation.create_run(
        path,
        {"lr": 0.1, "model": {"width": 8, "depth": 2}, **config, "run": {"name": "toy", "dir": str(path)}},
        status=status,
        step=10,
        total_steps=10,
        attempts=attempts,
        best=best and {"metric": "val/score", "mode": mode, "value": best, "step": 10},
    )


@pytest.mark.parametrize(("mode", "order"), [("min", [2, 0, 3, 1]), ("max", [3, 0, 2, 1])])
def test_a_sweep_is_ranked_and_shows_only_the_keys_that_vary(tmp_path, onward, mode, order):
    for index, best in enumerate([2.0, None, 1.0, 3.0]):
        status, error = ("finished", None) if best else ("failed", "Traceback\nValueError: [red]no\x1b[0m\n")
        model = {"width": 8 * (index + 1), "depth": 2}
        make(tmp_path / f"runs/sweep_0/run_{index}", status, best, mode, error=error, model=model)
    title, header, *rows, note = onward("status").stdout.splitlines()
    assert title == "runs/sweep_0: 3 finished, 1 failed"
    assert header.split()[:7] == ["run", "status", "step", "best", "val/score", "model.width", "queued"]
    assert [row.split()[0] for row in rows] == [f"run_{index}" for index in order]
    assert note == r"run_1: ValueError: [red]no\x1b[0m"
    listed = json.loads(onward("status", "--json").stdout)
    assert [row["varying"] for row in listed] == [{"model.width": 8 * (index + 1)} for index in order]


def test_time_is_summed_over_attempts_and_a_silent_run_is_lost(tmp_path, onward):
    seconds = [{"queued": 600, "training": 9000, "redone": 30}, {"queued": 60, "starting": 4, "saving": 2}]
    run = make(tmp_path / "runs/run_0", "running", seconds=seconds)
    (row,) = json.loads(onward("status", "--json").stdout)
    assert (row["dir"], row["status"], row["step"], row["mlflow_run_id"]) == (str(run.path), "lost", 10, None)
    shown = onward("status", "runs/run_0").stdout.splitlines()
    assert dict(zip(shown[1].split(), shown[2].split(), strict=True)) == {
        "run": "run_0",
        "status": "lost",
        "step": "10/10",
        "queued": "11.0min",
        "starting": "4.0s",
        "training": "2.5h",
        "evaluating": "-",
        "saving": "2.0s",
        "redone": "30.0s",
        "cpu_hours": "2.50",
    }


def test_one_damaged_run_does_not_hide_the_others(tmp_path, onward):
    runs = [make(tmp_path / f"runs/run_{index}", lr=index) for index in range(4)]
    (runs[0].path / "run.json").write_text("{")
    (runs[1].path / "config.yaml").write_text("lr: [")
    done = onward("status", "--json")
    assert [row["dir"] for row in json.loads(done.stdout)] == [str(run.path) for run in runs[1:]]
    assert "run_0/run.json is damaged" in done.stderr
    assert onward("status", "runs/run_0").returncode == 2


@pytest.mark.parametrize("command", ["status", "stop", "logs"])
def test_a_path_that_is_not_a_run_is_refused(onward, command):
    done = onward(command, "nowhere")
    assert done.returncode == 2
    assert "nowhere" in done.stderr and len(done.stderr.splitlines()) == 1


def test_no_runs_is_an_empty_list(onward):
    assert json.loads(onward("status", "--json").stdout) == []


def test_stop_pauses_a_queued_run_and_leaves_a_finished_one_alone(tmp_path, onward):
    queued, finished = make(tmp_path / "runs/run_0", "queued"), make(tmp_path / "runs/run_1")
    assert onward("stop", "runs").returncode == 0
    assert (queued.read().status, queued.stop_request.exists()) == ("paused", True)
    assert (finished.read().status, finished.stop_request.exists()) == ("finished", False)


def test_logs_add_only_what_the_main_log_lacks(tmp_path, onward):
    run = make(tmp_path / "run")
    run.logs.mkdir()
    run.log_file(0).write_text("2026-01-02 03:04:05 step 1\n2026-01-02 03:04:06 step 1\n")
    run.log_file(1).write_text("2026-01-02 03:04:05 step 1\n")
    (run.logs / "rank_0.out").write_text("step 1\n")
    (run.logs / "rank_1.out").write_bytes(b"10%\r90%\nSegmentation fault \xff")
    assert onward("logs", "run").stdout.splitlines() == [
        "2026-01-02 03:04:05 step 1",
        "2026-01-02 03:04:06 step 1",
        "==> rank_1.out <==",
        "90%",
        "Segmentation fault \ufffd",
    ]


def test_following_a_log_ends_with_the_run(tmp_path):
    run = make(tmp_path / "run", "queued")
    run.logs.mkdir()
    command = [sys.executable, "-m", "onward", "logs", "-f", str(run.path)]
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as follower,
        run.log_file().open("a") as log,
    ):
        for line in ("one\n", "two\n"):
            print(line, end="", file=log, flush=True)
            assert follower.stdout.readline() == line
        print("three", file=log, flush=True)
        with run.editing() as record:
            record.status, record.attempts[-1].heartbeat = "finished", time.time()
        assert follower.communicate(timeout=30)[0] == "three\n"
    assert follower.returncode == 0


def test_following_a_sweep_gives_every_log_and_outlasts_a_rung(tmp_path):
    creation.open_sweep(tmp_path / "sweep", "toy")
    ended, waiting = make(tmp_path / "sweep/run_0"), make(tmp_path / "sweep/run_1", "paused")
    with waiting.editing() as record:
        record.trial = Trial("a", [[10, "updates"]], [Arrival(10, 1.0, 1, {})])
    for run in (ended, waiting):
        run.logs.mkdir()
    ended.log_file().write_text("first\n")
    command = [sys.executable, "-m", "onward", "logs", "-f", "sweep"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as follower:
        assert [follower.stdout.readline() for _ in range(2)] == ["==> sweep/run_0 <==\n", "first\n"]
        waiting.log_file().write_text("second\n")
        assert [follower.stdout.readline() for _ in range(2)] == ["==> sweep/run_1 <==\n", "second\n"]
        with waiting.editing() as record:
            record.status = "pruned"
    assert follower.returncode == 0
