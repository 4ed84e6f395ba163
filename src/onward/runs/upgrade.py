"""What runs of earlier releases meant by what they stored."""

from typing import Any

from onward.runs import disk
from onward.runs.checkpoints import Checkpoint
from onward.runs.directory import Run
from onward.settings import resolvers


def data_seed(checkpoint: Checkpoint) -> int | None:
    """Of a checkpoint from before `data_seed`: the data was built with the run's first `seed`, or by a script."""
    config = disk.read_yaml(checkpoint.path / "config.yaml")
    run = Run(checkpoint.path.parent.parent)
    first: Any = run.read().data_seed if run.exists() else None
    seed = config.get("seed", 0) if first is None else first
    return int(resolvers.resolve({"seed": seed}, "seed")) if "data" in config else None


def splits_by_seed(run: Run) -> bool:
    """Whether the run was made before `data_seed`, or has been added to a sweep that was."""
    oldest = Run(run.path.with_name("run_0"))
    runs = [run, oldest] if run.read().sweep and oldest.exists() else [run]
    return any("data_seed" not in each.config() for each in runs)
