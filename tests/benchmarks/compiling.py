"""A compiled job's restart on a node that has compiled nothing, against its first start."""

import tempfile

from players import ONWARD, Player, project, table, training
from workloads import BATCH


def _on_an_empty_node(command, folder, scratch):
    """Seconds to the first update. The compiler keeps its headers in the temporary folder, whatever its cache."""
    node = tempfile.mkdtemp(dir=scratch)
    variables = [
        f"TMPDIR={node}",
        f"TORCHINDUCTOR_CACHE_DIR={node}/cache",
        f"TRITON_CACHE_DIR={node}/cache/triton",
    ]
    player = Player(["env", *variables, *command], folder)
    player.pause()
    return player.start_up


def compiled_restart(scratch, options):
    first = training("gpt", BATCH["gpt"], "compile=true", "run.dir=run", "mlflow.live=false")
    commands = {"first start": first, "restart on another node": [*ONWARD, "resume", "run"]}
    rounds = []
    for _ in range(min(3, options.rounds)):
        folder = project(scratch)
        rounds.append([_on_an_empty_node(command, folder, scratch) for command in commands.values()])
    times = dict(zip(commands, zip(*rounds, strict=True), strict=True))
    table("A compiled GPT, process start to first update", times, "s")
