"""This machine's GPUs and CPUs, and their division among the runs of a queue."""

import os
import re
import shutil
import socket
import subprocess
from dataclasses import dataclass
from functools import cache
from itertools import takewhile

from onward.config.launcher import LauncherSettings
from onward.errors import InputError
from onward.run import neighbours
from onward.run.record import Memory, Record

_WHOLE = "whole"  # a further slot, held by a run that lets no other onto its GPU


def wants_gpus(device: str) -> bool:
    return device.lower() in ("auto", "cuda")


def ranks(settings: LauncherSettings, device: str) -> int:
    """Of a run on this machine."""
    if settings.ranks != "auto":
        return settings.ranks
    return max(1, len(gpus())) if wants_gpus(device) else 1


def gpus() -> list[str]:
    """The GPUs that this process may use, as CUDA_VISIBLE_DEVICES names them. ROCm reads that too."""
    for variable in _variables():
        if variable in os.environ:
            return _names(os.environ[variable])
    if "ROCR_VISIBLE_DEVICES" in os.environ and not shutil.which("nvidia-smi"):
        # It hides GPUs at a lower level, and the others are numbered from 0.
        return [str(index) for index in range(len(_names(os.environ["ROCR_VISIBLE_DEVICES"])))]
    return _installed()


def _variables() -> list[str]:
    """Those that choose GPUs, the strongest first."""
    hip = "HIP_VISIBLE_DEVICES" in os.environ and not shutil.which("nvidia-smi")
    return ["HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"] if hip else ["CUDA_VISIBLE_DEVICES"]


def showing(chosen: list[str]) -> dict[str, str]:
    """The variables under which a process sees the `chosen` GPUs, in that order."""
    return dict.fromkeys(_variables(), ",".join(chosen)) if chosen else {}


def _names(visible: str) -> list[str]:
    """The list is read up to the first entry that names no device."""
    names = (name.strip() for name in visible.split(","))
    return list(dict.fromkeys(takewhile(lambda n: n.isdigit() or n.startswith(("GPU-", "MIG-")), names)))


@cache
def _installed() -> list[str]:
    for tool, option in (("nvidia-smi", "--list-gpus"), ("amd-smi", "list"), ("rocm-smi", "--showid")):
        if shutil.which(tool) is None:
            continue
        try:
            answer = subprocess.run([tool, option], capture_output=True, text=True, timeout=60)
        except subprocess.TimeoutExpired:
            raise InputError(f"{tool} does not answer. Name the GPUs in CUDA_VISIBLE_DEVICES.") from None
        # Each fails where the driver has no GPU to drive. They write `GPU 0`, `GPU: 0` and `GPU[0]`.
        if answer.returncode == 0 and (found := set(re.findall(r"(?m)^GPU[ :\[]+(\d+)", answer.stdout))):
            return [str(index) for index in range(len(found))]
    return []


def _physical(gpu: str) -> str:
    """ROCm's filter numbers the GPUs anew."""
    filtered = [] if shutil.which("nvidia-smi") else _names(os.environ.get("ROCR_VISIBLE_DEVICES", ""))
    return filtered[int(gpu)] if gpu.isdigit() and int(gpu) < len(filtered) else gpu


@dataclass(frozen=True)
class Need:
    """The ranks and GPUs that one run takes."""

    ranks: int
    gpus: int
    threads: int | None = None  # of each rank, if the run has its count
    alone: Memory | None = None  # what it shares with no other run

    @property
    def is_solitary(self) -> bool:
        return self.alone == "host" or bool(self.alone and not self.gpus)


class Pool:
    """Leases slots: one GPU for each rank, or one CPU for each rank's thread where there is no GPU."""

    def __init__(
        self, needs: list[Need], gpus: list[str], cpus: int, runs_per_gpu: int, max_parallel: int | None
    ) -> None:
        self._claims: dict[str, dict[int, socket.socket]] = {gpu: {} for gpu in gpus}  # by slot
        self._whole: dict[str, socket.socket] = {}
        self._runs_per_gpu = runs_per_gpu
        self._max_runs = max_parallel or len(needs)
        self._leased: list[Need] = []
        chosen = os.environ.get("OMP_NUM_THREADS", "")
        self._usual_threads = max(1, int(chosen) if chosen.isdigit() else 1)
        # Whoever sets max_parallel has decided how many CPUs a run deserves.
        self._cpus = None if max_parallel else cpus
        on_gpus = min(sum(need.gpus for need in needs), len(gpus) * runs_per_gpu)
        on_cpus = sum(need.ranks for need in needs if not need.gpus)
        largest = sorted((need.ranks for need in needs), reverse=True)[: self._max_runs]
        busiest = min(sum(largest), on_gpus + min(on_cpus, self._cpus or on_cpus))
        # One count for all, since a result must not depend on a run's place in the queue.
        self.threads = max(1, cpus // max(busiest, largest[0]))
        self._side_by_side = busiest > largest[-1]

    def lease(self, need: Need) -> list[str] | None:
        """The GPUs for a run that can start now, or None if it must wait."""
        together = [*self._leased, need]
        if self._leased and (len(together) > self._max_runs or any(each.is_solitary for each in together)):
            return None
        busy = [each.ranks * (each.threads or self._usual_threads) for each in together if not each.gpus]
        if not need.gpus and len(busy) > 1 and self._cpus and sum(busy) > self._cpus:
            return None
        taken: list[str] = []
        for slot in range(self._runs_per_gpu):  # every GPU's first, so that they fill evenly
            for gpu in self._claims:
                if len(taken) < need.gpus and gpu not in taken and self._take(gpu, slot, bool(need.alone)):
                    taken.append(gpu)
        self._leased.append(need)
        if len(taken) < need.gpus:
            self.release(need, taken)
            return None
        return taken

    def _take(self, gpu: str, slot: int, whole: bool) -> bool:
        """Each claims before it looks, so that of two launches at least one sees the other."""
        claims = self._claims[gpu]
        name = _physical(gpu)
        if slot in claims or (whole and claims) or not (holder := neighbours.claim(name, slot)):
            return False
        claims[slot] = holder
        if whole and (mark := neighbours.claim(name, _WHOLE)):
            self._whole[gpu] = mark
            if neighbours.runs_on(name) == 1:
                return True
            self._whole.pop(gpu).close()
        elif not (whole or neighbours.is_held(name, _WHOLE)):
            return True
        claims.pop(slot).close()
        return False

    def variables(self, need: Need, gpus: list[str]) -> dict[str, str]:
        """Those that tell a run whose memory it may find itself short of."""
        others = self._side_by_side and not need.is_solitary
        # Runs that lease no GPU may all be on the same one, as with device=cuda:0 or mps.
        on_one_gpu = self._runs_per_gpu > 1 or not gpus
        shared = {"host": others, "gpu": others and on_one_gpu and not need.alone}
        return {
            neighbours.SHARED: " ".join(memory for memory in shared if shared[memory]),
            neighbours.LEASED: "" if need.alone else " ".join(map(_physical, gpus)),
        }

    def release(self, need: Need, gpus: list[str]) -> None:
        self._leased.remove(need)
        for gpu in gpus:
            self._claims[gpu].pop(max(self._claims[gpu])).close()
            if gpu in self._whole:
                self._whole.pop(gpu).close()


def need(ranks: int, device: str, record: Record | None = None) -> Need:
    available = len(gpus()) if wants_gpus(device) else 0
    if 0 < available < ranks:
        raise InputError(
            f"launcher.ranks={ranks} needs a GPU each, and {available} can be seen. "
            "Lower it, widen CUDA_VISIBLE_DEVICES, or set device=cpu."
        )
    own = (record.threads_for(ranks), record.needs_alone()) if record else (None, None)
    return Need(ranks, ranks if available else 0, *own)


_foreground: list[Pool] = []


def lease_for_this_process(device: str, runs_per_gpu: int) -> bool:
    """Put a free GPU first in this process's list, and hold it until exit. False if all are taken."""
    if _foreground or not wants_gpus(device) or not (visible := gpus()):
        return True
    pool = Pool([Need(1, 1)], visible, 1, runs_per_gpu, None)
    if (taken := pool.lease(Need(1, 1))) is None:
        return False
    _foreground.append(pool)
    os.environ.update(pool.variables(Need(1, 1), taken))
    if taken != visible[:1]:  # the others stay in sight, for a user's code that places a model on one
        os.environ.update(showing([*taken, *(gpu for gpu in visible if gpu not in taken)]))
    return True
