"""An interrupted run against an unbroken one, bit for bit."""

import random
import tempfile
from collections import Counter, deque
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.optim import lr_scheduler

from onward import Data, Hook, InputError
from support import assert_same, curves, record, saved_steps, weights
from support.project import mine
from support.training import Calls, fit, interrupt, net, pause_at, paused


class Busy(Hook):
    """Keeps state of many kinds, draws random numbers, and logs at every event."""

    def __init__(self):
        self.state = {
            "calls": Counter(),
            "recent": deque(maxlen=3),
            "sum": np.zeros(2),
            7: (torch.zeros(1), None),
        }

    def note(self, trainer, event):
        self.state["calls"][event] += 1
        self.state["recent"].append(random.random())
        self.state["sum"] += np.random.rand(2)
        self.state[7][0].add_(torch.rand(1))
        mixed = sum(self.state["recent"]) + self.state["sum"].sum() + self.state[7][0]
        trainer.log({event: {"calls": self.state["calls"][event], "mixed": mixed}})

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


for event in ("before_epoch", "before_step", "before_update", "after_step", "after_epoch", "after_eval"):
    setattr(Busy, event, lambda self, trainer, *_, event=event: self.note(trainer, event))


class MixedTypes(torch.optim.Optimizer):
    """State that is not in its parameter's type, as with master weights or 8-bit moments."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in (each for each in group["params"] if each.grad is not None):
                state = self.state[parameter]
                if not state:
                    state.update(master=parameter.double(), rule="signs", sums=[parameter.double() / 3])
                    state["signs"] = torch.zeros_like(parameter, dtype=torch.int8)
                state[state["rule"]] += parameter.grad.sign().to(torch.int8)
                state["sums"][0] += parameter.grad
                state["master"] -= group["lr"] * (state["sums"][0] + (state["signs"] >> 1))
                parameter.copy_(state["master"])


def broken(run, stops, make):
    for step in stops:
        arguments = make()
        with paused():
            fit(run, **{**arguments, "hooks": [*arguments.get("hooks", []), pause_at(step)]})
        assert (record(run)["status"], saved_steps(run)[-1]) == ("paused", step)
    fit(run, **make())


@pytest.mark.parametrize(
    "choice",
    [
        {},
        pytest.param({"optimizer": "muon", "precision": "fp16"}, marks=pytest.mark.needs_torch("2.9")),
        {"scheduler": partial(lr_scheduler.OneCycleLR, max_lr=0.1), "precision": "bf16"},
        {"optimizer": torch.optim.NAdam, "scheduler": "plateau", "precision": "fp64"},
        {"optimizer": MixedTypes},
        {
            "optimizer": partial(torch.optim.LBFGS, max_iter=2),
            "scheduler": partial(lr_scheduler.MultiStepLR, milestones=[3]),
        },
        {
            "components": {
                "late": {"match": "norm.*", "start_after": 3, "stop_after": "1.5ep", "scheduler": "linear"}
            }
        },
    ],
)
def test_resume_from_every_step_matches_an_unbroken_run(choice):
    def make():
        every = {"log": {"every": 3}, "eval": {"every": 2, "at_start": True}, "micro_batch_size": 2}
        return {
            "model": net(batch_norm=True),
            "data": mine.data(size=14, val=4),
            "hooks": [Busy()],
            **every,
            **choice,
        }

    fit("unbroken", **make())
    broken("broken", range(1, 11), make)
    assert_same("broken", "unbroken")
    assert record("broken")["best"] == record("unbroken")["best"]


@pytest.mark.slow
@settings(
    max_examples=25, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
@given(
    stop=st.integers(1, 8),
    batch=st.integers(1, 7),
    micro=st.none() | st.integers(1, 5),
    size=st.integers(1, 20),
    workers=st.integers(0, 2),
    kind=st.sampled_from(["points", "stream", "stateful"]),
)
def test_any_layout_resumes_exactly(stop, batch, micro, size, workers, kind):
    def make(workers=workers):
        layout = {"batch_size": batch, "micro_batch_size": micro, "workers": workers}
        return {"data": mine.data(size=size, kind=kind), "duration": 8, "eval": {"every": 5}, **layout}

    with tempfile.TemporaryDirectory(dir=".") as folder:
        fit(f"{folder}/unbroken", **make(0 if kind == "points" else workers))
        broken(f"{folder}/broken", [stop], make)
        assert_same(f"{folder}/broken", f"{folder}/unbroken")


@pytest.mark.parametrize("kind", ["stream", "stateful"])
@pytest.mark.parametrize(("size", "workers"), [(12, 0), (10, 0), (10, 2)])
def test_a_stream_resumes_from_every_step(kind, size, workers, capsys):
    def make():
        return {
            "data": mine.data(size=size, kind=kind),
            "duration": "2ep",
            "workers": workers,
            "hooks": [Busy()],
        }

    state = fit("unbroken", **make()).state
    assert (state.samples, state.epoch) == (2 * size, 2)
    broken("broken", range(1, state.step + 1), make)
    assert_same("broken", "unbroken")
    assert ("replayed" in capsys.readouterr().err) == (kind == "stream")


def test_a_stream_refuses_other_workers():
    with paused():
        fit("run", data=mine.data(kind="stateful"), hooks=[pause_at(2)])
    with pytest.raises(InputError, match="workers=0"):
        fit("run", data=mine.data(kind="stateful"), workers=1)


def test_no_used_sample_is_read_again():
    reads = []

    class Counted(mine.Points):
        def __getitem__(self, index):
            reads.append(index)
            return super().__getitem__(index)

    broken("run", [2, 3], lambda: {"data": Data(Counted(20)), "duration": "1ep"})
    assert sorted(reads) == list(range(20))


def test_a_signal_ends_an_evaluation_at_once_and_it_is_redone_whole():
    class Task:
        def __init__(self, cue=None):
            self.cue, self.evaluated = cue, 0

        def __call__(self, model, batch):
            self.evaluated += not model.training
            if self.evaluated == self.cue:
                interrupt()
            return mine.task(model, batch)

        def state_dict(self):
            return {"evaluated": self.evaluated}

        def load_state_dict(self, state):
            self.evaluated = state["evaluated"]

    given = {"data": mine.data(val=40), "eval": {"every": 4}}
    unbroken = fit("unbroken", task=Task(), **given)
    with paused():
        fit("run", task=Task(cue=13), **given)
    assert saved_steps("run")[-1] == 8 and list(curves("run")["val/loss"]) == [4]
    assert fit("run", task=Task(), **given).task.evaluated == unbroken.task.evaluated == 30
    assert_same("run", "unbroken")


def test_evaluation_hooks_and_saving_do_not_disturb_training():
    fit("plain", net(batch_norm=True), eval={"every": None})
    fit("busy", net(batch_norm=True), hooks=[Busy()], eval={"every": 1}, checkpoint={"every": 1}, workers=1)
    torch.testing.assert_close(weights("busy"), weights("plain"), rtol=0, atol=0)


def test_work_after_the_checkpoint_is_redone_once():
    def crash(trainer):
        if trainer.state.step == 8:
            raise ZeroDivisionError

    given = {"checkpoint": {"every": 5, "keep_best": 0}, "log": {"every": 2}}
    with pytest.raises(ZeroDivisionError):
        fit("run", hooks=[Calls(after_step=crash)], **given)
    assert (
        record("run")["status"] == "failed" and "ZeroDivisionError" in record("run")["attempts"][0]["error"]
    )
    fit("run", **given)
    fit("unbroken", **given)
    assert_same("run", "unbroken")


def test_what_a_hook_unfroze_stays_trainable():
    def make():
        model = net()
        model.head.requires_grad_(False)
        thaw = Calls(after_step=lambda trainer: trainer.state.step == 3 and model.head.requires_grad_(True))
        return {"model": model, "hooks": [thaw]}

    fit("unbroken", **make())
    broken("broken", [2, 5], make)
    assert_same("broken", "unbroken")
    assert not torch.equal(weights("broken")["head.weight"], net().head.weight)


def test_channels_last_and_tied_and_compiled_parts_round_trip():
    def make():
        torch.manual_seed(0)
        model = torch.nn.Sequential(*(torch.nn.Conv2d(3, 3, 2) for _ in range(3))).to(
            memory_format=torch.channels_last
        )
        model[1].weight = model[0].weight
        model[2] = torch.compile(model[2], backend="eager")
        return {
            "model": model,
            "data": Data(torch.rand(8, 3, 5, 5)),
            "task": lambda m, x: m(x).square().mean(),
        }

    fit("unbroken", **make())
    broken("broken", [3], make)
    assert_same("broken", "unbroken")
    assert sorted(weights("broken")) == [
        f"{index}.{name}" for index in range(3) for name in ("bias", "weight")
    ]


def test_changed_data_is_refused_by_name():
    with paused():
        fit("run", hooks=[pause_at(2)])
    edited = mine.data()
    edited.train.y[11, 0] += 1
    with pytest.raises(InputError, match=r"content of train\.y"):
        fit("run", data=edited)
    with pytest.raises(InputError, match=r"length of train \(22 -> 23\)"):
        fit("run", data=mine.data(size=23))
    assert fit("run").state.step == 10


def test_a_script_may_extend_its_run_but_not_change_it():
    fit("run", scheduler="constant", duration=4, eval={"every": 2})
    with pytest.raises(InputError, match="another lr"):
        fit("run", scheduler="constant", duration=4, eval={"every": 2}, lr=1)
    for run in ("run", "unbroken"):
        fit(run, scheduler="constant", eval={"every": 2})
    assert_same("run", "unbroken")
    journal = Path("run/metrics.jsonl").read_bytes()
    again = fit("run", scheduler="constant", eval={"every": 2})
    torch.testing.assert_close(dict(again.model.state_dict()), weights("run"), rtol=0, atol=0)
    assert Path("run/metrics.jsonl").read_bytes() == journal


def test_the_same_trainer_can_be_told_to_fit_again():
    given = {"components": {"late": {"match": "head.*", "start_after": 5}}}
    fit("unbroken", **given)
    trainers = []
    with paused():
        fit("run", hooks=[pause_at(2), Calls(before_fit=trainers.append)], **given)
    trainers[0].fit()
    assert_same("run", "unbroken")


def test_buffers_and_modes_that_change_on_the_way_are_restored():
    class Shifty(mine.Net):
        def __init__(self):
            super().__init__()
            self.register_buffer("late", None)
            self.register_buffer("retyped", torch.tensor(0))
            self.register_buffer("unlisted", torch.zeros(()), persistent=False)

        def forward(self, x):
            if self.training:
                self.late = x.mean() if self.late is None else self.late
                self.retyped = self.retyped * 0.9 + x.mean()
                self.unlisted += 0.1
            return super().forward(x + self.late + self.retyped + self.unlisted)

    def make():
        torch.manual_seed(0)
        model = Shifty()
        rest = Calls(
            before_fit=lambda trainer: trainer.log({"size": 1}),
            after_step=lambda trainer: trainer.state.step == 3 and model.blocks[0].eval(),
        )
        return {"model": model, "hooks": [rest]}

    fit("unbroken", **make())
    broken("broken", [2, 5], make)
    assert_same("broken", "unbroken")


class Held(torch.utils.data.Dataset):
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def __len__(self):
        return 8

    def __getitem__(self, index):
        if hasattr(self, "log"):
            with open(self.log, "a") as file:
                file.write("read\n")
        return mine.Points(8)[index]


@pytest.mark.parametrize(
    "holding",
    [
        lambda value: Held(columns={"x": np.full(8, value)}),
        lambda value: Held(rows=[{"text": str(value)}] * 8),
        lambda value: torch.utils.data.ConcatDataset([Held(), Held(x=torch.full((8,), value))]),
        lambda value: Held(path=Path("data.txt").write_text(str(value)) and "data.txt", log="log.txt"),
    ],
)
def test_changed_data_is_noticed_however_the_dataset_holds_it(holding):
    Path("log.txt").write_text("start\n")
    with paused():
        fit("run", data=Data(holding(1)), hooks=[pause_at(2)])
    with pytest.raises(InputError, match="data has changed"):
        fit("run", data=Data(holding(2)))
    assert fit("run", data=Data(holding(1))).state.step == 10
