"""Brings stores up to date from many run directories, for `onward sync` and `onward ui`."""

import logging
import time
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onward.errors import InputError, RunError
from onward.runs import mirror, status, stores
from onward.runs.directory import Run
from onward.tracking import connection
from onward.tracking.progress import Progress

if TYPE_CHECKING:
    from mlflow.entities import Run as MlflowRun

    from onward.tracking.store import Store

log = logging.getLogger(__name__)

# How long to wait for the mirror of an attempt that has ended.
_LOCK_WAIT_SECONDS = 60


class Sync:
    """Fills each run's own store, or the one at `uri`. Owns the record of what is synced and reported."""

    def __init__(self, uri: str | None = None) -> None:
        self._uri = uri
        self._synced: dict[Path, object] = {}
        self._reported: set[str] = set()
        self.failed = False

    def update(self, runs: Iterable[Run]) -> dict[str, list[Run]]:
        """The runs that are up to date, by the URI of their store. The others are reported, once each."""
        self._stores: dict[str, Store | None] = {}
        self._sweeps: dict[str, tuple[Run, Store, MlflowRun]] = {}
        self.failed = False
        done: dict[str, list[Run]] = {}
        queue = status.Queue()
        for run in runs:
            config: dict[str, Any] = {}
            try:
                config = run.config()
                uri = self._uri or stores.tracking_uri(run)
                if self._mirror(run, uri, queue):
                    done.setdefault(uri, []).append(run)
            except Exception as error:  # one bad run must not stop the others
                self._stores = {uri: store for uri, store in self._stores.items() if store is None}
                self._report(f"{run} is not synced. {connection.explain(error, config)}")
        for run, store, child in self._sweeps.values():
            from onward.tracking import sweeps

            try:
                sweeps.update(run, store, child)
            except Exception as error:
                del self._synced[run.path]
                self._report(f"The sweep of {run} is not synced. {connection.explain(error, run.config())}")
        return done

    def page(self, run: Run, uri: str) -> str:
        """The end of the UI's address for the list that `run` is in, if it has reached the store yet."""
        store = self._store(uri, run)
        run_id = run.read().mlflow_run_id
        found = store.get(run_id) if store and run_id else None
        return f"#/experiments/{found.info.experiment_id}/runs?workflowType=machine_learning" if found else ""

    def _mirror(self, run: Run, uri: str, queue: status.Queue) -> bool:
        stamp = _stamp(run, queue)
        if self._synced.get(run.path) == stamp:
            return True
        if (store := self._store(uri, run)) is None:
            return False
        from onward.tracking.artifacts import Artifacts
        from onward.tracking.replica import Replica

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
            if (target := Replica(run, store, own=own).update(run.read(), now)) is None:
                self._synced[run.path] = stamp
                return False
            self._synced[run.path] = None
            if parent := target.data.tags.get("mlflow.parentRunId"):
                self._sweeps[parent] = run, store, target
            Artifacts(run, store, target).update(logs=now != "running")
            if own:
                mirror.failure_file(run).unlink(missing_ok=True)
        finally:
            lock.release()
        self._synced[run.path] = stamp
        return True

    def _store(self, uri: str, run: Run) -> "Store | None":
        """None for a store that cannot be opened, which is tried once however many runs it has."""
        if uri not in self._stores:
            self._stores[uri] = None
            try:
                self._stores[uri] = connection.connect(uri, Progress())
            except Exception as error:
                cause = connection.explain(error, run.config())
                if not isinstance(error, InputError | RunError):
                    cause = f"{stores.conceal(uri, run.config())} cannot be opened. {cause}"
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


def _stamp(run: Run, queue: status.Queue) -> object:
    """Differs whenever there may be something new to mirror."""
    paths = [run.path / "run.json", run.path / "config.yaml", run.journal, run.log_file()]
    stats = [path.stat() for path in paths if path.exists()]
    return status.read(run, queue=queue), [(stat.st_mtime_ns, stat.st_size) for stat in stats]
