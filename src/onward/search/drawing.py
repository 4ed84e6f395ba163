"""Draws a search's settings from the swept values, evenly spread by a scrambled Sobol sequence."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product

from hydra.core.override_parser.types import IntervalSweep, Override, RangeSweep

from onward.config.overrides import MAX_RUNS, OverrideParser, count_runs
from onward.config.schema import SearchSettings
from onward.errors import InputError

log = logging.getLogger(__name__)

# Among few choices a draw may repeat an earlier one. It is then passed over, this often for each trial.
_DRAWS_PER_TRIAL = 64
_DIGITS = 6  # as many as `onward status` shows, so that a winner's values can be typed again

Picker = Callable[[float], Override]  # from a number in [0, 1)


def draw(parser: OverrideParser, axes: Sequence[Override], search: SearchSettings) -> list[list[Override]]:
    """The overrides of each run: trial by trial, and within a trial each combination of the repeats."""
    assert search.trials is not None
    drawn = [index for index, axis in enumerate(axes) if is_drawn(axis, search)]
    if not drawn:
        raise InputError(
            f"search.trials={search.trials} has nothing to draw from. "
            "Sweep a key that is not in search.repeats, as in 'lr=tag(log,interval(1e-4,1e-1))'."
        )
    drawn.sort(key=lambda index: axes[index].key_or_group)  # the order of typing changes nothing
    choices = [[axis] if index in drawn else parser.choices(axis) for index, axis in enumerate(axes)]
    count_runs([search.trials, *map(len, choices)])
    trials: dict[str, list[Override]] = {}
    for picks in _sequence([_picker(parser, axes[index]) for index in drawn], search):
        trials.setdefault(repr([each.value() for each in picks]), picks)
        if len(trials) == search.trials:
            break
    else:
        log.info(f"The swept values give only {len(trials)} settings for search.trials={search.trials}.")
    runs = []
    for picks in trials.values():
        for index, pick in zip(drawn, picks, strict=True):
            choices[index] = [pick]
        runs += [list(combination) for combination in product(*choices)]
    return runs


def is_drawn(axis: Override, search: SearchSettings) -> bool:
    return axis.is_sweep_override() and axis.key_or_group not in search.repeats


def _sequence(pickers: list[Picker], search: SearchSettings) -> Iterator[list[Override]]:
    import torch

    engine = torch.quasirandom.SobolEngine(len(pickers), scramble=True, seed=search.seed)
    for _ in range(_DRAWS_PER_TRIAL):
        for point in engine.draw(search.trials or 1, dtype=torch.float64).tolist():
            yield [pick(min(share, 1 - 2**-30)) for pick, share in zip(pickers, point, strict=True)]


def _picker(parser: OverrideParser, axis: Override) -> Picker:
    sweep = axis.value()
    tags: set[str] = getattr(sweep, "tags", set())
    if tags - {"log"}:
        raise InputError(f"{axis.input_line} has the tag {min(tags - {'log'})}. The only tag is log.")
    if isinstance(sweep, RangeSweep):
        count = math.ceil((sweep.stop - sweep.start) / sweep.step) if sweep.step else 0  # type: ignore[operator]
        if "log" in tags or count > MAX_RUNS:
            low = sweep.start or 0
            return _numbers(parser, axis, low, low + (count - 1) * sweep.step, sweep.step)
    if isinstance(sweep, IntervalSweep):
        low = sweep.start or 0
        return _numbers(parser, axis, low, sweep.end or 0, 1 if isinstance(sweep.start, int) else 0)
    if getattr(sweep, "shuffle", False):
        raise InputError(f"{axis.input_line} would be drawn differently each time. Leave out shuffle().")
    choices = parser.choices(axis)
    count_runs([len(choices)])
    return lambda share: choices[int(share * len(choices))]


def _numbers(parser: OverrideParser, axis: Override, low: float, high: float, step: float) -> Picker:
    """From `low` to `high`, both included, in multiples of `step` unless that is 0."""
    logarithmic = "log" in getattr(axis.value(), "tags", ())
    if not -math.inf < low < high < math.inf:
        raise InputError(
            f"{axis.input_line} must run from a lower to a higher finite number. Change its ends."
        )
    if logarithmic and low <= 0:
        raise InputError(
            f"{axis.input_line} is on a log scale, which cannot reach 0. "
            "Start it above 0, as in 1e-5, or leave out tag(log,...)."
        )
    number = partial(_number, low, high, step, logarithmic)
    return lambda share: parser.parse(f"{axis.get_key_element()}={number(share)!r}")


def _number(low: float, high: float, step: float, logarithmic: bool, share: float) -> float:
    end = high + step
    value = low * (end / low) ** share if logarithmic else low + (end - low) * share
    if step:
        value = low + int((value - low) / step) * step
    return min(max(value if isinstance(value, int) else float(f"{value:.{_DIGITS}g}"), low), high)
