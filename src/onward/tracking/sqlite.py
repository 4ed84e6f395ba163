"""What a SQLite store needs beyond MLflow's client: a safe birth, artifacts beside it, and cheap points."""

import math
import os
import sqlite3
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore
from sqlalchemy import URL, make_url

from onward.errors import RunError
from onward.runs import locks
from onward.tracking.points import Point
from onward.tracking.progress import Progress

_ARTIFACTS = "mlruns/onward"
_COLUMNS = ("run_uuid", "key", "step", "timestamp", "value", "is_nan")
_ROW = f"({', '.join(_COLUMNS)}) VALUES (?, ?, ?, ?, ?, ?)"


class Database:
    def __init__(self, file: Path, progress: Progress) -> None:
        self._file = file
        self.artifacts = (file.parent / _ARTIFACTS).as_uri()
        if self._is_missing():
            file.parent.mkdir(parents=True, exist_ok=True)
            lock = file.with_name(f"{file.name}.lock")
            with progress.working(), locks.exclusively(lock):
                if self._is_missing():
                    self._create()
                lock.unlink(missing_ok=True)  # whoever comes later finds the store, and needs no lock
        with self._transaction() as database:
            tables = [
                database.execute(f"PRAGMA table_info({name})") for name in ("metrics", "latest_metrics")
            ]
            # Tables with other columns are of an MLflow that this code has not met: leave them to its client.
            self.takes_points = all({row[1] for row in table} == set(_COLUMNS) for table in tables)
            if self.takes_points:
                self._follow_move(database)

    def _is_missing(self) -> bool:
        return not self._file.exists() or self._file.stat().st_size == 0

    def _create(self) -> None:
        """Built under another name, because MLflow can neither open nor repair a half-made store."""
        draft = self._file.with_name(f"{self._file.name}.new")
        for leftover in (draft, Path(f"{draft}-journal"), Path(f"{self._file}-journal")):
            leftover.unlink(missing_ok=True)
        SqlAlchemyStore(address(draft), str(self._file.parent / "mlruns"))
        os.replace(draft, self._file.resolve())

    def _follow_move(self, database: sqlite3.Connection) -> None:
        """MLflow keeps absolute paths to artifacts, which go stale when the project's folder is moved."""
        query = "SELECT DISTINCT artifact_location FROM experiments WHERE artifact_location GLOB ?"
        for (old,) in database.execute(query, [f"file:*/{_ARTIFACTS}"]).fetchall():
            if old != self.artifacts and (self._file.parent / _ARTIFACTS).is_dir():
                for table, column in (("experiments", "artifact_location"), ("runs", "artifact_uri")):
                    database.execute(
                        f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                        f"WHERE substr({column}, 1, length(:old)) = :old",
                        {"old": old, "new": self.artifacts},
                    )

    def add_points(self, run_id: str, points: list[Point], tags: dict[str, str]) -> None:
        """Write the rows that `log_batch` would. It spends many times the CPU on making objects of them."""
        rows = [(run_id, key, step, time, *_storable(value)) for key, step, time, value in points]
        with self._transaction() as database:
            database.execute("BEGIN IMMEDIATE")
            active = "SELECT 1 FROM runs WHERE run_uuid = ? AND lifecycle_stage = 'active'"
            if not database.execute(active, [run_id]).fetchall():
                raise RunError(f"The MLflow run {run_id} has been deleted.")
            database.executemany(f"INSERT OR IGNORE INTO metrics {_ROW}", rows)
            newest = {row[1]: row for row in rows}
            database.executemany(f"INSERT OR REPLACE INTO latest_metrics {_ROW}", newest.values())
            database.executemany(
                "INSERT OR REPLACE INTO tags (run_uuid, key, value) VALUES (?, ?, ?)",
                [(run_id, *tag) for tag in tags.items()],
            )

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with closing(sqlite3.connect(self._file, timeout=20)) as database, database:
            yield database


def address(file: Path) -> str:
    """The URI by which this version of SQLAlchemy finds `file`: they differ on `%` in a path."""
    uri = URL.create("sqlite", database=str(file)).render_as_string()
    if make_url(uri).database != str(file):
        raise RunError(
            f"SQLAlchemy 2.0 cannot open {file}, whose path has a question mark. "
            "Set mlflow.uri to another place, or use Python 3.11 or later with SQLAlchemy 2.1."
        )
    return uri


def _storable(value: float) -> tuple[float, bool]:
    """MLflow's way with non-finite values: the value, and whether it stands for NaN."""
    if math.isfinite(value):
        return value, False
    return (0.0, True) if math.isnan(value) else (math.copysign(sys.float_info.max, value), False)
