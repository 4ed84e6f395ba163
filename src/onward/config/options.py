"""The options of config groups, and the optimizer, scheduler, strategy and launcher that a run chooses."""

import os
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from onward.config import fields, resolvers, targets, yaml_files
from onward.config.launcher import FOREGROUND, LauncherSettings
from onward.config.schema import ComponentSettings, Settings
from onward.errors import InputError, suggest

_PACKAGE = Path(__file__).parents[1]
# A wheel holds the configs inside the package; a checkout keeps them at its top.
PACKAGED = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parents[1] / "conf"
_DEFAULTS = {"optimizer": "adamw", "scheduler": "cosine"}
# Runs store these by name. Frozen code has no conf/ to look them up in.
_STRATEGIES = {
    "single": "onward.parallel.strategy.Single",
    "ddp": "onward.parallel.ddp.DDP",
    "elastic": "onward.parallel.elastic.Elastic",
    "fsdp": "onward.parallel.fsdp.FSDP",
    "hsdp": "onward.parallel.fsdp.HSDP",
}
_LAUNCHER_METHODS = ("check", "submit", "state", "cancel")
_IF_NULL = {"optimizer": "adamw", "scheduler": "constant"}
TARGET_GROUPS = ("model", "data", "task", "optimizer", "scheduler")
GROUPS = (*TARGET_GROUPS, "launcher", "hooks", "experiment")


def search_path(folders: Sequence[str] = ()) -> list[Path]:
    """`folders`, then ./conf, then the configs that Onward ships."""
    if missing := [folder for folder in folders if not Path(folder).expanduser().is_dir()]:
        raise InputError(f"The config folder {missing[0]} does not exist. Check the path.")
    paths = [Path(each).expanduser().resolve() for each in [*folders, "conf", str(PACKAGED)]]
    return [path for path in dict.fromkeys(paths) if path.is_dir()]


def expand(group: str, value: Any, base: Any, key: str) -> dict[str, Any]:
    """An optimizer, scheduler or strategy as a mapping with a `_target_`.

    `value` is an option's name, a class, a `functools.partial`, or a mapping, which without a `_target_`
    changes `base`.
    """
    if isinstance(value, str):
        return expand(group, _read_option(group, value, key), base, key)
    if isinstance(value, partial):
        if value.args:
            raise InputError(f"{key} is a partial with positional arguments. Give them by name.")
        return {"_target_": value.func, **value.keywords}
    if callable(value):
        return {"_target_": value}
    if not isinstance(value, Mapping):
        raise InputError(
            f"{key} must be an option's name, a class or a mapping: Onward builds the {group} itself."
        )
    own = {name: item for name, item in value.items() if name not in ("_partial_", "_convert_")}
    return own if "_target_" in own else {**expand(group, base, None, key), **own}


def files(group: str) -> dict[str, Path]:
    """The group's options, by name."""
    return {path.stem: path for folder in reversed(search_path()) for path in (folder / group).glob("*.yaml")}


def _read_option(group: str, name: str, key: str) -> dict[str, Any]:
    """An option's file. Hydra, which is slow to import, is asked only if that has a `defaults` list."""
    paths = files(group)
    if name not in paths:
        raise InputError(f"{key}={name} is not an option. {suggest(name, paths)}")
    content = yaml_files.load(paths[name])
    if "defaults" not in content:
        return content
    from onward.config.hydra_adapter import HydraAdapter

    return dict(
        HydraAdapter(search_path()).compose([f"+{group}={resolvers.quoted(name)}"]).job.get(group, {})
    )


class Choice:
    """An optimizer, scheduler or strategy: what to call, with which arguments, and the key that chose it."""

    def __init__(self, spec: Mapping[str, Any], key: str) -> None:
        self.spec = spec
        self.key = key
        self.target = targets.locate(spec["_target_"], key)
        self.given = {name: value for name, value in spec.items() if name != "_target_"}

    def replace(self, *without: str, **changes: Any) -> "Choice":
        kept = {name: value for name, value in self.spec.items() if name not in without}
        return Choice({**kept, **changes}, self.key)

    def arguments(self, *without: str) -> dict[str, Any]:
        """With any nested `_target_` built anew."""
        wanted = {name: value for name, value in self.given.items() if name not in without}
        # SAM and its like build this one themselves, so it is handed over unbuilt.
        if isinstance(base := wanted.get("base_optimizer"), Mapping):
            wanted["base_optimizer"] = {"_partial_": True, **base}
        elif isinstance(base, str) and "." in base:
            wanted["base_optimizer"] = targets.locate(base, f"{self.key}.base_optimizer")
        return dict(targets.build(wanted, self.key))

    def inner(self, name: str) -> "Choice":
        """The optimizer under `name`: Muon's `rest`, or the one that a wrapper wraps. It inherits what is decayed."""
        key = f"{self.key}.{name}"
        own = self.given.get(name, {})
        if isinstance(own, str) and "." in own:
            own = {"_target_": own}
        spec = expand("optimizer", own, "adamw", key)
        written = own if isinstance(own, Mapping) else getattr(own, "keywords", {})
        if "lr" in written:
            raise InputError(
                f"{key}.lr is not used, since Onward gives the optimizer its rate. Set lr instead."
            )
        for setting in {"weight_decay", "no_decay"} & self.given.keys() - written.keys():
            spec[setting] = self.given[setting]
        return Choice(spec, key)


class Choices(NamedTuple):
    """All that the settings say of one component."""

    own: ComponentSettings
    optimizer: Choice
    scheduler: Choice


def of_run(group: str, settings: Settings) -> dict[str, Any]:
    return expand(group, getattr(settings, group) or _IF_NULL[group], _DEFAULTS[group], group)


def of_component(name: str, settings: Settings) -> Choices:
    own = settings.components.get(name) or fields.fill(ComponentSettings, {})
    keys = {
        group: group if getattr(own, group) is None else f"components.{name}.{group}" for group in _DEFAULTS
    }
    optimizer, scheduler = (
        expand(group, getattr(own, group) or {}, of_run(group, settings), key) for group, key in keys.items()
    )
    if optimizer.pop("lr", None) not in (None, settings.lr, own.lr):
        cure = "lr" if own.optimizer is None else f"components.{name}.lr"
        raise InputError(
            f"{keys['optimizer']}.lr is not used, since Onward gives the optimizer its rate. Set {cure} instead."
        )
    if own.weight_decay is not None:
        optimizer["weight_decay"] = own.weight_decay
    return Choices(own, Choice(optimizer, keys["optimizer"]), Choice(scheduler, keys["scheduler"]))


def of_strategy(value: Any) -> dict[str, Any]:
    """As a mapping with a `_target_`. `value` may also be a dotted name, or a script's own object."""
    if isinstance(value, str):
        target = _STRATEGIES.get(value.lower(), value)
        if "." in target:
            return {"_target_": target}
        if value not in (known := [*_STRATEGIES, *files("strategy")]):
            raise InputError(f"strategy={value} is not a choice. {suggest(value, known)}")
    elif not (isinstance(value, Mapping) or callable(value)):
        return {"_target_": lambda: value}
    return expand("strategy", value, {"_target_": _STRATEGIES["ddp"]}, "strategy")


def stored_strategy(value: Any) -> Any:
    """As a run's config holds it. The user's option is written out, so that a queued run depends on no file."""
    is_option = isinstance(value, str) and value.lower() not in _STRATEGIES and "${" not in value
    return of_strategy(value) if is_option else value


def locate_launcher(settings: LauncherSettings, *, foreground: bool = False) -> Any:
    """The launcher's class. `onward status` comes here too, so nothing else that a run names is ever called."""
    if settings.option and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    found = targets.locate(FOREGROUND if foreground else settings.target, "launcher")
    if lacking := [name for name in _LAUNCHER_METHODS if not hasattr(found, name)]:
        raise InputError(
            f"launcher._target_={settings.target} is no launcher: it lacks {', '.join(lacking)}. "
            f"Name a class that has {', '.join(_LAUNCHER_METHODS)}."
        )
    return found


def build_launcher(settings: LauncherSettings, *, foreground: bool = False) -> Any:
    """A `Launcher`, given its own keys, and those of the other settings that it has a parameter for."""
    kind = locate_launcher(settings, foreground=foreground)
    if foreground:
        return kind()
    given = {name: getattr(settings, name) for name in targets.parameters(kind) if name in vars(settings)}
    given |= {name: value for name, value in settings.option.items() if name != "_target_"}
    targets.check_arguments(kind, given, "launcher")
    return kind(**given)
