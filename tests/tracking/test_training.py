"""A real trainer and its mirror, under signals."""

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

SCRIPT = """
import sys, time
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
).fit()
"""


@contextmanager
def training(held_after):
    command = [sys.executable, "job.py", str(held_after)]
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


def test_kill_and_term_leave_one_run_with_true_statuses_and_each_point_once(project, store, eventually):
    (project / "job.py").write_text(SCRIPT)
    (project / "mlflow.py").write_text("raise SystemExit('the wrong mlflow')")
    run = Run("run")

    def reaches(step):
        assert trainer.poll() is None
        return run.exists() and run.read().mlflow_run_id and len(store.curve(run)) >= step

    def shown():
        found = store.of(run)
        return found.info.status, found.data.tags["onward.status"]

    with training(held_after=8) as trainer:
        eventually(lambda: reaches(8) and run.checkpoints.all())
        assert shown() == ("RUNNING", "running")
        eventually(lambda: "logs/rank_0.log" in store.artifacts(run))
        side = mirror_of(trainer)
        assert side.nice() > psutil.Process(trainer.pid).nice()
        os.killpg(trainer.pid, signal.SIGKILL)
        eventually(lambda: not side.is_running() or side.status() == psutil.STATUS_ZOMBIE, seconds=15)
    assert shown() == ("KILLED", "lost")

    with training(held_after=11) as trainer:
        eventually(lambda: len(run.read().attempts) == 2 and journal.last(run.journal)["step"] == 11)
        mirror_of(trainer).kill()
        eventually(lambda: reaches(11) and shown() == ("RUNNING", "running"))
        os.killpg(trainer.pid, signal.SIGTERM)
        trainer.communicate()
    assert shown() == ("KILLED", "paused")
    assert run.read().attempts[-1].start_step == 5
    lines = [record for record, _ in journal.read(run.journal) if "train/loss" in record["metrics"]]
    assert [line["step"] for line in lines] == list(range(1, 13))
    assert store.curve(run) == [(line["step"], line["metrics"]["train/loss"]) for line in lines]
    assert len(store.runs()) == 1
    assert {"logs/rank_0.log", "checkpoints/step_00000012/model.safetensors"} < set(store.artifacts(run))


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
