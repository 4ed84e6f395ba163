"""The user's own calls of MLflow's functions."""

import shutil
import sys
from contextlib import closing
from pathlib import Path
from types import ModuleType

import pytest

import support
from onward import InputError
from onward.tracking.mlflow import calls
from support import curves
from support.commands import Project
from support.training import Calls, fit, pause_at, paused

HOOK = """
from onward import Hook

class Own(Hook):
    def __init__(self):
        import mlflow
        mlflow.log_param("early", 1)

    def after_step(self, trainer):
        from mlflow import log_metric
        log_metric("mine", trainer.state.step * 2)
"""


@pytest.fixture
def mlflow(tmp_path):
    import mlflow

    mlflow.set_tracking_uri(f"sqlite:///{tmp_path}/stray.db")
    yield mlflow
    mlflow.set_tracking_uri(None)


def test_calls_reach_the_runs_own_records_through_a_pause(mlflow, capsys):
    Path("notes.txt").write_text("kept")

    def after_step(trainer):
        mlflow.log_metric("one", trainer.state.step, step=0)
        mlflow.log_metrics({"two": 2.0})
        mlflow.log_params({"width": 8})
        mlflow.log_dict({"a": 1}, "about.json")
        mlflow.log_artifact("notes.txt", "more")

    hook = Calls(after_step=after_step)
    with paused():
        fit("run", hooks=[hook, pause_at(2)], duration=3)
    assert capsys.readouterr().err.count("mlflow.log_metric goes to this run through trainer.log") == 1
    fit("run", hooks=[hook], duration=3)
    assert (curves("run")["one"], curves("run")["two"]) == ({1: 1, 2: 2, 3: 3}, {1: 2, 2: 2, 3: 2})
    assert Path("run/media/params/width/step_00000003.txt").read_text() == "8"
    assert '"a": 1' in Path("run/media/about/step_00000003.txt").read_text()
    assert Path("run/media/more/notes.txt").read_text() == "kept"
    with pytest.raises(InputError, match=r"second run\. Use trainer\.log"):
        fit("other", hooks=[Calls(after_step=lambda trainer: mlflow.get_artifact_uri())])
    assert not Path("stray.db").exists()


@pytest.mark.slow
def test_a_scripts_own_mlflow_run_gets_its_calls(mlflow):
    with mlflow.start_run() as own:
        fit("run", hooks=[Calls(after_step=lambda trainer: mlflow.log_metric("mine", 1))], duration=1)
    assert mlflow.get_run(own.info.run_id).data.metrics == {"mine": 1}
    assert "mine" not in curves("run")


@pytest.mark.slow
def test_mlflow_may_be_imported_late(project, tmp_path_factory):
    shutil.copytree(support.PROJECT, project, dirs_exist_ok=True)
    (project / "own.py").write_text(HOOK)
    with closing(Project(project, tmp_path_factory.mktemp("output"))) as home:
        result = home.train("run", "hooks.own._target_=own.Own", "duration=2")
    assert "log_param is left out" in result.err
    assert curves("run")["mine"] == {1: 2, 2: 4} and not (project / "mlflow.db").exists()


def test_an_object_that_pretends_to_be_a_module_is_passed_over(monkeypatch):
    class Pretender:
        __slots__ = ()
        __class__ = ModuleType

    monkeypatch.setitem(sys.modules, "pretender", Pretender())
    fluent = ModuleType("fluent")
    fluent.log_metric = original = lambda key, value: None
    monkeypatch.setitem(sys.modules, "fluent", fluent)
    calls._wrap(fluent)
    assert fluent.log_metric.__wrapped__ is original
