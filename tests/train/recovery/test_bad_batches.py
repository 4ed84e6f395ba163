"""A run that fails for its dropped batches, and is mended, ends as one whose batches were never bad."""

from contextlib import suppress
from dataclasses import replace

import pytest
import torch

from onward import Hook
from onward.errors import RunError
from support import assert_same, curves, record
from support.project import mine, mishaps
from support.training import Calls, fit, interrupt


class Baseline:
    """A task whose state a bad batch ruins. Batches 4 and 5 of 5, and then 1 and 2, are bad."""

    def __init__(self, bad=False, pause_at=None, size=1):
        self.bad, self.pause_at = bad, pause_at
        self.mean = torch.zeros(size)

    def __call__(self, model, batch):
        loss = mine.task(model, batch)
        if not model.training:
            return loss
        first = batch["index"][0]
        total = loss.total * (torch.nan if self.bad and first == 12 else 1)
        self.mean = 0.9 * self.mean + 0.1 * total.detach()
        if first == self.pause_at and self.mean.isnan().any():
            interrupt()
        return replace(loss, total=total / (1 + self.mean[0]))

    def state_dict(self):
        return {"mean": self.mean}

    def load_state_dict(self, state):
        self.mean = state["mean"]


class Counter(Hook):
    def __init__(self, event):
        self.calls = 0
        setattr(self, event, self.count)
        self.name = event

    def count(self, trainer):
        self.calls += 1
        if self.name == "after_epoch":
            trainer.log({"epochs": self.calls})

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


def train(run, task, kind="points", **settings):
    data = mishaps.data(size=20) if kind == "points" else mine.data(size=20, kind=kind)
    hooks = {event: Counter(event) for event in ("before_step", "before_epoch", "after_epoch")}
    fit(run, data=data, task=task, hooks=hooks, non_finite_retries=3, duration=8, **settings)


@pytest.mark.parametrize(
    ("kind", "pause_at"), [("points", None), ("points", 12), ("points", 16), ("stateful", 0), ("stream", 16)]
)
def test_the_failure_takes_back_all_that_the_streak_did_even_across_a_pause_and_an_epoch(kind, pause_at):
    train("clean", Baseline(), kind)
    with pytest.raises(RunError, match="Step 3 is saved"):
        for _ in range(2):
            with suppress(SystemExit):
                train("mended", Baseline(bad=True, pause_at=pause_at), kind)
    assert len(record("mended")["attempts"]) == 1 + (pause_at is not None)
    assert "epochs" not in curves("mended")
    train("mended", Baseline(), kind)
    assert_same("clean", "mended")


def test_the_fp16_scale_goes_back_too():
    train("clean", Baseline(), precision="fp16")
    task = Baseline()
    with pytest.raises(RunError, match="is saved"):
        task.bad = True
        train("mended", task, precision="fp16")
    train("mended", Baseline(), precision="fp16")
    assert_same("clean", "mended")


@pytest.mark.parametrize("pause_at", [None, 12])
def test_state_that_is_too_large_to_copy_comes_back_from_a_checkpoint(pause_at):
    size, saving = 1 << 17, {"every": 2}
    train("clean", Baseline(size=size), checkpoint=saving)
    with pytest.raises(RunError, match="A resume goes on from the last checkpoint"):
        for pause in (pause_at, None):
            with suppress(SystemExit):
                train("mended", Baseline(bad=True, size=size, pause_at=pause), checkpoint=saving)
    train("mended", Baseline(size=size), checkpoint=saving)
    assert_same("clean", "mended")


@pytest.mark.parametrize("factor", [torch.nan, 1.0])
def test_weights_that_are_known_to_be_ruined_are_not_blamed_on_the_data(factor):
    with pytest.raises(RunError) as caught:
        fit(
            "run",
            data=mishaps.data(),
            task=Baseline(bad=factor == 1),
            hooks=[mishaps.Ruin([2], factor)],
            duration=40,
        )
    assert ("mend it and resume" in str(caught.value)) == (factor == 1)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", [[], ["strategy=fsdp", "memory.blocks=blocks.*"]], ids=["ddp", "fsdp"])
def test_two_ranks_go_back_together_each_to_its_own_place_in_a_stream(project, strategy):
    words = ["data.kind=stateful", "non_finite_retries=3", "hooks.bad._target_=mishaps.Spoil", *strategy]
    project.ranks(2, "clean", *words)
    (project / "spoil").touch()
    project.ranks(2, "mended", *words, code=143)
    assert "Step 2 is saved" in "".join(each.err for each in project.ranks(2, "mended", *words, code=1))
    (project / "spoil").unlink()
    project.ranks(2, "mended", *words)
    assert_same(project / "clean", project / "mended")


@pytest.mark.parametrize(("retries", "ending"), [(0, "Step 3 is saved"), (3, "from the last checkpoint")])
def test_large_state_that_changes_by_the_epoch_counts_only_if_the_streak_ends_one(retries, ending):
    hook = Calls(after_epoch=print, state_dict=lambda: {"sum": torch.ones(1 << 17)}, load_state_dict=print)
    with pytest.raises(RunError, match=ending):
        data = mishaps.data(size=20)
        fit("run", data=data, task=Baseline(bad=True), hooks=[hook], non_finite_retries=retries)


def test_a_pause_that_cannot_be_saved_before_any_checkpoint_starts_afresh():
    size = 1 << 17
    train("clean", Baseline(size=size))
    with pytest.raises(SystemExit):
        train("mended", Baseline(bad=True, size=size, pause_at=12))
    train("mended", Baseline(size=size))
    assert_same("clean", "mended")
