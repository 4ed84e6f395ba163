"""The MLflow run that a sweep's runs are nested under."""

import time
from collections.abc import Iterator
from contextlib import suppress

from mlflow.entities import Run as MlflowRun
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from onward.errors import InputError
from onward.runs import files, status
from onward.runs.directory import Run, find_runs
from onward.runs.record import Record
from onward.runs.sweep import Sweep
from onward.tracking import bookkeeping, names
from onward.tracking.store import STATUSES, Store

# A sweep has the first of these that any of its runs has.
_PRECEDENCE = ("running", "queued", "failed", "lost", "paused", "waiting", "finished")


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
        return str(store.create(experiment, name, record.created, tags).info.run_id)


def update(run: Run, store: Store, child: MlflowRun) -> None:
    """Give the sweep that `run` belongs to, if any, the status that its runs add up to, and its figure."""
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
        if sweep.exists() and sweep.figure.is_file():
            digest = files.sha256(sweep.figure)[:16]
            if stored.data.tags.get("onward.figure") != digest:
                repository = get_artifact_repository(stored.info.artifact_uri, tracking_uri=store.uri)
                store.write(repository.log_artifact, str(sweep.figure))
                store.set_tags(parent_id, {"onward.figure": digest})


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
