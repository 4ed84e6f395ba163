"""The settings under `launcher`."""

from dataclasses import dataclass
from typing import Literal

from onward.settings.fields import setting


@dataclass(frozen=True)
class LauncherSettings:
    kind: Literal["local", "slurm"] = setting("local", "Set by `launcher=local` or `launcher=slurm`.")
    ranks: int = setting(1, "Processes per node, one per GPU where there are GPUs.", positive=True)
    nodes: int = setting(1, "SLURM: nodes for each run.", positive=True)
    max_parallel: int | None = setting(None, "Runs of a sweep at once.", positive=True)
    wait: bool = setting(False, "SLURM: wait for the runs, and exit with their code.")
    dry_run: bool = setting(False, "SLURM: print the batch script and queue nothing.")
    check_data: bool = setting(True, "Build the data and model before queueing. False: only the nodes can.")
