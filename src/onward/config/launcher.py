"""The settings under `launcher`."""

import math
import re
from dataclasses import dataclass, field
from typing import Any, Literal

from onward.config.fields import check, defaults, setting
from onward.config.spans import parse_span
from onward.errors import InputError

_CLOCK = re.compile(r"(?:(\d+)-)?(\d+(?::\d+){0,2})")
_AMOUNT = r"(?:\d+\.?\d*|\.\d+)\s*[a-z]+\s*"
_LONGEST_DEFAULT_WARNING = 180
_BUILT_IN = {"local": "onward_launchers.local.LocalQueue", "slurm": "onward_launchers.slurm.Slurm"}
FOREGROUND = "onward_launchers.local.Foreground"


@dataclass(frozen=True)
class LauncherSettings:
    """Where a run executes, and the resources that it asks for."""

    kind: Literal["local", "slurm"] = setting("local", "Set by `launcher=local` or `launcher=slurm`.")
    ranks: int | Literal["auto"] = setting(
        1, "Processes per node. `auto`: one for each GPU, or one without GPUs.", positive=True
    )
    max_parallel: int | None = setting(None, "Runs of a sweep at once.", positive=True)
    runs_per_gpu: int = setting(1, "Runs of a sweep that may share a GPU.", positive=True)
    jobs: int | None = setting(
        None,
        "SLURM: pack a sweep's runs into this many jobs. Null: one for each run, or as many as `runs_per_gpu` implies.",
        positive=True,
    )
    check_data: bool = setting(True, "Build the data and model before queueing. False: only the nodes can.")
    nodes: Any = setting(
        1,
        "SLURM: nodes for each run. With `strategy=elastic` also a range, as 1-4: each attempt takes what is free.",
    )
    gpus: str | None = setting(None, "SLURM: GPUs per node, as 4 or a100:4. Null: none.")
    cpus: int | None = setting(None, "SLURM: CPUs per rank. Null: the site's default.", positive=True)
    memory: str | None = setting(None, "SLURM: memory per node, as 64G. Null: the site's default.")
    time: str | None = setting(
        None, "SLURM: limit of one attempt, as 12:00:00, 2h or 90 (minutes). Null: the partition's."
    )
    warning: str | None = setting(
        None, "SLURM: save and requeue this long before the limit. Null: 3min, or a quarter of a short limit."
    )
    partition: str | None = setting(None, "SLURM: the partition.")
    account: str | None = setting(None, "SLURM: the account to charge.")
    qos: str | None = setting(None, "SLURM: the quality of service.")
    constraint: str | None = setting(None, "SLURM: features that the nodes must have.")
    mail: str | None = setting(None, "SLURM: the address to tell when a job ends or fails.")
    setup: list[str] = setting([], "SLURM: shell lines to run before each attempt.")
    sbatch: dict[str, Any] = setting({}, "SLURM: other sbatch options, as `+launcher.sbatch.exclusive=true`.")
    srun: Any = setting(None, "SLURM: options for srun, as `+launcher.srun.container-image=pytorch.sqsh`.")
    python: Any = setting(None, "SLURM: the command that starts Python on a node. Null: this Python.")
    retries: int = setting(
        3,
        "On SLURM or in a local search: how often to start again after attempts in a row that saved no progress.",
        least=0,
    )
    wait: bool = setting(False, "SLURM: wait for the runs, and exit with their code.")
    dry_run: bool = setting(
        False, "List a sweep's runs and cost, print SLURM's batch script, and launch nothing."
    )
    option: dict[str, Any] = field(default_factory=dict)  # a `_target_`, with the keys that are its own

    def __post_init__(self) -> None:
        ends = re.fullmatch(r"(\d+)\s*-\s*(\d+)", str(self.nodes).strip())
        counts = [
            check("launcher.nodes", each, int, positive=True)
            for each in (ends.groups() if ends else [self.nodes])
        ]
        if counts[0] > counts[-1]:
            raise InputError(f"launcher.nodes={self.nodes} is empty. Put the fewest first, as in 1-4.")
        object.__setattr__(
            self, "nodes", counts[0] if counts[0] == counts[-1] else f"{counts[0]}-{counts[1]}"
        )
        for key in ("time", "warning"):
            if getattr(self, key) is not None:
                _seconds(getattr(self, key), key)
        if self.gpus is not None and self.gpus.lower().endswith(
            "auto"
        ):  # a site profile's may follow `ranks`
            raise InputError(
                f"launcher.gpus={self.gpus} is no count. Set one, as in 4, for ranks=auto to follow."
            )
        if self.gpus is not None and not re.fullmatch(r"([\w.-]+:)?\d+", self.gpus):
            raise InputError(f"launcher.gpus={self.gpus} must be a count per node, as in 4 or a100:4.")
        if self.memory is not None and not re.fullmatch(r"0|\d+(\.\d+)?\s*[KMGT](I?B)?", self.memory.upper()):
            raise InputError(f"launcher.memory={self.memory} must be a size with a unit, as in 64G or 500M.")

    @property
    def target(self) -> str:
        return str(self.option.get("_target_") or _BUILT_IN[self.kind])

    @property
    def is_default(self) -> bool:
        """Whether the run stays on this machine, with nobody asked to schedule it."""
        return self.target == _BUILT_IN["local"]

    @property
    def fewest_nodes(self) -> int:
        return int(str(self.nodes).partition("-")[0])

    @property
    def most_nodes(self) -> int:
        return int(str(self.nodes).rpartition("-")[2])

    def nodes_for(self, ranks: int) -> int:
        """How many an attempt with that many ranks has got."""
        return min(self.most_nodes, max(self.fewest_nodes, ranks // self.tasks_per_node))

    @property
    def tasks_per_node(self) -> int:
        """The ranks on each node of a detached job."""
        return max(1, self.gpus_per_node) if self.ranks == "auto" else self.ranks

    @property
    def gpus_per_node(self) -> int:
        """Of a SLURM job, however they were asked for."""
        options = {key.lstrip("-").replace("_", "-"): value for key, value in self.sbatch.items()}
        gres = options.get("gres", f"gpu:{self.gpus or 0}")
        counts = [sum(int(each) for each in re.findall(r"gpu(?::[^,:]+)?:(\d+)\b", str(gres)))]
        tasks = 0 if self.ranks == "auto" else self.ranks
        for key, share in (("gpus-per-node", 1), ("gpus-per-task", tasks), ("gpus", 1 / self.most_nodes)):
            if count := re.search(r"(?:^|:)(\d+)$", str(options.get(key))):
                counts.append(math.floor(int(count[1]) * share + 1e-9))
        return max(counts)

    @property
    def time_minutes(self) -> int | None:
        """The limit as SLURM keeps it, rounded up to whole minutes."""
        return None if self.time is None else math.ceil(_seconds(self.time, "time") / 60)

    @property
    def warning_seconds(self) -> int:
        if self.warning is not None:
            return _seconds(self.warning, "warning")
        minutes = self.time_minutes
        return min(_LONGEST_DEFAULT_WARNING, minutes * 60 // 4) if minutes else _LONGEST_DEFAULT_WARNING


def chosen_anew(stored: dict[str, Any], fresh: dict[str, Any]) -> dict[str, Any]:
    """The section of a run that is given another launcher. It keeps its ranks, on which the bits depend."""
    usual = defaults(LauncherSettings)
    kept = {key: value for key, value in stored.items() if key in usual}
    changed = {key: value for key, value in fresh.items() if key not in usual or value != usual[key]}
    return {**kept, **({"nodes": 1} if fresh["kind"] == "local" else {}), **changed, "kind": fresh["kind"]}


def _seconds(value: str, key: str) -> int:
    """A time in one of sbatch's forms, or with units."""
    text = value.strip().lower()
    seconds = 0.0
    if clock := _CLOCK.fullmatch(text):
        parts = [int(part) for part in clock[2].split(":")]
        sizes = (3600, 60, 1) if clock[1] or len(parts) == 3 else (60, 1)
        seconds = int(clock[1] or 0) * 86400 + sum(n * size for n, size in zip(parts, sizes, strict=False))
    elif re.fullmatch(r"\d*\.\d+", text):
        seconds = float(text) * 60
    elif re.fullmatch(f"({_AMOUNT})+", text):
        try:
            spans = [parse_span(amount) for amount in re.findall(_AMOUNT, text)]
        except InputError:
            spans = []
        if all(span.unit == "seconds" for span in spans):
            seconds = sum(span.amount for span in spans)
    if seconds <= 0:
        minutes = f"{text[:-1]}min" if re.fullmatch(r"\d+m", text) else "30min"
        raise InputError(
            f"launcher.{key}={value} is not a length of time. Write it as {minutes}, 90s, 2h or 12:00:00."
        )
    return math.ceil(seconds)
