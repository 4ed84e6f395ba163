"""A user's project to launch from, and a real SLURM to launch it on."""

import json
import os
import random
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import psutil
import pytest

from onward.run import journal, status
from onward.run.directory import Run
from support import wait_for

collect_ignore = ["project"]


until = partial(wait_for, seconds=280)


class Project:
    """A copy of the gated project, and commands that run in it."""

    until = staticmethod(until)

    def __init__(self, path):
        self.path = path
        shutil.copytree(Path(__file__).parent / "project", path)
        (path / "gates").mkdir()
        (path / ".gitignore").write_text("gates/\nrows.txt\n")
        numbers = random.Random(0)
        (path / "rows.txt").write_text(
            "\n".join(" ".join(str(numbers.random()) for _ in range(5)) for _ in range(40))
        )
        self.env = {
            name: value for name, value in os.environ.items() if not name.startswith(("ONWARD_", "MLFLOW_"))
        }
        self.env.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
        self.env["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
        self.started = []

    def start(self, *words, **variables):
        process = subprocess.Popen(
            [sys.executable, "-m", "onward", *words],
            cwd=self.path,
            env={name: value for name, value in {**self.env, **variables}.items() if value is not None},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        self.started.append(process)
        return process

    def finish(self, process, code=0):
        output = process.communicate(timeout=240)[0]
        assert process.returncode == code, output
        return output

    def onward(self, *words, code=0, **variables):
        return self.finish(self.start(*words, **variables), code)

    def wrap(self, command, script):
        """Put a shell `script` in front of a command, which it finds in `$real`. Jobs inherit the PATH."""
        path = self.path.parent / "bin" / command
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"#!/bin/bash\nreal={shutil.which(command)}\n{script}\n")
        path.chmod(0o755)
        self.env["PATH"] = f"{path.parent}{os.pathsep}{self.env['PATH']}"

    def run(self, name):
        return Run(self.path / name)

    def statuses(self, name):
        return {
            Path(row["dir"]).name: row["status"] for row in json.loads(self.onward("status", name, "--json"))
        }

    def at_gate(self, step, *, seed=0, rank=0):
        """Wait until the rank stands at the gate, and return what it says of itself."""
        path = self.path / f"gates/{seed}_{step}_{rank}.json"
        until(path.exists)
        return json.loads(path.read_text())

    def open_gate(self, step, *, seed=0):
        for path in self.path.glob(f"gates/{seed}_{step}_?"):
            path.unlink()

    def reaches(self, name, wanted):
        run = self.run(name)
        until(lambda: run.read().status == wanted and status.read(run) == wanted)
        return run.read()

    def set_version(self, version):
        path = self.path / "gated.py"
        path.write_text(re.sub(r'(?m)^VERSION = ".*"', f'VERSION = "{version}"', path.read_text()))

    def result(self, name):
        """The final weights, and every journalled value that does not depend on the clock."""
        run = self.run(name)
        values = [
            (record["step"], metric, value)
            for record, _ in journal.read(run.journal)
            for metric, value in record["metrics"].items()
            if not metric.startswith(("speed/", "system/"))
        ]
        assert values[-1][0] == 24
        return (run.path / "checkpoints/latest/model.safetensors").read_bytes(), values

    def processes(self):
        """Whatever is alive of all that was started here, found by a variable that it inherited."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("GATED_PROJECT") == str(self.path):
                    found.append(process)
        return found

    def __enter__(self):
        self.env["GATED_PROJECT"] = str(self.path)
        return self

    def __exit__(self, *exception):
        for process in self.processes():
            with suppress(psutil.Error):
                process.kill()
        for process in self.started:
            process.wait()
            process.stdout.close()


@pytest.fixture
def gated(tmp_path):
    with Project(tmp_path / "it's 12:30 é 100%j $(here)") as project:
        yield project


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    """The result of a run that nothing interrupted, by number of ranks."""
    results = {}
    with Project(tmp_path_factory.mktemp("unbroken") / "project") as project:

        def result(ranks=1):
            if ranks not in results:
                project.onward("train", "experiment=gated", f"launcher.ranks={ranks}", f"run.dir=on_{ranks}")
                results[ranks] = project.result(f"on_{ranks}")
            return results[ranks]

        yield result


class Cluster:
    def __init__(self, home, script):
        self.home, self.script = home, script
        self.conf = home / "slurm.conf"

    def call(self, *command):
        variables = {**os.environ, "SLURM_CONF": str(self.conf)}
        return subprocess.run(
            command, env=variables, cwd=self.home, check=True, capture_output=True, text=True
        ).stdout

    def field(self, job, name):
        return re.search(rf"\b{name}=(\S*)", self.call("scontrol", "show", "job", job))[1]

    def ends(self, job):
        """Wait until the job has left the queue, and return its state."""
        until(lambda: job not in self.call("squeue", "--noheader", "--array", "--format=%i").split())
        return self.field(job, "JobState")

    def preempt(self, node):
        """Take a whole node for a moment, from the partition that comes before the others."""
        options = ["--partition=high", "--exclusive", f"--nodelist={node}", "--output=/dev/null"]
        return self.call("sbatch", "--parsable", *options, "--wrap=true").strip()

    def controller(self, command):
        """`away` or `back`."""
        subprocess.run([self.script, command, self.home], check=True)

    @contextmanager
    def configured(self, line):
        before = self.conf.read_text()
        try:
            self._restart_with(f"{before}{line}\n")
            yield
        finally:
            self._restart_with(before)

    def _restart_with(self, text):
        self.controller("away")
        self.conf.write_text(text)
        self.controller("back")

    def clear(self):
        self.call("scancel", "--me")
        until(lambda: not self.call("squeue", "--noheader"))


def _unavailable(reason):
    if "ONWARD_REQUIRE_SLURM" in os.environ:
        pytest.fail(reason)
    pytest.skip(reason)


@pytest.fixture(scope="session")
def cluster(request, tmp_path_factory):
    search = os.environ["PATH"] + ":/usr/sbin"
    if missing := [
        name for name in ("sbatch", "slurmctld", "slurmd", "munged") if not shutil.which(name, path=search)
    ]:
        _unavailable(f"{missing[0]} is missing: install slurm-wlm and munge")
    cluster = Cluster(tmp_path_factory.mktemp("slurm"), request.config.rootpath / "slurm/cluster.sh")
    done = subprocess.run([cluster.script, "up", cluster.home], capture_output=True, text=True)
    if done.returncode == 3:
        _unavailable(done.stderr.strip())
    assert done.returncode == 0, done.stderr
    yield cluster
    subprocess.run([cluster.script, "down", cluster.home], check=True)


@pytest.fixture
def slurm(cluster, gated, monkeypatch):
    """The cluster, with the project's commands pointed at it and its queue emptied afterwards."""
    monkeypatch.setenv("SLURM_CONF", str(cluster.conf))
    gated.env["SLURM_CONF"] = str(cluster.conf)
    yield cluster
    cluster.clear()
