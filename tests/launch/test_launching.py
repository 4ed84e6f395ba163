"""What a launch writes in its runs, and what a refused one puts back."""

from pathlib import Path

import pytest
import torch

from onward.config.composing import Composer
from onward.launch import launching, outcomes, wanted
from onward.launch.launching import LaunchTransaction
from onward.launch.plan import plan
from onward.run import creation, lifecycle
from onward.search.sweep import Sweep


@pytest.mark.parametrize(("events", "status", "lr"), [([], "paused", 0.1), (["start"], "running", 0.5)])
def test_a_change_is_undone_unless_the_run_has_been_started(tmp_path, events, status, lr):
    composer = Composer()
    first = composer.compose(composer.parse(["lr=0.1"]))
    run = creation.create_run(tmp_path / "run", first.config, status="paused")
    transaction = LaunchTransaction()
    transaction.change(run, composer.compose(composer.parse(["lr=0.5"])))
    with run.editing() as record:
        for event in events:
            lifecycle.apply(record, event)
    transaction.undo()
    assert (run.read().status, run.config()["lr"]) == (status, lr)


@pytest.fixture
def eight_cpus(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr(launching.resolvers, "cpu_count", lambda: 8)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 6)  # what a run would take alone


def threads_after(asked):
    launching.apply(plan(asked, asked.existing()), LaunchTransaction())
    outcomes.withdraw(Sweep(Path.cwd() / "sweep").runs())
    return [record.threads for record in Sweep(Path.cwd() / "sweep").records().values()]


def swept(*words):
    return wanted.sweep(Composer(), ["run.dir=sweep", *words])


def test_a_sweeps_runs_are_made_with_their_threads_and_later_ones_get_the_same(eight_cpus):
    assert threads_after(swept("seed=0,1")) == [4, 4]
    sweep = Sweep(Path.cwd() / "sweep")
    assert threads_after(wanted.resume(sweep.run("run_1"), [])) == [4, 4]
    assert threads_after(wanted.resume_sweep(sweep, ["seed=range(8)"])) == [4] * 8
    assert threads_after(wanted.resume_sweep(sweep, ["launcher.ranks=2"])) == [1] * 8


def test_an_older_sweeps_unstarted_run_gets_its_share_when_resumed_alone(eight_cpus):
    threads_after(swept("seed=range(4)"))
    for run in Sweep(Path.cwd() / "sweep").runs():
        with run.editing() as record:
            record.threads = None
    assert threads_after(wanted.resume(Sweep(Path.cwd() / "sweep").run("run_1"), [])) == [None, 2, None, None]


@pytest.mark.parametrize(("chosen", "word"), [("16", "seed=0,1"), ("", "launcher.max_parallel=1")])
def test_a_run_has_the_threads_of_one_typed_alone_if_they_are_chosen_or_it_has_the_machine(
    eight_cpus, monkeypatch, chosen, word
):
    monkeypatch.setenv("OMP_NUM_THREADS", chosen)
    assert threads_after(swept("lr=0.1,0.2", word))[:2] == [6, 6]
