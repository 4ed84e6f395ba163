"""Bills as columns, as cells and as a sentence."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from onward.run.bill import UNITS, Bill

_NAMES = {"gpu_hours": "GPU-hours", "cpu_hours": "CPU-hours"}


def columns(rows: Sequence[Mapping[str, Any]]) -> list[tuple[str, list[str]]]:
    """Of rows that have a bill's JSON. A unit that none of them has spent is left out."""
    return [(unit, [_hours(row[unit]) for row in rows]) for unit in UNITS if any(row[unit] for row in rows)]


def cells(row: Mapping[str, Any]) -> dict[str, Any]:
    """The row for a CSV, with a column for each part of its `bill`."""
    parts = {f"{unit} {part}": hours for unit in UNITS for part, hours in row["bill"][unit].items()}
    return {**{key: value for key, value in row.items() if key != "bill"}, **parts}


def describe(bill: Bill) -> list[str]:
    """A line for each unit that was spent."""
    lines = []
    for unit in filter(bill.total, UNITS):
        total = bill.total(unit)
        shares = {part: round(100 * hours / total) for part, hours in bill.hours[unit].items() if hours}
        parts = ", ".join(f"{share or '<1'}% {part}" for part, share in shares.items())
        lines.append(f"{_hours(total)} {_NAMES[unit]}: {parts}.")
    return lines


def _hours(value: float) -> str:
    """At least three digits."""
    return f"{value:.{max(0, 2 - math.floor(math.log10(value)))}f}" if value > 0 else "-"
