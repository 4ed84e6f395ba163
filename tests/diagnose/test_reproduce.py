import json
import os
import shutil

import pytest

from support import assert_equal, assert_same, curves, record, wait_for, weights
from support.commands import Project

pytestmark = pytest.mark.slow
exhaustive = pytest.mark.exhaustive


def contents(folder):
    return {
        path: (path.lstat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")
    }


def test_a_moved_run_with_changes_of_config_and_code_is_reproduced_without_its_project(
    project, tmp_path_factory
):
    project.train("run", "duration=5")
    (project / "mine.py").write_text((project / "mine.py").read_text().replace("nn.Tanh", "nn.ReLU"))
    project.onward("resume", "run", "duration=12", "lr=2e-2")
    away = Project(tmp_path_factory.mktemp("away"), tmp_path_factory.mktemp("output"))
    shutil.move(project / "run", away / "run")
    os.chdir(away.path)
    shutil.rmtree(project.path)
    before = contents(away / "run")
    said = away.onward("reproduce", "run", "again").out
    assert "same bits" in said and "12." in said
    assert_same(away / "run", away / "again")
    assert contents(away / "run") == before

    # A published number that training does not give.
    lines = [json.loads(line) for line in (away / "run/metrics.jsonl").read_text().splitlines()]
    next(each for each in lines if each["step"] == 10 and "val/loss" in each["metrics"])["metrics"][
        "val/loss"
    ] = 0.1
    (away / "run/metrics.jsonl").write_text("".join(json.dumps(each) + "\n" for each in lines))
    known = json.loads((away / "run/environment.json").read_text())
    known[0]["packages"]["torch"] = "1.0"
    (away / "run/environment.json").write_text(json.dumps(known))
    said = away.onward("reproduce", "run", "again", code=1).out
    assert "step 10, in val/loss (0.1 against" in said and "packages.torch: 1.0 -> " in said


def test_a_folder_that_holds_anything_else_is_refused_and_so_is_another_setting(project):
    project.train("run", "duration=2")
    project.train("other", "duration=2")
    (project / "notes").mkdir()
    (project / "notes/todo.txt").write_text("keep")
    before = contents(project.path)
    for folder in ("run", "other", "notes", "run/inside", "notes/todo.txt"):
        assert "Traceback" not in project.onward("reproduce", "run", folder, code=2).err
    for word in ("lr=1", "launcher.ranks=2", "launcher.dry_run=true"):
        assert "cannot be set" in project.onward("reproduce", "run", "new", word, code=2).err
    assert contents(project.path) == before


@exhaustive
def test_a_cleaned_run_is_reproduced_and_an_interrupted_reproduction_goes_on(project):
    project.train("run", "+hooks.trouble.at.step7=TERM", code=143)
    project.onward("resume", "run")
    project.onward("clean", "run", "--yes")
    (project / ".again_7_TERM").touch()
    config = project / "run/history.json"
    config.write_text(config.read_text().replace("step7: TERM", "step7: wait"))
    started = project.start("reproduce", "run", "again")
    wait_for((project / ".again_7_wait").exists)
    started.process.terminate()
    (project / "go").touch()
    started.wait(143)
    assert "weights at step 5" in project.onward("reproduce", "run", "again").out
    assert record("again")["status"] == "finished"
    assert_equal(weights("run", 5), weights("again", 5))
    assert curves("run") == curves("again")


@exhaustive
def test_weights_that_no_curve_shows_count_and_so_does_other_data(project):
    source = (project / "mine.py").read_text()
    chance = "        self.spare.bias.data += int.from_bytes(os.urandom(4), 'big') / 2**32\n\n    def forward"
    (project / "mine.py").write_text(source.replace("\n    def forward", chance))
    (project / "seed.txt").write_text("0")
    project.train("run", "+data.path=seed.txt")
    said = project.onward("reproduce", "run", "again", code=1).out
    assert "in the saved weights (spare.bias)" in said and "environment is the same" in said
    (project / "seed.txt").write_text("1")
    assert "data differs: content of train.x" in project.onward("reproduce", "run", "third", code=1).out


def test_a_run_that_stored_nothing_cannot_have_the_same_bits(project):
    project.train("run", "+hooks.trouble.at.step1=raise", code=1)
    assert "nothing to compare" in project.onward("reproduce", "run", "again", code=2).err
    assert not (project / "again").exists()


@exhaustive
def test_a_stage_of_a_moved_pipeline_finds_the_stage_before_it(project):
    (project / "two.yaml").write_text("a: train duration=2\nb: train duration=2 init.path=${stage:a}\n")
    project.onward("pipeline", "two.yaml", "run.dir=here")
    shutil.move("here", "there")
    assert "same bits" in project.onward("reproduce", "there/b", "again").out


@exhaustive
def test_a_source_that_is_another_run_by_now_is_named_as_the_cause(project):
    project.train("source", "duration=2")
    project.train("run", "duration=2", "init.path=source")
    shutil.rmtree("source")
    project.train("source", "duration=2", "seed=1")
    said = project.onward("reproduce", "run", "again", code=1).out
    assert "is another run by now" in said and "randomness" not in said


@exhaustive
def test_a_copy_that_fails_after_its_last_update_has_not_reproduced_the_run(project):
    hook = "import onward\nclass Late(onward.Hook):\n    def after_fit(self, trainer):\n"
    (project / "late.py").write_text(f"{hook}        assert trainer.run_dir.name == 'run', 'too late'\n")
    project.train("run", "duration=2", "+hooks.late._target_=late.Late")
    assert "too late" in project.onward("reproduce", "run", "again", code=1).err
