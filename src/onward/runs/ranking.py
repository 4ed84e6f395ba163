"""The runs of one folder in order of merit, alone and as groups of repeats."""

import math
import statistics
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onward.runs import swept
from onward.runs.directory import Run
from onward.runs.record import Record
from onward.runs.sweep import Plan


@dataclass
class Entry:
    """A run, and its values of the keys that vary in its folder."""

    run: Run
    record: Record
    varying: dict[str, Any]

    @property
    def score(self) -> float | None:
        """Its best value of `eval.metric`."""
        value = float(self.record.best["value"]) if self.record.best else math.nan
        return value if math.isfinite(value) else None

    @property
    def last(self) -> float | None:
        return None if self.record.last is None else float(self.record.last)

    def has_broken_down(self) -> bool:
        return self.record.failed_for_good() or (self.last is not None and not math.isfinite(self.last))


@dataclass
class Group:
    """The runs that repeat one setting."""

    settings: dict[str, Any]
    entries: list[Entry]

    @property
    def scores(self) -> list[float]:
        return [each.score for each in self.entries if each.score is not None]

    @property
    def mean(self) -> float | None:
        return statistics.fmean(self.scores) if self.scores else None

    @property
    def deviation(self) -> float | None:
        return statistics.stdev(self.scores) if len(self.scores) > 1 else None


def rank(folder: Path, records: Mapping[str, Record], plan: Plan) -> list[Entry]:
    """Best first."""
    varying = swept.read(folder, dict(records)) if len(records) > 1 else {}
    entries = [Entry(Run(folder / name), record, varying.get(name, {})) for name, record in records.items()]
    return sorted(entries, key=lambda entry: _merit(Group({}, [entry]), plan))


def group(entries: list[Entry], plan: Plan) -> list[Group]:
    """Best first, by the mean."""
    groups: dict[str, Group] = defaultdict(lambda: Group({}, []))
    for entry in sorted(entries, key=lambda each: (len(each.run.path.name), each.run.path.name)):
        settings = {key: value for key, value in entry.varying.items() if not plan.is_repeated(key)}
        groups[repr(settings)].settings = settings
        groups[repr(settings)].entries.append(entry)
    return sorted(groups.values(), key=lambda each: _merit(each, plan))


def _merit(group: Group, plan: Plan) -> tuple[bool, bool, float, str, float]:
    """In a search, a run that broke down comes last, and one that was pruned behind those that went further."""
    best = next((each.record.best for each in group.entries if each.score is not None), None)
    if best is None or group.mean is None:
        return True, True, 0, "", 0.0
    broken = plan.is_search and any(each.has_broken_down() for each in group.entries)
    reached = max(_rungs_survived(each.record) for each in group.entries)
    return False, broken, -reached, best["metric"], group.mean if best["mode"] == "min" else -group.mean


def _rungs_survived(record: Record) -> float:
    return record.trial.passed if record.trial and record.status == "pruned" else math.inf
