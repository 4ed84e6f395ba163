"""The MLflow run that a sweep's runs are nested under."""

import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate, takewhile
from typing import Any

from mlflow.entities import Run as MlflowRun

from onward.errors import InputError
from onward.run import files, status
from onward.run.directory import Run, find_runs
from onward.run.record import Record
from onward.search import ranking, varying
from onward.search.ranking import Group
from onward.search.sweep import Sweep
from onward.tracking import bookkeeping, figure
from onward.tracking.mlflow import description, names
from onward.tracking.mlflow.names import MEAN, RANK, as_text
from onward.tracking.mlflow.store import NOTE, STATUSES, Store
from onward.tracking.tracker import Point, conceal

PARENT = "mlflow.parentRunId"
# A sweep or pipeline has the first of these that any of its parts has.
PRECEDENCE = ("running", "queued", "failed", "lost", "paused", "waiting", "finished")
_FIGURE = names.hidden("figure")
_MOST_ROWS = 20
_MOST_KEYS = 6
_LONGEST_NOTE = 4800


def parent(
    run: Run, record: Record, store: Store, experiment: str, started: float, tags: dict[str, str]
) -> str:
    """The id of the sweep's MLflow run, which is made with `tags` if need be."""
    assert record.sweep
    identity = record.sweep["id"]
    name = record.sweep["name"].rpartition("/")[2]
    with _sweep_lock(run):
        if found := store.active(experiment, "onward.sweep", identity):
            return str(found.info.run_id)
        tags = {**tags, "onward.sweep": names.key(identity), "mlflow.source.name": "onward"}
        tags["mlflow.user"] = description.owner(run.path)
        return str(store.create(experiment, name, started, tags).info.run_id)


def update(run: Run, store: Store, child: MlflowRun, *, ranked: bool = False) -> None:
    """Give the sweep that `run` belongs to the status that its runs add up to, and its figure.

    Its ranking takes every run's record, so while a large sweep is at work that is left to a call with `ranked`.
    """
    parent_id = child.data.tags[PARENT]
    sweep = Sweep(run.path.parent)
    if ranked and sweep.exists() and not sweep.is_at_work():
        figure.renew(sweep)
    # The statuses are read under the lock too, so that whoever writes last has seen the latest.
    with _sweep_lock(run):
        stored = store.get(parent_id)
        if not stored or stored.info.lifecycle_stage != "active" or "onward.sweep" not in stored.data.tags:
            return
        statuses = set(_sibling_statuses(run)) if sweep.exists() else set()
        if not statuses:
            children = store.search([child.info.experiment_id], PARENT, parent_id)
            statuses = {each.data.tags.get("onward.status", "") for each in children}
        statuses = {"finished" if each == "pruned" else each for each in statuses}
        if (spec := sweep.spec()).driver:
            statuses.add("paused" if spec.was_cut_short() else "running")
        overall = next((each for each in PRECEDENCE if each in statuses), "paused")
        has_changed = (STATUSES[overall], overall) != (
            stored.info.status,
            stored.data.tags.get("onward.status"),
        )
        if has_changed:
            store.set_status(parent_id, STATUSES[overall], time.time())
            store.set_tags(parent_id, {"onward.status": overall})
        is_due = ranked or not (overall in ("running", "queued") or _is_followed_by_another(run))
        if sweep.exists() and (is_due or len(sweep.read().get("swept", ())) <= _MOST_ROWS):
            with suppress(InputError):  # a damaged record, as below
                _describe(sweep, store, stored, run.config(), only_table=not is_due)
        elif has_changed:
            store.label(
                stored.info.run_id, NOTE, "**At work.** Until it ends, `onward status` has the ranking."
            )
        if sweep.exists() and sweep.figure.is_file():
            digest = files.sha256(sweep.figure)[:16]
            if stored.data.tags.get(_FIGURE) != digest:
                store.upload(stored.info.artifact_uri, sweep.figure, "", sweep.figure)
                store.set_tags(parent_id, {_FIGURE: digest})


def _describe(
    sweep: Sweep, store: Store, stored: MlflowRun, config: dict[str, Any], *, only_table: bool
) -> None:
    """The ranking as the description, the swept values as params, and the winner's scores as metrics."""
    groups = ranking.shareable(ranking.rank(sweep, sweep.records()))
    if not groups:
        return
    entries = [each for group in groups for each in group.entries]
    metric = entries[0].record.best["metric"] if entries[0].record.best else description.rule(config)[0]
    store.label(stored.info.run_id, NOTE, _note(groups, metric, config))
    if only_table:
        return
    run_id = stored.info.run_id
    in_order = sorted(entries, key=lambda each: (len(each.run.path.name), each.run.path.name))
    values = {
        key: ", ".join(dict.fromkeys(str(each.varying.get(key)) for each in in_order))
        for key in entries[0].varying
    }
    params = {names.key(key): names.value(conceal(text, config)) for key, text in values.items()}
    store.add_params(run_id, names.changed_params(params, stored.data.params))
    has_repeats = len(groups) < len(entries)
    scores = {
        names.best_key(metric): entries[0].score,
        names.key(f"mean/{metric}"): groups[0].mean if has_repeats else None,
    }
    changed = {key: score for key, score in scores.items() if score != stored.data.metrics.get(key)}
    store.log(
        run_id, [Point(key, 0, time.time(), score) for key, score in changed.items() if score is not None], {}
    )
    _tag_ranks(groups, store, stored)


def _tag_ranks(groups: list[Group], store: Store, parent: MlflowRun) -> None:
    """What the list of runs is sorted by. Unlike a metric a tag can change, but it sorts as text."""
    repeated = [group for group in groups if len(group.entries) > 1 and group.scores]
    mean = {each.record.id: group.mean for group in repeated for each in group.counted}
    wanted = {}
    for place, entry in enumerate((each for group in groups for each in group.entries), 1):
        identity = entry.record.id
        wanted[names.key(identity)] = {
            RANK: f"{place:05d}",
            **({MEAN: f"{mean[identity]:.5g}"} if identity in mean else {}),
        }
    if RANK not in parent.data.tags:
        store.set_tags(parent.info.run_id, {RANK: "00000"})
    for child in store.search([parent.info.experiment_id], PARENT, parent.info.run_id):
        if child.info.lifecycle_stage != "active":
            continue
        tags = child.data.tags
        own = {} if "onward.superseded" in tags else wanted.get(tags.get("onward.id", ""), {})
        store.set_tags(child.info.run_id, {key: tag for key, tag in own.items() if tags.get(key) != tag})
        for key in {RANK, MEAN} & (tags.keys() - own.keys()):
            store.write(store.client.delete_tag, child.info.run_id, key)


def _note(groups: list[Group], metric: str, config: dict[str, Any]) -> str:
    """What `onward status` says, in Markdown: the winner, the settings' means, and the runs."""
    entries = [each for group in groups for each in group.entries]
    queue = status.Queue()
    runs = [["Run", *list(entries[0].varying)[:_MOST_KEYS], f"Best {metric}", "Status"]]
    for each in entries[:_MOST_ROWS]:
        word = ranking.word(each.record, status.read(each.run, each.record, queue))
        runs.append([each.run.path.name, *_cells(each.varying), _number(each.score), word])
    means = [[*list(groups[0].settings)[:_MOST_KEYS], f"Mean best {metric}", "Deviation", "Runs"]]
    for group in groups[:_MOST_ROWS]:
        means.append(
            [*_cells(group.settings), _number(group.mean), _number(group.deviation, 2), group.count()]
        )
    tables = [means, runs] if len(groups) < len(entries) else [runs]
    winner = as_text(conceal(ranking.announce(groups), config))
    parts = [f"**{winner}**"] if entries[0].score is not None else []
    parts += [_table(rows, config, _LONGEST_NOTE // len(tables) - len(winner)) for rows in tables]
    return "\n\n".join(
        [*parts, f"The figure is under Artifacts, and `onward status` lists all {len(entries)} runs."]
    )


def _cells(values: dict[str, Any]) -> list[str]:
    return [varying.text(value) for value in values.values()][:_MOST_KEYS]


def _number(value: float | None, digits: int = 5) -> str:
    return "" if value is None else f"{value:.{digits}g}"


def _table(rows: list[list[str]], config: dict[str, Any], longest: int) -> str:
    texts = [conceal("\t".join(" ".join(cell.split()) for cell in row), config) for row in rows]
    return markdown([list(map(as_text, text.split("\t"))) for text in texts], longest)


def markdown(rows: list[list[str]], longest: int = _LONGEST_NOTE) -> str:
    """A table of as many rows as fit. MLflow gives a cell no margin."""
    lines = ["| " + "&emsp; | ".join(row) + " |" for row in rows]
    lines.insert(1, "|:--" * len(rows[0]) + "|")
    ends = accumulate(len(line) + 1 for line in lines)
    return "\n".join(line for line, end in zip(lines, ends, strict=True) if end <= longest)


def _sibling_statuses(run: Run) -> Iterator[str]:
    queue = status.Queue()
    for sibling in find_runs(run.path.parent):
        with suppress(InputError):  # a damaged record, which `onward sync` reports for that run
            record = sibling.read()
            found = status.read(sibling, record, queue)
            yield ranking.word(record, found)
            if found == PRECEDENCE[0]:
                return


def _is_followed_by_another(run: Run) -> bool:
    """Whether a mirror that has fallen behind is yet to send a later run, and can rank them all then."""
    later = takewhile(lambda each: each != run, reversed(find_runs(run.path.parent)))
    return any(bookkeeping.is_owed(each, "mlflow") for each in later)


def _sweep_lock(run: Run) -> bookkeeping.Lock:
    # Not `locks.exclusively`, which would also stop this process's other thread while a server is slow.
    folder = run.path.parent if Sweep(run.path.parent).exists() else run.path
    return bookkeeping.Lock(folder / ".mlflow.lock")
