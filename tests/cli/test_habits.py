"""Tab completion, a resolver of the user's own, and a plain locale."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from onward.run.directory import Run
from support import ROOT, curves, record

ON_PATH = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}


def test_bash_completes_an_option():
    script = """
    eval "$(onward train -sc install=bash)"
    COMP_LINE="onward train model=g" COMP_POINT=20 COMP_CWORD=2
    hydra_bash_completion
    complete -p onward >/dev/null && echo "${COMPREPLY[*]}"
    """
    done = subprocess.run(
        ["bash", "-c", script], env={**os.environ, **ON_PATH}, text=True, capture_output=True
    )
    assert (done.stdout, done.stderr) == ("model=gpt\n", "")


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("onward st", ["status", "stop"]),
        ("onward logs run --f", ["--follow"]),
        ("onward logs ", []),
        ("onward resume run launcher.part", ["launcher.partition="]),
        ("onward train -m model=mlp lr=1,2 data.new=1 model._t", ["model._target_="]),
        ("onward drill experiment=ti", ["experiment=tiny"]),
        ("onward train model=absent l", []),
    ],
)
def test_what_is_offered(project, line, offered):
    result = project.onward("-sc", "query=bash", env={"COMP_LINE": line})
    assert (result.out.split(), result.err) == (offered, "")


def add_the_manuals_resolver(project):
    (project / "hydra_plugins").mkdir()
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs/configuration.md").read_text(), re.DOTALL)[1]
    (project / "hydra_plugins/resolvers.py").write_text(code)


IN_THE_JOB = ["lr=${times:${oc.decode:${oc.env:RATE}},2}", "scheduler=constant", "duration=2"]


def test_a_resolver_is_registered_where_the_error_says(project):
    word = "seed=${times:${batch_size},2}"
    assert re.search(
        "seed uses the resolver times.*hydra_plugins/resolvers.py", project.train("run", word, code=2).err
    )
    add_the_manuals_resolver(project)
    project.train("run", word, *IN_THE_JOB, "hooks.trouble.at.step1=TERM", env={"RATE": "0.25"}, code=143)
    project.onward("resume", "run", env={"RATE": "0.25"})
    assert Run("run").config()["seed"] == 12 and curves("run")["lr/default"] == {2: 0.5}


@pytest.mark.slow
def test_a_resolver_works_in_the_frozen_code_of_a_sweep(project):
    add_the_manuals_resolver(project)
    project.train("sweep", "-m", "seed=${times:2,2},${times:2,3}", *IN_THE_JOB, env={"RATE": "0.25"})
    for number, seed in enumerate([4, 6]):
        run = f"sweep/run_{number}"
        assert Run(run).config()["seed"] == seed and curves(run)["lr/default"] == {2: 0.5}


@pytest.mark.slow
def test_accents_work_in_an_ascii_locale(project):
    (project / "thé.txt").write_text("3")
    words = ["train", "experiment=tiny", "data.path=thé.txt", "run.dir=été", "duration=2"]
    plain = {**os.environ, "LC_ALL": "C"}
    subprocess.run([sys.executable, "-m", "onward", *words], env=plain, check=True)
    assert record("été")["status"] == "finished" and Run("été").config()["data"]["path"] == "thé.txt"


def test_a_name_that_is_not_text_is_refused(project):
    result = project.train("run", "data.path=th\udce9.txt", code=2)
    assert "UTF-8" in result.err and not (project / "run").exists()
