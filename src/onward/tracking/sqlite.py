"""A SQLite store's file: creates the database atomically, and places artifacts beside it."""

import sqlite3
from contextlib import closing
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import ViewType
from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore
from sqlalchemy import URL, make_url

from onward.errors import RunError
from onward.run import files, locks
from onward.tracking.progress import Progress

_ARTIFACTS = "mlruns/onward"
_PATH_COLUMNS = {
    "experiments": "artifact_location",
    "runs": "artifact_uri",
    "logged_models": "artifact_location",
    "model_versions": "storage_location",
}


def artifact_location(file: Path) -> str:
    return (file.parent / _ARTIFACTS).as_uri()


def open_client(file: Path, query: str, progress: Progress) -> MlflowClient:
    """A client of the store in `file`, which is made if need be. `query` is the end of its URI."""
    if _is_missing(file):
        file.parent.mkdir(parents=True, exist_ok=True)
        lock = file.with_name(f"{file.name}.lock")
        with progress.working(), locks.exclusively(lock):
            if _is_missing(file):
                _create(file)
            lock.unlink(missing_ok=True)  # whoever comes later finds the store, and needs no lock
    client = MlflowClient(_sqlalchemy_uri(file) + query)
    if (file.parent / _ARTIFACTS).is_dir():
        experiments = client.search_experiments(ViewType.ALL, max_results=50_000)  # MLflow's limit
        for old in {each.artifact_location for each in experiments} - {artifact_location(file)}:
            if old.startswith("file:") and old.endswith(f"/{_ARTIFACTS}"):
                _mend_artifact_paths(file, old)
    return client


def _is_missing(file: Path) -> bool:
    return not file.exists() or file.stat().st_size == 0


def _create(file: Path) -> None:
    """Built under another name, because MLflow can neither open nor repair a half-made store."""

    def write(draft: Path) -> None:
        for leftover in (draft, file):
            Path(f"{leftover}-journal").unlink(missing_ok=True)
        SqlAlchemyStore(_sqlalchemy_uri(draft), str(file.parent / "mlruns"))

    files.replace(file.resolve(), write, alone=True)


def _mend_artifact_paths(file: Path, old: str) -> None:
    """Onward's only SQL, for a project that was moved: MLflow keeps absolute paths to artifacts, and has
    no call that changes a run's. Its client would go on uploading to the old folder.
    """
    with closing(sqlite3.connect(file, timeout=20)) as database, database:
        for table, column in _PATH_COLUMNS.items():
            database.execute(
                f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                f"WHERE substr({column}, 1, length(:old)) = :old",
                {"old": old, "new": artifact_location(file)},
            )


def _sqlalchemy_uri(file: Path) -> str:
    """The URI by which this version of SQLAlchemy finds `file`: they differ on `%` in a path."""
    uri = URL.create("sqlite", database=str(file)).render_as_string()
    if make_url(uri).database != str(file):
        raise RunError(
            f"SQLAlchemy 2.0 cannot open {file}, whose path has a question mark. "
            "Set mlflow.uri to another place, or use Python 3.11 or later with SQLAlchemy 2.1."
        )
    return uri
