"""A real trainer and its mirror, under signals."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest

from onward.run import journal
from onward.run.directory import Run
from onward.tracking import mirror
from support import toy_tracker

SCRIPT = """
import json, sys, time
import torch
from onward import Data, Hook, Trainer, signals

class Hold(Hook):
    def after_step(self, trainer):
        while trainer.state.step > int(sys.argv[1]) and not signals.pending():
            time.sleep(0.01)

torch.manual_seed(0)
Trainer(
    torch.nn.Linear(1, 1),
    Data(torch.linspace(0, 1, 64).view(-1, 1)),
    lambda model, batch: (model(batch) - batch).square().mean(),
    hooks=[Hold()],
    duration=20,
    batch_size=2,
    log={"every": 1},
    checkpoint={"every": 5},
    run={"dir": "run"},
    **json.loads(sys.argv[2]),
).fit()
"""


@contextmanager
def training(held_after, config):
    command = [sys.executable, "job.py", str(held_after), json.dumps(config)]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True)
    with process:
        try:
            yield process
        finally:
            process.kill()


def mirror_of(trainer):
    living = [
        each for each in psutil.Process(trainer.pid).children() if each.status() != psutil.STATUS_ZOMBIE
    ]
    (side,) = [each for each in living if "onward.tracking" in each.cmdline()]
    return side


@pytest.mark.parametrize("tracked", ["mlflow", pytest.param("toy", marks=pytest.mark.slow)], indirect=True)
def test_kill_and_term_leave_one_run_with_true_statuses_and_each_point_once(project, tracked, eventually):
    (project / "job.py").write_text(SCRIPT)
    (project / "mlflow.py").write_text("raise SystemExit('the wrong mlflow')")
    run = Run("run")

    def reaches(step):
        assert trainer.poll() is None
        return run.exists() and tracked.count(run) and len(tracked.curve(run)) >= step

    def shown():
        return tracked.shown(run)["status"]

    with training(held_after=8, config=tracked.config) as trainer:
        eventually(lambda: reaches(8) and run.checkpoints.all())
        assert shown() == "running"
        eventually(lambda: "logs/rank_0.log" in tracked.files(run))
        side = mirror_of(trainer)
        assert side.nice() > psutil.Process(trainer.pid).nice()
        os.killpg(trainer.pid, signal.SIGKILL)
        eventually(lambda: not side.is_running() or side.status() == psutil.STATUS_ZOMBIE, seconds=15)
    assert shown() == "lost"

    with training(held_after=11, config=tracked.config) as trainer:
        eventually(lambda: len(run.read().attempts) == 2 and journal.last(run.journal)["step"] == 11)
        mirror_of(trainer).kill()
        eventually(lambda: reaches(11))
        assert shown() == "running"
        os.killpg(trainer.pid, signal.SIGTERM)
        trainer.communicate()
    assert shown() == "paused"
    assert run.read().attempts[-1].start_step == 5
    lines = [record for record, _ in journal.read(run.journal) if "train/loss" in record["metrics"]]
    assert [line["step"] for line in lines] == list(range(1, 13))
    assert tracked.curve(run) == [(line["step"], line["metrics"]["train/loss"]) for line in lines]
    assert tracked.count(run) == 1
    assert {"logs/rank_0.log", "checkpoints/step_00000012/model.safetensors"} < set(tracked.files(run))


@pytest.mark.parametrize("kills", [1, mirror.RESTARTS + 1])
def test_a_killed_mirror_is_started_again_but_not_for_ever(trainee, store, eventually, said, kills):
    job = trainee().start().train(1, 3)
    live = mirror.Mirror(job.run)
    for _ in range(kills):
        live.revive()
        (side := mirror_of(psutil.Process())).kill()
        eventually(lambda: side.status() == psutil.STATUS_ZOMBIE)
    job.end()
    live.finish()
    assert sum("Starting another" in line for line in said) == min(kills, mirror.RESTARTS)
    if kills > mirror.RESTARTS:
        assert "onward sync" in said[-1] and "ended early" in said[-1]
    else:
        assert store.of(job.run).info.status == "FINISHED" and len(store.curve(job.run)) == 3


def test_a_tracker_is_filled_as_the_run_trains_and_what_it_prints_goes_to_the_log(
    trainee, toy, project, eventually, said
):
    job = (
        trainee(config={"mlflow": {"live": False}, "mirrors": [{**toy, "fault": "print"}]})
        .start()
        .train(1, 3)
    )
    live = mirror.Mirror(job.run)
    try:
        eventually(lambda: toy_tracker.curve(project / "toy", job.run) == [(1, 1), (2, 2), (3, 3)])
        assert toy_tracker.shown(project / "toy", job.run)["status"] == "running"
    finally:
        job.train(4, 4).end()
        live.finish()
    assert said == [] and "Logging." in (job.run.logs / "mirror.log").read_text()
    assert len(toy_tracker.curve(project / "toy", job.run)) == 4
    assert toy_tracker.shown(project / "toy", job.run)["status"] == "finished"


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("raise", "ConnectionError: The toy is away."),
        pytest.param("exit", "The mirror ended early.", marks=pytest.mark.slow),
        pytest.param("hang", "The mirror made no progress.", marks=pytest.mark.slow),
    ],
)
def test_a_tracker_that_fails_costs_a_line_and_leaves_mlflow_whole(
    trainee, toy, store, sync, project, said, fault, cause
):
    job = trainee(config={"mirrors": [{**toy, "fault": fault}]}).start().train(1, 3)
    live = mirror.Mirror(job.run)
    job.end()
    live.finish()
    command = "`onward sync runs/run_0 --to toy.Folder`"
    assert said == [f"toy.Folder is behind this run. Nothing is lost: run {command} later. {cause}"]
    assert store.of(job.run).info.status == "FINISHED" and len(store.curve(job.run)) == 3
    mirror.advise([job.run], job.run)
    assert said[1].startswith("toy.Folder is behind 1 of these runs") and said[1].endswith(cause)
    job.run.change_config({**job.run.stored_config(), "mirrors": [toy]})
    assert sync(job.run, to="toy.Folder")
    mirror.advise([job.run], job.run)
    assert len(said) == 2 and len(toy_tracker.curve(project / "toy", job.run)) == 3


def test_a_tracker_that_is_not_installed_is_told_of_once_as_the_run_starts(trainee, said):
    job = trainee(config={"mlflow": {"live": False}, "mirrors": ["absent.Tracker"]}).start()
    live = mirror.Mirror(job.run)
    (line,) = said
    assert "no module absent" in line and "`onward sync --to absent.Tracker`" in line
    job.end()
    live.finish()
    assert said == [line]


@pytest.mark.slow
def test_a_tracker_hears_that_a_run_has_ended_with_no_attempt_to_say_so(trainee, toy, project, said):
    job = trainee(config={"mlflow": {"live": False}, "mirrors": [toy]}).start().train(1, 2).end("paused")
    mirror.Mirror(job.run).finish()
    with job.run.editing() as record:
        record.status = "pruned"
    mirror.catch_up(job.run)
    assert said == [] and toy_tracker.shown(project / "toy", job.run)["status"] == "pruned"
