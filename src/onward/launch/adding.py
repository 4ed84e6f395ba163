"""Adds runs to a sweep that exists, for swept values or trials that it lacks."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from hydra.core.override_parser.types import Override

from onward.config import trees
from onward.config.composing import Composed, Composer
from onward.config.schema import Settings
from onward.errors import InputError, abridge
from onward.run import upgrade
from onward.run.record import Record, Trial
from onward.search import drawing
from onward.search.space import Flat, Space, axes_of, search_of, trial_of
from onward.search.sweep import Sweep, SweepSpec


class Addition:
    """Owns the runs that a sweep lacks once `words` are added to those that it was launched with.

    `configs` are those of the runs that it has, with the words that give one value applied.
    """

    def __init__(
        self, sweep: Sweep, records: Mapping[str, Record], configs: Mapping[str, Composed], words: list[str]
    ) -> None:
        before = plan_of(sweep, records)
        if before.sweeper:
            raise InputError(f"The runs of {sweep} were chosen by {before.sweeper}. Start a new sweep.")
        composer = Composer(before.folders, before.primary)
        self._records = records
        self._flat = {name: trees.flatten(each.config) for name, each in configs.items()}
        self._space = Space(composer, _merged(composer, before.overrides, words))
        self.swept_keys = self._space.swept_keys
        self._check_typed(composer.parse(words, sweeping=True))
        self._check_not_fewer(search_of(composer, composer.reader.axes(before.overrides)).trials)
        self.plan = replace(self._space.spec(before.mode), rungs=before.rungs, reduction=before.reduction)
        present = {self._space.identity(each): name for name in records for each in self._versions(name)}
        missing = {
            self._space.identity(flat): point
            for flat, point in zip(self._space.flat, self._space.points, strict=True)
        }
        self.points = [point for identity, point in missing.items() if identity not in present]
        numbers = [int(name[4:]) for name in records if re.fullmatch(r"run_\d+", name)]
        first = max(numbers, default=-1) + 1
        oldest = next(iter(configs.values())).config
        self.configs = {}
        for number, point in enumerate(self.points, first):
            config, references = composer.compose(point, number)
            self.configs[f"run_{number}"] = Composed(upgrade.as_of(oldest, config), references)
        self._check_comparable(sweep)
        points = {present[identity]: point for identity, point in missing.items() if identity in present}
        points.update(zip(self.configs, self.points, strict=True))
        self.axes = axes_of(composer, points, self._space.flat)

    def _versions(self, name: str) -> list[Flat]:
        """A run stands for the values that it was launched with, also after it has been given others."""
        history = reversed(self._records[name].config_history)
        first = {key: old for entry in history for key, (old, _) in entry["changes"].items()}
        return [{**self._flat[name], **first}, self._flat[name]]

    def _check_typed(self, typed: Sequence[Override]) -> None:
        search = self._space.search
        for override in typed:
            if search.trials and drawing.is_drawn(override, search):
                raise InputError(
                    f"{override.input_line} would change every trial that is drawn. Add trials with a higher "
                    "search.trials, or values of a key in search.repeats, or else start a new search."
                )

    def _check_not_fewer(self, before: int | None) -> None:
        """Later repeats would be added for only some of the settings."""
        if (self._space.search.trials or math.inf) < (before or math.inf):
            raise InputError(
                f"search.trials cannot be lowered from {before or 'the whole grid'}, since those runs exist. "
                "`onward stop` ends the ones that you do not want."
            )

    def _check_comparable(self, sweep: Sweep) -> None:
        """The files in conf/ may have been edited since the launch."""
        for composed in self.configs.values():
            new = trees.flatten(composed.config)
            fewest = None
            for old in self._flat.values():
                keys = trees.keys_affecting_training(trees.diff(old, new))
                keys = [key for key in keys if not self._may_differ(key.partition("[")[0])]
                fewest = keys if fewest is None else min(fewest, keys, key=len)
                if not fewest:
                    break
            if fewest:
                raise InputError(
                    f"New runs would differ from those in {sweep} in {abridge(fewest)}: the config files have "
                    f"changed since its launch. Add the old value, as in {fewest[0]}=..., or start a new sweep."
                )

    def _may_differ(self, key: str) -> bool:
        is_swept = any(
            f"{key}.".startswith(f"{each}.") for each in (*self._space.keys, *self._space.swept_keys)
        )
        return is_swept or self.plan.is_repeated(key)

    def trials(self, settings: Mapping[str, Settings]) -> dict[str, Trial | None]:
        """Each new run's place in the search. A new repeat joins its setting."""
        old = {name: record.trial for name, record in self._records.items() if record.trial}
        known = {self._space.identity(self._versions(name)[0], self.plan): old[name].setting for name in old}
        trials = {}
        for name, composed in self.configs.items():
            identity = self._space.identity(trees.flatten(composed.config), self.plan)
            trials[name] = trial = trial_of(settings[name], known.setdefault(identity, name))
            moved = trial and old and all(trial.rungs != each.rungs for each in old.values())
            if moved and "duration" not in self._space.keys:
                raise InputError(
                    "With another duration, new runs would meet the rungs at other updates than the search's "
                    "runs did. Give the duration that it was launched with, or start a new search."
                )
        return trials


def plan_of(sweep: Sweep, records: Mapping[str, Record]) -> SweepSpec:
    """Release 1 stored none, but each run has the command."""
    if "plan" in sweep.read():
        return sweep.spec()
    return SweepSpec(overrides=upgrade.launch_overrides(next(iter(records.values()))))


def _merged(composer: Composer, stored: list[str], typed: list[str]) -> list[str]:
    """The sweep's words with the typed ones. A key that was swept keeps its earlier values too."""
    parser = composer.reader
    earlier = {axis.get_key_element(): axis for axis in parser.axes(stored)}
    words = list(stored)
    for word in typed:
        override = parser.parse(word, True)
        key = override.get_key_element()
        if override.is_discrete_sweep() and key in earlier and earlier[key].is_discrete_sweep():
            choices = [*parser.choices(earlier[key]), *parser.choices(override)]
            word = f"{key}={','.join(dict.fromkeys(each.get_value_element_as_str() for each in choices))}"
        words.append(word)
    return words
