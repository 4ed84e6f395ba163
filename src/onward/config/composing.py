"""Composes configs. Hydra chooses the files, once for each choice of groups; values are set here."""

import copy
import re
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict, read_write

from onward.config import direction, fields, interpolating, options, search_path, trees, yaml_files
from onward.config.hydra_adapter import HydraAdapter
from onward.config.launcher import LauncherSettings
from onward.config.overrides import OverrideParser, apply_overrides
from onward.config.schema import Settings
from onward.errors import InputError, suggest


class Composed(NamedTuple):
    """A job's config, ready for its run directory."""

    config: dict[str, Any]  # as it is stored: resolved, but for what comes from the environment
    references: dict[str, str]  # the keys that were a plain `${key}`


class Composer:
    """Owns Hydra, and what it has composed for each choice of groups."""

    def __init__(self, folders: Sequence[str] = (), primary: str | None = None) -> None:
        self.folders = folders
        self.hydra = HydraAdapter(search_path.search_path(folders), primary or search_path.PRIMARY)
        self._loader = self.hydra.loader
        self.reader = OverrideParser(self._loader)
        self._groups = {*search_path.GROUPS, *self._loader.list_groups("")}
        self._cache: dict[tuple[str, ...], tuple[DictConfig, dict[str, Any]]] = {}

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
        if (
            key in search_path.GROUPS
            and override.package is None
            and self.hydra.primary == search_path.PRIMARY
        ):
            return line.lstrip("+")  # these are always in the defaults list
        return line if self.is_for_hydra(override) or override.is_delete() else f"++{line.lstrip('+')}"

    def base(self, overrides: Sequence[Override]) -> tuple[DictConfig, dict[str, Any]]:
        """What Hydra composes from the choices among `overrides`: whole, and the job's part as plain data."""
        lines = tuple(self.for_hydra(each) for each in overrides if self.is_for_hydra(each))
        if lines not in self._cache:
            search_path.loaded.clear()
            try:
                whole = self._loader.load_configuration(self.hydra.primary, list(lines), RunMode.RUN)
            except MissingConfigException as error:
                raise InputError(self._describe_missing(str(error.missing_cfg_file))) from None
            except InputError:
                raise
            except (HydraException, ValueError) as error:
                message = str(error).strip().splitlines() + str(error.__cause__ or "").splitlines()[:1]
                raise InputError(f"The config cannot be composed: {' '.join(message[:3])}") from None
            job = {
                key: OmegaConf.to_container(node) if OmegaConf.is_config(node) else node
                for key, node in whole.items_ex(resolve=False)
                if key != "hydra"
            }
            self._cache[lines] = whole, _without_replaced_arguments(cast(dict[str, Any], job))
        return self._cache[lines]

    def _describe_missing(self, name: str) -> str:
        group, _, option = name.rpartition("/")
        if not group:
            return f"There is no config {option}. Check --config-name, or put it in conf/."
        if group.startswith("experiment/"):
            line = f"- override /{group.partition('/')[2]}: {option}"
            return f"An experiment chooses a group with `{line}`. Write its defaults that way."
        cure = suggest(option, self._loader.get_group_options(group))
        return f"There is no {group}={option} (conf/{group}/{option}.yaml). {cure}"

    def unresolved(self, overrides: Sequence[Override]) -> dict[str, Any]:
        whole, job = self.base(overrides)
        config = copy.deepcopy(job)
        apply_overrides(
            config, [each for each in overrides if not self.is_for_hydra(each)], search_path.TARGET_GROUPS
        )
        config = _with_defaults(config)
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
        if "${hydra:" in repr(config):
            whole = self.base(overrides)[0]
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
            if group not in search_path.GROUPS or group == "experiment":
                raise InputError(
                    f"{group} cannot be chosen for a run that exists. Set the keys that you want changed."
                )
            fresh = copy.deepcopy(self.base(chosen)[1].get(group, {}))
            if group == "launcher":  # it keeps its ranks, on which the bits depend
                defaults = fields.defaults(LauncherSettings)
                changed = {
                    key: value for key, value in fresh.items() if key == "kind" or value != defaults.get(key)
                }
                fresh = {**config[group], **({"nodes": 1} if fresh["kind"] == "local" else {}), **changed}
            config[group] = fresh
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
        config = _with_defaults(config)
        if _has_only_metric(overrides) and config["eval"]["metric"] != stored.config["eval"]["metric"]:
            config["eval"]["mode"] = None
        return _resolved(config)


def _has_only_metric(overrides: Sequence[Override]) -> bool:
    """Whether `eval.metric` was typed, and `eval.mode` was not."""
    return {each.key_or_group for each in overrides} & {"eval", "eval.metric", "eval.mode"} == {"eval.metric"}


def _with_defaults(config: dict[str, Any]) -> dict[str, Any]:
    """A key or a section that is deleted, or left empty, has its default."""
    defaults = fields.defaults(Settings)
    emptied = [key for key, value in defaults.items() if isinstance(value, dict) or key == "optimizer"]
    return trees.merge(
        defaults, {key: value for key, value in config.items() if value is not None or key not in emptied}
    )


def _without_replaced_arguments(job: dict[str, Any]) -> dict[str, Any]:
    """Where a preset names its own `_target_`, the arguments in the group's file are not for it."""
    for group in search_path.TARGET_GROUPS:
        files = [tree for name, tree in search_path.loaded.items() if name.startswith(f"{group}/")]
        presets = [tree[group] for tree in search_path.loaded.values() if isinstance(tree.get(group), dict)]
        node = job.get(group)
        targets = [tree["_target_"] for tree in files if "_target_" in tree]
        if isinstance(node, dict) and targets and node.get("_target_") not in targets:
            job[group] = {
                key: value for key, value in node.items() if any(key in preset for preset in presets)
            }
    return job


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
    references = {
        key: value
        for key, value in flat.items()
        if isinstance(value, str) and re.fullmatch(r"\$\{[\w.]+\}", value)
    }
    return Composed(interpolating.resolve(config), references)
