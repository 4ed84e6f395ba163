"""A run that is trained again ends with the bits of the run itself, whatever it went through."""

import os
import shutil

import pytest

from onward.diagnose import retraining
from onward.errors import InputError
from onward.run import history
from onward.run.directory import Run
from support import assert_same, record
from support.training import fit

MISHAPS = ["data=learnable", "batch_size=16"]


def at(step, action):
    return f"+hooks.trouble.at.step{step}={action}"


def ways(run):
    return [(each.start[0], each.config["lr"], each.ranks) for each in history.read(Run(run))]


def again(run, folder="again", **options):
    return retraining.retrain(Run(run), Run(folder).path, **options).path


def test_the_history_has_each_change_from_where_it_held_and_a_fork_inherits_it(project):
    project.train("run", at(3, "TERM"), at(7, "KILL"), "checkpoint.keep_last=null", code=143)
    project.onward("resume", "run", "lr=0.02", code=-9)
    project.onward("resume", "run", "lr=0.03")
    assert ways("run") == [(0, 0.01, 1), (3, 0.02, 1), (4, 0.03, 1)]
    project.onward("resume", "run", "--fork", "fork", "--checkpoint", "4", "lr=0.04", "hooks.trouble.at=null")
    assert ways("fork") == [(0, 0.01, 1), (3, 0.02, 1), (4, 0.04, 1)]


def test_what_cannot_be_trained_again_is_refused_before_a_folder_is_made(project):
    fit("script", duration=1)
    project.train("timed", "duration=2", "scheduler.warmup=1s")
    project.train("run", "duration=2")
    project.train("other", "duration=1")
    with pytest.raises(InputError, match="another run"):
        again("run", "other")
    with pytest.raises(InputError, match="inside the run"):
        again("run", "run/again")
    shutil.rmtree("run/code")
    for run, reason in {
        "script": "a script",
        "timed": "scheduler.warmup=1s is a time",
        "run": "code",
    }.items():
        with pytest.raises(InputError, match=reason):
            again(run)
    assert not os.path.exists("again")


@pytest.mark.slow
def test_a_moved_run_is_trained_again_through_its_changes_of_config_and_code(project, tmp_path_factory):
    (project / "seed.txt").write_text("3")
    project.train("run", "+data.path=seed.txt", "duration=5", "hooks=[ema]")
    source = (project / "mine.py").read_text()
    (project / "mine.py").write_text(source.replace("errors.square().sum()", "errors.abs().sum()"))
    project.onward("resume", "run", "duration=9", "batch_size=4", "optimizer=sgd")
    elsewhere = tmp_path_factory.mktemp("elsewhere")
    shutil.move("run", elsewhere / "run")
    os.chdir(elsewhere)
    shutil.rmtree(project.path)
    assert_same(again("run"), "run")
    assert record("again")["status"] == "finished" and sorted(os.listdir()) == ["again", "run"]
