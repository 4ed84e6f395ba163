"""Reads from a journal the points that an MLflow run lacks."""

import bisect
import json
import math
from pathlib import Path

from onward.runs import journal
from onward.tracking import names

Point = tuple[str, int, int, float]  # key, step, time in milliseconds, value


def offset_of(path: Path, step: int) -> int:
    """Where to read from to meet every line of `step` and after. Steps never decrease, so this bisects."""
    if not path.exists():
        return 0
    with path.open("rb") as file:

        def step_after(offset: int) -> float:
            file.seek(offset)
            file.readline()
            try:
                return float(json.loads(file.readline())["step"])
            except (ValueError, KeyError, TypeError):  # the end, or a damaged line: look earlier
                return math.inf

        return bisect.bisect_left(range(path.stat().st_size), float(step), key=step_after)


def read(path: Path, offset: int, newest: dict[str, int], most: int) -> tuple[list[Point], int]:
    """The points from `offset` on that are past their key's `newest` step, and the offset to go on from.

    Whole lines only, and no more than `most` points unless one line has more.
    """
    points: list[Point] = []
    for record, end in journal.read(path, offset):
        step = record["step"]
        time = int(record["time"] * 1000)
        line = [
            (key, step, time, value)
            for name, value in record["metrics"].items()
            if step > newest.get(key := names.key(name), -1)
        ]
        if points and len(points) + len(line) > most:
            break
        points += line
        offset = end
    return points, offset
