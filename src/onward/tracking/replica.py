"""One run's copy in one store, and the pass that brings it up to date.

All that a pass relies on is read back from the store, so after any failure a new `Replica` carries on.
"""

import json
import logging
import math
import re
from dataclasses import asdict, dataclass, replace
from itertools import dropwhile, zip_longest
from typing import Any

from mlflow.entities import Run as MlflowRun

from onward.errors import InputError
from onward.run.directory import Run
from onward.run.record import Record, Status
from onward.search import ranking
from onward.tracking import bookkeeping, description, names, points, stores, sweeps
from onward.tracking.labels import NAME, NOTE, Labels, as_text
from onward.tracking.store import STATUSES, Store

log = logging.getLogger(__name__)

# MLflow takes 1,000 things in a batch, one of which is the cursor.
_BATCH_POINTS = 999
_CURSOR = names.hidden("cursor")
_EXPERIMENT = names.hidden("experiment")
_OF_RELEASE_1 = {"onward.cursor", "onward.experiment"}


@dataclass
class Cursor:
    """How far the store has followed the journal. Kept in a tag."""

    attempt: str  # the id of the attempt whose journal was read
    started: float  # when that attempt began
    step: int  # every line before this step is stored
    rewrites: list[int]  # the record's, at that time

    @classmethod
    def of(cls, record: Record, step: int) -> "Cursor":
        if not record.attempts:
            return cls("", record.created, step, record.rewrites)
        return cls(record.attempts[-1].id, record.attempts[-1].started, step, record.rewrites)

    def tag(self) -> dict[str, str]:
        return {_CURSOR: json.dumps(asdict(self))}


class MlflowRunMirror:
    """Owns a run's MLflow run in one store. The id of that in its `own` store is kept in `run.json`."""

    def __init__(self, run: Run, store: Store, *, own: bool) -> None:
        self._run = run
        self._store = store
        self._own = own
        self._target: MlflowRun | None = None  # as it was when it was found

    def update(self, record: Record, status: Status) -> MlflowRun | None:
        """Mirror all but the artifacts. Returns the MLflow run, or None if that is to be left as it is.

        `record` and `status` were read before this call, so a final status is never ahead of the points.
        """
        config = self._run.config()
        # A change enters the history before the config, so this history has all of that config's.
        record = replace(record, config_history=self._run.read().config_history)
        if misnamed := stores.describe_bad_experiment(self._store.uri, config):
            raise InputError(misnamed)
        if self._target is None and not self._open(record, status, config):
            return None
        if Cursor.of(record, 0).attempt == self._cursor.attempt:
            # A rewrite is recorded before the journal is cut, and the attempt only after it.
            record = replace(record, rewrites=self._cursor.rewrites)
        if self._is_outdated(record, config):
            self._supersede(record, config)
        if self._own and record.mlflow_run_id != self._id:
            with bookkeeping.if_writable(), self._run.editing() as current:  # else its tag finds it
                current.mlflow_run_id = self._id
        target = self._target
        self._describe(record, config)
        if status == "running":
            self._set_status(record, status, config)
        if self._send_points(record, config):
            if status in ("finished", "pruned"):
                self._correct_best(record)
            self._set_status(record, status, config)
        return target

    def _open(self, record: Record, status: Status, config: dict[str, Any]) -> bool:
        found = self._find(record, config)
        if found is not None:
            stored = _stored_cursor(found)
            known = ["", *(attempt.id for attempt in record.attempts)]
            if stored.attempt not in known and stored.started > Cursor.of(record, 0).started:
                log.info(f"{self._run} is left out: MLflow has a later attempt, from a copy of this run.")
                return False
            if found.info.lifecycle_stage != "active":
                if status != "running" and stored.attempt == known[-1]:
                    log.info(f"{self._run} is left out: it was deleted in MLflow, where it can be restored.")
                    return False
                found = None
        self._adopt(found or self._create(record, config))
        return True

    def _find(self, record: Record, config: dict[str, Any]) -> MlflowRun | None:
        def is_current(candidate: MlflowRun) -> bool:
            tags = candidate.data.tags
            return tags.get("onward.id") == names.key(record.id) and "onward.superseded" not in tags

        # By id first, which still works after someone has renamed the experiment.
        known = self._store.get(record.mlflow_run_id) if record.mlflow_run_id else None
        known = known if known and is_current(known) else None
        if known and known.info.lifecycle_stage == "active":
            return known
        experiments = self._store.experiments(description.experiment(record, config))
        ids = [each.experiment_id for each in experiments]
        found = list(filter(is_current, self._store.search(ids, "onward.id", record.id)))
        active = [each for each in found if each.info.lifecycle_stage == "active"]
        return next(iter(active), known or next(iter(found), None))

    def _create(self, record: Record, config: dict[str, Any]) -> MlflowRun:
        experiment = self._store.active_experiment(description.experiment(record, config))
        tags = {"onward.id": names.key(record.id), **Cursor.of(record, 0).tag()}
        tags[_EXPERIMENT] = description.chosen_experiment(config)
        tags["mlflow.user"] = description.owner(self._run.path)
        if record.sweep:
            tags["mlflow.parentRunId"] = sweeps.parent(self._run, record, self._store, experiment)
        started = record.attempts[0].started if record.attempts else record.created
        return self._store.create(experiment, description.place(self._run, record), started, tags)

    def _adopt(self, target: MlflowRun) -> None:
        self._target = target
        self._id = str(target.info.run_id)
        self._tags = dict(target.data.tags)
        self._labels = Labels(self._store, target)
        self._derived: points.Derived | None = None
        self._params = dict(target.data.params)
        self._status = target.info.status, target.info.end_time
        self._cursor = _stored_cursor(target)
        # Points go in order of step, so each key's newest step tells which of them the store has.
        self._newest = {metric.key: metric.step for metric in target.data.to_proto().metrics}
        self._offset: int | None = None

    def _is_outdated(self, record: Record, config: dict[str, Any]) -> bool:
        """Whether the MLflow run has points that an override has undone, or is in the wrong experiment."""
        pairs = zip_longest(self._cursor.rewrites, record.rewrites, fillvalue=math.inf)
        unseen = dropwhile(lambda pair: pair[0] == pair[1], pairs)
        undone = min(map(min, unseen), default=math.inf) < max(self._newest.values(), default=0)
        chosen = description.chosen_experiment(config)
        return undone or self._tags.get(_EXPERIMENT, self._tags.get("onward.experiment", chosen)) != chosen

    def _supersede(self, record: Record, config: dict[str, Any]) -> None:
        """The old MLflow run keeps its own name and settings, and links to the new one."""
        old = self._store.get(self._id) or self._target
        assert old is not None
        name = re.sub(r"^\[\w+\] | \(superseded\)$", "", old.info.run_name)
        self._store.rename(self._id, f"{name} (superseded)")
        if self._status[0] in ("RUNNING", "SCHEDULED"):
            self._store.set_status(self._id, "KILLED", description.ended(record))
        labels = Labels(self._store, old)
        labels.update(NOTE, "**Superseded** by a resume with other settings.")
        # Before its successor is made, because a run with this tag is never looked at again.
        self._store.set_tags(self._id, {"onward.superseded": "true", "onward.status": "superseded"})
        self._adopt(new := self._create(record, config))
        title = as_text(description.title(self._run, record, config))
        link = f"[{title}](#/experiments/{new.info.experiment_id}/runs/{self._id})"
        labels.update(
            NOTE, f"**Superseded** by {link}, which has this run as it went on with other settings."
        )
        self._store.set_tags(old.info.run_id, {"onward.successor": self._id})

    def _describe(self, record: Record, config: dict[str, Any]) -> None:
        params = names.changed_params(description.params(record, config), self._params)
        self._store.add_params(self._id, params)
        self._params.update(params)
        cursor = Cursor.of(record, self._cursor.step)
        if cursor != self._cursor:  # the journal has been cut back since it was last read
            ids = ["", *(attempt.id for attempt in record.attempts)]
            if self._cursor.attempt in ids:
                later = record.attempts[ids.index(self._cursor.attempt) :]
                cursor.step = min([cursor.step, *(each.start_step for each in later)])
            else:
                cursor.step = 0
            self._cursor = cursor
            self._offset = None
        cleared = dict.fromkeys(self._tags.keys() & description.PASSING_TAGS, "none")
        own = {**cursor.tag(), _EXPERIMENT: description.chosen_experiment(config)}
        current = description.current_values(self._run, record, config)
        self._set_tags({**current, **cleared, **description.tags(self._run, record, config), **own})
        for key in _OF_RELEASE_1 & self._tags.keys():
            self._store.delete_tag(self._id, key)
            del self._tags[key]

    def _correct_best(self, record: Record) -> None:
        """The journal does not show all that decides the best, such as a change of `eval.mode`."""
        derived = self._derived
        if record.best and derived and points.best_key(record.best["metric"]) == derived.key:
            value = float(record.best["value"])
            if value != derived.best:
                step = max(record.step, self._newest.get(derived.key, 0))
                self._store.log(
                    self._id, [(derived.key, step, int(description.ended(record) * 1000), value)], {}
                )
                self._newest[derived.key] = step
                derived.best = value

    def _send_points(self, record: Record, config: dict[str, Any]) -> bool:
        """Send what the journal holds now. False if another attempt has taken it over meanwhile."""
        path = self._run.journal
        size = path.stat().st_size if path.exists() else 0
        if self._derived is None:
            assert self._target is not None
            self._derived = points.Derived(config, self._target.data.metrics)
        if self._offset is None:
            self._offset = points.offset_of(path, self._cursor.step)
        while True:
            batch, end = points.read(path, self._offset, self._newest, _BATCH_POINTS, self._derived)
            if len(self._run.read().attempts) != len(record.attempts):
                self._target = None  # what was read is not sent, so all is looked up again
                return False
            if batch:
                self._cursor.step = batch[-1][1]
                # A tag is a transaction of its own, and a cursor that lags costs only some reading.
                tags = self._cursor.tag() if end >= size else {}
                self._store.log(self._id, batch, tags)
                self._tags.update(tags)
                self._newest.update((key, step) for key, step, _, _ in batch)
            self._offset = end
            if not batch or end >= size:
                return True

    def _set_status(self, record: Record, status: Status, config: dict[str, Any]) -> None:
        ended = description.ended(record)
        word = ranking.word(record, status)
        over = word not in ("running", "queued", "waiting")
        wanted = STATUSES[word], int(ended * 1000) if over else self._status[1]
        place = description.place(self._run, record)
        self._labels.update(NAME, description.title(self._run, record, config, word), place)
        self._labels.update(NOTE, description.note(self._run, record, config, word))
        if wanted != self._status:
            self._store.set_status(self._id, STATUSES[word], ended)
            self._status = wanted
        self._set_tags({"onward.status": word})

    def _set_tags(self, tags: dict[str, str]) -> None:
        self._store.set_tags(self._id, {key: tag for key, tag in tags.items() if self._tags.get(key) != tag})
        self._tags.update(tags)


def _stored_cursor(target: MlflowRun) -> Cursor:
    try:
        if _CURSOR not in target.data.tags:  # release 1's, which lacks the derived curves
            return replace(Cursor(**json.loads(target.data.tags["onward.cursor"])), step=0)
        return Cursor(**json.loads(target.data.tags[_CURSOR]))
    except (KeyError, ValueError, TypeError):  # someone edited the tag in the UI: read the journal again
        return Cursor("", 0.0, 0, [])
