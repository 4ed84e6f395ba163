"""Reads from a journal the points that an MLflow run lacks."""

import bisect
import math
from pathlib import Path
from typing import Any

from onward.config import direction
from onward.run import journal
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
            record = journal.parse(file.readline())
            return record["step"] if record else math.inf  # at the end or a damaged line, look earlier

        return bisect.bisect_left(range(path.stat().st_size), float(step), key=step_after)


def rule(config: dict[str, Any]) -> tuple[str, str]:
    """`eval.metric` and `eval.mode`."""
    given = config.get("eval") or {}
    metric = str(given.get("metric") or "val/loss")
    return metric, str(given.get("mode") or direction.of_name(metric) or "min")


def best_key(metric: str) -> str:
    return names.key(f"best/{metric}")


class Derived:
    """Owns the curves that the journal lacks: the best score so far, by which MLflow can sort, and the losses again.

    A run's page has its charts in alphabetical order, where `loss/` comes before `lr/` and `speed/`.
    """

    def __init__(self, config: dict[str, Any], latest: dict[str, float]) -> None:
        self._metric, mode = rule(config)
        self._sign = -1 if mode == "max" else 1
        self.key = best_key(self._metric)
        self.best = latest.get(self.key)

    def of(self, metrics: dict[str, float]) -> dict[str, float]:
        found = {
            f"loss/{split}": metrics[key] for split in ("train", "val") if (key := f"{split}/loss") in metrics
        }
        score = metrics.get(self._metric, math.nan) if "val/loss" in metrics else math.nan
        if math.isfinite(score) and (self.best is None or self._sign * score < self._sign * self.best):
            self.best = found[self.key] = score
        return found


def read(
    path: Path, offset: int, newest: dict[str, int], most: int, derived: Derived
) -> tuple[list[Point], int]:
    """The points from `offset` on that are past their key's `newest` step, and the offset to go on from.

    Whole lines only, and no more than `most` points unless one line has more.
    """
    points: list[Point] = []
    for record, end in journal.read(path, offset):
        step = record["step"]
        time = int(record["time"] * 1000)
        best = derived.best
        line = [
            (key, step, time, value)
            for name, value in {**derived.of(record["metrics"]), **record["metrics"]}.items()
            if step > newest.get(key := names.key(name), -1)
        ]
        if points and len(points) + len(line) > most:
            derived.best = best
            break
        points += line
        offset = end
    return points, offset
