"""The model that a user names, as it was trained: its checkpoint, its config and its code."""

import logging
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onward.checkpoint import layout, result
from onward.config import resolvers, targets, trees
from onward.errors import InputError, abridge
from onward.results import imports
from onward.run import changes, upgrade
from onward.run.checkpoints import Checkpoint, DamagedError
from onward.run.directory import Run, make_importable

if TYPE_CHECKING:
    from onward.train.scoring import Results

log = logging.getLogger(__name__)

LOGGED_CODE = "project"  # in a logged model's folder


@dataclass(frozen=True)
class CheckpointSource:
    """A verified checkpoint, its run if it lies in one, and whether today's code is to compute with it."""

    checkpoint: Checkpoint
    run: Run | None
    current_code: bool = False

    @classmethod
    def open(cls, given: str | Path, which: str | None, *, current_code: bool = False) -> "CheckpointSource":
        """The result of `given`, unless `which` names another checkpoint."""
        found = result.find(given, which)
        if which is None and (unfinished := result.describe_unfinished(given)):
            log.warning(f"{unfinished}. Its result so far is {found}.")
        return cls(*found, current_code)

    def __str__(self) -> str:
        return str(self.run or Run(self.checkpoint.path))

    def changed_config(self, overrides: list[str]) -> dict[str, Any]:
        """With the overrides that were typed. This enters the launch directory."""
        from onward.config.composing import Composed, Composer

        self.require_buildable()
        self.enter()
        if self.run is not None:
            return changes.apply_resume_overrides(self.run, overrides, self._with_newest_data()).config
        composer = Composer()
        return composer.change(Composed(self.checkpoint.config(), {}), composer.parse(overrides)).config

    def _with_newest_data(self) -> dict[str, Any]:
        return {**self.checkpoint.config(), "data": self.data_checkpoint.config().get("data")}

    @cached_property
    def data_checkpoint(self) -> Checkpoint:
        """The one whose data is read, and compared with what that was then.

        A later resume may have named the data's new place, or a test set, and left the validation set as it was.
        """
        own = self.checkpoint.config().get("data")
        found = self.run.checkpoints.all() if self.run else []
        for later in reversed([each for each in found if each.step > self.checkpoint.step]):
            try:
                later.verify([layout.CONFIG, layout.tree_file(0)])
                later.tree()  # now, since a run that is training may prune it
            except DamagedError as error:  # the one before it may tell as much
                log.debug(error)
                continue
            data = later.config().get("data")
            alike = trees.targets({"data": data}) == trees.targets({"data": own})
            return later if alike and later.era == self.checkpoint.era and data != own else self.checkpoint
        return self.checkpoint

    def require_buildable(self) -> None:
        if "model" not in self.checkpoint.config():
            raise InputError(
                f"{self} was made by a script, which alone can build its model. Run the script again, "
                "and call its trainer's evaluate() or predict()."
            )

    def enter(self) -> None:
        """Stand where the config's relative paths and today's modules are found."""
        if self.run is None:
            make_importable()
        else:
            self.run.enter()

    def code(self, *, required: bool = True) -> imports.Code:
        """The code that computes with the weights. Unless it is `required`, today's may replace what is gone."""
        return imports.Code(self._folders(required))

    def _folders(self, required: bool) -> list[str]:
        if self.current_code:
            return []
        home = self.run.launch_dir() if self.run else Path.cwd()
        if self.run is None and (logged := self.checkpoint.path / LOGGED_CODE).is_dir():
            return [str(logged), str(home)]
        needed = required and not all(
            map(imports.is_library, trees.target_modules([self.checkpoint.config()]))
        )
        frozen = self.run.frozen_path(self.checkpoint.step) if self.run else [str(home)]
        if frozen == [str(home)]:
            if needed:
                log.warning(f"{self} has no frozen code, so today's computes with it, edited or not.")
            return frozen
        if os.path.isdir(frozen[0]):
            return imports.in_place_if_unedited(list(filter(os.path.isdir, frozen)), home)
        if needed:
            raise InputError(
                f"The code that trained {self} is gone from {frozen[0]}. Put it back: a sweep keeps it for "
                "all its runs. Or use today's code, with --code current."
            )
        return [str(home)]

    @contextmanager
    def importing(self, config: Mapping[str, Any], typed: Collection[str] = ()) -> Iterator[dict[str, Any]]:
        """Inside, imports give the run's code. The config that is yielded holds today's for what an override names.

        `typed` are the overrides' keys.
        """
        resolved = resolvers.resolve(config)
        stored = trees.targets(self.checkpoint.config())
        named = {
            key: _located(key, target)
            for key, target in trees.targets(resolved).items()
            if any(f"{key}.".startswith((f"{each}.", f"{each}[")) for each in typed) or key not in stored
        }
        with self.code().active():
            yield _with_targets(resolved, named)

    @contextmanager
    def results(
        self, config: Mapping[str, Any], typed: Collection[str], scored: str | None = None
    ) -> Iterator["Results"]:
        """Build the job around the checkpoint. `scored` is the split whose labels are to be trusted."""
        from onward.checkpoint import huggingface
        from onward.results.loading import SavedJob
        from onward.train import from_config
        from onward.train.scoring import require_same_data
        from onward.train.trainer import results_of

        job = SavedJob(self.checkpoint)
        if job.reader.lacks_task() or upgrade.lacks_average(self.checkpoint):
            raise InputError(
                f"{self.checkpoint.path} has weights alone, and the run's scores also rest on the task's state or an "
                "average. Name the run, or download the checkpoint from its artifacts after `onward sync RUN`."
            )
        differences = trees.diff(self.checkpoint.config(), config)
        named = _names_data([*typed, *trees.diff(self._with_newest_data(), config)])
        saved = job.info
        with self.importing(config, typed) as resolved:
            data = job.build_data(resolved)
            if scored is not None:
                _require_same_classes(data.info.get("class_names"), saved.get("class_names"))
            if scored is not None and not (named or self.current_code):
                require_same_data(data, scored, self.data_checkpoint)
            if named or _names_data(differences):  # a flag that the model does not take describes the batches
                takes = targets.parameters(from_config.target_of(resolved, "model"))
                saved = {
                    name: each for name, each in saved.items() if name in takes or type(each) is not bool
                }
            data.info = {**data.info, **saved}
            trainer = from_config.trainer_for(data, resolved, huggingface.model_info(self.checkpoint))
            with results_of(trainer, self.run, self.checkpoint, differences) as results:
                yield results


def _names_data(keys: Iterable[str]) -> bool:
    return any(trees.section(key) in ("data", "data_seed") for key in keys)


def _require_same_classes(now: Any, trained: Any) -> None:
    if now is not None and trained is not None and list(now) != list(trained)[: len(now)]:
        raise InputError(
            f"The data's classes are {abridge(now)}, and the run's were {abridge(trained)}, so its labels mean "
            "other things. Give your data function the argument class_names, and it is handed the run's."
        )


def keys_of(overrides: list[str]) -> list[str]:
    return [each.lstrip("+~").partition("=")[0] for each in overrides]


def _located(key: str, target: str) -> Any:
    owner, _, field = key.rpartition(".")
    found: Any = targets.locate(target, owner, field)
    if field != "_target_":  # a reward or score is logged by the name that was typed
        found = partial(found)
        found.__name__ = target
    return found


def _with_targets(node: Any, targets: Mapping[str, Any], key: str = "") -> Any:
    if isinstance(node, Mapping):
        return {name: _with_targets(each, targets, f"{key}.{name}") for name, each in node.items()}
    if isinstance(node, list):
        return [_with_targets(each, targets, f"{key}[{index}]") for index, each in enumerate(node)]
    return targets.get(key[1:], node)
