"""`metrics.jsonl`: one line of strict JSON for each record, only ever appended to or cut back."""

import json
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from onward.runs.files import strict

log = logging.getLogger(__name__)

_encode = json.JSONEncoder(allow_nan=False, check_circular=False).encode


class Journal:
    """The writing end. Each line reaches the system in one write, so a killed process loses none."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("ab", buffering=0)
        self.size = path.stat().st_size

    def append(self, record: dict[str, Any]) -> None:
        try:
            line = _encode(record)
        except ValueError:
            line = _encode(strict(record))
        data = (line + "\n").encode()
        self.size += len(data)
        while data:  # a disk that fills up takes part of a line, and raises on the rest
            data = data[self._file.write(data) :]

    def close(self) -> None:
        self._file.close()


def read(path: Path, offset: int = 0) -> Iterator[tuple[dict[str, Any], int]]:
    """Each whole record from byte `offset` on, with the offset that follows it. Values are floats."""
    if not path.exists():
        return
    with path.open("rb") as file:
        file.seek(offset)
        for line in file:
            if not line.endswith(b"\n"):
                return
            offset += len(line)
            try:
                record = json.loads(line)
                record["metrics"] = {name: float(value) for name, value in record["metrics"].items()}
            except (ValueError, KeyError, TypeError):
                log.warning(f"{path} has a damaged line before byte {offset}; its values are left out.")
                continue
            yield record, offset


def last(path: Path, tail: int = 1 << 14) -> dict[str, Any]:
    """The newest `step`, and the newest value of each of the `metrics` in the journal's last few lines."""
    newest: dict[str, Any] = {"step": 0, "metrics": {}}
    if path.exists():
        with path.open("rb") as file:
            if start := max(0, path.stat().st_size - tail):
                file.seek(start)
                start += len(file.readline())
        for record, _ in read(path, start):
            newest = {"step": record["step"], "metrics": {**newest["metrics"], **record["metrics"]}}
    return newest


def cut(path: Path, size: int, step: int) -> None:
    """Cut the journal back to the `size` that it had when the checkpoint of `step` was taken."""
    path.touch()
    with path.open("rb") as file:
        file.seek(max(0, size - 1))
        intact = size == 0 or file.read(1) == b"\n"
    if not intact:
        log.warning(f"{path} is not as the checkpoint left it. The curves may have a gap before step {step}.")
        size = max((end for record, end in read(path) if record["step"] <= step), default=0)
    os.truncate(path, size)
