import errno
import hashlib
import json
import os
import shutil
from pathlib import Path

import pytest

from onward.errors import InputError, RunError
from onward.run.checkpoints import DamagedError


def steps(run):
    return [checkpoint.step for checkpoint in run.checkpoints.all()]


def hidden(run):
    return sorted(path.name.split("_")[0] for path in run.checkpoints.path.glob(".*"))


def link(run, name):
    return os.readlink(run.checkpoints.path / name)


def test_a_commit_names_the_folder_and_lists_its_files(run, save):
    folder = save(5, 0.25)
    assert os.listdir(run.checkpoints.path) == ["step_00000005"] == [folder.name]
    manifest = json.loads((folder / "manifest.json").read_text())
    assert (manifest["format_version"], manifest["step"], manifest["score"]) == (1, 5, 0.25)
    digest = hashlib.sha256(b"weights").hexdigest()
    assert manifest["files"]["model.safetensors"] == {"bytes": 7, "sha256": digest}


def test_a_second_save_at_one_step_replaces_the_first(run, save):
    save(5, weights="first")
    assert (save(5, weights="second") / "model.safetensors").read_text() == "second"
    assert os.listdir(run.checkpoints.path) == ["step_00000005"]


@pytest.mark.parametrize("renames", range(5))
def test_a_kill_at_any_rename_of_a_replacement_leaves_one_whole_checkpoint(run, save, monkeypatch, renames):
    save(5, weights="first")
    rename = Path.rename
    done = []

    def rename_until_killed(path, target):
        if len(done) < renames:
            done.append(rename(path, target))
        if len(done) == renames:
            raise KeyboardInterrupt
        return done[-1]

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "rename", rename_until_killed)
        save(5, weights="second")
    run.checkpoints.recover()
    assert os.listdir(run.checkpoints.path) == ["step_00000005"]
    survivor = (run.checkpoints.latest().path / "model.safetensors").read_text()
    assert survivor == ("first" if renames < 3 else "second")  # the manifest has the first rename


@pytest.mark.parametrize(
    ("keep_last", "keep_best", "left"),
    [(1, 0, [1, 6]), (2, 1, [1, 2, 5, 6]), (1, 3, [1, 2, 3, 4, 6]), (None, 0, [1, 2, 3, 4, 5, 6])],
)
def test_pruning_keeps_the_newest_the_best_and_the_marked(run, save, keep_last, keep_best, left):
    for step, score in enumerate([9.0, 1.0, 1.0, 2.0, None, 8.0], 1):
        save(step, score, keep=step == 1)
    run.checkpoints.prune(keep_last, keep_best)
    assert (steps(run), hidden(run)) == (left, [])
    assert link(run, "latest") == "step_00000006"
    assert link(run, "best") == ("step_00000002" if 2 in left else "step_00000006")


def test_only_scores_under_the_newest_rule_are_ranked(run, save):
    save(1, 99.0)
    for step, score in ((2, 0.0), (3, 0.9), (4, -0.5)):
        save(step, score, metric="val/accuracy", mode="max")
    assert [checkpoint.step for checkpoint in run.checkpoints.ranked()] == [3, 2, 4]


def test_a_link_that_a_copy_followed_becomes_a_link_again(run, save):
    shutil.copytree(save(1), run.checkpoints.path / "latest")
    run.checkpoints.relink()
    assert (link(run, "latest"), hidden(run)) == ("step_00000001", [])


@pytest.fixture
def open_on_nfs(monkeypatch):
    """While it holds anything, no folder with weights can be emptied: NFS renames a deleted, open file."""
    held = {"model.safetensors"}
    unlink = os.unlink

    def unlink_as_nfs_does(name, *, dir_fd=None):
        if held and name == ".nfs0001":
            raise OSError(errno.EBUSY, os.strerror(errno.EBUSY), name)
        if name in held:
            return os.rename(name, ".nfs0001", src_dir_fd=dir_fd, dst_dir_fd=dir_fd)
        return unlink(name, dir_fd=dir_fd)

    monkeypatch.setattr(os, "unlink", unlink_as_nfs_does)
    return held


@pytest.mark.parametrize("retry", [lambda store: store.prune(1, 0), lambda store: store.recover()])
def test_what_cannot_be_deleted_costs_one_warning_and_goes_later(
    run, save, open_on_nfs, logged_warnings, retry
):
    for step in (1, 2, 3, 3):
        save(step)
        run.checkpoints.prune(1, 0)
    staged = run.checkpoints.staging(4, "killed")
    staged.mkdir()
    (staged / "model.safetensors").touch()
    run.checkpoints.recover()
    assert (steps(run), link(run, "latest")) == ([3], "step_00000003")
    assert [os.listdir(folder) for folder in run.checkpoints.path.glob(".*")] == [[".nfs0001"]] * 4
    (warning,) = logged_warnings
    assert str(run.checkpoints.path) in warning and "tried again" in warning

    open_on_nfs.clear()
    retry(run.checkpoints)
    assert (steps(run), hidden(run)) == ([3], [])


def test_a_checkpoint_that_cannot_be_moved_stays_whole_until_it_can(run, save, monkeypatch, logged_warnings):
    stuck, *_ = [save(step) for step in (1, 2, 3)]
    rename = Path.rename

    def refuse(path, target):
        if path == stuck:
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        return rename(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", refuse)
        run.checkpoints.prune(1, 0)
    assert run.checkpoints.choose("1").path == stuck and steps(run) == [1, 3]
    assert len(logged_warnings) == 1 and "Permission denied" in logged_warnings[0]
    run.checkpoints.prune(1, 0)
    assert steps(run) == [3]


@pytest.mark.parametrize(("which", "step"), [("latest", 30), ("best", 20), ("10", 10), ("step_00000010", 10)])
def test_a_checkpoint_is_chosen_by_name_or_step(run, save, which, step):
    for each, score in ((10, 2.0), (20, 1.0), (30, None)):
        save(each, score)
    assert run.checkpoints.choose(which).step == step


def test_a_choice_that_is_not_there_says_what_is(run, save):
    with pytest.raises(InputError, match="no checkpoint yet"):
        run.checkpoints.choose("best")
    save(10)
    with pytest.raises(InputError, match="--checkpoint latest"):
        run.checkpoints.choose("best")
    with pytest.raises(InputError, match=r"no checkpoint 11.*a step: 10"):
        run.checkpoints.choose("11")


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: (folder / "model.safetensors").write_text("weighty"),
        lambda folder: (folder / "model.safetensors").unlink(),
        lambda folder: (folder / "manifest.json").write_text(""),
        lambda folder: (path := folder / "manifest.json").write_text(path.read_text().replace("min", "max")),
    ],
)
def test_a_damaged_checkpoint_is_passed_over_but_never_given_out(run, save, logged_warnings, damage):
    older = save(1)
    damage(save(2))
    assert run.checkpoints.latest().step == 1
    assert len(logged_warnings) == 1 and "step_00000002 is damaged" in logged_warnings[0]
    with pytest.raises(DamagedError):
        run.checkpoints.choose("2")
    run.checkpoints.set_aside_after(1)
    assert len(list(run.checkpoints.path.glob("damaged_step_00000002_*"))) == 1
    damage(older)
    with pytest.raises(RunError, match="Every checkpoint"):
        run.checkpoints.latest()
