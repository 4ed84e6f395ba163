"""A run whose record is empty, cut short or gone."""

import shutil
from pathlib import Path

import pytest

from onward.errors import InputError
from onward.run.directory import Run, find_runs
from support import assert_same, record
from support.training import Calls, fit, pause_at, paused

DAMAGE = {
    "gone": Path.unlink,
    "empty": lambda path: path.write_bytes(b""),
    "zeros": lambda path: path.write_bytes(bytes(600)),
    "cut": lambda path: path.write_bytes(path.read_bytes()[:200]),
}
SETTINGS = {"eval": {"every": 2}, "checkpoint": {"every": 2}}


@pytest.mark.parametrize("spare", [True, False], ids=["spare", "no_spare"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_the_run_resumes_to_the_same_bits_after_one_warning(damage, spare, logged_warnings):
    with paused():
        fit("run", hooks=[pause_at(5)], **SETTINGS)
    before = record("run")
    DAMAGE[damage](Path("run/run.json"))
    if not spare:
        Path("run/.spare.json").unlink()
    assert [run.path.name for run in find_runs(".")] == ["run"]
    Run.open("run")
    known = before.keys() if spare else ("name", "status", "step", "checkpoint_step", "best", "launch_dir")
    assert {key: record("run")[key] for key in known} == {key: before[key] for key in known}
    assert Path("run/damaged_run.json").exists() == (damage == "cut")
    fit("run", hooks=[pause_at(5)], **SETTINGS)
    assert sum("run.json" in warning for warning in logged_warnings) == 1
    fit("unbroken", hooks=[pause_at()], **SETTINGS)
    assert_same("run", "unbroken")


def test_a_run_that_loses_its_record_while_it_trains_goes_on():
    fit(
        "run",
        hooks=[Calls(after_step=lambda trainer: trainer.state.step == 3 and Path("run/run.json").unlink())],
    )
    assert [attempt["status"] for attempt in record("run")["attempts"]] == ["finished"]


def test_another_tools_folder_is_no_run():
    Path("theirs/checkpoints/step_5").mkdir(parents=True)
    for name in ("config.yaml", "metrics.jsonl"):
        Path("theirs", name).touch()
    assert not find_runs(".")
    with pytest.raises(InputError, match="is not a run"):
        Run.open("theirs")


@pytest.mark.slow
def test_commands_open_a_run_that_has_only_its_config_and_checkpoints(project):
    project.train("whole")
    for words in (["export", "weights.safetensors"], ["eval"], ["resume"]):
        shutil.copytree(
            project / "whole",
            project / words[0],
            symlinks=True,
            ignore=lambda *_: ["run.json", ".spare.json"],
        )
        assert "rebuilt from the config and checkpoints" in project.onward(words[0], *words).err
    assert record(project / "resume")["status"] == "finished"
    assert "run.json was lost" in record(project / "resume")["warnings"][0]
    assert_same(project / "resume", project / "whole")
