"""A run that is trained again ends with the bits of the run itself, whatever it went through."""

import json
import os
import shutil

import pytest

from onward.diagnose import retraining
from onward.errors import InputError
from onward.run import history
from onward.run.directory import Run
from support import assert_equal, assert_same, curves, record, saved_steps, weights
from support.training import fit

MISHAPS = ["data=learnable", "batch_size=16"]


def at(step, action):
    return f"+hooks.trouble.at.step{step}={action}"


def ways(run):
    return [(each.start[0], each.config["lr"], each.ranks) for each in history.read(Run(run))]


def again(run, folder="again", **options):
    return retraining.retrain(Run(run), Run(folder).path, **options).path


@pytest.mark.slow
def test_the_history_has_each_change_from_where_it_held_and_a_fork_inherits_it(project):
    project.train("run", at(3, "TERM"), at(7, "KILL"), "checkpoint.keep_last=null", code=143)
    project.onward("resume", "run", "lr=0.02", code=-9)
    saved = Run("run").checkpoints.all()[-1].step  # 4, or 5 if that save has won its race with the kill
    project.onward("resume", "run", "lr=0.03")
    assert ways("run") == [(0, 0.01, 1), (3, 0.02, 1), (saved, 0.03, 1)]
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


@pytest.mark.slow
@pytest.mark.exhaustive
def test_rank_counts_threads_and_a_pause_before_an_evaluation_are_repeated(project):
    words = ["scheduler=plateau", "scheduler.patience=0", at(5, "TERM")]
    project.train("run", "launcher.ranks=2", *words, code=143)
    project.onward("resume", "run", "launcher.ranks=1", "+data.val=3", env={"OMP_NUM_THREADS": "2"})
    (project / ".again_5_TERM").touch()
    assert_same(again("run"), "run")
    assert [(each.ranks, each.threads) for each in history.read(Run("again"))] == [(2, 1), (1, 2)]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_copy_that_has_paused_goes_on_and_one_that_is_resumed_ends(project):
    project.train("run", "duration=4")
    project.onward("resume", "run", "duration=10")
    assert record(again("run", last=7))["step"] == 7
    shutil.copytree("again", "resumed", symlinks=True)
    assert_same(again("run"), "run")
    project.onward("resume", "resumed")
    assert_same("resumed", "run")


@pytest.mark.slow
@pytest.mark.exhaustive
def test_rollbacks_are_repeated_also_past_their_limit_and_from_a_checkpoint(project):
    (project / "conf/data/learnable.yaml").write_text("_target_: mishaps.data\n")
    ruin = ["+hooks.ruin._target_=mishaps.Ruin", "+hooks.ruin.steps=[60,100]"]
    spikes = ["spikes.action=rollback", "spikes.window=32", "spikes.rollbacks=1", "spikes.lr_factor=0.5"]
    saving = ["checkpoint.every=1000", "checkpoint.keep_every=55", "eval.every=null"]
    project.train("run", *MISHAPS, *ruin, *spikes, *saving, "duration=120", code=1)
    project.onward("resume", "run", "spikes.rollbacks=3", "lr=1e-3")
    assert record("run")["events"]["rollback"] == record("run")["events"]["limit"] == 1
    assert_same(again("run"), "run")
    assert 55 in saved_steps("run") and 32 not in saved_steps("run")  # which step 55 would go back to
    assert_same(again("run", "later", first=58), "run")
    assert_same(again("run", "latest", first=115), "run")
    assert record("latest")["attempts"][0]["start_step"] in (110, 112)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_fork_from_init_path_with_halved_micro_batches_needs_neither_parent_as_it_was(project):
    project.train("base", "duration=4")
    cramped = ["micro_batch_size=auto", "+hooks.cramped={_target_: mishaps.Cramped, room: 3, since: 2}"]
    project.train("run", "init.path=base", *cramped)
    project.onward("resume", "run", "--fork", "fork", "--checkpoint", "8", "seed=1", "duration=20")
    project.onward("resume", "base", "duration=30")
    shutil.rmtree("run")
    assert_same(again("fork"), "fork")


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_run_without_its_history_is_known_since_its_last_change(project):
    project.train("run", "duration=4")
    project.onward("resume", "run", "duration=10")
    os.remove("run/history.json")
    for frozen in (project / "run/code").glob("**/onward/run/history.py"):
        frozen.unlink()
    with pytest.raises(InputError, match="before step 4"):
        again("run")
    assert_equal(weights(again("run", first=5)), weights("run"))
    assert curves("again") == curves("run")
    assert json.loads((project / "again/run.json").read_text())["repeats"] == record("run")["id"]
