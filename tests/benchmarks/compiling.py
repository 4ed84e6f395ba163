"""A compiled job's restart on a node that has compiled nothing, against its first start."""

import json
import os
import subprocess
import tempfile
import time

from players import ONWARD, project, table, training
from workloads import BATCH

# The other sections' loss waits for its turn, which would break the graph.
TASK = """
from torch.nn.functional import cross_entropy

def loss(model, batch):
    return cross_entropy(model(batch[0]).flatten(0, -2), batch[1].flatten())
"""


def _on_an_empty_node(command, folder, scratch):
    """Seconds to its one update. The compiler keeps its headers in the temporary folder, whatever its cache."""
    node = tempfile.mkdtemp(dir=scratch)
    caches = {
        "TMPDIR": node,
        "TORCHINDUCTOR_CACHE_DIR": f"{node}/cache",
        "TRITON_CACHE_DIR": f"{node}/cache/triton",
    }
    variables = {**os.environ, **caches, "OMP_NUM_THREADS": "1"}
    start = time.time()
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads((folder / "run/metrics.jsonl").read_text().splitlines()[-1])["time"] - start


def compiled_restart(scratch, options):
    words = ["compile=true", "task._target_=whole.loss", "run.dir=run", "mlflow.live=false"]
    commands = {
        "first start": training("gpt", BATCH["gpt"], *words, "duration=1"),
        "restart on another node": [*ONWARD, "resume", "run", "duration=2"],
    }
    rounds = []
    for _ in range(min(3, options.rounds)):
        folder = project(scratch)
        (folder / "whole.py").write_text(TASK)
        rounds.append([_on_an_empty_node(command, folder, scratch) for command in commands.values()])
    times = dict(zip(commands, zip(*rounds, strict=True), strict=True))
    table("A compiled GPT, process start to first update", times, "s")
