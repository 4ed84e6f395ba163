"""A store on a database server, whose tables are made by one of the runs that find it empty."""

import time

import mlflow.store.tracking.sqlalchemy_store  # noqa: F401  (now, while the time counts as progress)
from mlflow import MlflowClient
from sqlalchemy import Connection, Engine, NullPool, create_engine, event, inspect, text

from onward.errors import InputError, RunError
from onward.tracking.progress import Progress

_LOCK = int.from_bytes(b"onward", "big")
_LOCK_WAIT_SECONDS = 300
_TABLE_LOCKS = """
    SELECT count(*) FROM pg_locks JOIN pg_database ON database = pg_database.oid
    WHERE datname = current_database() AND mode = 'AccessExclusiveLock'
"""


def open_client(uri: str, progress: Progress) -> MlflowClient:
    try:
        engine = create_engine(uri, poolclass=NullPool)
    except ModuleNotFoundError as error:
        raise InputError(
            f"The database driver {error.name} is not installed. Install it, or name another in the "
            "MLflow URI, as in postgresql+psycopg://host/database after `pip install 'psycopg[binary]'`."
        ) from None
    with engine.connect() as connection:  # first, since MLflow would try a dead server for minutes
        if engine.dialect.name == "postgresql" and not _is_set_up(connection):
            _take_turn(connection, progress)

        def on_statement(*details: object) -> None:
            progress.prepared()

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


def _take_turn(connection: Connection, progress: Progress) -> None:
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
            progress.prepared()
        time.sleep(0.1)
