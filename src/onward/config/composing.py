"""Composes configs. Hydra chooses the files, once for each choice of groups; values are set here."""

import copy
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Override
from omegaconf import open_dict, read_write

from onward.config import direction, launcher, options, resolvers, trees, yaml_files
from onward.config.hydra_adapter import Base, HydraAdapter
from onward.config.overrides import OverrideParser, apply_overrides
from onward.errors import InputError

_PRIMARY = "onward"
_OUTPUT_DIR = "${hydra:runtime.output_dir}"


class Composed(NamedTuple):
    """A job's config, ready for its run directory."""

    config: dict[str, Any]  # as it is stored: resolved, but for what comes from the environment
    references: dict[str, str]  # the keys that were a plain `${key}`


class Composer:
    """Owns Hydra, and what it has composed for each choice of groups."""

    def __init__(self, folders: Sequence[str] = (), primary: str | None = None) -> None:
        self.folders = folders
        self.hydra = HydraAdapter(options.search_path(folders), primary or _PRIMARY)
        self.hydra.install()
        self.reader = OverrideParser(self.hydra.loader)
        # The strategy is a setting, whose value may name a file in its folder.
        self._groups = {*options.GROUPS, *self.hydra.loader.list_groups("")} - {"strategy"}
        self._cache: dict[tuple[str, ...], Base] = {}

    def parse(self, typed: Sequence[str], *, sweeping: bool = False) -> list[Override]:
        return [self.reader.parse(word, sweeping) for word in typed]

    def is_for_hydra(self, override: Override) -> bool:
        """Whether it chooses a file, or sets something of Hydra's own."""
        key = override.key_or_group
        chooses = key.partition("/")[0] in self._groups and not isinstance(override.value(), dict)
        return override.is_hydra_override() or chooses

    def for_hydra(self, override: Override) -> str:
        line = str(override.input_line)
        key = override.key_or_group
        if key == "hydra/launcher":
            cure = "launcher=slurm" if "slurm" in line else "launcher=local (the default)"
            raise InputError(
                f"Onward does its own launching, so leave out {line}. Type {cure}, and launcher.<key>=..."
            )
        if key.startswith("hydra.launcher."):
            raise InputError(
                f"{key} is not used. Type launcher=slurm and launcher.<key>=..., as in launcher.time=2h."
            )
        if key in options.GROUPS and override.package is None and self.hydra.primary == _PRIMARY:
            return line.lstrip("+")  # these are always in the defaults list
        return line if self.is_for_hydra(override) or override.is_delete() else f"++{line.lstrip('+')}"

    def base(self, overrides: Sequence[Override]) -> Base:
        """What Hydra composes from the choices among `overrides`."""
        lines = tuple(self.for_hydra(each) for each in overrides if self.is_for_hydra(each))
        if lines not in self._cache:
            self._cache[lines] = self.hydra.compose(lines)
            _drop_replaced_arguments(self._cache[lines])
        return self._cache[lines]

    def unresolved(self, overrides: Sequence[Override]) -> dict[str, Any]:
        whole, job, _ = self.base(overrides)
        config = copy.deepcopy(job)
        apply_overrides(
            config, [each for each in overrides if not self.is_for_hydra(each)], options.TARGET_GROUPS
        )
        config = trees.with_defaults(config)
        if _has_only_metric(overrides) and direction.describe_doubtful_mode(
            str(config["eval"]["metric"]), config["eval"]["mode"]
        ):
            config["eval"]["mode"] = None  # a preset gave it for another metric
        if isinstance(config["run"], dict) and config["run"]["name"] is None:
            choices = whole.hydra.runtime.choices
            config["run"]["name"] = choices.get("experiment") or choices.get("model") or "default"
        return config

    def compose(self, overrides: Sequence[Override], number: int = 0) -> Composed:
        config = self.unresolved(overrides)
        if isinstance(paths := config.get("paths"), dict):  # Hydra makes no directory, so this has no value
            config["paths"] = {name: each for name, each in paths.items() if _OUTPUT_DIR not in str(each)}
        if "${hydra:" in repr(config):
            whole = self.base(overrides).whole
            with read_write(whole.hydra), open_dict(whole.hydra):
                whole.hydra.job.num = number
                whole.hydra.job.id = number
            HydraConfig.instance().set_config(whole)
        return _resolved(config)

    def change(self, stored: Composed, overrides: Sequence[Override]) -> Composed:
        """A stored config with overrides. A group that is chosen anew replaces what it had set."""
        config = copy.deepcopy(stored.config)
        chosen = [each for each in overrides if self.is_for_hydra(each)]
        for group in [each.key_or_group for each in chosen]:
            if group not in options.GROUPS or group == "experiment":
                raise InputError(
                    f"{group} cannot be chosen for a run that exists. Set the keys that you want changed."
                )
            fresh = copy.deepcopy(self.base(chosen).job.get(group, {}))
            config[group] = launcher.chosen_anew(config[group], fresh) if group == "launcher" else fresh
        replaced = {each.key_or_group for each in chosen}
        for key, reference in stored.references.items():
            *parents, last = key.split(".")
            node: Any = config
            for name in parents:
                node = node.get(name) if isinstance(node, dict) else None
            if isinstance(node, dict) and last in node and trees.section(key) not in replaced:
                node[last] = reference
        # A model or dataset that gets another name on resume has most likely just moved.
        apply_overrides(
            config, [each for each in overrides if not self.is_for_hydra(each)], ("optimizer", "scheduler")
        )
        config = trees.with_defaults(config)
        if _has_only_metric(overrides) and config["eval"]["metric"] != stored.config["eval"]["metric"]:
            config["eval"]["mode"] = None
        return _resolved(config)


def _has_only_metric(overrides: Sequence[Override]) -> bool:
    """Whether `eval.metric` was typed, and `eval.mode` was not."""
    return {each.key_or_group for each in overrides} & {"eval", "eval.metric", "eval.mode"} == {"eval.metric"}


def _drop_replaced_arguments(base: Base) -> None:
    """Where a preset names its own `_target_`, the arguments in the group's file are not for it."""
    for group in options.TARGET_GROUPS:
        files = [tree for name, tree in base.files.items() if name.startswith(f"{group}/")]
        presets = [tree[group] for tree in base.files.values() if isinstance(tree.get(group), dict)]
        node = base.job.get(group)
        targets = [tree["_target_"] for tree in files if "_target_" in tree]
        if isinstance(node, dict) and targets and node.get("_target_") not in targets:
            base.job[group] = {
                key: value for key, value in node.items() if any(key in each for each in presets)
            }


def _resolved(config: dict[str, Any]) -> Composed:
    yaml_files.check_size(config, "The config")
    yaml_files.check_text(config)
    flat = trees.flatten(config)
    if missing := [key for key, value in flat.items() if value == "???"]:
        raise InputError(f"{missing[0]} needs a value. Add {missing[0]}=... to the command.")
    # A component may name an option, whose file a queued run must not depend on.
    components = config.get("components")
    for name, component in components.items() if isinstance(components, dict) else ():
        for group in ("optimizer", "scheduler"):
            option = component.get(group) if isinstance(component, dict) else None
            if isinstance(option, str) and "${" not in option:
                component[group] = options.expand(group, option, config[group], f"components.{name}.{group}")
    config["strategy"] = options.stored_strategy(config["strategy"])
    references = {
        key: value
        for key, value in flat.items()
        if isinstance(value, str) and re.fullmatch(r"\$\{[\w.]+\}", value)
    }
    return Composed(resolvers.for_storing(config), references)
