"""The checkpoint that a user names: one of a run, or a folder on its own, as MLflow keeps it."""

import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from onward.errors import InputError
from onward.job import execution
from onward.runs import disk
from onward.runs.checkpoints import WEIGHTS_TREE, Checkpoint, is_checkpoint
from onward.runs.directory import Run
from onward.settings import resolvers, trees

if TYPE_CHECKING:
    from onward.engine.results import Results

log = logging.getLogger(__name__)


class Trained(NamedTuple):
    """A verified checkpoint, and its run if it lies in one."""

    checkpoint: Checkpoint
    run: Run | None

    @classmethod
    def open(cls, given: str | Path, which: str | None, default: str = "latest") -> "Trained":
        """`which` is what the user chose. A `default` of `best` gives way to the latest, if none has a score."""
        path = Run(given).path
        if not Run(path).exists() and (path / "MLmodel").is_file():
            path /= "data/checkpoint"
        if Run(path).exists() or not is_checkpoint(path):
            run = Run.open(given)
            return cls(run.checkpoints.choose_or(which, default), run)
        checkpoint = Checkpoint.open(path.resolve())
        if which is not None and which.removeprefix("step_").lstrip("0") != str(checkpoint.step).lstrip("0"):
            raise InputError(f"{given} is one checkpoint, so there is no {which} to choose. Name its run.")
        _warn_if_unscored(checkpoint)
        around = Run(checkpoint.path.parent.parent)
        in_a_run = checkpoint.path.parent == around.checkpoints.path and around.exists()
        return cls(checkpoint, around if in_a_run else None)

    def __str__(self) -> str:
        return str(self.run or Run(self.checkpoint.path))

    def config(self) -> dict[str, Any]:
        """The one that the checkpoint was made with."""
        return trees.with_defaults(disk.read_yaml(self.checkpoint.path / "config.yaml"))

    def changed_config(self, words: list[str]) -> dict[str, Any]:
        """With the overrides that were typed. This enters the launch directory."""
        from onward.job.changing import Changer
        from onward.job.composing import Composed, Composer

        self.require_buildable()
        if self.run is not None:
            config = Changer(self.run, words)(self.run, self.config()).config
        else:
            composer = Composer()
            config = composer.change(Composed(self.config(), {}), composer.parse(words)).config
        self.enter()
        return config

    def require_buildable(self) -> None:
        if "model" not in self.config():
            raise InputError(
                f"{self} was made by a script, which alone can build its model. Run the script again, "
                "and call its trainer's evaluate() or predict()."
            )

    def enter(self) -> None:
        """Stand where the config's relative paths and modules are found."""
        if self.run is None:
            execution.make_importable()
        else:
            execution.enter(self.run)
            execution.fall_back_on_frozen_code(self.run)

    @contextmanager
    def results(self, config: Mapping[str, Any], *, as_trained: bool = False) -> Iterator["Results"]:
        """Build the job. `as_trained`: the model's sizes are the checkpoint's, which new data may not know."""
        from onward.engine.trainer import results_of
        from onward.job import building, loading

        info = loading.saved_info(self.checkpoint) if as_trained else {}
        trainer = building.build_trainer(resolvers.resolve(config), self.run, self.checkpoint, info)
        with results_of(trainer, self.run, self.checkpoint, trees.diff(self.config(), config)) as results:
            yield results


def _warn_if_unscored(checkpoint: Checkpoint) -> None:
    if not checkpoint.has_only_weights:
        return
    if WEIGHTS_TREE in checkpoint.files:
        lacking = json.loads(disk.read_bytes(checkpoint.path / WEIGHTS_TREE)).get("unscored")
    else:
        lacking = "hooks.ema" in str(disk.read_yaml(checkpoint.path / "config.yaml").get("hooks"))
    if lacking:
        log.warning(
            f"{checkpoint.path} has the trained weights alone, and the run's scores also rest on an average or on "
            "the task's state. For those, name the run, or set mlflow.checkpoints=full."
        )
