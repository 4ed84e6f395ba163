"""`onward train -m`, and the swept values that `onward status` shows."""

import json
import os
import socket
import textwrap

import pytest

from onward.run.directory import find_runs
from support import record


def varying(project):
    rows = json.loads(project.onward("status", "sweep", "--json").out)
    return {os.path.basename(row["dir"]): row["varying"] for row in rows}


@pytest.mark.slow
def test_swept_values_stay_true_as_runs_are_added_and_changed(project):
    words = ["-m", "duration=1", "vars.follower=${seed}"]
    project.train("sweep", *words, "seed=0")
    project.train("sweep", *words, "seed=0,1")
    assert varying(project) == {"run_0": {"seed": 0}, "run_1": {"seed": 1}}
    project.onward("resume", "sweep/run_1", "duration=2")
    assert varying(project) == {"run_0": {"seed": 0, "duration": 1}, "run_1": {"seed": 1, "duration": 2}}


def test_a_sweep_is_checked_whole_before_anything_is_queued(project):
    for words, cause in [
        (["batch_size=2,0"], "batch_size=0"),
        (["data.path=null,absent"], "absent"),
        (["components.a.match=head.*,tail.*"], "tail"),
        (["run.dir=a,b"], "whole sweep"),
        (["seed=range(1000000000)"], "10,000"),
    ]:
        assert cause in project.onward("train", "experiment=tiny", "-m", *words, code=2).err
    assert not (project / "runs").exists()


@pytest.mark.slow
def test_a_sweep_outlives_a_failed_run_and_resume_reruns_only_that(project):
    result = project.onward("train", "experiment=tiny", "-m", "hooks.trouble.at.step6=null,raise", code=1)
    runs = [run.path for run in find_runs(project / "runs/tiny/sweep_0")]
    assert [record(run)["status"] for run in runs] == ["finished", "failed"] and "failed" in result.out
    assert "is a sweep" in project.train("runs/tiny/sweep_0", "data.size=0", code=2).err
    project.onward("resume", "runs/tiny/sweep_0")
    assert [(record(run)["status"], len(record(run)["attempts"])) for run in runs] == [
        ("finished", 1),
        ("finished", 2),
    ]


@pytest.mark.slow
def test_a_sweeper_of_the_users_gets_each_runs_best_metric(project):
    (project / "hydra_plugins").mkdir()
    (project / "hydra_plugins/halving.py").write_text(
        textwrap.dedent("""
        import json, pathlib
        from hydra._internal.core_plugins.basic_sweeper import BasicSweeper

        class Halving(BasicSweeper):
            def sweep(self, arguments):
                scores = [self.launcher.launch([[*arguments, f"lr={0.1 / 2**n}"]], n)[0].return_value for n in range(2)]
                pathlib.Path("scores.json").write_text(json.dumps(scores))
        """)
    )
    project.train("sweep", "-m", "hydra.sweeper._target_=hydra_plugins.halving.Halving")
    best = [record(project / f"sweep/run_{n}")["best"]["value"] for n in range(2)]
    assert json.loads((project / "scores.json").read_text()) == best and best[0] != best[1]
    assert json.loads((project / "sweep/sweep.json").read_text())["swept"] == varying(project)
    assert varying(project) == {"run_0": {"lr": 0.1}, "run_1": {"lr": 0.05}}


def test_a_sweeper_that_is_interrupted_never_looks_complete(project):
    (project / "hydra_plugins").mkdir()
    (project / "hydra_plugins/asking.py").write_text(
        textwrap.dedent("""
        from hydra._internal.core_plugins.basic_sweeper import BasicSweeper

        class Asking(BasicSweeper):
            def sweep(self, arguments):
                for n in range(3):
                    self.launcher.launch([[*arguments, f"seed={n}"]], n)
        """)
    )
    forked = {"FORKED_RUNS": "0"}
    (project / ".run_0_2_TERM").touch()
    words = ["-m", "hydra.sweeper._target_=hydra_plugins.asking.Asking", "hooks.trouble.at.step2=TERM"]
    assert "not complete" in project.train("sweep", *words, code=143, env=forked).out
    assert "not complete" in project.onward("resume", "sweep", code=1, env=forked).out
    assert [record(run.path)["status"] for run in find_runs(project / "sweep")] == ["finished"] * 2
    assert "not complete" in project.onward("status", "sweep").out
    (project / ".run_2_2_TERM").touch()
    assert "not complete" not in project.train("sweep", *words, env=forked).out


@pytest.mark.slow
def test_a_sweep_tells_once_that_mlflow_is_behind_until_a_sync(project):
    words = ["-m", "lr=1e-2,2e-2", "mlflow.live=true", "mlflow.uri=${oc.env:STORE}"]
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        result = project.train("sweep", *words, env={"STORE": f"http://127.0.0.1:{dead.getsockname()[1]}"})
    assert result.err.count("MLflow is behind 2 of these runs. Nothing is lost: run `onward sync sweep`") == 1
    project.onward("sync", "sweep", env={"STORE": "sqlite:///mlflow.db"})
    assert "behind" not in project.train("sweep", *words, env={"STORE": "sqlite:///mlflow.db"}).text


def test_a_sweepers_direction_follows_the_mode(project):
    (project / "hydra_plugins").mkdir()
    (project / "hydra_plugins/directed.py").write_text(
        textwrap.dedent("""
        from hydra._internal.core_plugins.basic_sweeper import BasicSweeper

        class Directed(BasicSweeper):
            def __init__(self, direction):
                super().__init__(None)
                print("direction:", direction)

            def sweep(self, arguments):
                self.launcher.launch([arguments], 0)
        """)
    )
    (project / "conf/hydra/sweeper").mkdir(parents=True)
    (project / "conf/hydra/sweeper/directed.yaml").write_text(
        "_target_: hydra_plugins.directed.Directed\ndirection: minimize"
    )
    words = ["sweep", "-m", "hydra/sweeper=directed", "launcher=slurm", "launcher.dry_run=true"]
    assert "contradicts" in project.train(*words, "hydra.sweeper.direction=maximize", code=2).err
    assert "several dicts" in project.train(*words, "vars={x:1},{x:2}", "vars={y:1}", code=2).err
    assert "direction: maximize" in project.train(*words, "eval.mode=max").out
