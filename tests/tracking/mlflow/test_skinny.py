"""An environment with just the packages that the manual lists for mlflow-skinny, borrowed from this one."""

import json
import re
import shlex
import subprocess
import sys
import sysconfig
import venv
from importlib.metadata import distribution, requires
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from onward.run.directory import Run
from support import ROOT, curves


def listed():
    line = re.search(r"^pip install ('mlflow-skinny.*)", (ROOT / "docs/mlflow.md").read_text("utf-8"), re.M)
    return {Requirement(word).name for word in shlex.split(line[1])}


def needed_by(name):
    requirements = map(Requirement, requires(name) or [])
    return {
        canonicalize_name(each.name)
        for each in requirements
        if each.marker is None or each.marker.evaluate({"extra": ""})
    }


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    home = tmp_path_factory.mktemp("skinny")
    venv.create(home, symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": str(home)}))
    (site / "onward.pth").write_text(f"{ROOT / 'src'}\n{ROOT / 'launchers'}\n")
    names = set()
    while new := listed().union(*map(needed_by, names)) - names:
        names |= new
    for package in map(distribution, names):
        # All three of MLflow's distributions install into one folder, so that is borrowed file by file.
        paths = {file if file.parts[0] == "mlflow" else file.parts[0] for file in package.files}
        for path in paths - {"..", "__pycache__"}:
            if not (site / path).is_symlink():
                (site / path).parent.mkdir(parents=True, exist_ok=True)
                (site / path).symlink_to(package.locate_file(path))
    python = home / "bin/python"
    for absent in ("sqlalchemy", "alembic", "flask"):
        assert subprocess.run([python, "-c", f"import {absent}"], capture_output=True).returncode
    return python


def run_in(python, *words, code=0):
    done = subprocess.run([python, *words], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == code and "Traceback" not in done.stdout, done.stdout
    return done.stdout.splitlines()


def test_the_manual_lists_every_other_dependency():
    section = re.search(r"^dependencies = \[(.*?)^\]", (ROOT / "pyproject.toml").read_text(), re.M | re.S)
    declared = {Requirement(each).name for each in re.findall(r'"(.*)"', section[1])}
    assert declared ^ listed() == {"mlflow", "sqlalchemy", "mlflow-skinny"}


@pytest.mark.slow
@pytest.mark.xdist_group("server")
def test_a_run_trains_and_reaches_a_server(python, training_script, real_server, reader):
    lines = run_in(python, training_script, "run", json.dumps({"uri": real_server.uri}))
    assert not [line for line in lines if "Warning" in line]
    run = Run("run")
    remote = reader(real_server.uri)
    assert remote.of(run).info.status == "FINISHED"
    assert dict(remote.curve(run)) == curves(run.path)["train/loss"]
    weights = "checkpoints/step_00000012/model.safetensors"
    assert remote.artifact(run, weights) == (run.path / weights).read_bytes()
    assert run_in(python, "-m", "onward", "sync", "run") == [f"1 run is up to date in {real_server.uri}."]


@pytest.mark.slow
@pytest.mark.xdist_group("server")
def test_a_sqlite_store_gets_one_line_with_the_cure_and_is_filled_later(python, store):
    lines = run_in(python, "-m", "onward", "train", "duration=2", "run.dir=run")
    (advice,) = [line for line in lines if "Warning" in line]
    assert "`pip install mlflow`" in advice
    (advice,) = run_in(python, "-m", "onward", "sync", "run", code=1)
    assert "`pip install mlflow`" in advice
    run_in(sys.executable, "-m", "onward", "sync", "run")
    assert dict(store.curve(Run("run"))) == curves("run")["train/loss"]
