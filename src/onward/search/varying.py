"""Which settings differ between the runs of one folder, and each run's values of them."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from onward.config import trees, yaml_files
from onward.errors import InputError
from onward.run.record import Record
from onward.search.sweep import Axes, Sweep

log = logging.getLogger(__name__)

_WIDEST_VALUE = 28

# Each run's settings as dotted keys, by the name of its directory.
Table = dict[str, dict[str, Any]]


def note(sweep: Sweep, axes: Axes) -> None:
    """After runs were added. The values in sweep.json spare `onward status` the reading of every config."""
    options = {**axes_of(sweep.path).options, **axes.options}  # the runs that `axes` leaves out keep theirs
    sweep.update(axes={**asdict(axes), "options": options})
    sweep.update(swept=read(sweep.path, sweep.records()))


def axes_of(folder: Path) -> Axes:
    content = Sweep(folder).read()
    return Axes(**content.get("axes", {"keys": list(next(iter(content.get("swept", {}).values()), {}))}))


def read(folder: Path, records: dict[str, Record]) -> Table:
    """The values from the launch while they hold for just these runs, and else those in the configs."""
    stored: Table = Sweep(folder).read().get("swept", {})
    if stored.keys() == records.keys() and not any(each.config_history for each in records.values()):
        return stored
    configs = {name: _flat_config(folder / name / "config.yaml") for name in records}
    axes = axes_of(folder)
    history = (entry for each in records.values() for entry in each.config_history)
    changed = {key.partition("[")[0] for entry in history for key in entry["changes"]}
    axes.followers = [key for key in axes.followers if key not in changed]
    if stored:  # a seed that was resumed with a longer time limit still repeats its setting
        keys = {key for config in configs.values() for key in config if not axes.has(key)}
        axes.followers += keys - set(trees.keys_affecting_training(keys))
    return _varying(configs, [each.references for each in records.values()], axes)


def keys_that_vary(configs: Sequence[Mapping[str, Any]]) -> list[str]:
    keys = dict.fromkeys(key for config in configs for key in config)
    return [key for key in keys if len({repr(config.get(key, trees.ABSENT)) for config in configs}) > 1]


def comparable(value: Any) -> Any:
    """1 and 1.0 are one rate."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def text(value: Any, digits: int = 6) -> str:
    """For a table's cell."""
    if isinstance(value, float):
        return f"{value:.{digits}g}"
    whole = "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
    return whole if len(whole) <= _WIDEST_VALUE else "..." + whole[3 - _WIDEST_VALUE :]


def _varying(configs: Table, references: Sequence[Mapping[str, str]], axes: Axes) -> Table:
    groups = dict.fromkeys(key for options in axes.options.values() for key in options)
    configs = {name: config and {**config, **axes.options.get(name, {})} for name, config in configs.items()}
    readable = [config for config in configs.values() if config]
    # A key that only follows another says nothing new, and each run has a directory of its own.
    implied = {"run.dir", "search.trials", *axes.followers} - groups.keys()
    found = keys_that_vary(readable)
    keys = [
        key
        for key in dict.fromkeys([*(key for key in groups if key in found), *found])
        if key not in implied and not all(key in each for each in references)
    ]
    return {name: {key: config.get(key) for key in keys} for name, config in configs.items()}


def _flat_config(path: Path) -> dict[str, Any]:
    try:
        return trees.flatten(trees.with_defaults(yaml_files.load(path)))
    except (OSError, InputError) as error:
        log.warning(f"{path} cannot be read: {' '.join(str(error).split())}")
        return {}
