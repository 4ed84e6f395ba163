"""A sweep's figure: every run's curve, and the score against each swept key."""

import logging
import math
import os
import statistics
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from onward.runs import disk, journal, ranking
from onward.runs.ranking import Entry
from onward.runs.sweep import Sweep
from onward.settings import trees
from onward.terminal import printable
from onward.tracking import bookkeeping

if TYPE_CHECKING:
    from matplotlib.axes import Axes

log = logging.getLogger(__name__)

_MOST_KEYS = 6
_MOST_NAMED = 6  # runs that have a colour and a place in the legend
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

    entries = ranking.rank(sweep.path, records, sweep.plan())
    draft = sweep.figure.with_name(f".{os.getpid()}.png")
    with bookkeeping.if_writable(), matplotlib.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")  # it is drawn as a box
        figure = draw(sweep, entries)
        disk.writing(draft, lambda: figure.savefig(draft, dpi=120))
        disk.rename(draft, sweep.figure)


def draw(sweep: Sweep, entries: list[Entry]) -> Any:
    """`entries` are best first."""
    entries = [replace(each, varying=trees.without_secrets(each.varying)) for each in entries]
    from matplotlib.figure import Figure

    metric = next((each.record.best["metric"] for each in entries if each.record.best), None)
    curves = [_curves(each, ["train/loss", *([metric] if metric else [])]) for each in entries]
    plan = sweep.plan()
    keys = sorted(entries[0].varying, key=plan.is_repeated)[:_MOST_KEYS] if metric else []
    leaders = [each for each in entries if each.record.status != "pruned" and not each.has_broken_down()]
    colours = {each.run.path.name: f"C{index}" for index, each in enumerate(leaders[:_MOST_NAMED])}
    rows = math.ceil(len(keys) / _PER_ROW)
    figure = Figure(figsize=(11, 4.2 + 2.9 * rows), layout="constrained")
    pruned = sum(each.record.status == "pruned" for each in entries)
    figure.suptitle(
        f"{_label(sweep.path.name)}: {len(entries)} runs" + (f", {pruned} pruned (faint)" if pruned else "")
    )
    grid = figure.add_gridspec(1 + rows, 1, height_ratios=[4.2, *[2.9] * rows])
    top = grid[0].subgridspec(1, len(curves[0]))
    for column, name in enumerate(curves[0]):
        _plot_curves(figure.add_subplot(top[column]), name, entries, [each[name] for each in curves], colours)
    for row in range(rows):
        own = keys[row * _PER_ROW : (row + 1) * _PER_ROW]
        cells = grid[1 + row].subgridspec(1, len(own))
        for column, key in enumerate(own):
            _plot_scores(figure.add_subplot(cells[column]), key, f"best {metric}", entries, colours)
    if colours:
        handles, labels = figure.axes[0].get_legend_handles_labels()
        columns = 2 if max(map(len, labels)) <= _LONGEST_LABEL else 1
        figure.legend(handles[::-1], labels[::-1], loc="outside lower center", ncols=columns, frameon=False)
    return figure


def _curves(entry: Entry, names: list[str]) -> dict[str, Curve]:
    found: dict[str, Curve] = {name: ([], []) for name in names}
    for record, _ in journal.read(entry.run.journal):
        for name in found.keys() & record["metrics"].keys():
            found[name][0].append(record["step"])
            found[name][1].append(record["metrics"][name])
    return {name: _thinned(*curve) for name, curve in found.items()}


def _thinned(steps: list[int], values: list[float]) -> Curve:
    size = math.ceil(len(steps) / _MOST_POINTS) or 1
    starts = range(0, len(steps), size)
    return (
        [steps[start : start + size][-1] for start in starts],
        [sum(part := values[start : start + size]) / len(part) for start in starts],
    )


def _look(entry: Entry, colours: dict[str, str]) -> dict[str, Any]:
    """Pruned runs have a light colour too, since many faint lines add up to a solid one."""
    name = entry.run.path.name
    if entry.record.status == "pruned":
        return {"color": _PRUNED, "alpha": 0.45}
    return {"color": colours.get(name, _OTHERS), "alpha": 1.0 if name in colours else 0.7}


def _plot_curves(
    axes: "Axes", name: str, entries: list[Entry], curves: list[Curve], colours: dict[str, str]
) -> None:
    is_sparse = all(len(steps) < 30 for steps, _ in curves)
    for entry, (steps, values) in reversed(list(zip(entries, curves, strict=True))):
        named = entry.run.path.name in colours
        words = [f"{key}={_text(value)}" for key, value in entry.varying.items()]
        label = _label(" ".join([f"{entry.run.path.name}:", *words]), 2 * _LONGEST_LABEL) if named else None
        marker = "." if is_sparse or len(steps) == 1 else ""
        axes.plot(
            steps,
            values,
            marker=marker,
            linewidth=1.5 if named else 0.8,
            label=label,
            **_look(entry, colours),
        )
    axes.set(xlabel="update", ylabel=_label(name))
    leading = [curve for entry, curve in zip(entries, curves, strict=True) if entry.run.path.name in colours]
    _limit(
        axes, [value for _, values in curves for value in values], [v for _, each in leading for v in each]
    )


def _plot_scores(axes: "Axes", key: str, title: str, entries: list[Entry], colours: dict[str, str]) -> None:
    from matplotlib.ticker import FuncFormatter, NullFormatter

    scored = [each for each in entries if each.score is not None]
    places: list[Any] = [each.varying[key] for each in scored]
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
    for entry, place in reversed(list(zip(scored, places, strict=True))):
        axes.plot(place, entry.score or 0.0, "o", **_look(entry, colours))
    axes.set(xlabel=_label(key), ylabel=_label(title))
    scores = [each.score or 0.0 for each in scored]
    _limit(
        axes,
        scores,
        [score for each, score in zip(scored, scores, strict=True) if each.run.path.name in colours],
    )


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
