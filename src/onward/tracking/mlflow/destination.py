"""Opens a run's MLflow store. A server is tried before mlflow is imported, so that a dead one costs no time."""

import gc
import os
import re
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import closing
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onward.errors import InputError, RunError
from onward.run.directory import Run
from onward.tracking import bookkeeping
from onward.tracking.copier import Activity, explain
from onward.tracking.mlflow import uris
from onward.tracking.tracker import Tracker, conceal

if TYPE_CHECKING:
    from onward.tracking.mlflow.store import Store

_ANSWER_SECONDS = 15


class MlflowDestination:
    """Builds the trackers that fill each run's own store, or else the one at `uri`."""

    name = "mlflow"
    title = "MLflow"
    cure = "Sync again once it works, or fill another store with --uri."

    def __init__(
        self, uri: str | None = None, packager: Sequence[str] = (), *, syncing: bool = False
    ) -> None:
        """Without a `packager`, no model is logged."""
        self._uri = uri
        self._packager = packager
        self._syncing = syncing
        # A sweep's page takes all its runs' records, so a sync writes it once, at the end.
        self.deferred: dict[str, tuple[Run, Callable[[], None]]] = {}

    def is_live(self, run: Run) -> bool:
        return uris.is_live(run)

    def describe_obstacle(self, run: Run) -> str | None:
        """What is installed here does not matter to a run that is synced from elsewhere."""
        describe = uris.describe_obstacle if self.is_live(run) else uris.describe_bad_experiment
        return describe(self.address(run), run.config())

    def is_own(self, run: Run) -> bool:
        try:
            return self._uri is None or self._uri == uris.tracking_uri(run)
        except InputError:  # its own is named by a variable that is not set here
            return False

    def address(self, run: Run) -> str:
        return self._uri or uris.tracking_uri(run)

    def lock(self, run: Run, address: str) -> bookkeeping.Lock:
        """Held by the one process that mirrors `run` to that store, however its URI is spelt."""
        file = uris.sqlite_file(address)
        store = str(file.resolve()) if file else conceal(address, {}).rstrip("/")
        return bookkeeping.Lock(run.path / ".mlflow" / f"{bookkeeping.digest(store)}.lock")

    def connect(self, address: str, activity: Activity) -> Callable[[Run], Tracker]:
        store = open_store(address, activity)
        from onward.tracking.mlflow.tracker import MlflowTracker

        deferred = self.deferred if self._syncing else None
        return lambda run: MlflowTracker(store, self._packager, deferred, own=self.is_own(run))


def open_store(uri: str, activity: Activity) -> "Store":
    uris.check_uri(uri)
    if missing := uris.describe_missing_library(uri):
        raise InputError(missing)
    if uris.scheme(uri) in ("http", "https"):
        _require_answer(uri)
    _load("tracker", activity)
    if uris.scheme(uri) in uris.DATABASES:
        _load("databases", activity)
    from onward.tracking.mlflow.store import Store

    return Store(uri, activity)


def _load(module: str, activity: Activity) -> None:
    if (name := f"{__package__}.{module}") not in sys.modules:
        # Python's own pace of collecting garbage takes a fifth of the import, and a third of `log_batch`.
        gc.set_threshold(50_000)
        with activity.working():
            import_module(name)


def _require_answer(uri: str) -> None:
    """Any answer but a server error will do: credentials and certificates are the client's business."""
    import ssl  # here, since every trainer imports this module
    import urllib.error
    import urllib.request
    from http.client import HTTPException

    address = re.sub(r"(?<=://)[^/]*@", "", uri).rstrip("/")
    try:
        request = f"{address}/api/2.0/mlflow/experiments/get?experiment_id=0"
        urllib.request.urlopen(request, timeout=_ANSWER_SECONDS).close()
    except (OSError, HTTPException) as error:
        cause = getattr(error, "reason", error)
        answered = isinstance(error, urllib.error.HTTPError) and error.code < 500
        if not answered and not isinstance(cause, ssl.SSLError):
            raise RunError(f"The MLflow server at {address} cannot be reached ({cause}).") from None


def try_store(uri: str, config: dict[str, Any]) -> None:
    """Reads only: opening a new database as a run does would create its tables."""
    try:
        if file := uris.sqlite_file(uri):
            _try_sqlite(file)
        elif uri.startswith(uris.DATABASES):
            from sqlalchemy import NullPool, create_engine

            create_engine(uri, poolclass=NullPool).connect().close()
        else:
            # Not MLflow's Default, which a server may hide from all but its admin.
            open_store(uri, Activity()).experiments(uris.setting(config, "experiment") or "onward doctor")
    except Exception as error:
        raise RunError(
            f"{conceal(uri, config)} cannot be used. {explain(error, config).rstrip('.')}. "
            "Mend that, or set another mlflow.uri or MLFLOW_TRACKING_URI."
        ) from None


def _try_sqlite(file: Path) -> None:
    import sqlite3

    folder = next(each for each in file.parents if each.exists())
    tempfile.TemporaryFile(dir=folder).close()
    if file.exists():
        if not os.access(file, os.W_OK):
            raise RunError("It may not be written.")
        with closing(sqlite3.connect(f"{file.as_uri()}?mode=rw", uri=True, timeout=20)) as database:
            database.execute("PRAGMA schema_version")
