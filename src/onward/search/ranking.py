"""The runs of one folder in order of merit, alone and as groups of repeats."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from onward.config import secrets
from onward.errors import abridge
from onward.run.directory import Run
from onward.run.record import Record, Status
from onward.search import rungs, varying
from onward.search.sweep import Sweep, SweepSpec


def score_of(record: Record) -> float | None:
    """A run's best value of `eval.metric`."""
    value = float(record.best["value"]) if record.best else math.nan
    return value if math.isfinite(value) else None


@dataclass
class Entry:
    """A run, and its values of the keys that vary in its folder."""

    run: Run
    record: Record
    varying: dict[str, Any]

    @property
    def score(self) -> float | None:
        return score_of(self.record)

    @property
    def last(self) -> float | None:
        return None if self.record.last is None else float(self.record.last)

    @property
    def reach(self) -> float:
        """The rung at which its score was taken: infinite once it has finished, and 0 if it is under way or failed."""
        record = self.record
        if record.trial and (
            record.status == "pruned" or record.waits_at_rung() or rungs.is_promoted(record)
        ):
            return len(record.trial.arrivals)
        return math.inf if record.status == "finished" else 0

    def has_diverged(self) -> bool:
        return self.last is not None and not math.isfinite(self.last)


@dataclass
class Group:
    """The runs that repeat one setting."""

    settings: dict[str, Any]
    entries: list[Entry]

    @property
    def reach(self) -> float:
        return max((each.reach for each in self.entries if each.score is not None), default=0)

    @property
    def counted(self) -> list[Entry]:
        """The runs that got as far as the setting did. A score from part of the way would spoil their mean."""
        if not (reach := self.reach):  # with no validation, a run has a result and no score
            return [each for each in self.entries if each.reach == math.inf and not each.has_diverged()]
        return [each for each in self.entries if each.score is not None and each.reach == reach]

    @property
    def unfinished(self) -> int:
        return len(self.entries) - len(self.counted)

    @property
    def scores(self) -> list[float]:
        return [each.score for each in self.counted if each.score is not None]

    @property
    def mean(self) -> float | None:
        return statistics.fmean(self.scores) if self.scores else None

    @property
    def deviation(self) -> float | None:
        return statistics.stdev(self.scores) if len(self.scores) > 1 else None

    def count(self) -> str:
        return f"{len(self.counted)} of {len(self.entries)}" if self.unfinished else str(len(self.entries))


def entries_of(groups: Sequence[Group]) -> list[Entry]:
    return [entry for group in groups for entry in group.entries]


def winner(folder: Path) -> Entry | None:
    """The best run of the best setting, which leads every table. None unless one score tells the runs apart."""
    sweep = Sweep(folder)
    entries = entries_of(rank(sweep, sweep.records()))
    return entries[0] if len(entries) == 1 or are_comparable(entries) else None


def are_comparable(entries: Sequence[Entry]) -> bool:
    """Whether any has a score, and all scores are by one metric."""
    bests = [each.record.best for each in entries if each.record.best and each.score is not None]
    return len({(each["metric"], each["mode"]) for each in bests}) == 1


def shareable(groups: list[Group]) -> list[Group]:
    """For what leaves the sweep's folder."""
    return [
        Group(
            secrets.blank_tree(group.settings),
            [replace(each, varying=secrets.blank_tree(each.varying)) for each in group.entries],
        )
        for group in groups
    ]


def word(record: Record, status: Status) -> str:
    """A run's status as tables show it."""
    return "waiting" if status == "paused" and record.waits_at_rung() else status


def announce(groups: list[Group]) -> str:
    """A sentence that names the winner."""
    if not are_comparable(entries_of(groups)):
        return "There is no winner, since the runs do not share one eval.metric and eval.mode."
    best = groups[0]
    statuses = {each.record.status for each in entries_of(groups)}
    title = "Best so far" if statuses & {"queued", "running", "paused"} or not best.scores else "Winner"
    values = abridge((f"{key}={varying.text(value)}" for key, value in best.settings.items()), 6)
    setting = f", the best run of {values}" if len(best.entries) > 1 else f", with {values}"
    return f"{title}: {best.entries[0].run.path.name}{setting if values else ''}."


def rank(sweep: Sweep, records: Mapping[str, Record]) -> list[Group]:
    """The best setting first, by the mean, and in each the best run first. A tie goes to the earlier run."""
    spec = sweep.spec()
    table = varying.read(sweep.path, dict(records)) if len(records) > 1 else {}
    groups: dict[str, Group] = {}
    for name in sorted(records, key=lambda name: (len(name), name)):
        entry = Entry(sweep.run(name), records[name], table.get(name, {}))
        settings = {key: value for key, value in entry.varying.items() if not spec.is_repeated(key)}
        identity = repr([varying.comparable(value) for value in settings.values()])
        groups.setdefault(identity, Group(settings, [])).entries.append(entry)
    for each in groups.values():
        each.entries.sort(
            key=lambda entry: (entry.score is None, -entry.reach, _merit(Group({}, [entry]), spec))
        )
    return sorted(groups.values(), key=lambda each: _merit(each, spec))


def _merit(group: Group, spec: SweepSpec) -> tuple[Any, ...]:
    """Finished settings come first, then those that passed more rungs, and last those that only failed."""
    scored = group.counted if group.scores else [each for each in group.entries if each.score is not None]
    if not scored:
        return (True,)
    judged = [each for each in scored if each.record.status != "failed"] or scored
    best = judged[0].record.best or {}
    mean = statistics.fmean(each.score or 0 for each in judged)
    is_finished = group.reach == math.inf
    has_failed = judged[0].record.status == "failed"
    has_diverged = spec.is_search and any(each.has_diverged() for each in group.entries)
    trials = [each.record.trial for each in judged if each.record.trial and not is_finished]
    passed = max((trial.passed for trial in trials), default=0)
    sign = 1 if best["mode"] == "min" else -1
    return False, not is_finished, has_failed or has_diverged, -passed, best["metric"], sign * mean
