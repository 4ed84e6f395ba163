import json
import os
from pathlib import Path

import pytest

from onward.config.schema import RunSettings
from onward.errors import InputError
from onward.run import creation, journal
from onward.run.directory import find_runs

CONFIG = {"run": {"name": "toy"}}
NUMBERED = RunSettings(name="toy", root=None, dir=None)


def test_numbering_goes_on_after_the_highest_of_its_kind(tmp_path):
    for name in ("run_9", "run_x", "sweep_40"):
        (tmp_path / "runs/toy" / name).mkdir(parents=True)
    assert creation.claim(NUMBERED) == tmp_path / "runs/toy/run_10"
    assert creation.claim(NUMBERED, "sweep") == tmp_path / "runs/toy/sweep_41"


def test_a_name_that_another_launch_has_just_taken_is_passed_over(tmp_path, monkeypatch):
    (tmp_path / "runs/toy/run_0").mkdir(parents=True)
    monkeypatch.setattr(os, "listdir", lambda path: [])
    assert creation.claim(NUMBERED).name == "run_1"


def test_a_run_is_created_once_and_queued_for_this_process(run):
    record = run.read()
    assert (record.status, record.ticket.pid, record.launch_dir) == ("queued", os.getpid(), os.getcwd())
    assert creation.create_run(run.path, CONFIG) is None
    assert (run.read(), run.config()["lr"]) == (record, 0.1)


def test_the_record_has_the_keys_of_format_1(run):
    (earlier,) = (Path(__file__).parents[1] / "cli/format_1").rglob("run.json")
    assert json.loads((run.path / "run.json").read_text()).keys() >= json.loads(earlier.read_text()).keys()


def test_a_folder_that_holds_something_else_is_refused_and_left_alone(run, tmp_path):
    with pytest.raises(InputError, match="is a single run"):
        creation.open_sweep(run.path, "toy")
    with pytest.raises(InputError, match=r"holds other files \(run\)"):
        creation.create_run(tmp_path, CONFIG)
    assert os.listdir(tmp_path) == ["run"]
    sweep = creation.claim(NUMBERED, "sweep")
    assert creation.open_sweep(sweep, "toy") == creation.open_sweep(sweep, "renamed")
    with pytest.raises(InputError, match="is a sweep"):
        creation.create_run(sweep, CONFIG)


def test_discarding_removes_only_the_folders_that_the_launch_made(tmp_path):
    (tmp_path / "mine").mkdir()
    run = creation.create_run(tmp_path / "mine/new/run", CONFIG)
    run.logs.mkdir()
    (run.path / "link").symlink_to(tmp_path)
    creation.discard(run.path)
    assert list(tmp_path.rglob("*")) == [tmp_path / "mine"]


def test_a_fork_is_paused_with_the_history_up_to_its_checkpoint(run, save, tmp_path):
    writer = journal.Journal(run.journal)
    for step, score in ((1, 0.5), (2, None), (3, 0.9), (4, 0.1)):
        writer.append({"step": step, "time": 0, "metrics": {}})
        save(step, score, size=writer.size)
    writer.close()
    fork = creation.fork(run, run.checkpoints.choose("3"), tmp_path / "fork")
    record = fork.read()
    assert (record.status, record.step, record.checkpoint_step) == ("paused", 3, 3)
    assert record.forked_from == {"id": run.read().id, "step": 3} and record.id != run.read().id
    assert [checkpoint.step for checkpoint in fork.checkpoints.all()] == [1, 3]
    assert [entry["step"] for entry, _ in journal.read(fork.journal)] == [1, 2, 3]
    with pytest.raises(InputError, match="inside the run"):
        creation.fork(run, run.checkpoints.choose("3"), run.path / "fork")


def test_runs_are_found_in_the_order_of_their_numbers(tmp_path):
    for name in ("run_10", "run_9", ".hidden"):
        creation.create_run(tmp_path / name, CONFIG)
    assert [run.path.name for run in find_runs(tmp_path)] == ["run_9", "run_10"]
