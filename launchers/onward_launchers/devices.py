"""This machine's GPUs and CPUs, and their division among the runs of a queue."""

import os
import shutil
import subprocess
from dataclasses import dataclass
from functools import cache
from itertools import takewhile

from onward.errors import InputError


def wants_gpus(device: str) -> bool:
    return device.lower() in ("auto", "cuda")


def gpus() -> list[str]:
    """The GPUs that this process may use, as CUDA_VISIBLE_DEVICES names them."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return _installed()
    # CUDA reads the list up to the first entry that names no device.
    names = (name.strip() for name in visible.split(","))
    return list(dict.fromkeys(takewhile(lambda n: n.isdigit() or n.startswith(("GPU-", "MIG-")), names)))


@cache
def _installed() -> list[str]:
    if shutil.which("nvidia-smi") is None:
        return []
    try:
        answer = subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, text=True, timeout=60)
    except subprocess.TimeoutExpired:
        raise InputError("nvidia-smi does not answer. Name the GPUs in CUDA_VISIBLE_DEVICES.") from None
    # It fails where the driver has no GPU to drive.
    lines = answer.stdout.splitlines() if answer.returncode == 0 else []
    return [str(index) for index in range(sum(line.startswith("GPU ") for line in lines))]


@dataclass(frozen=True)
class Need:
    """The ranks and GPUs that one run takes."""

    ranks: int
    gpus: int


class Pool:
    """Leases slots: one GPU for each rank, or one CPU for each rank's thread where there is no GPU."""

    def __init__(
        self, needs: list[Need], gpus: list[str], cpus: int, runs_per_gpu: int, max_parallel: int | None
    ) -> None:
        self._users = dict.fromkeys(gpus, 0)
        self._runs_per_gpu = runs_per_gpu
        self._max_runs = max_parallel or len(needs)
        self._leased: list[Need] = []
        chosen = os.environ.get("OMP_NUM_THREADS", "")
        # Whoever sets max_parallel has decided how many CPUs a run deserves.
        self._cpu_slots = None if max_parallel else cpus // max(1, int(chosen) if chosen.isdigit() else 1)
        on_gpus = min(sum(need.gpus for need in needs), len(gpus) * runs_per_gpu)
        on_cpus = sum(need.ranks for need in needs if not need.gpus)
        largest = sorted((need.ranks for need in needs), reverse=True)[: self._max_runs]
        busiest = min(sum(largest), on_gpus + min(on_cpus, self._cpu_slots or on_cpus))
        # One count for all, since a result must not depend on a run's place in the queue.
        self.threads = max(1, cpus // max(busiest, largest[0]))

    def lease(self, need: Need) -> list[str] | None:
        """The GPUs for a run that can start now, or None if it must wait."""
        free = [gpu for gpu, users in self._users.items() if users < self._runs_per_gpu]
        if len(self._leased) >= self._max_runs or len(free) < need.gpus:
            return None
        busy = sum(other.ranks for other in self._leased if not other.gpus)
        if not need.gpus and busy and self._cpu_slots is not None and busy + need.ranks > self._cpu_slots:
            return None
        taken = sorted(free, key=self._users.__getitem__)[: need.gpus]
        for gpu in taken:
            self._users[gpu] += 1
        self._leased.append(need)
        return taken

    def release(self, need: Need, gpus: list[str]) -> None:
        self._leased.remove(need)
        for gpu in gpus:
            self._users[gpu] -= 1
