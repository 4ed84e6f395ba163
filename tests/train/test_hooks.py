import json
import math
import signal
from pathlib import Path

import pytest
import torch
from PIL import Image

from onward import Hook, InputError
from onward.errors import RunError
from onward.hooks.early_stopping import EarlyStopping
from onward.metrics import console
from onward.metrics.timing import Speed
from support import curves, record, saved_steps
from support.project import mine
from support.training import Calls, fit, interrupt, pause_at, paused


def test_a_task_that_is_a_hook_gets_every_event_in_order():
    seen = []

    class Task(Hook):
        def __call__(self, model, batch):
            return mine.task(model, batch)

    for event in (name for name in vars(Hook) if not name.startswith("_") and name != "on_log"):
        setattr(
            Task, event, lambda self, trainer, *_, event=event: seen.append(f"{event} {trainer.state.step}")
        )
    given = {"data": mine.data(size=8), "task": Task(), "duration": 2, "eval": {"every": 2}}
    with paused():
        fit("run", hooks=[pause_at(1)], **given)
    fit("run", **given)
    assert ", ".join(seen) == (
        "before_fit 0, before_epoch 0, before_step 0, before_update 0, after_step 1, after_save 1, on_pause 1, "
        "before_fit 1, before_step 1, before_update 1, after_step 2, after_eval 2, after_epoch 2, after_save 2, "
        "after_fit 2"
    )
    assert record("run")["attempts"][0]["signal"] == signal.SIGUSR1


@pytest.mark.parametrize("event", ["before_step", "before_update", "after_step"])
def test_a_stop_or_signal_takes_effect_when_its_update_is_complete(event):
    cue = 3 if event == "after_step" else 2
    fit(
        "stopped",
        hooks=[Calls(**{event: lambda t: t.state.step == cue and t.stop("enough")})],
        micro_batch_size=1,
    )
    assert (record("stopped")["status"], record("stopped")["step"], record("stopped")["stop_reason"]) == (
        "finished",
        3,
        "enough",
    )
    with paused():
        fit("paused", hooks=[Calls(**{event: lambda t: t.state.step == cue and interrupt()})])
    assert saved_steps("paused") == [3]


def test_gradients_that_a_hook_changes_are_the_ones_clipped_and_used():
    def enlarge(trainer):
        for parameter in trainer.model.parameters():
            if parameter.grad is not None:
                parameter.grad.mul_(3)

    fit("plain", duration=1)
    fit("hooked", duration=1, hooks=[Calls(before_update=enlarge)])
    assert curves("hooked")["train/grad_norm"][1] == pytest.approx(3 * curves("plain")["train/grad_norm"][1])


def test_logged_values_reach_the_journal_other_loggers_and_media():
    records = []

    def after_step(trainer):
        trainer.log({"a b": {"c": torch.tensor(2), "nan": math.nan, "low": -math.inf}})
        trainer.log({"note": "thé", "../picture": torch.ones(3, 4, 5)})

    fit(
        "run",
        hooks=[Calls(after_step=after_step, on_log=lambda trainer, each: records.append(each))],
        duration=1,
    )
    lines = [
        json.loads(line, parse_constant=pytest.fail)
        for line in Path("run/metrics.jsonl").read_text().splitlines()
    ]
    assert [lines[0]["metrics"][f"a b/{name}"] for name in ("c", "nan", "low")] == [2, "NaN", "-Infinity"]
    assert [list(each["metrics"]) for each in records] == [list(line["metrics"]) for line in lines]
    assert Path("run/media/note/step_00000001.txt").read_text() == "thé"
    with Image.open("run/media/_../picture/step_00000001.png") as image:
        assert (image.size, image.getpixel((0, 0))) == ((5, 4), (255, 255, 255))


def test_two_suppliers_of_eval_weights_are_refused():
    with pytest.raises(InputError, match="both supply"):
        fit("run", hooks=[Calls(eval_weights=dict), Calls(eval_weights=dict)])


def test_an_unknown_eval_metric_saves_and_suggests():
    with pytest.raises(RunError, match="Did you mean val/error"):
        fit("run", eval={"metric": "val/eror", "mode": "min", "every": 4, "check": False})
    assert saved_steps("run") == [4]


def test_the_console_tells_the_whole_story_also_after_an_exception(capsys):
    class Task:
        perplexity = True

        def __call__(self, model, batch):
            return mine.task(model, batch)

    with pytest.raises(ZeroDivisionError):
        fit("run", task=Task(), hooks=[Calls(after_step=lambda trainer: 1 / (trainer.state.step - 8))])
    out = capsys.readouterr().out
    line = next(line for line in out.splitlines() if line.startswith("step 7/10"))
    for words in (
        "loss",
        "ppl",
        "grad norm",
        "lr",
        "step time",
        "data",
        "peak memory",
        "samples/s",
        "overall",
        "ETA",
    ):
        assert words in line
    for words in (
        "249 parameters",
        "cpu",
        "6 steps per epoch",
        "10 total steps",
        "epoch 1 | mean loss",
        "30 samples in",
    ):
        assert words in out


def test_rates_are_smoothed_once_an_interval_and_shown_to_two_digits():
    speed, smoothed = Speed(), []
    for samples in (10, 20, 20):
        speed.add(samples, 1, 0, 0)
        smoothed.append(speed.close_interval()["speed/samples_per_second"])
        assert speed.close_interval() == {} and speed.samples_per_second == smoothed[-1]
    assert smoothed == pytest.approx([10, 16, 18.4])
    assert [console.rate(each) for each in (0.00123, 0.5, 12.34, 1234.5)] == [
        "0.0012",
        "0.50",
        "12.3",
        "1234",
    ]
    assert console.perplexity(1e6) == "inf"


# What a user gets who copies the class into a file of their own.
CopiedStopping = type("CopiedStopping", (Hook,), {**vars(EarlyStopping), "__module__": __name__})


class ExtendedStopping(EarlyStopping):
    def after_eval(self, trainer, metrics):
        trainer.log({"val/own": 1.0})


@pytest.mark.parametrize("kind", [EarlyStopping, CopiedStopping])
def test_a_copied_hook_acts_like_the_original(kind):
    with pytest.raises(InputError, match="Did you mean val/error"):
        fit("run", hooks=[kind()], eval={"every": 5, "metric": "val/eror", "mode": "min"})
    assert record("run")["step"] == 1


def test_a_subclass_of_a_self_contained_hook_may_log_the_metric():
    fit("run", hooks=[ExtendedStopping()], eval={"every": 5, "metric": "val/own", "mode": "min"})
    assert record("run")["best"]["value"] == 1
