"""The runs that a sweep lacks, once it is given more values or trials."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from onward.config import trees
from onward.config.composing import Composed, Composer
from onward.errors import InputError, abridge
from onward.run import upgrade
from onward.run.record import Record
from onward.search import drawing
from onward.search.space import Flat, Space, search_of
from onward.search.sweep import Sweep, SweepLayout, SweepSpec


def spec_of(sweep: Sweep, records: Mapping[str, Record]) -> SweepSpec:
    if "plan" in sweep.read():
        return sweep.spec()
    return SweepSpec(overrides=upgrade.launch_overrides(next(iter(records.values()))))


def grow(
    sweep: Sweep, records: Mapping[str, Record], configs: Mapping[str, Composed], overrides: Sequence[str]
) -> tuple[dict[str, Composed], SweepLayout]:
    """The new runs' configs, and the sweep with them. `configs` are the old runs', under the single `overrides`."""
    before = spec_of(sweep, records)
    if before.sweeper:
        raise InputError(f"The runs of {sweep} were chosen by {before.sweeper}. Start a new sweep.")
    composer = Composer(before.folders, before.primary)
    space = Space(composer, _merged(composer, before.overrides, overrides))
    _require_same_draws(composer, space, before.overrides, overrides)
    spec = replace(space.spec(before.mode), rungs=before.rungs, reduction=before.reduction)

    # A run stands for the values that it was launched with, also after it has been given others.
    current = {name: trees.flatten(each.config) for name, each in configs.items()}
    original = {name: as_launched(current[name], record) for name, record in records.items()}
    present = {space.identity(flat[name]): name for name in records for flat in (original, current)}
    number = max((int(name[4:]) for name in records if re.fullmatch(r"run_\d+", name)), default=-1)
    points = {}
    added = {}
    for identity, point in dict(zip(map(space.identity, space.flat), space.points, strict=True)).items():
        if identity not in present:
            number += 1
            present[identity] = f"run_{number}"
            config, references = composer.compose(point, number)
            added[present[identity]] = Composed(upgrade.joining(config, sweep.path), references)
        points[present[identity]] = point
    stored = [
        trees.flatten(upgrade.for_storing(each.config, sweep.path / name)) for name, each in configs.items()
    ]
    for composed in added.values():
        _require_comparable(sweep, space, spec, trees.flatten(composed.config), stored)

    old = {name: record.trial for name, record in records.items() if record.trial}
    settings = {space.identity(original[name], spec): trial.setting for name, trial in old.items()}
    layout = space.layout(spec, added, points, settings)
    moved = any(all(new.rungs != each.rungs for each in old.values()) for new in layout.trials.values())
    if old and moved and "duration" not in space.keys:
        raise InputError(
            "With another duration, new runs would meet the rungs at other updates than the search's "
            "runs did. Give the duration that it was launched with, or start a new search."
        )
    return added, layout


def _merged(composer: Composer, stored: Sequence[str], typed: Sequence[str]) -> list[str]:
    """The sweep's overrides with the typed ones. A key that was swept keeps its earlier values too."""
    parser = composer.reader
    earlier = {axis.get_key_element(): axis for axis in parser.axes(stored)}
    merged = list(stored)
    for line in typed:
        override = parser.parse(line, True)
        key = override.get_key_element()
        if override.is_discrete_sweep() and key in earlier and earlier[key].is_discrete_sweep():
            choices = [*parser.choices(earlier[key]), *parser.choices(override)]
            line = f"{key}={','.join(dict.fromkeys(each.get_value_element_as_str() for each in choices))}"
        merged.append(line)
    return merged


def as_launched(config: Flat, record: Record) -> Flat:
    history = reversed(record.config_history)
    return {**config, **{key: old for entry in history for key, (old, _) in entry["changes"].items()}}


def _require_same_draws(
    composer: Composer, space: Space, stored: Sequence[str], typed: Sequence[str]
) -> None:
    for override in composer.parse(typed, sweeping=True):
        if space.search.trials and drawing.is_drawn(override, space.search):
            raise InputError(
                f"{override.input_line} would change every trial that is drawn. Add trials with a higher "
                "search.trials, or values of a key in search.repeats, or else start a new search."
            )
    before = search_of(composer, composer.reader.axes(stored)).trials
    if (space.search.trials or math.inf) < (before or math.inf):  # later repeats would miss some settings
        raise InputError(
            f"search.trials cannot be lowered from {before or 'the whole grid'}, since those runs exist. "
            "`onward stop` ends the ones that you do not want."
        )


def _require_comparable(sweep: Sweep, space: Space, spec: SweepSpec, new: Flat, old: Sequence[Flat]) -> None:
    """The files in conf/ may have been edited since the launch."""

    def may_differ(key: str) -> bool:
        is_swept = any(f"{key}.".startswith(f"{each}.") for each in (*space.keys, *space.swept_keys))
        return is_swept or spec.is_repeated(key)

    differences = []
    for config in old:
        keys = trees.keys_affecting_training(trees.diff(config, new))
        differences.append([key for key in keys if not may_differ(key.partition("[")[0])])
        if not differences[-1]:
            return
    fewest = min(differences, key=len)
    raise InputError(
        f"New runs would differ from those in {sweep} in {abridge(fewest)}: the config files have "
        f"changed since its launch. Add the old value, as in {fewest[0]}=..., or start a new sweep."
    )
