"""Brings stores up to date from many run directories, for `onward sync` and `onward ui`."""

import logging
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from onward.errors import InputError, RunError
from onward.retrying import retry
from onward.run import disk, status
from onward.run.directory import Run
from onward.search.sweep import Sweep
from onward.tracking import bookkeeping, connection, mirror, stores
from onward.tracking.progress import Progress

if TYPE_CHECKING:
    from mlflow.entities import Run as MlflowRun

    from onward.tracking.store import Store

log = logging.getLogger(__name__)

# How long to wait for the mirror of an attempt that has ended.
_LOCK_WAIT_SECONDS = 60
# When a run's disk fails: the tries in all, and the pauses for as long as the fault stays the same.
_DISK_TRIES = 100
_DISK_PAUSES = (0.0, 0.02, 0.1, 0.2, 0.5, 1.0, 2.0)

T = TypeVar("T")


class Sync:
    """Fills each run's own store, or the one at `uri`. Owns the record of what is synced and reported."""

    def __init__(self, uri: str | None = None, *, models: bool = True) -> None:
        """Without `models`, those wait for `log_models`, since each takes a while."""
        self._at_once = models
        self._unpackaged: dict[Path, tuple[Run, Store, MlflowRun]] = {}
        self._uri = uri
        self._synced: dict[Path, object] = {}
        self._ids: dict[Path, str] = {}  # of the MLflow runs whose uploads have been checked
        self._reported: set[str] = set()
        self.failed = False

    def update(self, runs: Iterable[Run]) -> dict[str, list[Run]]:
        """The runs that are up to date, by the URI of their store. The others are reported, once each."""
        self._stores: dict[str, Store | None] = {}
        self._sweeps: dict[str, tuple[Run, dict[str, Any], Store, MlflowRun]] = {}
        self.failed = False
        done: dict[str, list[Run]] = {}
        queue = status.Queue()
        for run in runs:
            config: dict[str, Any] = {}
            try:
                config = _despite_disk(run.config)
                uri = self._uri or _despite_disk(partial(stores.tracking_uri, run))
                if _despite_disk(partial(self._mirror, run, config, uri, queue)):
                    done.setdefault(uri, []).append(run)
            except Exception as error:  # one bad run must not stop the others
                self._stores = {uri: store for uri, store in self._stores.items() if store is None}
                self._report(f"{run} is not synced. {connection.explain(error, config)}")
        for run, config, store, child in self._sweeps.values():
            from onward.tracking import figure, sweeps

            try:
                if (sweep := Sweep(run.path.parent)).exists() and not sweep.is_at_work():
                    figure.renew(sweep)
                _despite_disk(partial(sweeps.update, run, store, child, ranked=True))
            except Exception as error:
                del self._synced[run.path]
                self._report(f"The sweep of {run} is not synced. {connection.explain(error, config)}")
        return done

    def log_models(self, seconds: float) -> None:
        """The newest first, for about that long."""
        deadline = time.monotonic() + seconds
        while self._unpackaged and time.monotonic() < deadline:
            run, store, target = self._unpackaged.popitem()[1]
            try:
                with connection.lock(run, store.uri):
                    _log_model(run, store, target)
            except Exception as error:
                self._report(f"The model of {run} is not synced. {connection.explain(error, {})}")

    def page(self, run: Run, uri: str) -> str:
        """The end of the UI's address for the list that `run` is in, if it has reached the store yet."""
        from mlflow.exceptions import MlflowException

        from onward.tracking import view

        store = self._store(uri, run.config())
        if store is None:
            return ""
        run_id = self._ids.get(run.path) or run.read().mlflow_run_id  # its own mirror may be at work
        if (found := store.get(run_id) if run_id else None) is None:
            return ""
        page = f"#/experiments/{found.info.experiment_id}/runs?workflowType=machine_learning"
        try:
            return f"{page}&{view.save(store, run, found, run.config())}"
        except MlflowException as error:
            log.info(
                f"The store does not take a view of the charts: {connection.explain(error, run.config())}"
            )
            return page

    def _mirror(self, run: Run, config: dict[str, Any], uri: str, queue: status.Queue) -> bool:
        stamp = _stamp(run, queue)
        if self._synced.get(run.path) == stamp:
            return True
        if (store := self._store(uri, config)) is None:
            return False
        from onward.tracking.artifacts import Artifacts
        from onward.tracking.replica import MlflowRunMirror

        lock = connection.lock(run, uri)
        deadline = time.monotonic() + _LOCK_WAIT_SECONDS
        while not lock.acquire():
            if status.read(run, queue=queue) == "running":  # its own mirror is at work
                return True
            if time.monotonic() > deadline:
                raise RunError("Another process is still mirroring it. Try again later.")
            time.sleep(0.1)
        try:
            now = status.read(run, queue=queue)
            own = self._is_own(run, uri)
            if (target := MlflowRunMirror(run, store, own=own).update(run.read(), now)) is None:
                self._synced[run.path] = stamp
                return False
            self._synced[run.path] = None
            if parent := target.data.tags.get("mlflow.parentRunId"):
                self._sweeps[parent] = run, config, store, target
            artifacts = Artifacts(run, store, target)
            if run.path not in self._ids:
                artifacts.forget_what_is_gone()
            artifacts.update(logs=True)
            self._ids[run.path] = target.info.run_id
            if now == "finished" and self._at_once:
                _log_model(run, store, target)
            elif now == "finished":
                self._unpackaged[run.path] = run, store, target
            if own:
                with bookkeeping.if_writable():
                    mirror.failure_file(run).unlink(missing_ok=True)
        finally:
            lock.release()
        self._synced[run.path] = stamp
        return True

    def _store(self, uri: str, config: dict[str, Any]) -> "Store | None":
        """None for a store that cannot be opened, which is tried once however many runs it has."""
        if uri not in self._stores:
            self._stores[uri] = None
            try:
                self._stores[uri] = connection.connect(uri, Progress())
            except Exception as error:
                cause = connection.explain(error, config)
                if not isinstance(error, InputError | RunError):
                    cause = f"{stores.conceal(uri, config)} cannot be opened. {cause}"
                self._report(
                    f"{cause.rstrip('.')}. Sync again once it works, or fill another store with --uri."
                )
        return self._stores[uri]

    def _is_own(self, run: Run, uri: str) -> bool:
        try:
            return self._uri is None or uri == stores.tracking_uri(run)
        except InputError:  # its own is named by a variable that is not set here
            return False

    def _report(self, text: str) -> None:
        self.failed = True
        if text not in self._reported:
            self._reported.add(text)
            log.error(text)


def _log_model(run: Run, store: "Store", target: "MlflowRun") -> None:
    from onward.tracking import models

    models.update(run, store, target, insist=True)


def _despite_disk(call: Callable[[], T]) -> T:
    faults: list[str] = []

    def may_pass(error: Exception) -> bool:
        if str(error) not in faults:
            faults.clear()
        faults.append(str(error))
        had_its_tries = isinstance(error, disk.DiskError) or len(faults) > len(_DISK_PAUSES)
        return mirror.is_disk_fault(error) and not had_its_tries

    return retry(call, may_pass, (_DISK_PAUSES[len(faults) - 1] for _ in range(_DISK_TRIES - 1)))


def _stamp(run: Run, queue: status.Queue) -> object:
    """Differs whenever there may be something new to mirror."""
    paths = [run.path / "run.json", run.path / "config.yaml", run.journal, run.log_file()]
    stats = [path.stat() for path in paths if path.exists()]
    return status.read(run, queue=queue), [(stat.st_mtime_ns, stat.st_size) for stat in stats]
