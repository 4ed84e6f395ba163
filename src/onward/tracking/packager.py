"""Has a checkpoint made into a model's folder by another process, since that takes torch and the user's code."""

import atexit
import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path
from typing import Any

from onward.run.directory import Run

_HOME = Path(__file__).parents[2]


@cache
def _worker() -> "subprocess.Popen[str]":
    """It serves every run that this process mirrors, and ends with this process."""
    variables = {
        name: value for name, value in os.environ.items() if name not in ("WORLD_SIZE", "SLURM_PROCID")
    }
    if path := variables.get("PYTHONPATH"):  # the worker starts in another folder
        variables["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, path.split(os.pathsep)))
    worker = subprocess.Popen(
        [sys.executable, "-m", "onward.job.packaging"],
        cwd=_HOME,
        env=variables,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
    )
    atexit.register(worker.kill)
    return worker


def package(run: Run, checkpoint: Path, out: Path) -> dict[str, Any]:
    """The answer of `job.packaging.folder.write`, or else an `error`."""
    if _worker().poll() is not None:
        _worker.cache_clear()
    worker = _worker()
    assert worker.stdin and worker.stdout
    print(json.dumps([str(run.path), str(checkpoint), str(out)]), file=worker.stdin, flush=True)
    line = worker.stdout.readline()
    return dict(json.loads(line)) if line else {"error": "The process that loads torch has ended early."}
