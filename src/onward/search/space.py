"""From a sweep's overrides to its runs' configs, and which of those are repeats of one setting."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from hydra.core.override_parser.types import Override

from onward.config import fields, resolvers, trees
from onward.config.composing import Composed, Composer
from onward.config.schema import SearchSettings, Settings
from onward.errors import InputError, suggest
from onward.run.record import Trial
from onward.search import drawing
from onward.search.sweep import Axes, SweepLayout, SweepSpec
from onward.search.varying import comparable, keys_that_vary

Flat = Mapping[str, Any]  # a config by dotted keys


class Space:
    """Owns the runs that a sweep's overrides stand for: all of the grid, or those that are drawn."""

    def __init__(self, composer: Composer, overrides: Sequence[str]) -> None:
        self._composer = composer
        self._overrides = list(overrides)
        parser = composer.reader
        axes = parser.axes(overrides)
        self.swept_keys = [axis.key_or_group for axis in axes if axis.is_sweep_override()]
        self.search = search_of(composer, axes)
        self.points = (
            drawing.draw(parser, axes, self.search) if self.search.trials else parser.grid(overrides)
        )
        self.configs = [composer.compose(point, number) for number, point in enumerate(self.points)]
        self.flat = [trees.flatten(each.config) for each in self.configs]
        for key in self.search.repeats:
            known = {*self.flat[0], *self.swept_keys}
            if not any(f"{each}.".startswith(f"{key}.") for each in known):
                raise InputError(f"search.repeats names {key}, which is not set. {suggest(key, known)}")

    @cached_property
    def _as_written(self) -> list[Flat]:
        return [trees.flatten(self._composer.unresolved(point)) for point in self.points]

    @cached_property
    def keys(self) -> list[str]:
        """Those that the overrides sweep, and not those that only follow them."""
        return sorted(
            {*keys_that_vary(self._as_written), *(key for key in self.swept_keys if key in self.flat[0])}
        )

    def spec(self, mode: str) -> SweepSpec:
        """`mode` is the direction of the runs' `eval.metric`."""
        search = self.search
        references = [f"${{{key}}}" for key in search.repeats]
        followers = [
            key
            for key in keys_that_vary(self.flat)
            if key not in self.keys
            or any(each in str(config.get(key)) for config in self._as_written for each in references)
        ]
        return SweepSpec(
            overrides=self._overrides,
            folders=list(self._composer.folders),
            primary=self._composer.hydra.primary,
            repeated=[*search.repeats, *followers],
            is_search=search.is_asked_for,
            rungs=[str(each) for each in search.rungs],
            reduction=search.reduction,
            mode=mode,
        )

    def identity(self, config: Flat, spec: SweepSpec | None = None) -> str:
        """The same for two configs that are one run of this sweep. With a `spec`, for two that are one setting."""
        keys = [key for key in self.keys if spec is None or not spec.is_repeated(key)]
        return repr([comparable(config.get(key, trees.ABSENT)) for key in keys])

    def layout(
        self,
        spec: SweepSpec,
        new: Mapping[str, Composed],
        points: Mapping[str, Sequence[Override]],
        known: Mapping[str, str] | None = None,
    ) -> SweepLayout:
        """For the `new` runs. `points` has all runs' overrides. A repeat joins its `known` setting."""
        layout = SweepLayout(spec, axes_of(self._composer, points, self.flat))
        settings = dict(known or {})
        for name, (config, _) in new.items():
            layout.labels[name] = [
                str(each.input_line) for each in points[name] if each.key_or_group in self.swept_keys
            ]
            if self.search.rungs:  # they stay where they are, whatever becomes of `duration`
                duration = fields.fill(Settings, {"duration": resolvers.resolve(config, "duration")}).duration
                spans = [each.of(duration) for each in self.search.rungs]
                setting = settings.setdefault(self.identity(trees.flatten(config), spec), name)
                layout.trials[name] = Trial(setting, [[each.amount, each.unit] for each in spans])
        return layout


def axes_of(composer: Composer, points: Mapping[str, Sequence[Override]], configs: Sequence[Flat]) -> Axes:
    """`points` has the overrides of each run, by its name."""
    lines: dict[str, dict[str, list[str]]] = {name: defaultdict(list) for name in points}
    for name, point in points.items():
        for each in point:
            lines[name][each.key_or_group].append(str(each.input_line))
    axes = Axes()
    swept = keys_that_vary(list(lines.values()))
    for name, point in points.items():
        chosen = (each for each in point if each.key_or_group in swept and composer.is_for_hydra(each))
        axes.options[name] = {each.get_key_element().lstrip("+"): each.value() for each in chosen}
    values = (each for point in points.values() for each in point if not composer.is_for_hydra(each))
    axes.keys = sorted({each.key_or_group for each in values} & set(swept))
    axes.followers = [key for key in keys_that_vary(configs) if not axes.has(key)]
    return axes


def search_of(composer: Composer, axes: Sequence[Override]) -> SearchSettings:
    for axis in axes:
        if axis.is_sweep_override() and trees.section(axis.key_or_group) == "search":
            raise InputError(
                f"{axis.input_line} has several values, but a sweep has one search. "
                f"Give one, or for a list write {axis.key_or_group}=[a,b]."
            )
    first = [composer.reader.first_choice(axis) for axis in axes]
    return fields.fill(SearchSettings, resolvers.resolve(composer.compose(first).config, "search"), "search.")
