"""The CPUs and memory that a site gives a job which names none."""

import logging
import math
import os
import re
import shutil
from typing import Any

from onward.config.launcher import LauncherSettings
from onward_launchers import scontrol, srun

log = logging.getLogger("onward.launchers")

_ANSWER_SECONDS = 10
# Defaults of this much need no warning.
_ENOUGH_CPUS = 4  # a rank
_ENOUGH_MEGABYTES = 32 * 1024  # a GPU


def advise(settings: LauncherSettings) -> None:
    """Warn if a GPU job would get little, and less than its GPUs' share of a node."""
    options = _options(settings)
    asked = {name for name, value in options.items() if value is not None and value is not False}
    has_cpus = bool(settings.cpus or asked & {"cpus-per-gpu", "mincpus"})
    has_memory = bool(settings.memory or asked & {"mem", "mem-per-cpu", "mem-per-gpu"})
    gpus = settings.gpus_per_node
    ranks = settings.tasks_per_node
    if not gpus or (has_cpus and has_memory):
        return
    site = Site(settings)
    if (node := site.node()) is None:
        if not settings.dry_run:
            log.warning("Without launcher.cpus and launcher.memory, a rank may get 1 CPU and little memory.")
        return
    node_cpus, node_memory, node_gpus = node
    if "exclusive" in asked or site.gives_whole_nodes():
        cpus = node_cpus
    elif settings.cpus:
        cpus = settings.cpus * ranks
    else:
        per_gpu = int(options.get("cpus-per-gpu") or site.default("DefCpuPerGPU"))
        cpus = max(ranks, per_gpu * gpus, int(options.get("mincpus") or 0))
    gets = []
    cure = []
    share = node_cpus * gpus // node_gpus // ranks
    if not has_cpus and (each := cpus // ranks) < min(share, _ENOUGH_CPUS):
        gets.append(f"{each} CPU{'s' * (each > 1)} a rank")
        cure.append(f"launcher.cpus={share}")
    share = node_memory * gpus // node_gpus * 9 // 10  # a node keeps some for itself
    if not has_memory and 0 < (memory := site.memory(cpus, gpus)) < min(share, _ENOUGH_MEGABYTES * gpus):
        gets.append(f"{size(memory)} of memory a node")
        cure.append(f"launcher.memory={size(share // 1024 * 1024 or share)}")
    if gets:
        log.warning(
            f"By this site's defaults the job gets only {' and '.join(gets)}, which may starve its GPUs or "
            f"get it killed. For their share of a node, add {' '.join(cure)}"
        )


def _options(settings: LauncherSettings) -> dict[str, Any]:
    return dict(srun.long_option(key, value, "sbatch") for key, value in settings.sbatch.items())


class Site:
    """What SLURM says of a job's partition, or of the default one. A site that does not answer has no nodes."""

    def __init__(self, settings: LauncherSettings) -> None:
        self._settings = settings
        options = _options(settings)
        partitions = options.get("partition") or settings.partition or os.environ.get("SBATCH_PARTITION")
        clusters = options.get("clusters") or os.environ.get("SBATCH_CLUSTERS")
        partition, cluster = (str(names or "").partition(",")[0] for names in (partitions, clusters))
        self._variables = {**os.environ, **({"SLURM_CLUSTERS": cluster} if cluster else {})}
        wanted = f"PartitionName={partition} " if partition else " Default=YES "
        lines = self._ask("scontrol", "--oneliner", "--all", "show", "partition").splitlines()
        self._partition = next((line for line in lines if wanted in line), "")
        self._config = self._partition and self._ask("scontrol", "show", "config")

    def _ask(self, *command: str) -> str:
        if shutil.which(command[0]) is None:
            return ""
        return scontrol.ask(*command, patience=0, variables=self._variables, timeout=_ANSWER_SECONDS).stdout

    def node(self) -> tuple[int, int, int] | None:
        """The CPUs, megabytes and GPUs of the node with the fewest CPUs a GPU, of those that have enough GPUs."""
        if not (name := re.match(r"PartitionName=(\S+)", self._partition)):
            return None
        kind = (self._settings.gpus or "").rpartition(":")[0]
        listed = self._ask("sinfo", "--noheader", "--exact", f"--partition={name[1]}", "--format=%c %m %G")
        nodes = [
            (int(cpus), int(memory), sum(map(int, re.findall(r"gpu(?::[^,:(]+)?:(\d+)\b", gres))))
            for cpus, memory, gres in re.findall(r"(?m)^(\d+) (\d+) (\S+)", listed)
            if not kind or f":{kind}:" in gres
        ]
        enough = [node for node in nodes if node[2] >= self._settings.gpus_per_node]
        return min(enough, key=lambda node: (node[0] / node[2], node[1] / node[2]), default=None)

    def gives_whole_nodes(self) -> bool:
        return "OverSubscribe=EXCLUSIVE" in self._partition or "select/linear" in self._config

    def default(self, key: str) -> int:
        return _number(key, self._partition) or _number(key, self._config)

    def memory(self, cpus: int, gpus: int) -> int:
        """Megabytes on each node. 0 for no limit."""
        if not re.search(r"SelectTypeParameters *= *\S*MEMORY", f"{self._partition} {self._config}"):
            return 0
        per_node = (
            _number("DefMemPerCPU", text) * cpus or _number("DefMemPerNode", text)
            for text in (self._partition, self._config)
        )
        return self.default("DefMemPerGPU") * gpus or next(filter(None, per_node), 0)


def _number(key: str, text: str) -> int:
    return int(found[1]) if (found := re.search(rf"\b{key} *= *(\d+)", text)) else 0


def size(megabytes: int) -> str:
    return f"{megabytes}M" if megabytes % 1024 else f"{megabytes // 1024}G"


def more_memory(settings: LauncherSettings, run: str) -> str:
    """What to type for a run that has outgrown the job that this process is in."""
    counts = {"NODE": 1, "CPU": int(os.environ.get("SLURM_CPUS_ON_NODE", 1)), "GPU": settings.gpus_per_node}
    had = max(int(os.environ.get(f"SLURM_MEM_PER_{unit}", 0)) * count for unit, count in counts.items())
    if not had:
        return "Resume with more launcher.memory"
    more = math.ceil(2 * had / 1024)
    return f"The job had {size(had)} a node. Run `onward resume {run} launcher.memory={more}G`"
