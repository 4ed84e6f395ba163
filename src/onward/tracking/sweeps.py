"""The MLflow run that a sweep's runs are nested under."""

import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from mlflow.entities import Run as MlflowRun
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from onward.errors import InputError
from onward.runs import files, ranking, status, stores
from onward.runs.directory import Run, find_runs
from onward.runs.record import Record
from onward.runs.sweep import Sweep
from onward.settings import trees
from onward.tracking import bookkeeping, description, names, points
from onward.tracking.labels import NOTE, Labels, as_text
from onward.tracking.store import STATUSES, Store

# A sweep has the first of these that any of its runs has.
_PRECEDENCE = ("running", "queued", "failed", "lost", "paused", "waiting", "finished")
_FIGURE = names.hidden("figure")
_MOST_ROWS = 20
_MOST_KEYS = 6


def parent(run: Run, record: Record, store: Store, experiment: str) -> str:
    """The id of the sweep's MLflow run, made if need be."""
    assert record.sweep
    identity = record.sweep["id"]
    name = record.sweep["name"].rpartition("/")[2]
    with _sweep_lock(run):
        for found in store.search([experiment], "onward.sweep", identity):
            if found.info.lifecycle_stage == "active":
                return str(found.info.run_id)
        tags = {"onward.sweep": names.key(identity), "mlflow.source.name": "onward"}
        tags["mlflow.user"] = description.owner(run.path)
        return str(store.create(experiment, name, record.created, tags).info.run_id)


def update(run: Run, store: Store, child: MlflowRun, *, ranked: bool = False) -> None:
    """Give the sweep that `run` belongs to, if any, the status that its runs add up to, and its figure.

    Its ranking takes every run's record, so while any is yet to end that is left to a call with `ranked`.
    """
    if (parent_id := child.data.tags.get("mlflow.parentRunId")) is None:
        return
    # The statuses are read under the lock too, so that whoever writes last has seen the latest.
    with _sweep_lock(run):
        stored = store.get(parent_id)
        if not stored or stored.info.lifecycle_stage != "active" or "onward.sweep" not in stored.data.tags:
            return
        statuses = set(_sibling_statuses(run)) if _is_in_sweep_directory(run) else set()
        if not statuses:
            children = store.search([child.info.experiment_id], "mlflow.parentRunId", parent_id)
            statuses = {each.data.tags.get("onward.status", "") for each in children}
        statuses = {"finished" if each == "pruned" else each for each in statuses}
        sweep = Sweep(run.path.parent)
        if (plan := sweep.plan()).driver:
            statuses.add("paused" if plan.was_cut_short() else "running")
        overall = next((each for each in _PRECEDENCE if each in statuses), "paused")
        if (STATUSES[overall], overall) != (stored.info.status, stored.data.tags.get("onward.status")):
            store.set_status(parent_id, STATUSES[overall], time.time())
            store.set_tags(parent_id, {"onward.status": overall})
        if sweep.exists() and (ranked or overall not in ("running", "queued")):
            with suppress(InputError):  # a damaged record, as below
                _describe(sweep, store, stored, run.config())
        if sweep.exists() and sweep.figure.is_file():
            digest = files.sha256(sweep.figure)[:16]
            if stored.data.tags.get(_FIGURE) != digest:
                repository = get_artifact_repository(stored.info.artifact_uri, tracking_uri=store.uri)
                store.write(repository.log_artifact, str(sweep.figure))
                store.set_tags(parent_id, {_FIGURE: digest})


def _describe(sweep: Sweep, store: Store, stored: MlflowRun, config: dict[str, Any]) -> None:
    """The swept values as params, the best score as a metric, and the ranking as the description."""
    entries = ranking.rank(sweep.path, sweep.records(), sweep.plan())
    if not entries:
        return
    run_id = stored.info.run_id
    entries = [replace(each, varying=trees.without_secrets(each.varying)) for each in entries]
    keys = list(entries[0].varying)
    in_order = sorted(entries, key=lambda each: (len(each.run.path.name), each.run.path.name))
    values = {key: ", ".join(dict.fromkeys(str(each.varying.get(key)) for each in in_order)) for key in keys}
    params = {names.key(key): names.value(stores.conceal(text, config)) for key, text in values.items()}
    store.add_params(run_id, names.changed_params(params, stored.data.params))
    metric = entries[0].record.best["metric"] if entries[0].record.best else points.rule(config)[0]
    if (score := entries[0].score) is not None and stored.data.metrics.get(points.best_key(metric)) != score:
        store.log(run_id, [(points.best_key(metric), 0, int(time.time() * 1000), score)], {})
    rows = [["Run", *keys[:_MOST_KEYS], f"Best {metric}", "Status"]]
    for each in entries[:_MOST_ROWS]:
        shown = [description.short(each.varying.get(key)) for key in keys[:_MOST_KEYS]]
        best = "" if each.score is None else f"{each.score:.5g}"
        rows.append([each.run.path.name, *shown, best, each.record.status])
    lines = ["| " + " | ".join(as_text(stores.conceal(cell, config)) for cell in row) + " |" for row in rows]
    lines.insert(1, "|---" * len(rows[0]) + "|")
    more = f"The best {_MOST_ROWS} of {len(entries)} runs. " if len(entries) > _MOST_ROWS else ""
    Labels(store, stored).update(NOTE, "\n".join([*lines, "", f"{more}The figure is under Artifacts."]))


def _is_in_sweep_directory(run: Run) -> bool:
    return (run.path.parent / "sweep.json").is_file()


def _sibling_statuses(run: Run) -> Iterator[str]:
    queue = status.Queue()
    for sibling in find_runs(run.path.parent):
        with suppress(InputError):  # a damaged record, which `onward sync` reports for that run
            record = sibling.read()
            found = status.read(sibling, record, queue)
            yield "waiting" if record.waits_at_rung() else found
            if found == _PRECEDENCE[0]:
                return


def _sweep_lock(run: Run) -> bookkeeping.Lock:
    # Not `locks.exclusively`, which would also stop this process's other thread while a server is slow.
    folder = run.path.parent if _is_in_sweep_directory(run) else run.path
    return bookkeeping.Lock(folder / ".mlflow.lock")
