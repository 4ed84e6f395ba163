import logging
import os
import subprocess
import sys

import pytest

from onward.run import creation, files
from onward.run.checkpoints import Checkpoint


@pytest.fixture(autouse=True)
def _outside_slurm(monkeypatch, tmp_path):
    """No job around the test, and no real squeue to ask."""
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))


@pytest.fixture
def run(tmp_path):
    return creation.create_run(tmp_path / "run", {"lr": 0.1, "run": {"name": "toy"}})


@pytest.fixture
def logged_warnings():
    """The warnings of Onward's logger, which does not propagate to pytest's once a command has run."""
    messages = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("onward").addHandler(handler)
    yield messages
    logging.getLogger("onward").removeHandler(handler)


@pytest.fixture
def save(run):
    """Commits a checkpoint of `run`, and returns its folder."""

    def commit(step, score=None, *, metric="val/loss", mode="min", keep=False, weights="weights", size=0):
        folder = run.checkpoints.staging(step, "test")
        folder.mkdir(parents=True)
        (folder / "model.safetensors").write_text(weights)
        (folder / "config.yaml").write_text((run.path / "config.yaml").read_text())
        listed = {p.name: {"bytes": p.stat().st_size, "sha256": files.sha256(p)} for p in folder.iterdir()}
        return run.checkpoints.commit(Checkpoint(folder, step, 1, size, metric, mode, score, keep, listed))

    return commit


@pytest.fixture
def python():
    """Starts a process that runs some code and then waits for its input to close."""
    started = []

    def start(code, *arguments):
        command = [sys.executable, "-uc", f"import sys\n{code}\nsys.stdin.read()", *map(str, arguments)]
        started.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()
