"""Which rank this process is, as torchrun, srun or a launcher told it."""

import os
import socket
from contextlib import suppress
from typing import NamedTuple


class Place(NamedTuple):
    """A process's rank, the number of ranks, and its rank on its node."""

    rank: int = 0
    size: int = 1
    local: int = 0


def own() -> Place:
    if "WORLD_SIZE" not in os.environ and _typed_in_srun_shell():
        return Place()
    # A batch script has SLURM_NTASKS too, but only a task of srun has the step's count.
    for rank, size, local in (
        ("RANK", "WORLD_SIZE", "LOCAL_RANK"),
        ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
    ):
        if rank in os.environ and size in os.environ:
            return Place(int(os.environ[rank]), int(os.environ[size]), int(os.environ.get(local, 0)))
    return Place()


def _typed_in_srun_shell() -> bool:
    """After `srun -n8 --pty bash`, a command has the variables of the first task, but nobody else runs it.

    An srun or sbatch from that shell hands SLURM_PTY_PORT down to tasks that do all run their command.
    """
    if "SLURM_PTY_PORT" not in os.environ or os.environ.get("SLURM_PROCID") != "0":
        return False
    import psutil

    for parent in psutil.Process().parents():
        with suppress(psutil.Error):
            if parent.name().startswith("slurmstepd"):
                return False
            if parent.name().endswith("sh") and all(word.startswith("-") for word in parent.cmdline()[1:]):
                return True
    return True


def host() -> str:
    """This node's name, as SLURM knows it if it started this process."""
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()
