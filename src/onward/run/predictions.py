"""Files of predictions. One is written as its rows come, and has its name only once it is whole."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np

from onward import signals
from onward.errors import InputError
from onward.run import files

Columns = dict[str, Any]  # each an array or a list, with an entry for each sample

_GROUP_BYTES = 1 << 24
_GROUP_TABLES = 1024  # each costs a few kB, however few its rows


def check(path: Path) -> None:
    if path.suffix.lower() not in (".jsonl", ".parquet") or path.is_dir():
        raise InputError(f"{path} cannot hold predictions. Name a file that ends in .jsonl or .parquet.")
    if (path.parent / "run.json").exists() and (path.name in ("metrics.jsonl", "events.jsonl")):
        raise InputError(f"{path} is part of a run. Name another file.")
    folder = next(each for each in path.absolute().parents if os.path.exists(each))
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise InputError(
            f"{path} cannot be written, since {folder} is no folder of yours. Name another place."
        )


def rows(columns: Columns) -> Iterator[dict[str, Any]]:
    """With plain Python values."""
    for values in zip(*map(_plain, columns.values()), strict=True):
        yield dict(zip(columns, values, strict=True))


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    raise InputError(
        f"predict returned a {type(value).__name__}, which a row cannot hold. Return numbers, text and tensors."
    )


def write(path: Path, batches: Iterable[Columns], source: Path | None = None) -> int:
    """Returns the number of rows. After an error, or a signal that the caller has caught, `path` is as it was."""
    count = 0
    with suppress(signals.Interrupted), files.appearing(path, source) as temporary:
        temporary.touch()
        count = (_write_lines if path.suffix.lower() == ".jsonl" else _write_parquet)(temporary, batches)
    return count


def _write_lines(path: Path, batches: Iterable[Columns]) -> int:
    count = 0
    with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
        for columns in batches:
            file.writelines(json.dumps(files.strict(row)) + "\n" for row in rows(columns))
            count += len(columns["index"])
    return count


def _write_parquet(path: Path, batches: Iterable[Columns]) -> int:
    import pyarrow as pa  # type: ignore[import-untyped]
    import pyarrow.parquet as pq  # type: ignore[import-untyped]

    count = 0
    writer = None
    with ExitStack() as open_files:
        try:
            for tables in _groups(pa.table(_arrays(columns)) for columns in batches):
                table = pa.concat_tables(tables, promote_options="permissive").combine_chunks()
                writer = writer or open_files.enter_context(pq.ParquetWriter(path, table.schema))
                if table.schema.names != writer.schema.names:
                    raise pa.ArrowInvalid(f"{table.schema.names} follow {writer.schema.names}")
                writer.write_table(table.cast(writer.schema))
                count += len(table)
        except (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError) as error:
            raise InputError(
                f"Parquet needs the same columns in every row, each of one type ({error}). "
                "Make them so, or write .jsonl."
            ) from None
    return count


def _arrays(columns: Columns) -> dict[str, Any]:
    """Arrow takes an array of one dimension, or a list of them, in its own type."""
    arrays = dict(columns)
    for name, values in columns.items():
        dimensions = getattr(values, "ndim", 0)
        if dimensions != 1:
            arrays[name] = list(values) if dimensions == 2 else _plain(values)
    return arrays


def _groups(tables: Iterable[Any]) -> Iterator[list[Any]]:
    group = []
    size = 0
    for table in tables:
        group.append(table)
        size += table.nbytes
        if size > _GROUP_BYTES or len(group) == _GROUP_TABLES:
            yield group
            group = []
            size = 0
    if group:
        yield group
