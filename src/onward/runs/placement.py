"""Which rank this process is, as torchrun, srun or a launcher told it."""

import os
import socket
from typing import NamedTuple


class Place(NamedTuple):
    """A process's rank, the number of ranks, and its rank on its node."""

    rank: int = 0
    size: int = 1
    local: int = 0


def own() -> Place:
    # A batch script has SLURM_NTASKS too, but only a task of srun has the step's count.
    for rank, size, local in (
        ("RANK", "WORLD_SIZE", "LOCAL_RANK"),
        ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
    ):
        if rank in os.environ and size in os.environ:
            return Place(int(os.environ[rank]), int(os.environ[size]), int(os.environ.get(local, 0)))
    return Place()


def host() -> str:
    """This node's name, as SLURM knows it if it started this process."""
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()
