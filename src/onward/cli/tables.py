"""A folder of runs as tables of plain text: a table library takes seconds over a thousand rows."""

import shutil
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable

from onward.cli import costs
from onward.cli.listing import PHASES, Folder, Row
from onward.errors import abridge
from onward.run import events
from onward.run.bill import Bill, Ledger
from onward.run.directory import Run
from onward.run.record import Record
from onward.search import ranking, varying
from onward.search.ranking import Entry, Group
from onward.terminal import printable

_MOST_KEYS = 6
_MOST_NOTES = 10
_MOST_EVENTS = 50
_MUCH = 0.05  # of the best score

Column = tuple[str, list[str]]


def bill_of(entries: Iterable[Entry], ledger: Ledger) -> Bill:
    return sum((ledger.of_run(each.run, each.record) for each in entries), Bill())


def render(folder: Folder, ledger: Ledger, *, only_groups: bool = False) -> str:
    rows = folder.rows
    counts = ", ".join(f"{count} {word}" for word, count in Counter(row.word for row in rows).items())
    lines = [f"{Run(folder.path)}: {counts}"]
    groups = folder.groups
    has_repeats = any(map(folder.spec.is_repeated, rows[0].varying)) and len(groups) < len(rows)
    if only_groups:
        lines += _group_table(groups, ledger)
    elif has_repeats and any(group.scores for group in groups):
        lines += [*_group_table(groups, ledger), "", *_run_table(rows, ledger)]
    else:
        lines += _run_table(rows, ledger)
    lines += costs.describe(bill_of(rows, ledger))
    if len(rows) > 1 and folder.sweep.exists() and rows[0].score is not None:
        lines.append(printable(ranking.announce(groups)))
    notes = [f"{row.run.path.name}: {note}" for row in rows if (note := row.note())]
    notes += [f"{row.run.path.name}: {note}" for row in rows if (note := row.setbacks())]
    notes += [f"{row.run.path.name}: {note}" for row in rows if (note := events.summarise(row.record.events))]
    if len(notes) > _MOST_NOTES:
        notes[_MOST_NOTES:] = [f"{len(notes) - _MOST_NOTES} more notes; --json has them all."]
    notes += _warnings(rows)
    if len(rows) == 1:
        notes += events.describe(events.read(rows[0].run.events), _MOST_EVENTS)
    return "\n".join([*lines, *notes, *folder.describe_search()])


def _warnings(rows: list[Row]) -> list[str]:
    """Each once, with the runs that have it. The rarest come first."""
    names = defaultdict(list)
    for row in rows:
        for text in row.record.all_warnings():
            names[text].append(row.run.path.name)
    lines = [
        f"{abridge(names[text], 3)}: {text}" for text in sorted(names, key=lambda text: len(names[text]))
    ]
    if len(rows) > 1 and len(lines) > _MOST_NOTES:
        lines[_MOST_NOTES:] = [f"{len(lines) - _MOST_NOTES} more warnings; --json has them all."]
    return lines


def _group_table(groups: list[Group], ledger: Ledger) -> list[str]:
    metrics = (each.record.best["metric"] for each in ranking.entries_of(groups) if each.record.best)
    keys = list(groups[0].settings)[:_MOST_KEYS]
    return aligned(
        [
            *((key, [varying.text(group.settings[key]) for group in groups]) for key in keys),
            (f"mean best {next(metrics, 'score')}", [_score(group.mean) for group in groups]),
            ("deviation", ["" if group.deviation is None else f"{group.deviation:.2g}" for group in groups]),
            ("runs", [group.count() for group in groups]),
            *costs.columns([bill_of(group.entries, ledger).as_json() for group in groups]),
        ]
    )


def _run_table(rows: list[Row], ledger: Ledger) -> list[str]:
    columns: list[Column] = [
        ("run", [row.run.path.name for row in rows]),
        ("status", [row.word for row in rows]),
        ("step", [_step(row.record) for row in rows]),
    ]
    bests = [row.record.best for row in rows]
    for metric in dict.fromkeys(best["metric"] for best in bests if best):
        values = [_score(float(best["value"])) if best and best["metric"] == metric else "" for best in bests]
        columns.append((f"best {metric}", values))
    if any(lasts := [_score(row.last) if _has_moved_away(row) else "" for row in rows]):
        columns.append(("last", lasts))
    keys = list(rows[0].varying)
    columns += [(key, [varying.text(row.varying[key]) for row in rows]) for key in keys[:_MOST_KEYS]]
    if any(row.job for row in rows):
        columns.append(("job", [row.job or "" for row in rows]))
    spent = [row.seconds() for row in rows]
    times = [(phase, [_duration(seconds[phase]) for seconds in spent]) for phase in PHASES]
    times += costs.columns([bill_of([row], ledger).as_json() for row in rows])
    lines = aligned(columns + times)
    if sys.stdout.isatty() and max(map(len, lines)) > shutil.get_terminal_size().columns:
        lines = [*aligned(columns), "", *aligned(columns[:1] + times)]
    return [*lines, f"Also varying: {abridge(keys[_MOST_KEYS:])}."] if keys[_MOST_KEYS:] else lines


def _has_moved_away(row: Row) -> bool:
    """Whether the newest score is far from the best, or is no number."""
    if row.last is None:
        return False
    return row.score is None or not abs(row.last - row.score) <= _MUCH * abs(row.score)


def _score(value: float | None) -> str:
    return "" if value is None else f"{value:.5g}"


def aligned(columns: list[Column]) -> list[str]:
    padded: list[list[str]] = []
    for title, cells in columns:
        texts = [printable(text).replace("\n", "\\n") for text in (title, *cells)]
        width = max(map(len, texts))
        padded.append([text.rjust(width) if title in PHASES else text.ljust(width) for text in texts])
    return ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]


def _step(record: Record) -> str:
    return f"{record.step}/{record.total_steps}" if record.total_steps else str(record.step)


def _duration(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.1f}{unit}"
    return f"{seconds:.1f}s" if seconds else "-"
