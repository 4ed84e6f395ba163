"""A sweep's figure: every setting's mean curve, and its mean score against each swept key."""

import logging
import math
import os
import statistics
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from onward.run import files, journal
from onward.search import ranking
from onward.search.ranking import Entry, Group
from onward.search.sweep import Sweep
from onward.terminal import printable
from onward.tracking import bookkeeping

if TYPE_CHECKING:
    from matplotlib.axes import Axes

log = logging.getLogger(__name__)

_MOST_KEYS = 6
_MOST_NAMED = 6  # settings that have a colour and a place in the legend
_MOST_POINTS = 400  # of a curve
_MOST_TICKS = 12
_LONGEST_LABEL = 48
_PER_ROW = 3
_OTHERS = "0.35"
_PRUNED = "0.68"
_STYLE = {
    "text.parse_math": False,  # a user's $ is text
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "font.size": 9,
}

Curve = tuple[list[int], list[float]]
Look = dict[str, Any]  # a setting's colour, and its label if it is in the legend


def renew(sweep: Sweep) -> None:
    """Draw it, unless it is newer than every run's record. A sweep that cannot be written keeps what it has."""
    records = sweep.records()
    changed = max((os.path.getmtime(sweep.path / name / "run.json") for name in records), default=math.inf)
    if not records or (sweep.figure.exists() and sweep.figure.stat().st_mtime > changed):
        return
    if find_spec("matplotlib") is None:
        log.warning("The sweep has no figure, since matplotlib is not installed.")
        return
    import matplotlib

    groups = ranking.rank(sweep, records)
    with bookkeeping.if_writable(), matplotlib.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")  # it is drawn as a box
        figure = draw(sweep, groups)
        files.replace(sweep.figure, lambda draft: figure.savefig(draft, format="png", dpi=120), durable=False)


def draw(sweep: Sweep, groups: list[Group]) -> Any:
    """`groups` are best first."""
    from matplotlib.figure import Figure

    entries = ranking.entries_of(groups)
    groups = ranking.shareable(groups)
    verdict = _label(ranking.announce(groups), 120)
    if len(groups) == 1:  # only the repeats differ
        groups = [Group(each.varying, [each]) for each in groups[0].entries]
    metric = next((each.record.best["metric"] for each in entries if each.record.best), None)
    names = ["train/loss", *([metric] if metric else [])]
    curves = [_curves(each.counted or each.entries, names) for each in groups]
    keys = list(groups[0].settings)[:_MOST_KEYS] if metric else []
    leaders = [each for each in groups if not _is_pruned(each) and not _has_broken_down(each)][:_MOST_NAMED]
    looks = [_look(each, leaders) for each in groups]
    rows = math.ceil(len(keys) / _PER_ROW)
    figure = Figure(figsize=(11, 4.2 + 2.9 * rows), layout="constrained")
    pruned = sum(each.record.status == "pruned" for each in entries)
    title = f"{_label(sweep.path.name)}: {len(entries)} runs" + (
        f", {pruned} pruned (faint)" if pruned else ""
    )
    has_repeats = len(groups) < len(entries)
    if has_repeats:
        title += ", as means over repeats"
    figure.suptitle(f"{title}\n{verdict}" if metric else title)
    grid = figure.add_gridspec(1 + rows, 1, height_ratios=[4.2, *[2.9] * rows])
    top = grid[0].subgridspec(1, len(curves[0]))
    for column, name in enumerate(curves[0]):
        _plot_curves(figure.add_subplot(top[column]), name, [each[name] for each in curves], looks)
    score = f"mean best {metric}, ± deviation" if has_repeats else f"best {metric}"
    for row in range(rows):
        own = keys[row * _PER_ROW : (row + 1) * _PER_ROW]
        cells = grid[1 + row].subgridspec(1, len(own))
        for column, key in enumerate(own):
            _plot_scores(figure.add_subplot(cells[column]), key, score, groups, looks)
    if leaders:
        handles, labels = figure.axes[0].get_legend_handles_labels()
        columns = 2 if max(map(len, labels)) <= _LONGEST_LABEL else 1
        figure.legend(handles[::-1], labels[::-1], loc="outside lower center", ncols=columns, frameon=False)
    return figure


def _curves(entries: list[Entry], names: list[str]) -> dict[str, Curve]:
    """At each step, the mean of the runs that have a point there."""
    found: dict[str, dict[int, list[float]]] = {name: defaultdict(list) for name in names}
    for entry in entries:
        for record, _ in journal.read(entry.run.journal):
            for name in found.keys() & record["metrics"].keys():
                found[name][record["step"]].append(record["metrics"][name])
    return {
        name: _thinned(sorted(points), [sum(values) / len(values) for _, values in sorted(points.items())])
        for name, points in found.items()
    }


def _thinned(steps: list[int], values: list[float]) -> Curve:
    size = math.ceil(len(steps) / _MOST_POINTS) or 1
    starts = range(0, len(steps), size)
    return (
        [steps[start : start + size][-1] for start in starts],
        [sum(part := values[start : start + size]) / len(part) for start in starts],
    )


def _is_pruned(group: Group) -> bool:
    return group.entries[0].record.status == "pruned"


def _has_broken_down(group: Group) -> bool:
    return group.entries[0].record.failed_for_good() or any(each.has_diverged() for each in group.entries)


def _look(group: Group, leaders: list[Group]) -> Look:
    """Pruned settings have a light colour too, since many faint lines add up to a solid one."""
    place = next((index for index, each in enumerate(leaders) if each is group), None)
    if place is None:
        return {"color": _PRUNED, "alpha": 0.45} if _is_pruned(group) else {"color": _OTHERS, "alpha": 0.7}
    words = [f"{key}={_text(value)}" for key, value in group.settings.items()]
    who = f"{group.count()} runs" if len(group.entries) > 1 else group.entries[0].run.path.name
    return {
        "color": f"C{place}",
        "alpha": 1.0,
        "label": _label(" ".join([*words, f"({who})"]), 2 * _LONGEST_LABEL),
    }


def _plot_curves(axes: "Axes", name: str, curves: list[Curve], looks: list[Look]) -> None:
    is_sparse = all(len(steps) < 30 for steps, _ in curves)
    for (steps, values), look in reversed(list(zip(curves, looks, strict=True))):
        marker = "." if is_sparse or len(steps) == 1 else ""
        axes.plot(steps, values, marker=marker, linewidth=1.5 if "label" in look else 0.8, **look)
    axes.set(xlabel="update", ylabel=_label(name))
    leading = [values for (_, values), look in zip(curves, looks, strict=True) if "label" in look]
    # The first values of a loss lie far above those that tell the settings apart.
    needed = [value for values in leading for value in values[len(values) // 10 :]]
    _limit(axes, [value for _, values in curves for value in values], needed)


def _plot_scores(axes: "Axes", key: str, title: str, groups: list[Group], looks: list[Look]) -> None:
    from matplotlib.ticker import FuncFormatter, NullFormatter

    scored = [(each, look) for each, look in zip(groups, looks, strict=True) if each.mean is not None]
    places: list[Any] = [each.settings[key] for each, _ in scored]
    is_numeric = all(type(each) in (int, float) for each in places)
    if is_numeric and len(set(places)) > _MOST_TICKS // 2:
        if _is_logarithmic(places):
            axes.set_xscale("log")
            axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
            axes.xaxis.set_minor_formatter(NullFormatter())
    elif places:  # side by side, since the labels of 0, 1e-5 and 0.1 overlap on any scale
        text: Callable[[Any], str] = "{:g}".format if is_numeric else _text
        names = list(dict.fromkeys(map(text, sorted(places, key=None if is_numeric else _text))))
        places = [names.index(text(each)) for each in places]
        shown = range(0, len(names), math.ceil(len(names) / _MOST_TICKS))
        axes.set_xticks(shown, [_label(names[index], 24) for index in shown])
        axes.set_xlim(-0.5, len(names) - 0.5)
        if len(shown) * max(map(len, names)) > 36:
            axes.set_xticklabels(axes.get_xticklabels(), rotation=20, ha="right")
    for (group, look), place in reversed(list(zip(scored, places, strict=True))):
        axes.errorbar(place, group.mean or 0.0, group.deviation if "label" in look else None, fmt="o", **look)
    axes.set(xlabel=_label(key), ylabel=_label(title))
    leading = [score for each, look in scored if "label" in look for score in each.scores]
    _limit(axes, [*leading, *(each.mean or 0.0 for each, _ in scored)], leading)


def _is_logarithmic(values: Sequence[float]) -> bool:
    """Whether they would crowd at the low end of a linear axis."""
    return 0 < 20 * min(values) < max(values) and statistics.median(set(values)) < max(values) / 4


def _limit(axes: "Axes", values: Sequence[float], needed: Sequence[float]) -> None:
    """A run that blew up must not flatten the others. `needed` are values that stay in view."""
    values = sorted(filter(math.isfinite, values))
    needed = list(filter(math.isfinite, needed))
    if len(values) < 4 or not needed:
        return
    low, _, high = statistics.quantiles(values)
    reach = 3 * (high - low)
    kept = [*needed, *(value for value in values if low - reach <= value <= high + reach)]
    if min(kept) < max(kept) and (min(kept), max(kept)) != (values[0], values[-1]):
        margin = (max(kept) - min(kept)) / 20
        axes.set_ylim(min(kept) - margin, max(kept) + margin)
        axes.set_title("higher or lower values are cut off", loc="right", fontsize=7, color=_OTHERS)


def _text(value: Any) -> str:
    return f"{value:.3g}" if isinstance(value, float) else "null" if value is None else str(value)


def _label(text: str, longest: int = _LONGEST_LABEL) -> str:
    text = printable(" ".join(text.split())).encode(errors="replace").decode()
    return text if len(text) <= longest else f"{text[: longest // 2]}…{text[1 - longest // 2 :]}"
