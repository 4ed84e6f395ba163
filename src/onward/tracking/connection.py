"""Opens a store. A server is tried before mlflow is imported, so that a dead one costs no time."""

import gc
import re
import ssl
import sys
import urllib.error
import urllib.request
from http.client import HTTPException
from importlib import import_module
from typing import TYPE_CHECKING, Any

from onward.errors import InputError, RunError
from onward.run.directory import Run
from onward.tracking import bookkeeping, names, stores
from onward.tracking.progress import Progress

if TYPE_CHECKING:
    from onward.tracking.store import Store

_ANSWER_SECONDS = 15


def connect(uri: str, progress: Progress) -> "Store":
    stores.check_uri(uri)
    if missing := stores.describe_missing_library(uri):
        raise InputError(missing)
    if stores.scheme(uri) in ("http", "https"):
        _require_answer(uri)
    _load("store", progress)
    if stores.scheme(uri) in stores.DATABASES:
        _load("sqlite" if stores.sqlite_file(uri) else "database", progress)
    from onward.tracking.store import Store

    return Store(uri, progress)


def _load(module: str, progress: Progress) -> None:
    if f"onward.tracking.{module}" not in sys.modules:
        # Python's own pace of collecting garbage takes a fifth of the import, and a third of `log_batch`.
        gc.set_threshold(50_000)
        with progress.working():
            import_module(f"onward.tracking.{module}")


def lock(run: Run, uri: str) -> bookkeeping.Lock:
    """Held by the one process that mirrors `run` to the store at `uri`."""
    file = stores.sqlite_file(uri)
    address = str(file.resolve()) if file else stores.conceal(uri, {}).rstrip("/")
    return bookkeeping.Lock(run.path / ".mlflow" / f"{names.digest(address)}.lock")


def _require_answer(uri: str) -> None:
    """Any answer but a server error will do: credentials and certificates are the client's business."""
    address = re.sub(r"(?<=://)[^/]*@", "", uri).rstrip("/")
    try:
        request = f"{address}/api/2.0/mlflow/experiments/get?experiment_id=0"
        urllib.request.urlopen(request, timeout=_ANSWER_SECONDS).close()
    except (OSError, HTTPException) as error:
        cause = getattr(error, "reason", error)
        answered = isinstance(error, urllib.error.HTTPError) and error.code < 500
        if not answered and not isinstance(cause, ssl.SSLError):
            raise RunError(f"The MLflow server at {address} cannot be reached ({cause}).") from None


def explain(error: Exception, config: dict[str, Any]) -> str:
    """One line about a failure, free of secrets."""
    text = str(error) if isinstance(error, InputError | RunError) else f"{type(error).__name__}: {error}"
    text = " ".join(stores.conceal(text, config).split())
    return text if len(text) <= 400 else f"{text[:400]}..."
