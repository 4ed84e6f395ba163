"""`onward train`: what it refuses, and what it prints."""

import subprocess
import sys

import pytest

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


@pytest.mark.parametrize(
    "command",
    [
        "train",
        "resume",
        "status",
        "stop",
        "logs",
        "sync",
        "ui",
        "eval",
        "export",
        "sample",
        "drill",
        "doctor",
    ],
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
