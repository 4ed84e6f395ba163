"""`onward sync` and `onward ui`."""

import re
import shutil
import signal
import socket
import subprocess
import sys
from argparse import Namespace
from contextlib import closing

import psutil
import pytest

import support
from onward.cli.tracking import sync as sync_command
from onward.errors import InputError
from onward.run.directory import Run
from onward.tracking.mlflow import ui as server
from support import toy_tracker
from support.commands import Project
from support.training import fit


def test_sync_reports_a_bad_run_and_a_dead_server_and_syncs_the_rest(trainee, store, said):
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        settings = {"mlflow": {"uri": f"http://127.0.0.1:{dead.getsockname()[1]}"}}
        (trainee("run_0").run.path / "run.json").write_text("{")
        trainee("run_1", settings)
        trainee("run_2", settings)
        good = trainee("run_3").start().train(1, 2).end("lost")
        assert sync_command(Namespace(path=None, to=None, follow=False, uri=None)) == 1
    damaged, unreachable, summary = said
    assert "runs/run_0 is not synced" in damaged and "damaged" in damaged
    assert "cannot be reached" in unreachable
    assert summary == f"1 run is up to date in {store.uri}."
    assert store.of(good.run).info.status == "KILLED"
    assert sync_command(Namespace(path="runs/run_1", to=None, follow=False, uri="sqlite:///mlflow.db")) == 0
    assert len(store.runs()) == 2


def test_a_folder_without_runs_a_bad_uri_and_a_taken_port_are_refused(project):
    with pytest.raises(InputError, match="no runs in nowhere"):
        sync_command(Namespace(path="nowhere", to=None, follow=False, uri=None))
    with pytest.raises(InputError, match="names a folder"):
        sync_command(Namespace(path=None, to=None, follow=False, uri="mlruns"))
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(InputError, match="leave out --port"):
        server.free_port(taken.getsockname()[1])


def test_sync_fills_a_tracker_that_the_run_never_named(trainee, toy, project, said):
    job = trainee().start().train(1, 2).end()
    assert sync_command(Namespace(path=None, to="toy.Folder", follow=False, uri=None)) == 0
    assert said == ["1 run is up to date in toy.Folder."]
    assert toy_tracker.curve(project / "toy", job.run) == [(1, 1.0), (2, 2.0)]
    assert not (project / "mlflow.db").exists()
    assert sync_command(Namespace(path=None, to="toy.Foldr", follow=False, uri=None)) == 1
    assert "Did you mean Folder?" in said[-1]
    with pytest.raises(InputError, match="toy is not a tracker"):
        sync_command(Namespace(path=None, to="toy", follow=False, uri=None))
    with pytest.raises(InputError, match="Leave one out"):
        sync_command(Namespace(path=None, to="toy.Folder", follow=False, uri="sqlite:///other.db"))


@pytest.mark.parametrize(
    ("mirrors", "cure"),
    [
        (["toy"], "Write module.Name"),
        ([{"folder": "toy"}], "Write module.Name"),
        (["__main__.Mine"], "Move it to a module"),
        (["toy.Folder", {"_target_": "toy.Folder"}], "Remove one"),
    ],
)
def test_mirrors_that_could_never_be_filled_are_refused(project, mirrors, cure):
    with pytest.raises(InputError, match=cure):
        fit("run", mirrors=mirrors)
    assert not (project / "run").exists()


@pytest.mark.slow
def test_a_tracker_that_a_resume_adds_gets_the_whole_run_and_changes_no_bit(tmp_path_factory, toy, project):
    shutil.copytree(support.PROJECT, project, dirs_exist_ok=True)
    with closing(Project(project, tmp_path_factory.mktemp("output"))) as home:
        home.train("unbroken")
        home.train("run", "hooks.trouble.at.step6=TERM", code=128 + signal.SIGTERM)
        assert not home.onward("resume", "run", "mirrors=[toy.Folder]").err
    support.assert_same("run", "unbroken")
    assert Run("run").read().rewrites == []
    assert dict(toy_tracker.curve(project / "toy", Run("run"))) == support.curves("run")["train/loss"]


@pytest.mark.slow
def test_ui_serves_on_loopback_keeps_syncing_and_leaves_nothing_running(
    trainee, store, reader, project, eventually
):
    (project / "mlflow.py").write_text("raise SystemExit('the wrong mlflow')")
    first = trainee("run_0").start().train(1, 2).end()
    command = [sys.executable, "-m", "onward", "ui", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as ui:
        try:
            link = next(found for line in ui.stdout if (found := re.search(r"(http://[\d.:]+)(\S*)", line)))
            served = reader(link[1])
            assert link[2].startswith(f"/#/experiments/{served.of(first.run).info.experiment_id}/runs")
            assert served.curve(first.run) == [(1, 1.0), (2, 2.0)]
            doomed = trainee("run_00")  # as a launch is until its data has been read
            second = trainee("run_1").start().train(1, 1).end()
            eventually(lambda: served.copies(second.run) and served.curve(second.run) == [(1, 1.0)])
            assert not served.copies(doomed.run)
            family = psutil.Process(ui.pid).children(recursive=True)
            listening = [c for each in family for c in each.net_connections() if c.status == "LISTEN"]
            assert {connection.laddr.ip for connection in listening} == {"127.0.0.1"}
        finally:
            ui.terminate()
    assert ui.returncode == 128 + signal.SIGTERM
    assert not [each for each in family if each.is_running() and each.status() != psutil.STATUS_ZOMBIE]
