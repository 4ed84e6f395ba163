"""What a run shares with others: a GPU, whose slots all launches on a machine see, or the host's memory."""

import errno
import hashlib
import os
import socket
import sys

from onward.run.record import Memory

# The one who leases a run's devices tells it in these.
SHARED = "ONWARD_SHARED_MEMORY"  # each `Memory` that others of its own queue use too
LEASED = "ONWARD_LEASED_GPUS"  # those on which another launch may join it
_MOST_SLOTS = 64


def claim(gpu: str, slot: int | str) -> socket.socket | None:
    """Hold one of a GPU's slots against every launch on this machine. None if another has it.

    The claim is an abstract socket's name, on which nothing listens. Unlike a lock file, it needs no
    folder that all users can write, and it too ends with its process.
    """
    holder = socket.socket(socket.AF_UNIX)
    # A SLURM job numbers the GPUs anew, and each cluster on this machine its jobs.
    job = (number := os.environ.get("SLURM_JOB_ID")) and (number, os.environ.get("SLURM_CONF"))
    name = hashlib.sha256(f"{job} {gpu} {slot}".encode()).hexdigest()[:32]
    try:
        if sys.platform == "linux":
            holder.bind(f"\0onward-gpu-{name}")
    except OSError as error:
        holder.close()
        if error.errno != errno.EADDRINUSE:
            raise
        return None
    return holder


def is_held(gpu: str, slot: int | str) -> bool:
    if holder := claim(gpu, slot):
        holder.close()
    return holder is None


def runs_on(gpu: str) -> int:
    return sum(is_held(gpu, slot) for slot in range(_MOST_SLOTS))


def shares(memory: Memory) -> bool:
    """Whether a neighbour may have taken the memory that this run has just found lacking."""
    if memory in os.environ.get(SHARED, "").split():
        return True
    return memory == "gpu" and any(runs_on(gpu) > 1 for gpu in os.environ.get(LEASED, "").split())
