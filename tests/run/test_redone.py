"""Steps that are done again after a kill are compared with what they logged the first time."""

import itertools
import json
import shutil
import time

import pytest
import torch

from onward.run.directory import Run
from support import curves, record, saved_steps
from support.project import mine
from support.training import Calls, fit, pause_at, paused

_numbers = itertools.count()


class Crash(Exception):
    pass


class Job:
    """Saves at step 4 and then no more. From the step `drifts` on, the loss depends on which attempt this is."""

    def __init__(self, drifts=99, hooks=(), **settings):
        self.drifts, self.hooks = drifts, hooks
        self.settings = {"duration": 14, "checkpoint": {"every": None, "keep_best": 0}, **settings}
        self.step = 0
        with paused():
            self.train(pause=4)

    def train(self, crash=None, pause=None, drifting=True, **settings):
        self.factor = 1 + drifting * next(_numbers) / 1000
        self.crash = crash
        watch = Calls(before_step=self.before_step)
        fit("run", task=self.task, hooks=[watch, pause_at(pause), *self.hooks], **self.settings | settings)

    def before_step(self, trainer):
        self.step = trainer.state.step
        if self.step == self.crash:
            raise Crash

    def task(self, model, batch):
        loss = (model(batch["x"]) - batch["y"]).square().mean()
        return loss * self.factor if self.step + 1 >= self.drifts else loss

    def crashes(self, step, **settings):
        with pytest.raises(Crash):
            self.train(crash=step, **settings)


def alarms():
    return [each for each in record("run")["warnings"] if "before it was interrupted" in each]


def test_the_first_step_that_differs_is_named_once_with_both_values():
    job = Job(drifts=7)
    job.crashes(10)
    before = curves("run")["train/loss"][7]
    job.train()
    (alarm,) = alarms()
    assert alarm.startswith("From step 7 on") and "onward drill" in alarm and "environment" not in alarm
    assert f"train/loss was {before}, and is now {curves('run')['train/loss'][7]}." in alarm
    assert alarm in Run("run").log_file().read_text()
    assert not list(Run("run").path.glob(".redone*"))


def test_earlier_kills_and_a_pause_do_not_lose_the_comparison():
    job = Job(drifts=11)
    job.crashes(12)
    job.crashes(6)
    with paused():
        job.train(pause=8)
    job.crashes(9)
    assert not alarms()
    job.train()
    assert [each[:15] for each in alarms()] == ["From step 11 on"]


def test_a_later_kill_extends_the_comparison():
    job = Job(drifts=11)
    job.crashes(6)
    job.crashes(12)
    job.train()
    assert [each[:15] for each in alarms()] == ["From step 11 on"]


def test_timings_and_what_starts_saves_and_pauses_log_raise_no_alarm():
    def log(name):
        return lambda trainer, *_: trainer.log({name: next(_numbers)})

    def after_step(trainer):
        trainer.log({"speed/now": time.time(), "system/now": time.time(), "nothing": float("nan")})

    events = {event: log(event) for event in ("before_fit", "on_pause", "after_save")}
    job = Job(hooks=[Calls(after_step=after_step, **events)], eval={"every": 3})
    job.crashes(13)
    job.crashes(12)
    with paused():
        job.train(pause=7)
    job.train()
    assert record("run")["status"] == "finished" and not alarms()


def test_a_finished_run_whose_last_save_is_gone_saves_again_without_an_alarm():
    saving = Calls(after_save=lambda trainer, path: trainer.log({"upload": next(_numbers)}))

    def after_fit(trainer):
        if mine.once("crash"):
            raise Crash

    job = Job(hooks=[saving, Calls(after_fit=after_fit)])
    job.crashes(None)
    before = curves("run")["upload"][14]
    shutil.rmtree("run/checkpoints/step_00000014")
    job.train()
    assert curves("run")["upload"][14] != before and not alarms()


def test_a_schedule_by_the_clock_promises_nothing():
    job = Job(drifts=7, eval={"every": "1h"})
    job.crashes(10)
    job.train()
    assert not alarms()


@pytest.mark.parametrize("killed_again", [False, True])
def test_a_halved_micro_batch_raises_no_alarm(killed_again):
    class Cramped(Job):
        tight = False

        def task(self, model, batch):
            if self.tight and self.step >= 6 and len(batch["x"]) > 2:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return super().task(model, batch)

    job = Cramped(micro_batch_size="auto", log={"every": 2})
    job.crashes(12)
    before = curves("run")["train/loss"][8]
    job.tight = True
    if killed_again:
        job.crashes(7)
    job.train()
    assert curves("run")["train/loss"][8] != before and not alarms()


def test_another_environment_is_named_as_a_cause(tmp_path, monkeypatch):
    job = Job(drifts=7)
    job.crashes(10)
    (tmp_path / "site/kernels-2.dist-info").mkdir(parents=True)
    monkeypatch.syspath_prepend(tmp_path / "site")
    job.train()
    assert "environment.json" in alarms()[0]


COUNTER = """
class Counter:
    seen = 0

    def after_step(self, trainer):
        self.seen += 1
        trainer.log({"seen": self.seen})
"""


@pytest.mark.slow
def test_status_tells_of_unsaved_state_after_a_real_kill(project):
    (project / "counter.py").write_text(COUNTER)
    words = ["+hooks.counter._target_=counter.Counter", "eval.every=null", "checkpoint.every=4"]
    project.train("run", *words, "hooks.trouble.at={step11:KILL}", code=-9)
    said = (
        f"From step {saved_steps('run')[-1] + 1} on, the run differs"  # the save of step 8 may be under way
    )
    assert said in project.onward("resume", "run", "checkpoint.every=5").text
    assert said in " ".join(project.onward("status", "run").out.split())
    assert said in json.loads(project.onward("status", "run", "--json").out)[0]["warnings"][-1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        "code",
        "lr=0.5",
        *(
            pytest.param(each, marks=pytest.mark.exhaustive)
            for each in ("micro_batch_size=2", "log.every=3", "ranks")
        ),
    ],
)
def test_a_change_raises_no_alarm(project, change):
    project.train(
        "run",
        "checkpoint.every=null",
        "eval.every=null",
        "hooks.trouble.at={step2:TERM,step9:KILL}",
        code=143,
    )
    project.onward("resume", "run", code=-9)
    before = curves("run")["train/loss"][6]
    if change == "code":
        code = project / "mine.py"
        code.write_text(code.read_text().replace("errors.square()", "errors.abs()"))
    if change == "ranks":
        for each in project.start_ranks(2, "resume", "run"):
            each.wait()
    else:
        project.onward("resume", "run", *[change] * ("=" in change))
    assert curves("run")["train/loss"][6] != before and not alarms()


@pytest.mark.slow
@pytest.mark.exhaustive
def test_under_elastic_another_rank_count_is_compared_too(project):
    (project / "counter.py").write_text(
        COUNTER.replace("+= 1", "+= 1 if trainer.state.step < 6 else trainer.world_size")
    )
    words = [
        "+hooks.counter._target_=counter.Counter",
        "strategy=elastic",
        "micro_batch_size=2",
        "log.every=1",
    ]
    words += ["checkpoint.every=null", "eval.every=null", "hooks.trouble.at={step2:TERM,step9:KILL}"]
    project.train("run", *words, code=143)
    project.onward("resume", "run", code=-9)
    for each in project.start_ranks(2, "resume", "run"):
        each.wait()
    (alarm,) = record("run")["warnings"]
    assert alarm.startswith("From step 6 on") and "seen was" in alarm and "environment" not in alarm
    assert "hardware.ranks: 1 -> 2" in Run("run").log_file().read_text()
