"""What many short runs cost, here and on SLURM, beside a plain loop under Hydra's launchers."""

import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from datetime import datetime

from players import HERE, project, training
from workloads import BATCH

UPDATES = 20
LOOP = [sys.executable, "hydra_loop.py"]
PLAIN = [*LOOP, f"updates={UPDATES}"]
PLUGIN = ["hydra/launcher=submitit_slurm", "hydra.launcher.gres=gpu:1", "hydra.launcher.array_parallelism=2"]


def _onward(*words):
    return training("mlp", BATCH["mlp"], f"duration={UPDATES}", *words)


def _seconds(scratch, command, **variables):
    folder = project(scratch)
    shutil.copy(HERE / "hydra_loop.py", folder)
    environment = {**os.environ, "OMP_NUM_THREADS": "1", **variables}
    start = time.perf_counter()
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return time.perf_counter() - start


def _one_more(scratch, runs, name, fresh, sweep):
    """From the difference between a short sweep and a long one, which pay alike for their own start and end."""
    alone = statistics.median(_seconds(scratch, fresh) for _ in range(3))
    few, many = (_seconds(scratch, [*sweep, f"seed=range({count})", "-m"]) for count in (2, runs))
    more = (many - few) / (runs - 2)
    print(f"  {name:50}{more:6.2f} s of a fresh process's {alone:5.2f} s: {more / alone:.2f}", flush=True)


def short_runs(scratch, options):
    print(f"\nOne more run of {UPDATES} updates in a local sweep, one at a time")
    for name, live in (("Onward (target: 0.25)", "false"), ("with MLflow live (target: 0.35)", "true")):
        fresh = _onward(f"mlflow.live={live}")
        _one_more(scratch, options.runs, name, fresh, [*fresh, "launcher.max_parallel=1"])


def short_runs_hydra(scratch, options):
    print(f"\nOne more plain loop of {UPDATES} updates in a local sweep")
    runs = min(options.runs, 10)  # the plugin starts them all, whatever the memory
    for name, launcher in {
        "Hydra's launcher, all in one process": "basic",
        "its submitit plugin, all at once": "submitit_local",
    }.items():
        _one_more(scratch, runs, name, PLAIN, [*PLAIN, f"hydra/launcher={launcher}"])
    logging = [*PLAIN, "mlflow=true"]  # under the plugin, they would race to create the store
    _one_more(scratch, runs, "Hydra's launcher, with MLflow", logging, logging)


@contextmanager
def _cluster():
    script = HERE.parents[1] / "slurm/cluster.sh"
    with tempfile.TemporaryDirectory(prefix="slurm-") as home:  # its sockets need a short path
        subprocess.run([script, "up", home], check=True)
        try:
            yield {"SLURM_CONF": f"{home}/slurm.conf"}
        finally:
            subprocess.run([script, "down", home], check=True)


def _allocated(scratch, runs, name, command):
    """Seconds by SLURM's own account, of jobs that have one GPU each."""
    with _cluster() as variables:

        def ask(*words):
            return subprocess.check_output(words, env={**os.environ, **variables}, text=True)

        waited = _seconds(scratch, [*command, f"seed=range({runs})", "-m"], **variables)
        while ask("squeue", "--noheader"):
            time.sleep(0.5)
        spans = re.findall(r"StartTime=(\S+) EndTime=(\S+)", ask("scontrol", "--oneliner", "show", "job"))
    seconds = sum((datetime.fromisoformat(b) - datetime.fromisoformat(a)).total_seconds() for a, b in spans)
    print(
        f"  {name:34}{seconds:5.0f} GPU seconds in {len(spans)} job(s), done after {waited:.0f} s", flush=True
    )
    return seconds


def packed(scratch, options):
    print(f"\n{options.runs} runs of {UPDATES} updates on SLURM, two at a time")
    words = _onward("launcher=slurm", "launcher.gpus=1", "launcher.wait=true", "mlflow.live=false")
    words.append("device=cpu")  # the cluster's GPUs are pretend ones
    each = _allocated(scratch, options.runs, "Onward, a job each", [*words, "launcher.max_parallel=2"])
    one = _allocated(scratch, options.runs, "packed", [*words, "launcher.jobs=1", "launcher.runs_per_gpu=2"])
    print(f"  Packed against a job each: {one / each:.2f} (target: 0.25)")


def packed_hydra(scratch, options):
    print(f"\n{options.runs} plain loops of {UPDATES} updates on SLURM, two at a time")
    _allocated(scratch, options.runs, "Hydra's submitit plugin", [*PLAIN, *PLUGIN])


def search_hydra(scratch, options):
    """Neither launcher prunes, so a search costs them every trial in full."""
    trials = options.search_trials
    print(f"\n{trials} plain loops of the default model for {options.search_updates} updates")
    loop = [*LOOP, "name=default", f"updates={options.search_updates}"]
    seconds = _seconds(scratch, [*loop, f"seed=range({trials})", "-m"], OMP_NUM_THREADS="2")
    print(f"  Hydra's launcher, on two threads: done after {seconds:.0f} s", flush=True)
    _allocated(scratch, trials, "its submitit plugin, two at a time", [*loop, *PLUGIN])
