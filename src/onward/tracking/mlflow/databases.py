"""Opens a store that is a database: a SQLite file, or a server. Only one of the runs that find it empty makes it."""

import sqlite3
import time
from contextlib import closing
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import ViewType
from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore
from sqlalchemy import URL, Connection, Engine, NullPool, create_engine, event, inspect, make_url, text

from onward.errors import InputError, RunError
from onward.run import files, locks
from onward.tracking.copier import Activity

_ARTIFACTS = "mlruns/onward"
_PATH_COLUMNS = {
    "experiments": "artifact_location",
    "runs": "artifact_uri",
    "logged_models": "artifact_location",
    "model_versions": "storage_location",
}
_LOCK = int.from_bytes(b"onward", "big")
_LOCK_WAIT_SECONDS = 300
_TABLE_LOCKS = """
    SELECT count(*) FROM pg_locks JOIN pg_database ON database = pg_database.oid
    WHERE datname = current_database() AND mode = 'AccessExclusiveLock'
"""


def artifact_location(file: Path) -> str:
    return (file.parent / _ARTIFACTS).as_uri()


def open_file(file: Path, query: str, activity: Activity) -> MlflowClient:
    """A client of the store in `file`, which is made if need be. `query` is the end of its URI."""
    if _is_missing(file):
        file.parent.mkdir(parents=True, exist_ok=True)
        lock = file.with_name(f"{file.name}.lock")
        with activity.working(), locks.exclusively(lock):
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


def open_server(uri: str, activity: Activity) -> MlflowClient:
    try:
        engine = create_engine(uri, poolclass=NullPool)
    except ModuleNotFoundError as error:
        raise InputError(
            f"The database driver {error.name} is not installed. Install it, or name another in the "
            "MLflow URI, as in postgresql+psycopg://host/database after `pip install 'psycopg[binary]'`."
        ) from None
    with engine.connect() as connection:  # first, since MLflow would try a dead server for minutes
        if engine.dialect.name == "postgresql" and not _is_set_up(connection):
            _take_turn(connection, activity)

        def on_statement(*details: object) -> None:
            activity.prepared()

        event.listen(Engine, "after_cursor_execute", on_statement)  # a new store takes hundreds
        try:
            return MlflowClient(uri)
        finally:
            event.remove(Engine, "after_cursor_execute", on_statement)


def _is_set_up(connection: Connection) -> bool:
    """Whether MLflow has made its default experiment, which it does last."""
    made = inspect(connection).has_table("alembic_version")
    made = made and connection.scalar(text("SELECT 1 FROM experiments LIMIT 1")) is not None
    connection.rollback()  # or this reader's lock on the table would hold up a migration
    return made


def _take_turn(connection: Connection, activity: Activity) -> None:
    """Take a lock that holds between hosts, and that ends with the connection or its process."""
    deadline = time.monotonic() + _LOCK_WAIT_SECONDS
    locks = None
    while not connection.scalar(text("SELECT pg_try_advisory_xact_lock(:key)"), {"key": _LOCK}):
        if _is_set_up(connection):
            return
        if time.monotonic() > deadline:
            raise RunError("Another process is still making the tables of the MLflow database.")
        # Whoever makes the tables locks each in turn, so its progress counts for those who wait.
        before = locks
        locks = connection.scalar(text(_TABLE_LOCKS))
        if locks != before:
            activity.prepared()
        time.sleep(0.1)
