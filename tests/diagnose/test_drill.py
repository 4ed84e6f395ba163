import os
import signal
from contextlib import suppress

import psutil
import pytest

from support import wait_for

FAULTS = """
import random
import mine
from onward import Data

class Forgetful:
    calls = 0

    def __call__(self, model, batch):
        self.calls += model.training
        return mine.task(model, batch).total * self.calls

class OwnGenerator(mine.Points):
    generator = random.Random(0)

    def __getitem__(self, index):
        return super().__getitem__(self.generator.randrange(len(self)))

def data():
    return Data(OwnGenerator(20))

class Queue:
    check = submit = state = cancel = lambda *_: []
"""


def faulty(word, verdict):
    return pytest.param([word], 1, verdict, marks=pytest.mark.slow)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "code", "verdict"),
    [
        (["mlflow.live=true", "+launcher._target_=faults.Queue"], 0, "The runs match"),
        faulty("task._target_=faults.Forgetful", "step 5, in the gradients. Likely cause: the task"),
        faulty("data._target_=faults.data", "step 5, in the batch. Likely cause: the dataset"),
    ],
    ids=["sound", "unsaved state", "own generator"],
)
def test_a_drill_names_the_first_difference_and_leaves_nothing(project, words, code, verdict):
    (project / "faults.py").write_text(FAULTS)
    before = set(os.listdir(project.path)) - {"__pycache__"}
    assert verdict in project.onward("drill", "experiment=tiny", *words, code=code).out
    assert set(os.listdir(project.path)) - {"__pycache__"} == before


def test_a_drill_that_is_signalled_ends_its_job_and_leaves_nothing(project):
    drill = project.start("drill", "experiment=tiny")
    parent = psutil.Process(drill.pid)
    (job,) = wait_for(lambda: [child for child in parent.children() if "resume" in command_of(child)])
    run = job.cmdline()[-1]
    assert os.path.exists(run)
    os.kill(drill.pid, signal.SIGTERM)
    drill.wait(143)
    assert not job.is_running() and not os.path.exists(run)


def command_of(process):
    with suppress(psutil.NoSuchProcess):  # git comes and goes
        return process.cmdline()
    return []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "recoveries"),
    [
        (["spikes.action=skip"], "1 skipped batch"),
        (["spikes.action=rollback", "launcher.ranks=2"], "16 skipped batches, 1 rollback"),
    ],
)
@pytest.mark.exhaustive
def test_a_drill_goes_through_the_recoveries_that_the_job_allows(project, words, recoveries):
    out = project.onward("drill", "experiment=tiny", "micro_batch_size=auto", "hooks=[ema]", *words).out
    assert f"Both went through {recoveries}, 1 smaller micro-batch size." in out and "The runs match" in out
