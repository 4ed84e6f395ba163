"""`onward clean`. The right answers are what the run gave before, and the bytes on the disk."""

import copy
import errno
import itertools
import json
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch
from rich.filesize import decimal
from safetensors.torch import load_file

import onward
from onward.checkpoint import result, stripping
from onward.cli import main
from onward.errors import InputError
from onward.run import status
from onward.run.directory import Run
from onward.run.pipeline import Pipeline, Stage
from support import ROOT, assert_equal, curves, record, saved_steps

STORED = ROOT / "tests/cli"


@pytest.fixture
def stored(project):
    """A release's runs with a frozen base and an average. `finished` has its best at step 6, and its last at 12."""
    shutil.copytree(STORED / "format_2", project.path, symlinks=True, dirs_exist_ok=True)
    for name in ("finished", "paused"):
        with Run(name).editing() as edited:
            edited.launch_dir = str(project.path)
    return project


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def used(folder):
    found = [os.lstat(Path(parent, name)) for parent, _, names in os.walk(folder) for name in names]
    return sum({each.st_ino: each.st_size for each in found if each.st_size > 20}.values())


def scores(project, run):
    return json.loads(project.onward("eval", run, "--json").out)


def clean_here(*words):
    with pytest.raises(SystemExit) as ended:
        main(["clean", *words])
    return ended.value.code


def test_a_cleaned_run_gives_what_it_gave_in_the_room_of_its_weights_and_says_why_it_cannot_go_on(project):
    project.train("run", "model.width=256", "checkpoint.keep_every=4")
    before = scores(project, "run"), onward.Run("run").weights(), curves("run")
    project.onward("predict", "run", "before.jsonl")
    whole = contents("run")
    size = used("run")
    listed = project.onward("clean", "run").out
    assert contents("run") == whole
    assert "step_00000004 (keep_every)" in listed and "optimizer state" in listed

    said = project.onward("clean", "run", "--yes").out
    assert float(said.split()[-2]) == pytest.approx((size - used("run")) / 1e6, abs=0.06)
    assert f"{said.split()[-2]} MB can be freed" in listed
    assert used("run/checkpoints") < 1.05 * sum(each.nbytes for each in before[1].values())
    assert_equal((scores(project, "run"), onward.Run("run").weights(), curves("run")), before)
    project.onward("predict", "run", "after.jsonl")
    assert Path("after.jsonl").read_bytes() == Path("before.jsonl").read_bytes()
    assert "nothing to free" in project.onward("clean", "run").out

    cleaned = contents("run")
    for words in (["duration=20"], ["--fork", "fork"]):
        assert "cannot be extended or forked" in project.onward("resume", "run", *words, code=2).err
    assert "cannot be extended" in project.onward("resume", "run").out
    assert contents("run") == cleaned and not Path("fork").exists()
    project.train("next", "model.width=256", "init.path=run", "lr=0", "duration=1")
    assert_equal(onward.Run("next").weights(), before[1])


def test_a_stored_run_keeps_its_average_its_trained_weights_and_its_base(stored):
    trained = ["--no-ema"]
    stored.onward("export", "finished", "before.safetensors", *trained)
    before = scores(stored, "finished")
    Path("format_2.py").unlink()
    assert "paused is left alone: it is paused" in stored.onward("clean", ".", "--yes").out
    assert saved_steps("finished") == [6]
    assert scores(stored, "finished") == before
    for flags, expected in [([], "ema.safetensors"), (trained, "before.safetensors")]:
        stored.onward("export", "finished", "after.safetensors", *flags)
        assert_equal(load_file("after.safetensors"), load_file(expected))
    assert not os.path.lexists("finished/checkpoints/latest")
    for which in ("latest", 12):
        with pytest.raises(InputError, match="`onward clean` has left only step 6"):
            onward.Run("finished").weights(which)


def test_the_shards_of_a_release_1_run_are_cleaned(project):
    shutil.copytree(STORED / "release_1", project.path, symlinks=True, dirs_exist_ok=True)
    with Run("fsdp").editing() as edited:
        edited.status = "finished"
    before = onward.Run("fsdp").weights(), scores(project, "fsdp")
    project.onward("clean", "fsdp", "--yes")
    (folder,) = Path("fsdp/checkpoints").glob("step_*")
    keys = [key for rank in (0, 1) for key in load_file(folder / f"cleaned.rank{rank}.safetensors")]
    assert keys and not any("optimizers" in key for key in keys)
    assert_equal((onward.Run("fsdp").weights(), scores(project, "fsdp")), before)


def _killed_at(number, run):
    """Clean in a child that dies before its write of that number. False if it had no more."""
    if pid := os.fork():
        return os.waitpid(pid, 0)[1] == signal.SIGKILL
    writes = itertools.count()

    def audit(event, arguments):
        opens = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        changes = opens or event in ("os.rename", "os.remove", "os.rmdir", "os.chmod", "os.truncate")
        if changes and next(writes) == number:
            os.kill(os.getpid(), signal.SIGKILL)

    try:
        sys.addaudithook(audit)
        clean_here(run, "--yes")
    finally:
        os._exit(0)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_kill_at_any_write_leaves_the_result_and_the_next_clean_completes(stored):
    expected = onward.Run("finished").weights()
    shutil.move("finished", ".original")
    ends = []
    for number in itertools.count():
        shutil.rmtree("finished", ignore_errors=True)
        shutil.copytree(".original", "finished", symlinks=True)
        killed = _killed_at(number, "finished")
        assert_equal(onward.Run("finished").weights(), expected)
        if saved_steps("finished") != [6, 12]:
            with pytest.raises(InputError, match="cannot be extended"):
                status.enqueue(Run("finished"))
        assert clean_here("finished", "--yes") == 0
        ends.append(contents("finished/checkpoints"))
        if not killed:
            break
    assert number > 20
    assert all(each == ends[-1] for each in ends)


def test_a_disk_that_stays_full_costs_no_result(stored, monkeypatch):
    def fail(*_):
        raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))

    monkeypatch.setattr(stripping.Stripping, "_copy", fail)
    assert clean_here("finished", "--yes") == 1
    assert saved_steps("finished") == [6]
    result.find("finished")


def test_a_run_whose_result_is_damaged_keeps_its_other_checkpoints(stored):
    Path("finished/checkpoints/step_00000006/model.safetensors").write_bytes(b"0")
    before = contents("finished")
    assert "model.safetensors does not match" in stored.onward("clean", "finished", "--yes", code=1).err
    assert contents("finished") == before


@pytest.mark.parametrize("why", ["queued", "running", "failed", "locked", "recent", "linked"])
def test_a_run_is_left_alone(stored, why):
    with Run("finished").editing() as edited:
        edited.status = why if why in ("queued", "running", "failed") else "finished"
    if why == "linked":
        Path("finished/checkpoints").rename("elsewhere")
        Path("finished/checkpoints").symlink_to("../elsewhere")
    with Run("finished" if why == "locked" else "paused").writer_lock:
        before = contents(".")
        age = "36500d" if why == "recent" else "0s"
        assert "left alone" in stored.onward("clean", "finished", "--yes", "--older-than", age).out
        assert contents(".") == before


@pytest.mark.parametrize("path", ["finished", "finished/checkpoints/latest/model.safetensors"])
def test_a_run_that_an_unfinished_one_starts_from_is_left_alone(stored, path):
    paused = Run("paused")
    paused.change_config({**paused.config(), "init": {"path": path}})
    assert "paused has not finished, and needs it" in stored.onward("clean", "finished", "--yes").out
    assert saved_steps("finished") == [6, 12]


@pytest.mark.parametrize("place", ["study/pre", "finished"])
def test_a_run_is_left_alone_until_the_stage_that_reads_it_has_finished(stored, place):
    Path("study/score").mkdir(parents=True)
    Path("finished").rename(place)
    with Pipeline("study").editing() as study:
        study.stages["pre"] = Stage("pre", "train", [])
        words = ["finished", "--checkpoint", "12"]
        study.stages["score"] = Stage("score", "eval", [], ["pre"], arguments=words, workdir=os.getcwd())
    assert "the stage score of study has not finished" in stored.onward("clean", place, "--yes").out
    assert saved_steps(place) == [6, 12]
    Path("study/score/exit_code").write_text("0")
    stored.onward("clean", place, "--yes")
    assert saved_steps(place) == [6]


@pytest.mark.parametrize("age", ["30", "1w", ""])
def test_an_age_that_is_no_time_is_refused_with_one_that_is(project, age):
    assert "such as 30d or 12h" in project.onward("clean", "runs", f"--older-than={age}", code=2).err


def test_a_users_files_stay(stored):
    folders = ["", "checkpoints", "checkpoints/step_00000006", "checkpoints/step_00000012", "compile_cache"]
    own = [Path("finished", folder, "mine.zip") for folder in folders]
    archive = Path("finished/compile_cache/0123456789abcdef_0.zip")
    archive.parent.mkdir()
    for path in (*own, archive):
        path.write_text("mine")
    stored.onward("clean", "finished", "--yes")
    assert all(path.exists() for path in own) and not archive.exists()
    assert result.find("finished").checkpoint.step == 6


def test_a_pruned_runs_result_is_the_checkpoint_that_scored_best_at_its_rung(stored):
    with Run("finished").editing() as edited:
        edited.status = "pruned"
        edited.best["step"] = 12
    assert [result.find("finished", which).checkpoint.step for which in (None, "best")] == [12, 12]
    assert "optimizer state in checkpoints/step_00000012" in stored.onward("clean", "finished", "--yes").out
    assert saved_steps("finished") == [12]


def test_a_file_with_another_hard_link_frees_nothing_and_stays_whole_there(stored):
    folder = Path("finished/checkpoints")
    (base,) = folder.glob("step_00000006/frozen.*")
    (folder / "step_00000012" / base.name).unlink()
    os.link(base, folder / "step_00000012" / base.name)
    size = decimal(used(folder / "step_00000012") - base.stat().st_size)
    assert f"{size}  checkpoints/step_00000012" in stored.onward("clean", "finished").out
    shutil.copytree(folder, "shared", symlinks=True, copy_function=os.link)
    before = contents("shared")
    assert "Freed 0 bytes" in stored.onward("clean", "finished", "--yes").out
    assert contents("shared") == before


@pytest.mark.slow
def test_the_checkpoint_that_knows_where_the_data_has_moved_stays(project):
    Path("old.txt").write_text("3")
    project.train("run", "data.path=old.txt", "duration=5", "lr=0")
    Path("old.txt").rename("new.txt")
    project.onward("resume", "run", "data.path=new.txt", "duration=10")
    before = scores(project, "run")
    project.onward("clean", "run", "--yes")
    assert before["step"] == 5 and scores(project, "run") == before


@pytest.mark.slow
def test_a_script_that_is_run_again_has_its_last_weights_and_its_best_score(project):
    def fitted(**settings):
        torch.manual_seed(0)
        rows = torch.ones(4, 1)
        settings = {"duration": 6, "lr": 5.0, "eval": {"every": 1}, "mlflow": {"live": False}, **settings}
        model = torch.nn.Linear(1, 1)
        trainer = onward.Trainer(model, onward.Data(rows, rows), _squares, run={"dir": "run"}, **settings)
        trainer.fit()
        return copy.deepcopy(model.state_dict()), trainer.evaluate("val")

    before = fitted()
    assert record("run")["best"]["step"] < 6
    assert "optimizer state" in project.onward("clean", "run", "--yes").out
    assert_equal(fitted(), before)
    with pytest.raises(InputError, match="cannot be extended"):
        fitted(duration=8)


def _squares(model, batch):
    return onward.Loss(model(batch).square().sum(), len(batch))


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_cleaned_search_keeps_its_winner_and_takes_new_runs_but_no_longer_duration(project):
    project.train("search", "-m", "lr=1e-2,1e-3", "search.rungs=[5]")
    (pruned,) = (run for run in ("search/run_0", "search/run_1") if record(run)["status"] == "pruned")
    before = {name: scores(project, name) for name in ("search", pruned)}
    project.onward("clean", "search", "--yes")
    assert {name: scores(project, name) for name in before} == before
    for words in (["search", "duration=20"], [pruned]):
        assert "cannot be extended" in project.onward("resume", *words, code=2).err
    project.onward("resume", "search", "lr=1e-2,3e-2")
    assert record("search/run_2")["status"] in ("finished", "pruned")


@pytest.mark.slow
def test_a_sync_leaves_the_stores_checkpoints_and_gives_a_new_store_the_model(project):
    from mlflow import MlflowClient, pyfunc

    project.train("run", "hooks=[ema]", "mlflow.checkpoints=full", "lr=0")
    project.onward("sync", "run")
    before = {path: text for path, text in contents("mlruns").items() if "checkpoints" in path.parts}
    project.onward("clean", "run", "--yes")
    project.onward("sync", "run")
    assert before and before.items() <= contents("mlruns").items()

    Path("new").mkdir()
    uri = f"sqlite:///{project / 'new/mlflow.db'}"
    project.onward("sync", "run", "--uri", uri)
    client = MlflowClient(uri)
    experiments = [each.experiment_id for each in client.search_experiments()]
    (mirrored,) = client.search_runs(experiments)
    assert "onward.last_checkpoint" not in mirrored.data.tags
    folder = client.download_artifacts(mirrored.info.run_id, mirrored.data.tags["onward.best_checkpoint"])
    assert scores(project, folder) == scores(project, "run")
    (model,) = client.search_logged_models(experiments)
    pyfunc.load_model(model.artifact_location)


@pytest.mark.parametrize("damaged", ["paused/config.yaml", "study/pipeline.json"])
def test_nothing_is_cleaned_beside_what_cannot_say_which_runs_it_needs(stored, damaged):
    Path("study").mkdir()
    with Pipeline("study").editing() as study:
        study.name = "study"
    Path(damaged).write_text("{")
    before = contents("finished")
    error = stored.onward("clean", "finished", "--yes", code=2).err
    assert f"{Path(damaged).parent} needs is not known" in error and "Nothing is cleaned" in error
    assert contents("finished") == before
