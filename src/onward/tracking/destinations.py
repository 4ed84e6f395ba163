"""The trackers that a run goes to: MLflow, and those in `mirrors`. Imports none of them."""

import logging
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from onward.config import fields, resolvers, targets
from onward.errors import InputError
from onward.run.directory import Run
from onward.tracking import bookkeeping
from onward.tracking.copier import Activity
from onward.tracking.mlflow import uris
from onward.tracking.mlflow.destination import MlflowDestination
from onward.tracking.tracker import Tracker

log = logging.getLogger(__name__)

DEFAULT = MlflowDestination.name
# What this process has already said will keep runs out of a tracker.
warned_obstacles: set[str] = set()

# The title and the class of each built-in tracker. Its name is also its package's and its extra's.
_BUILT_IN = {
    "tensorboard": ("TensorBoard", "onward.tracking.tensorboard.TensorBoardTracker"),
    "wandb": ("W&B", "onward.tracking.wandb.WandbTracker"),
}
_NAME = re.compile("|".join([r"\w+(\.\w+)+", *_BUILT_IN]))


class TargetDestination:
    """Builds trackers from a `_target_`, with the arguments that each run's `mirrors` gives it."""

    cure = "Sync again once it works."

    def __init__(self, name: str) -> None:
        self.name = name
        self.title, self._target = _BUILT_IN.get(name, (name, name))
        self.deferred: dict[str, tuple[Run, Callable[[], None]]] = {}

    def is_live(self, run: Run) -> bool:
        return self.name in _mirrors(run.config())

    def describe_obstacle(self, run: Run) -> str | None:
        if self.name in _BUILT_IN:
            return self._describe_missing_package()
        module = self.name.partition(".")[0]
        if module in sys.modules or find_spec(module) or PathFinder.find_spec(module, _users_folders(run)):
            return None
        return f"mirrors names {self.name}, but there is no module {module}."

    def _describe_missing_package(self) -> str | None:
        if (spec := find_spec(self.name)) and spec.origin:  # a project's wandb/ folder has none
            return None
        return f"The {self.name} package is not installed. Run `pip install {self.name}`."

    def is_own(self, run: Run) -> bool:
        return True

    def address(self, run: Run) -> str:
        return self.name

    def lock(self, run: Run, address: str) -> bookkeeping.Lock:
        return bookkeeping.Lock(run.path / f".{self.name}" / "lock")

    def connect(self, address: str, activity: Activity) -> Callable[[Run], Tracker]:
        if self.name in _BUILT_IN:
            if missing := self._describe_missing_package():
                raise InputError(missing)
            if check := getattr(import_module(f"{__package__}.{self.name}"), "check_access", None):
                check()
        return self._build

    def _build(self, run: Run) -> Tracker:
        # Last, so that no file of the user's is imported in place of a library.
        sys.path += [each for each in _users_folders(run) if each not in sys.path]
        config = run.config()
        node = {**_mirrors(config).get(self.name, {}), "_target_": self._target}
        # Resolved alone: a variable that another tracker needs may not be set in this shell.
        node = resolvers.resolve({**config, "mirrors": node}, "mirrors")
        tracker: Tracker = targets.instantiate(node, "mirrors", {})
        return tracker


def _users_folders(run: Run) -> list[str]:
    return [str(Path.cwd()), str(run.launch_dir())]


Destination = MlflowDestination | TargetDestination


def named(
    name: str, *, uri: str | None = None, packager: Sequence[str] = (), syncing: bool = False
) -> Destination:
    """`name` as `onward sync --to` takes it. The other arguments are MLflow's."""
    if name == DEFAULT:
        return MlflowDestination(uri, packager, syncing=syncing)
    if not _NAME.fullmatch(name):
        known = ", ".join([DEFAULT, *_BUILT_IN])
        raise InputError(f"{name} is not a tracker. Name {known}, or a class of your own as module.Name.")
    if uri is not None:
        raise InputError(f"--uri names an MLflow store, so it cannot go with --to {name}. Leave one out.")
    return TargetDestination(name)


def names(run: Run) -> list[str]:
    return [DEFAULT, *_mirrors(run.config())]


def _mirrors(config: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    """Each entry of `mirrors` as a mapping, by its `_target_`."""
    found: dict[str, Mapping[str, Any]] = {}
    for entry in fields.check("mirrors", config.get("mirrors"), list[Any]):
        node = entry if isinstance(entry, Mapping) else {"_target_": entry}
        name = str(node.get("_target_"))
        if not _NAME.fullmatch(name):
            raise InputError(
                f"mirrors cannot hold {entry}. Write module.Name, {', '.join(_BUILT_IN)}, or {{_target_: NAME, ...}}."
            )
        if name.startswith("__main__."):
            raise InputError(
                f"mirrors names {name}, which the side process cannot import. Move it to a module."
            )
        if name in found:
            raise InputError(
                f"mirrors has {name} twice, and `onward sync --to` finds it by name. Remove one."
            )
        found[name] = node
    return found


def check_config(config: Mapping[str, Any]) -> None:
    """Refuse a tracker that could never be filled."""
    uris.check_config(config)
    _mirrors(config)


def announce(run: Run) -> None:
    """Say at launch what will keep the run out of MLflow, unless that was asked for."""
    default = MlflowDestination()
    with suppress(InputError):  # a variable of the URI is unset, which whoever opens the store reports
        if obstacle := default.describe_obstacle(run):
            warn_of_obstacle(default, obstacle)
    if uris.is_kept_off_network_disk(run):
        log.info(
            "The MLflow store is SQLite on a network file system, so runs do not write to it as they train. "
            "`onward ui` and `onward sync` fill it."
        )


def warn_of_obstacle(destination: Destination, obstacle: str) -> None:
    if obstacle not in warned_obstacles:
        warned_obstacles.add(obstacle)
        command = f"onward sync{flag(destination)}"
        log.warning(
            f"{obstacle} Training goes on without {destination.title}, and `{command}` can fill it later."
        )


def flag(destination: Destination) -> str:
    """What `onward sync` needs to fill it."""
    return "" if destination.name == DEFAULT else f" --to {destination.name}"
