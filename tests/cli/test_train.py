"""`onward train`: composing, refusing, sweeping."""

import json
import os
import socket
import subprocess
import sys
import textwrap
from datetime import date

import pytest
import yaml

from onward.runs.directory import find_runs
from support import record

REFUSED = {
    "batch_sise=3": "Did you mean batch_size?",
    "+log.evry=3": "Did you mean log.every?",
    "modle=mine": "Did you mean model?",
    "model=mien": "Did you mean mine?",
    "hooks=[emma]": "Did you mean ema?",
    "model.widht=3": "Did you mean model.width?",
    "model.width=abc": "must be a number",
    "model._target_=mine.Nett": "Did you mean Net?",
    "model._target_=absent.Net": "no module absent",
    "optimizer.momentum=1": "not an argument of AdamW",
    "optimizer.betas=[2,2]": "beta",
    "scheduler.warmup=10m": "10min",
    "data.path=absent.txt": "absent.txt",
    "data.size=0": "empty",
    "init.path=absent": "does not exist",
    "components.a.match=tail.*": "matches no parameter",
    "lr=1,2": "Add -m",
    "lr": "key=value",
    "--lr=1": "key=value",
    "lr=${absent}": "absent",
    "lr=???": "needs a value",
    "run.name=../../out": "inside run.root",
    "run.root=mine.py/runs": "cannot be written",
    "run.dir=conf": "holds other files",
    "hooks=[bare]": "# @package hooks.bare",
    "hydra/launcher=submitit_slurm": "launcher=slurm",
    "mlflow.uri=http://me:secret@127.0.0.1:1": "password",
    "device=mps" if sys.platform == "linux" else "device=cuda": "device=auto",
}


@pytest.mark.parametrize("word", REFUSED)
def test_a_mistake_gets_a_line_and_leaves_no_run(project, word):
    (project / "conf/hooks/bare.yaml").write_text("_target_: mine.Trouble\n")
    result = project.onward("train", "experiment=tiny", word, code=2)
    assert REFUSED[word] in result.err and len(result.err.splitlines()) == 1
    assert not (project / "runs").exists() and "secret" not in result.text


@pytest.mark.parametrize("flags", [[], ["-m", "lr=1,2"]])
def test_a_metric_that_nothing_can_log_is_refused_before_training(project, flags):
    result = project.onward("train", "experiment=tiny", "hooks=[ema]", "eval.metric=val_loss", *flags, code=2)
    assert "Try val/loss." in result.err and not (project / "runs").exists()


def test_an_error_in_the_users_code_keeps_its_traceback(project):
    result = project.train("run", "hooks.trouble.at.step2=raise", code=1)
    assert result.err.count("ZeroDivisionError: trouble") == 1 and "mine.py" in result.err
    assert "ZeroDivisionError" in (project / "run/logs/rank_0.log").read_text()


def test_overrides_need_no_quotes_and_resolvers_work(project):
    (project / "conf/model/odd.yaml").write_bytes(
        "# @package _global_\r\nvars: {t: 12:00}\r\n".encode("utf-8-sig")
    )
    words = [
        "vars.a=~/thé (1).txt",
        "vars.b=[layers.[0-3].*,x]",
        "vars.c=${abspath:x}",
        "vars.d=${cpu_count:}",
    ]
    words += [
        "vars.e=${date:%Y}",
        "vars.f=it's",
        "+vars.g=${vars.t}",
        "model=odd",
        "--cfg",
        "job",
        "--resolve",
        "-p",
        "vars",
    ]
    assert yaml.safe_load(project.onward("train", *words).out) == {
        "a": os.path.expanduser("~/thé (1).txt"),
        "b": ["layers.[0-3].*", "x"],
        "c": str(project / "x"),
        "d": len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count(),
        "e": str(date.today().year),
        "f": "it's",
        "t": "12:00",
        "g": "12:00",
    }
    assert "experiment/tiny" in project.onward("train", "experiment=tiny", "--info", "defaults").out


def test_a_secret_from_the_environment_reaches_the_code_and_no_file(project):
    (project / "secretive.py").write_text(
        "def task(model, batch, url):\n    raise ValueError(f'no way to {url}')\n"
    )
    words = ["task._target_=secretive.task", "vars.token=${oc.env:TOKEN}", "task.url=x/${vars.token}"]
    result = project.train("run", *words, code=1, env={"TOKEN": "hunter2hunter2"})
    assert "no way to x/${oc.env:TOKEN}" in result.err
    assert not [
        path for path in (project / "run").rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()
    ]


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


@pytest.mark.parametrize(
    "command",
    ["train", "resume", "status", "stop", "logs", "sync", "ui", "eval", "export", "sample", "drill"],
)
def test_help_fits_a_screen_and_loads_nothing_heavy(command):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "onward", command, "--help"],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and len(done.stdout.splitlines()) <= 24
    assert not {"torch", "hydra", "mlflow", "numpy"} & {
        line.rpartition(" ")[2] for line in done.stderr.splitlines()
    }


def test_a_refusal_removes_only_the_folders_that_it_made(project):
    (project / "mine_already").mkdir()
    for run in ("mine_already", "mine_already/x/y"):
        project.train(run, "data.size=0", code=2)
        assert list((project / "mine_already").iterdir()) == []


def test_names_that_look_like_numbers_stay_as_typed(project):
    words = ["run.dir=2024_01", "run.name=1.10", "run.root=1e-3", "data.path=true", "init.path=null"]
    config = yaml.safe_load(project.onward("train", *words, "--cfg", "job").out)
    assert config["run"] == {"dir": "2024_01", "name": "1.10", "root": "1e-3"}
    assert (config["data"]["path"], config["init"]["path"]) == ("true", None)


def test_another_target_starts_afresh_and_empty_sections_have_their_defaults(project):
    preset = (
        "optimizer: {_target_: torch.optim.SGD, momentum: 0.9}\nmodel: {_target_: mine.Net}\nrun:\nlog:\n"
    )
    (project / "conf/experiment/bare.yaml").write_text(preset)
    words = ["experiment=bare", "data._target_=mine.data", "task._target_=mine.task", "~mlflow.uri"]
    project.onward("train", *words, "duration=2", "mlflow.live=false")
    config = yaml.safe_load((project / "runs/bare/run_0/config.yaml").read_text())
    assert config["optimizer"] == {"_target_": "torch.optim.SGD", "momentum": 0.9}
    assert (config["model"], config["log"]) == ({"_target_": "mine.Net"}, {"every": 10})


def test_a_primary_config_of_the_users_works_by_name(project):
    primary = "defaults: [model: mine, data: mine, task: mine, _self_]\nduration: 2\nmlflow: {live: false}\n"
    (project / "conf/config.yaml").write_text(primary)
    project.onward("train", "-cn", "config", "run.dir=run")
    assert record(project / "run")["step"] == 2


def test_a_sweep_tells_once_that_mlflow_is_behind_until_a_sync(project):
    words = ["-m", "lr=1e-2,2e-2", "mlflow.live=true", "mlflow.uri=${oc.env:STORE}"]
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        result = project.train("sweep", *words, env={"STORE": f"http://127.0.0.1:{dead.getsockname()[1]}"})
    assert result.err.count("MLflow is behind 2 of these runs. Nothing is lost: run `onward sync sweep`") == 1
    project.onward("sync", "sweep", env={"STORE": "sqlite:///mlflow.db"})
    assert "behind" not in project.train("sweep", *words, env={"STORE": "sqlite:///mlflow.db"}).text
