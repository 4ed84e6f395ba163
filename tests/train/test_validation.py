"""A mistake in evaluating shows after one update, and looking for it changes nothing."""

from pathlib import Path

import pytest
import torch

from onward import Data, Hook, InputError, Loss
from onward.train.validation import SanityCheck
from support import assert_same, curves, record, saved_steps
from support.project import mine
from support.training import Calls, fit, net

LATE = {"duration": 1000, "eval": {"every": 500}}


@pytest.fixture(params=["in a fork", "in the process"])
def _either_way(request, monkeypatch):
    if request.param == "in the process":  # as on a GPU
        monkeypatch.setattr(SanityCheck, "may_fork", property(lambda _: False, lambda *_: None), False)


def fails_in_evaluation(model, batch):
    return mine.task(model, batch) if model.training else batch["label"]


@pytest.mark.usefixtures("_either_way")
@pytest.mark.parametrize(
    ("job", "error", "words"),
    [
        ({"eval": {"metric": "val/eror", "mode": "min"}}, InputError, "Did you mean val/error"),
        ({"task": fails_in_evaluation}, KeyError, "label"),
        (
            {"data": Data(mine.Points(8), {"a": mine.Points(8), "b": mine.Points(8, features=7)})},
            RuntimeError,
            "shapes",
        ),
    ],
)
def test_a_mistake_shows_after_the_first_update(job, error, words):
    with pytest.raises(error, match=words):
        fit("run", **{**LATE, **job})
    assert (record("run")["status"], record("run")["step"]) == ("failed", 1)


def test_a_mistake_shows_on_two_ranks_and_the_mended_command_runs(project):
    results = project.ranks(2, "run", "duration=1000", "eval={every:500,metric:val/eror}", code=2)
    text = "".join(each.text for each in results)
    assert "Did you mean val/error" in text and "step 2" not in text
    project.train("one", "eval.metric=val/eror", "eval.mode=min", code=2)
    project.train("one", "eval.metric=val/error")


class Restless(torch.nn.Module):
    """Its evaluations change it, in ways that training shows."""

    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(()))
        self.calls = 0

    def forward(self, model, batch):
        self.seen += 1
        self.calls += 1
        model.carried = getattr(model, "carried", 0) + 1
        loss = mine.task(model, batch)
        return Loss(loss.total * (self.seen + self.calls + model.carried), loss.count)


@pytest.mark.usefixtures("_either_way")
@pytest.mark.parametrize("kind", ["points", "stateful"])
def test_the_check_changes_no_bit(kind):
    for check in (False, True):
        data = mine.data(size=24, val=12, kind=kind)
        fit(str(check), net(batch_norm=True), data, Restless(), eval={"every": 5, "check": check})
    assert_same("True", "False")


@pytest.mark.usefixtures("_either_way")
def test_what_a_task_gathers_for_a_hook_holds_nothing_from_the_check():
    gathered = []

    def task(model, batch):
        if not model.training:
            gathered.extend(batch["index"].tolist())
        return mine.task(model, batch)

    def report(trainer, metrics):
        trainer.log({"val/gathered": len(gathered)})
        gathered.clear()

    fit(
        "run",
        task=task,
        hooks=[Calls(after_eval=report)],
        eval={"every": 5, "metric": "val/gathered", "mode": "min"},
    )
    assert curves("run")["val/gathered"] == {5: 5, 10: 5}


@pytest.mark.usefixtures("_either_way")
def test_a_metric_that_only_a_late_batch_gives_is_accepted():
    def task(model, batch):
        loss = mine.task(model, batch)
        return Loss(loss.total, loss.count, {"rare": (1.0, 1)} if 19 in batch["index"] else {})

    fit("run", data=mine.data(val=20), task=task, eval={"metric": "val/rare", "mode": "min"})
    assert record("run")["best"]["value"] == 1


def test_a_metric_that_a_hook_might_log_gets_a_warning_at_once(caplog):
    stop = Calls(after_step=lambda trainer: trainer.state.step == 2 and 1 / 0, after_eval=lambda *_: None)
    with pytest.raises(ZeroDivisionError):
        fit("run", hooks=[stop], duration=1000, eval={"metric": "val/eror", "mode": "min"})
    assert "Did you mean val/error" in caplog.text


def test_a_metric_that_a_hook_logs_later_is_accepted():
    score = Calls(after_step=lambda trainer: trainer.due(5) and trainer.log({"val/probe_error": 2}))
    fit("run", hooks=[score], eval={"every": 5, "metric": "val/probe_error"})
    assert record("run")["best"]["value"] == 2


def test_a_hooks_metric_that_extends_a_name_is_no_misspelling():
    score = Calls(after_step=lambda trainer: trainer.due(5) and trainer.log({"val/error_5": 2}))
    fit("run", hooks=[score], eval={"every": 5, "metric": "val/error_5"})
    assert record("run")["best"]["value"] == 2


class Recall:
    """Like many of its kind, it has no value until it has met a positive."""

    def reset(self):
        self.positives = 0

    def update(self, index):
        self.positives += int((index > 17).sum())

    def compute(self):
        return 1 / self.positives


@pytest.mark.usefixtures("_either_way")
def test_a_metric_that_needs_the_whole_set_is_accepted():
    recall = Recall()

    def task(model, batch):
        loss = mine.task(model, batch)
        return Loss(loss.total, loss.count, {"recall": (recall, batch["index"])})

    fit("run", data=mine.data(size=8, val=20), task=task, eval={"metric": "val/recall", "mode": "max"})
    assert record("run")["best"]["value"] == 0.5
    with pytest.raises(ZeroDivisionError):
        fit("never", data=mine.data(size=8, val=12), task=task, **LATE)
    assert record("never")["step"] == 1


def test_the_fork_neither_moves_nor_writes_the_files_that_are_open():
    torch.arange(4096.0).numpy().tofile("rows")
    seen = []

    class Rows:
        def __len__(self):
            return 16

        def __getitem__(self, index):
            rows.seek(1024 * index)
            return index, torch.frombuffer(bytearray(rows.read(1024)), dtype=torch.float32)

    def task(model, batch):
        index, values = batch
        seen.append(values[:, -1].tolist() == (256 * index + 255).tolist())
        print(model.training, file=notes, flush=not model.training)
        return model(values).mean()

    with open("rows", "rb", buffering=5000) as rows, open("notes", "w") as notes:
        data = Data(Rows(), torch.utils.data.Subset(Rows(), range(8, 16)), order=range(16))
        data.train.fingerprint = data.val.fingerprint = "rows"
        fit("run", torch.nn.Linear(256, 1), data, task, duration=4, eval={"every": 4})
    assert seen == [True] * 6
    assert Path("notes").read_text().split() == ["True"] * 4 + ["False"] * 2


class FailsOnce(Hook):
    def __init__(self, place):
        self.place = place

    def before_fit(self, trainer):
        self.state = trainer.state

    def fail_in(self, place):
        if place == self.place and self.state.step == 6 and not Path("failed").exists():
            Path("failed").touch()
            raise ZeroDivisionError

    def __call__(self, model, batch):
        self.fail_in(None if model.training else "the task")
        return mine.task(model, batch)

    def after_eval(self, trainer, metrics):
        self.fail_in("a hook")


@pytest.mark.parametrize("place", ["the task", "a hook"])
def test_an_exception_in_the_first_evaluation_loses_no_training(place):
    with pytest.raises(ZeroDivisionError):
        fit("run", task=FailsOnce(place), eval={"every": 6})
    assert saved_steps("run") == [6]
    for run in ("run", "unbroken"):
        fit(run, task=FailsOnce(place), eval={"every": 6})
    assert_same("run", "unbroken")


def test_an_exception_in_a_later_evaluation_loses_no_training():
    calls = []

    def task(model, batch):
        calls.append(model.training)
        return fails_in_evaluation(model, batch) if sum(calls) == 8 else mine.task(model, batch)

    with pytest.raises(KeyError):
        fit("run", task=task, eval={"every": 4}, checkpoint={"keep_best": 0})
    assert saved_steps("run") == [8]
    for run in ("run", "unbroken"):
        fit(run, eval={"every": 4})
    assert_same("run", "unbroken")
