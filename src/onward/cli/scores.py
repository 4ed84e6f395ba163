"""`onward table`: the scores of each setting's results, over its repeats."""

import json
import math
import statistics
from argparse import Namespace
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from onward.checkpoint import result
from onward.cli import costs, formats, listing, stages, tables
from onward.config import secrets, trees
from onward.errors import InputError, suggest
from onward.run import disk
from onward.run.bill import Bill, Ledger
from onward.run.directory import Run, walk
from onward.run.status import Queue
from onward.search import ranking, varying

_PLACES = ("dir", "stage")


@dataclass
class Setting:
    """One row: a setting's runs, or an `eval` stage."""

    folder: Path | None  # None if it pools several
    stage: str | None
    values: dict[str, Any]
    scores: list[dict[str, float]]  # of each run that counts
    chief: list[str]  # the metrics that it is judged by
    left_out: list[str] = field(default_factory=list)  # why, for each other run
    notes: list[str] = field(default_factory=list)
    bill: Bill = field(default_factory=Bill)  # of all its runs, whether or not they count


def table(arguments: Namespace) -> int:
    path = Run(arguments.path).path
    settings, total = _settings(path, _names(arguments.by, "--by"))
    if not settings:
        raise InputError(f"There is no run at or below {arguments.path}. `onward status` lists the runs.")
    formats.write(_rows(settings, _names(arguments.metrics, "--metrics")), arguments.format)
    for line in costs.describe(total) if arguments.format == "text" else []:
        print(line)
    return 0


def show(path: Path) -> None:
    """Print the results after a launch, if there are any."""
    settings, _ = _settings(path, [])
    if any(scores for each in settings for scores in each.scores):
        print()
        formats.write(_rows(settings, []), "text")


def _names(given: str | None, flag: str) -> list[str]:
    names = [name.strip() for name in (given or "").split(",") if name.strip()]
    if given is not None and not names:
        raise InputError(f"{flag} is empty. Give names with commas between them, or leave it out.")
    return list(dict.fromkeys(names))


def _settings(path: Path, by: Sequence[str]) -> tuple[list[Setting], Bill]:
    """The rows, and the bill of all that is there, with the programs that have no row."""
    found = walk(path)
    queue = Queue()
    folders = listing.folders([each for each in found if isinstance(each, Run)], queue)
    groups = _regroup(folders, by) if by else [group for each in folders for group in each.groups]
    homes = {row.run: (folder, row) for folder in folders for row in folder.rows}
    pipelines = stages.at(path, [each for each in found if isinstance(each, Path)], queue)
    ledger = Ledger([*(run.path for run in homes), *(rows[0].pipeline.path for rows in pipelines)])
    settings = [replace(_of_runs(each, homes), bill=tables.bill_of(each.entries, ledger)) for each in groups]
    total = sum((each.bill for each in settings), Bill())
    for rows in pipelines:
        settings += [
            replace(_of_eval(row), bill=row.bill(ledger)) for row in rows if row.stage.kind == "eval"
        ]
        total = sum((row.bill(ledger) for row in rows if row.stage.is_program), total)
        order: dict[Path | None, int] = {row.folder.path: number for number, row in enumerate(rows, 1)}
        settings.sort(key=lambda each: order.get(each.folder, 0))
    return settings, total


def _of_eval(row: stages.Row) -> Setting:
    if row.state != "finished":
        return Setting(row.folder.path, row.stage.name, {}, [], [], [row.state])
    path = row.folder.path / "scores.json"
    try:
        scores = {
            name: float(value) for name, value in json.loads(disk.read_bytes(path)).items() if name != "step"
        }
    except (FileNotFoundError, ValueError):
        return Setting(row.folder.path, row.stage.name, {}, [], [], [f"whose {path.name} is damaged or gone"])
    return Setting(row.folder.path, row.stage.name, {}, [scores], list(scores))


def _regroup(folders: list[listing.Folder], by: Sequence[str]) -> list[ranking.Group]:
    """Sweeps are pooled, unless `dir` is among the keys. Stages never are."""
    config = cache(lambda run: trees.flatten(run.config()))
    keys = [key for key in by if key not in _PLACES]
    missing = set(keys)
    groups: dict[str, ranking.Group] = {}
    for folder in folders:
        for row in folder.rows:
            values = {}
            for key in keys:
                if key in row.varying or key in config(row.run):
                    values[key] = row.varying[key] if key in row.varying else config(row.run)[key]
                    missing.discard(key)
            place = [folder.path if "dir" in by else None, row.stage and row.stage.name]
            identity = repr([place, {key: varying.comparable(value) for key, value in values.items()}])
            groups.setdefault(identity, ranking.Group(values, [])).entries.append(row)
    for key in sorted(missing):
        known = {name for each in folders for name in (*each.rows[0].varying, *config(each.rows[0].run))}
        inside = [name for name in known if name.startswith(f"{key}.")]
        raise InputError(
            f"--by {key}: these runs have no such key. {suggest(key, inside or {*known, *_PLACES})}"
        )
    return list(groups.values())


def _of_runs(group: ranking.Group, homes: dict[Run, tuple[listing.Folder, listing.Row]]) -> Setting:
    folders, rows = zip(*(homes[each.run] for each in group.entries), strict=True)
    counted = {each.run for each in group.counted}
    setting = Setting(
        folder=folders[0].path if all(each is folders[0] for each in folders) else None,
        stage=rows[0].stage and rows[0].stage.name,
        values=secrets.blank_tree(group.settings),
        scores=[result.scores_of(row.run, row.record) for row in rows if row.run in counted],
        chief=[row.record.best["metric"] for row in rows if row.record.best],
        left_out=[_why(row) for row in rows if row.run not in counted],
    )
    if 0 < group.reach < math.inf:
        words = " or ".join(sorted({row.word for row in rows if row.run in counted}))
        setting.notes.append(f"{words} at rung {group.reach}")
    pooled = [
        (folder.path, repr({key: v for key, v in row.varying.items() if not folder.spec.is_repeated(key)}))
        for folder, row in zip(folders, rows, strict=True)
        if row.run in counted
    ]
    if len(set(pooled)) > 1:
        setting.notes.append(f"pools {len(set(pooled))} settings")
    elif len({repr(row.varying) for row in rows if row.run in counted}) < len(counted):
        setting.notes.append("repeats a seed")
    if diverged := sum(row.has_diverged() for row in rows if row.run in counted):
        setting.notes.append(f"{diverged} diverged after the best step")
    return setting


def _why(row: listing.Row) -> str:
    return "without a finite score" if row.status == "finished" else row.word


def _rows(settings: list[Setting], metrics: list[str]) -> list[dict[str, Any]]:
    known = dict.fromkeys(name for each in settings for scores in each.scores for name in scores)
    for name in metrics:
        if known and name not in known:
            raise InputError(f"--metrics {name}: no run's result has this score. {suggest(name, known)}")
    tested = [name for name in known if name.startswith("test/")]
    names = metrics or list(dict.fromkeys([*tested, *(name for each in settings for name in each.chief)]))
    several = len({each.folder for each in settings}) > 1
    return [
        {
            **({"dir": each.folder and str(each.folder)} if several else {}),
            **({"stage": each.stage} if each.stage else {}),
            "settings": each.values,
            "runs": len(each.scores),
            "metrics": {name: _summary(each.scores, name) for name in names},
            "unfinished": len(each.left_out),
            "note": _note(each, names),
            **each.bill.as_json(),
        }
        for each in settings
    ]


def _summary(scores: list[dict[str, float]], name: str) -> dict[str, float | None]:
    """A score that some of the runs lack has no mean, which would be of fewer runs than the row says."""
    values = [each[name] for each in scores if name in each]
    if not values or len(values) < len(scores):
        return {"mean": None, "std": None}
    if not all(map(math.isfinite, values)):
        return {"mean": sum(values), "std": None}
    return {"mean": statistics.fmean(values), "std": statistics.stdev(values) if len(values) > 1 else None}


def _note(setting: Setting, names: list[str]) -> str | None:
    notes = [*setting.notes, *(f"{count} {why}" for why, count in Counter(sorted(setting.left_out)).items())]
    for name in names:
        if 0 < (lacking := sum(name not in each for each in setting.scores)) < len(setting.scores):
            notes.append(f"{lacking} without {name}")
    return "; ".join(notes) or None
