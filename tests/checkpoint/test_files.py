"""Checkpoints under damage and failure, pruning, and starting weights."""

import json
import math
import os
import pickle
import resource
import shutil
import signal
import threading
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from onward import Data, Hook, InputError
from onward.checkpoint import tensor_files
from onward.errors import RunError
from onward.run.directory import Run
from support import assert_same, record, saved_steps, wait_for, weights
from support.project import mine
from support.training import Calls, fit, net, pause_at, paused

EVERY = {"checkpoint": {"every": 3, "keep_best": 0}}


@pytest.fixture
def newest():
    """The checkpoint of a run paused at step 5, which also has step 3."""
    with paused():
        fit("run", hooks=[pause_at(5)], **EVERY)
    return Path("run/checkpoints/step_00000005")


def flip(path, where=-5):
    content = bytearray(path.read_bytes())
    content[where] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    "name", ["model.safetensors", "state.rank0.safetensors", "state.rank0.json", "manifest.json"]
)
@pytest.mark.parametrize("damage", [flip, Path.unlink, lambda path: os.truncate(path, 20)])
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(newest, name, damage, capsys):
    damage(newest / name)
    fit("run", **EVERY)
    assert "step_00000005" in capsys.readouterr().err and record("run")["attempts"][-1]["start_step"] == 3
    fit("unbroken", **EVERY)
    assert_same("run", "unbroken")


@pytest.mark.parametrize("damage", [lambda path: flip(path / "model.safetensors"), shutil.rmtree])
def test_with_no_good_checkpoint_the_run_never_restarts(newest, damage):
    for path in list(newest.parent.glob("step_*")):
        damage(path)
    journal = Path("run/metrics.jsonl").read_bytes()
    for _ in range(2):
        with pytest.raises(RunError, match="Restore"):
            fit("run", **EVERY)
    assert Path("run/metrics.jsonl").read_bytes() == journal


def test_a_kill_between_the_two_renames_of_a_second_save_loses_nothing(newest):
    newest.rename(newest.with_name(f".replaced_{newest.name}"))
    (newest.parent / ".writing_5_dead").mkdir()
    fit("run", **EVERY)
    assert record("run")["attempts"][-1]["start_step"] == 5
    assert not list(newest.parent.glob(".*"))


@pytest.mark.parametrize("file", ["run.json", "checkpoints/step_00000005/manifest.json"])
def test_a_newer_format_is_refused(newest, file):
    path = Path("run", file)
    path.write_text(json.dumps({**json.loads(path.read_text()), "format_version": 2}))
    with pytest.raises(InputError, match="Upgrade"):
        fit("run", **EVERY)


def test_a_wrong_version_in_an_older_manifest_is_damage_that_costs_nothing(newest):
    path = newest.with_name("step_00000003") / "manifest.json"
    path.write_text(path.read_text().replace('"format_version": 1', '"format_version": 3'))
    fit("run", **EVERY)
    assert record("run")["attempts"][-1]["start_step"] == 5
    fit("unbroken", **EVERY)
    assert_same("run", "unbroken")


def test_a_save_that_fails_ends_the_run_and_keeps_the_older_ones():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) is signal.SIG_IGN

    def fill_the_disk(trainer):
        if trainer.state.step == 9:
            wait_for(lambda: saved_steps("run") == [6])
            resource.setrlimit(resource.RLIMIT_FSIZE, (2_000_000, limits[1]))

    try:
        with pytest.raises(RunError, match="step 9 could not be saved"):
            model, hooks = net(width=800), [Calls(after_step=fill_the_disk)]
            fit("run", model, hooks=hooks, duration=1000, checkpoint={"every": 3, "keep_last": 1})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert Run("run").checkpoints.latest().step == 6 and record("run")["status"] == "failed"


def test_a_slow_write_holds_one_step_while_training_goes_on(monkeypatch):
    moved_on, write, snapshots = threading.Event(), tensor_files.write, {}
    monkeypatch.setattr(tensor_files, "write", lambda *given: (moved_on.wait(60), write(*given))[1])

    def after_step(trainer):
        snapshots[trainer.state.step] = {
            key: value.clone() for key, value in trainer.model.state_dict().items()
        }
        if trainer.state.step == 9:
            assert not saved_steps("run")
            moved_on.set()

    fit("run", hooks=[Calls(after_step=after_step)], checkpoint={"every": 6, "keep_best": 0})
    torch.testing.assert_close(
        load_file("run/checkpoints/step_00000006/model.safetensors"), snapshots[6], rtol=0, atol=0
    )


@pytest.mark.parametrize(("mode", "best"), [("min", [3, 7]), ("max", [1, 8])])
def test_the_last_the_best_and_every_nth_are_kept(mode, best):
    scores = [None, 9, math.nan, 1, -math.inf, 5, math.inf, 2, 8, 5, 5, 5, 5]
    trainers, saves = [], []

    def task(model, batch):
        return model.weight.sum() if model.training else torch.tensor(float(scores[trainers[0].state.step]))

    def after_save(trainer, path):
        saves.append(path.name)
        os.utime(path, (1e9 - len(saves), 1e9 - len(saves)))

    keep = {"every": 1, "keep_last": 2, "keep_best": 2, "keep_every": 5}
    hooks = [Calls(before_fit=trainers.append, after_save=after_save)]
    fit(
        "run",
        nn.Linear(1, 1),
        Data(range(4), range(4)),
        task,
        hooks,
        duration=12,
        checkpoint=keep,
        eval={"every": 1, "mode": mode},
    )
    assert saved_steps("run") == sorted([*best, 5, 10, 11, 12]) and len(saves) == 12
    assert os.readlink("run/checkpoints/best") == f"step_{best[0]:08d}"
    assert os.readlink("run/checkpoints/latest") == "step_00000012"


def test_nothing_is_pickled(monkeypatch):
    for owner, name in [
        (pickle, "dumps"),
        (pickle, "loads"),
        (pickle, "load"),
        (torch, "save"),
        (torch, "load"),
    ]:
        monkeypatch.setattr(owner, name, None)
    with paused():
        fit("run", hooks=[pause_at(2)])
    assert fit("run").state.step == 10
    assert {path.suffix for path in Path("run/checkpoints/latest").iterdir()} == {
        ".safetensors",
        ".json",
        ".yaml",
    }


def test_state_that_cannot_be_stored_is_refused_at_the_start():
    class Odd(Hook):
        def state_dict(self):
            return {"lock": [threading.Lock()]}

        def load_state_dict(self, state): ...

    with pytest.raises(InputError, match="Odd/lock/0"):
        fit("run", hooks=[Odd()])
    assert record("run")["step"] == 0


def test_a_writer_that_has_been_replaced_commits_nothing():
    def usurp(trainer):
        with Run("run").editing() as content:
            content.attempts[-1].id = "another"

    with pytest.raises(RunError, match="taken over"):
        fit("run", hooks=[Calls(after_step=usurp)], **EVERY)
    assert saved_steps("run") == [] and record("run")["status"] == "running"


def started_from(path, model=None, data=None, **init):
    shutil.rmtree("second", ignore_errors=True)
    torch.manual_seed(1)
    fit("second", model or mine.Net(), data, lr=0, duration=1, init={"path": path, **init})
    return weights("second")


def test_starting_weights_come_from_any_usual_file():
    fit("first")
    trained = weights("first")
    save_file({f"_orig_mod.{key}": value for key, value in trained.items()}, "a.safetensors")
    torch.save(trained, "bare.pt")
    torch.save(
        {"model": {f"module._orig_mod.{key}": value for key, value in trained.items()}, "step": 1}, "b.pt"
    )
    torch.save({"state_dict": trained}, "c.ckpt")
    for path in ("first", "first/checkpoints/latest", "a.safetensors", "bare.pt", "b.pt", "c.ckpt"):
        torch.testing.assert_close(started_from(path), trained, rtol=0, atol=0)


def test_weights_that_do_not_fit_are_listed(capsys):
    given = {**net().state_dict(), "head.weight": torch.zeros(1, 1), "extra": torch.zeros(1)}
    del given["head.bias"]
    torch.save(given, "a.pt")
    listing = r"missing: head.bias; unexpected: extra; of another shape: head.weight ([1, 1], not [3, 8])"
    with pytest.raises(InputError, match=r"init\.strict=false"):
        started_from("a.pt")
    assert torch.equal(started_from("a.pt", strict=False)["stem.weight"], given["stem.weight"])
    assert listing in capsys.readouterr().err
    torch.save({"other": torch.zeros(1)}, "nothing.pt")
    torch.save(net(), "whole.pt")
    Path("empty.pt").touch()
    for path, words in [
        ("nothing.pt", "Nothing"),
        ("whole.pt", "pickled"),
        ("empty.pt", "damaged"),
        ("no.pt", "exist"),
    ]:
        with pytest.raises(InputError, match=words):
            started_from(path, strict=False)


def test_another_vocabulary_of_the_same_size_is_refused():
    def data(letters):
        return Data(mine.Points(8), info={"tokenizer": Calls(to_json=lambda: json.dumps(letters))})

    fit("first", data=data("ab"))
    with pytest.raises(InputError, match="another vocabulary"):
        started_from("first", data=data("ba"), strict=False)


def test_the_runs_own_checkpoint_wins_over_its_starting_weights():
    torch.save(net().state_dict(), "a.pt")
    fit("unbroken", init={"path": "a.pt"})
    with paused():
        fit("run", hooks=[pause_at(4)], init={"path": "a.pt"})
    os.remove("a.pt")
    fit("run", init={"path": "a.pt"})
    assert_same("run", "unbroken")
