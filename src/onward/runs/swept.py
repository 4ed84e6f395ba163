"""Which settings differ between the runs of one folder, and each run's values of them."""

import logging
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from onward.errors import InputError
from onward.runs.record import Record
from onward.runs.sweep import Sweep
from onward.settings import trees, yaml_files

log = logging.getLogger(__name__)

# Each run's settings as dotted keys, by the name of its directory.
Table = dict[str, dict[str, Any]]


def store(sweep: Path, configs: Table, references: Sequence[Mapping[str, str]]) -> None:
    """Note the swept values in sweep.json, which spares `onward status` the reading of every config."""
    Sweep(sweep).update(swept=_varying(configs, references))


def renew(sweep: Path, records: dict[str, Record]) -> None:
    """After runs were added."""
    Sweep(sweep).update(swept=read(sweep, records))


def read(folder: Path, records: dict[str, Record]) -> Table:
    """The values from the launch while they hold for just these runs, and else those in the configs."""
    stored: Table = Sweep(folder).read().get("swept", {})  # a sweep of release 1 has none
    if stored.keys() == records.keys() and not any(each.config_history for each in records.values()):
        return stored
    configs = {name: _flat_config(folder / name / "config.yaml") for name in records}
    return _varying(configs, [each.references for each in records.values()])


def _varying(configs: Table, references: Sequence[Mapping[str, str]]) -> Table:
    readable = [config for config in configs.values() if config]
    keys = []
    for key in dict.fromkeys(key for config in readable for key in config):
        # A key that only follows another says nothing new, and each run has a directory of its own.
        implied = key in ("run.dir", "search.trials") or all(key in each for each in references)
        if not implied and len({repr(config.get(key, trees.ABSENT)) for config in readable}) > 1:
            keys.append(key)
    return {name: {key: config.get(key) for key in keys} for name, config in configs.items()}


def _flat_config(path: Path) -> dict[str, Any]:
    """Built from libyaml's nodes: for a thousand configs that takes 0.3 s, and `yaml_files.load` 1.5 s."""
    try:
        root = yaml.compose(yaml_files.read_text(path), getattr(yaml, "CBaseLoader", yaml.BaseLoader))
        return _leaves(root, "") if isinstance(root, yaml.MappingNode) else {}
    except (OSError, InputError, yaml.YAMLError, RecursionError) as error:
        log.warning(f"{path} cannot be read: {' '.join(str(error).split())}")
        return {}


def _leaves(mapping: yaml.MappingNode, prefix: str) -> dict[str, Any]:
    leaves = {}
    for key, node in mapping.value:
        if isinstance(node, yaml.MappingNode):
            leaves.update(_leaves(node, f"{prefix}{key.value}."))
        else:
            leaves[f"{prefix}{key.value}"] = _value(node)
    return leaves


def _value(node: yaml.Node) -> Any:
    if isinstance(node, yaml.ScalarNode):
        return node.value if node.style else _unquoted(node.value)
    if isinstance(node, yaml.SequenceNode):
        return [_value(item) for item in node.value]
    return {key.value: _value(item) for key, item in node.value}


@cache
def _unquoted(text: str) -> Any:
    return yaml_files.parse(f"value: {text}", "A config.yaml")["value"]
