"""One run's copy in one MLflow store."""

import logging
import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from mlflow.entities import Run as MlflowRun
from mlflow.exceptions import MlflowException

from onward.errors import InputError
from onward.run.directory import Run
from onward.search.sweep import Sweep
from onward.tracking import bookkeeping
from onward.tracking.copier import Cursor, read_run
from onward.tracking.mlflow import description, models, names, pipelines, sweeps, uris
from onward.tracking.mlflow.artifacts import Artifacts
from onward.tracking.mlflow.store import NAME, NOTE, STATUSES, Store, is_forbidden
from onward.tracking.tracker import Copy, Point, TrackedRun

log = logging.getLogger(__name__)

_CURSOR = names.hidden("cursor")
_EXPERIMENT = names.hidden("experiment")
# Where an MLflow run without the derived curves has those two.
_VISIBLE_CURSOR = "onward.cursor"
_VISIBLE_EXPERIMENT = "onward.experiment"


class Curves:
    """Owns the curves that the journal lacks: the best score so far, by which MLflow can sort, and the losses again.

    A run's page has its charts in alphabetical order, where `loss/` comes before `lr/` and `speed/`.
    """

    def __init__(self, run: TrackedRun, latest: dict[str, float]) -> None:
        self._metric, mode = description.rule(run.config)
        self._sign = -1 if mode == "max" else 1
        self.best_key = names.best_key(self._metric)
        self.best = latest.get(self.best_key)

    def of(self, metrics: dict[str, float]) -> dict[str, float]:
        """These and a journal line's own, under names that MLflow accepts."""
        found = {
            f"loss/{split}": metrics[key] for split in ("train", "val") if (key := f"{split}/loss") in metrics
        }
        evaluated = "val/loss" in metrics or self._metric.startswith(
            "val"
        )  # a Lightning module may log no loss
        score = metrics.get(self._metric, math.nan) if evaluated else math.nan
        if math.isfinite(score) and (self.best is None or self._sign * score < self._sign * self.best):
            self.best = found[self.best_key] = score
        return {names.key(name): value for name, value in {**found, **metrics}.items()}


class MlflowTracker:
    """Owns a run's MLflow run in one store. The id of that in its `own` store is kept in `run.json`."""

    def __init__(
        self,
        store: Store,
        packager: Sequence[str],
        deferred: dict[str, tuple[Run, Callable[[], None]]] | None,
        *,
        own: bool,
    ) -> None:
        """A sync gives `deferred`, for its parents' pages. It also has what is gone from the store sent again."""
        self._store = store
        self._packager = packager
        self._deferred = deferred
        self._own = own
        self._artifacts: Artifacts | None = None
        self._told_parents = ("", "")  # of which MLflow run, and which status
        self._sources: dict[str, MlflowRun | None] = {}  # by the id of a run that this one started from

    def open(self, run: TrackedRun) -> Copy | None:
        if misnamed := uris.describe_bad_experiment(self._store.uri, run.config):
            raise InputError(misnamed)
        start = Cursor.at_start(run.record)
        if (found := find(self._store, run)) is None:
            # Until a stage is launched, its pipeline's table is all that there is to show of it.
            waits = run.pipeline and run.status == "paused" and not run.record.attempts
            return None if waits else self._create(run, start)
        cursor = _stored_cursor(found)
        if cursor.is_ahead_of(run.record):
            return Copy({}, str(cursor))
        if found.info.lifecycle_stage != "active":
            if run.status == "running" or cursor.attempt != start.attempt:
                return self._create(run, start)
            log.info(f"{run.directory} is left out: it was deleted in MLflow, where it can be restored.")
            return None
        copy = self._adopt(run, found)
        chosen = description.chosen_experiment(run)
        if self._tags.get(_EXPERIMENT, self._tags.get(_VISIBLE_EXPERIMENT, chosen)) != chosen:
            return self.rewind(run, -1)
        self._set_tags({_CURSOR: copy.cursor, _EXPERIMENT: chosen})
        for key in {_VISIBLE_CURSOR, _VISIBLE_EXPERIMENT} & self._tags.keys():
            self._store.write(self._store.client.delete_tag, self._id, key)
        return copy

    def _create(self, run: TrackedRun, cursor: Cursor) -> Copy:
        for name in description.experiments(run, self._store.user()):
            try:
                return self._create_in(self._store.active_experiment(name), run, cursor)
            except MlflowException as error:
                if not is_forbidden(error):
                    raise
        raise InputError(
            f"The MLflow server does not let you add runs to the experiment {name}. "
            "Ask its owner for the right to edit it, or set another mlflow.experiment."
        )

    def _create_in(self, experiment: str, run: TrackedRun, cursor: Cursor) -> Copy:
        tags = {"onward.id": names.key(run.id), _CURSOR: str(cursor)}
        tags[_EXPERIMENT] = description.chosen_experiment(run)
        tags["mlflow.user"] = description.owner(run.path)
        record = run.record
        # All of a pipeline's runs are created at once, and MLflow lists them by their start.
        queued = record.ticket.time if run.pipeline and record.ticket else record.created
        started = record.attempts[0].started if record.attempts else queued
        in_pipeline = pipelines.tags(run, self._store, experiment)
        tags |= in_pipeline
        if run.sweep:
            since = started if run.pipeline else record.created
            tags[sweeps.PARENT] = sweeps.parent(
                run.directory, record, self._store, experiment, since, in_pipeline
            )
        return self._adopt(run, self._store.create(experiment, run.name, started, tags))

    def _adopt(self, run: TrackedRun, target: MlflowRun) -> Copy:
        self._target = target
        self._id = str(target.info.run_id)
        self._tags = dict(target.data.tags)
        self._params = dict(target.data.params)
        self._status = target.info.status, target.info.end_time
        self._curves = Curves(run, target.data.metrics)
        # Points go in order of step, so each key's newest step tells which of them the store has.
        newest = {metric.key: metric.step for metric in target.data.to_proto().metrics}
        self._best_step = newest.get(self._curves.best_key, 0)
        return Copy(newest, str(_stored_cursor(target)), self._curves.of)

    def log(self, points: list[Point], cursor: str) -> None:
        self._store.log(self._id, points, {} if cursor == self._tags.get(_CURSOR) else {_CURSOR: cursor})
        self._tags[_CURSOR] = cursor

    def rewind(self, run: TrackedRun, step: int) -> Copy:
        """MLflow cannot delete points. The old run keeps its own name and settings, and links to a new one."""
        old = self._store.get(self._id) or self._target
        old_id = self._id
        name = re.sub(r"^\[\w+\] | \(superseded\)$", "", old.info.run_name)
        self._store.rename(old_id, f"{name} (superseded)")
        if self._status[0] in ("RUNNING", "SCHEDULED"):
            self._store.set_status(old_id, "KILLED", description.ended(run.record))
        self._store.label(old_id, NOTE, "**Superseded** by a resume with other settings.")
        # Before its successor is made, because a run with this tag is never looked at again.
        self._store.set_tags(old_id, {"onward.superseded": "true", "onward.status": "superseded"})
        copy = self._create(run, replace(_stored_cursor(old).moved_to(run.record), step=0))
        link = description.link(description.title(run), self._target)
        note = f"**Superseded** by {link}, which has this run as it went on with other settings."
        self._store.label(old_id, NOTE, note)
        self._store.set_tags(old_id, {"onward.successor": self._id})
        return copy

    def describe(self, run: TrackedRun) -> None:
        if self._own and run.record.mlflow_run_id != self._id:
            with bookkeeping.if_writable(), run.directory.editing() as record:  # else its tag finds it
                record.mlflow_run_id = self._id
        params = names.changed_params(description.params(run), self._params)
        self._store.add_params(self._id, params)
        self._params.update(params)
        cleared = dict.fromkeys(self._tags.keys() & description.PASSING_TAGS, "none")
        self._set_tags({**description.current_values(run), **cleared, **description.tags(run)})
        if run.status in ("finished", "pruned"):
            self._correct_best(run)
            if None in self._sources.values():  # one mirror may have got to this run before its source
                self._sources.clear()
        self._set_status(run)
        if self._deferred is not None and None in self._sources.values():  # this sync may yet bring it
            self._deferred[self._id] = run.directory, partial(self._link_again, run)
        if run.status != "running":  # else that waits for an upload, so that it holds back no point
            self._tell_parents(run)

    def _link_again(self, run: TrackedRun) -> None:
        self._sources.clear()
        self._set_status(run)

    def _source(self, run: TrackedRun) -> MlflowRun | None:
        """The MLflow run of the run that this one started from, if the store has it."""
        if not (origin := run.record.started_from or run.record.forked_from):
            return None
        if origin["id"] not in self._sources:
            found = self._store.search([self._target.info.experiment_id], "onward.id", origin["id"])
            source = next((each for each in reversed(found) if each.info.lifecycle_stage == "active"), None)
            if source is None and "dir" in origin and (other := Run(origin["dir"])).exists():
                with suppress(InputError):  # a damaged record, which `onward sync` reports for that run
                    tracked = read_run(other, "finished")
                    source = find(self._store, tracked) if tracked.id == origin["id"] else None
            self._sources[origin["id"]] = source
        return self._sources[origin["id"]]

    def _correct_best(self, run: TrackedRun) -> None:
        """The journal does not show all that decides the best, such as a change of `eval.mode`."""
        best = run.record.best
        curves = self._curves
        if best and names.best_key(best["metric"]) == curves.best_key and float(best["value"]) != curves.best:
            curves.best = float(best["value"])
            step = max(run.record.step, self._best_step)
            point = Point(curves.best_key, step, description.ended(run.record), curves.best)
            self._store.log(self._id, [point], {})

    def _set_status(self, run: TrackedRun) -> None:
        if source := self._source(run):
            self._set_tags({"onward.started_from": source.info.run_id})
        for key, text, first in (
            (NAME, description.marked_title(run), run.name),
            (NOTE, description.note(run, source), ""),
        ):
            if self._tags.get(key) != text:
                self._store.label(self._id, key, text, first)
                self._tags[key] = text
        ended = description.ended(run.record)
        is_over = run.status not in ("running", "queued", "waiting")
        wanted = STATUSES[run.status], int(ended * 1000) if is_over else self._status[1]
        if wanted != self._status:
            self._store.set_status(self._id, STATUSES[run.status], ended)
            self._status = wanted
        self._set_tags({"onward.status": run.status})

    def _set_tags(self, tags: dict[str, str]) -> None:
        self._store.set_tags(self._id, {key: tag for key, tag in tags.items() if self._tags.get(key) != tag})
        self._tags.update(tags)

    def _tell_parents(self, run: TrackedRun) -> None:
        if (news := (self._id, run.status)) == self._told_parents:
            return
        updates: dict[str, Callable[[], None]] = {}  # to be done from last to first
        is_sync = self._deferred is not None
        # That reads every run's record, which each run of a large sweep need not do.
        if run.pipeline and (is_sync or run.path.name == "run_0" or not Sweep(run.folder).is_at_work()):
            experiment = self._target.info.experiment_id
            update = partial(pipelines.update, run.pipeline, self._store, experiment, run.config)
            updates[f"{run.pipeline.path} {self._store.uri} {experiment}"] = update
        if run.sweep and (parent := self._target.data.tags.get(sweeps.PARENT)):
            updates[parent] = partial(sweeps.update, run.directory, self._store, self._target, ranked=is_sync)
        if self._deferred is None:
            for each in reversed(updates.values()):
                each()
        else:
            self._deferred |= {key: (run.directory, each) for key, each in updates.items()}
        self._told_parents = news

    def upload(self, run: TrackedRun) -> None:
        is_sync = self._deferred is not None
        self._tell_parents(run)
        if self._artifacts is None or self._artifacts.target is not self._target:
            self._artifacts = Artifacts(run.directory, self._store, self._target)
            if is_sync:
                self._artifacts.forget_what_is_gone()
        self._artifacts.update(run)
        if run.status == "finished":
            models.update(run, self._store, self._target, self._packager, insist=is_sync)


def find(store: Store, run: TrackedRun) -> MlflowRun | None:
    """The run's MLflow run that is not superseded. It is a deleted one only if there is no other."""

    def is_current(candidate: MlflowRun) -> bool:
        tags = candidate.data.tags
        return tags.get("onward.id") == names.key(run.id) and "onward.superseded" not in tags

    # By id first, which still works after someone has renamed the experiment.
    known = store.get(run.record.mlflow_run_id) if run.record.mlflow_run_id else None
    known = known if known and is_current(known) else None
    if known and known.info.lifecycle_stage == "active":
        return known
    ids = []
    for name in description.experiments(run, store.user()):
        try:
            ids += [each.experiment_id for each in store.experiments(name)]
        except MlflowException as error:
            if not is_forbidden(error):  # else it is another user's
                raise
    found = list(filter(is_current, store.search(ids, "onward.id", run.id)))
    active = [each for each in found if each.info.lifecycle_stage == "active"]
    return next(iter(active), known or next(iter(found), None))


def _stored_cursor(target: MlflowRun) -> Cursor:
    if _CURSOR in target.data.tags:
        return Cursor.parse(target.data.tags[_CURSOR])
    return replace(Cursor.parse(target.data.tags.get(_VISIBLE_CURSOR, "")), step=0)
