"""`metrics.jsonl`: one line of strict JSON for each record, only ever appended to or cut back."""

import io
import json
import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import chain, pairwise, takewhile
from pathlib import Path
from typing import Any

from onward.run import disk
from onward.run.files import strict

log = logging.getLogger(__name__)

_MOST_UNSYNCED = 1 << 23  # bytes
_TAIL = 1 << 14  # bytes
_HUGE = 10**11  # for a step, or for seconds since 1970

_encode = json.JSONEncoder(allow_nan=False, check_circular=False).encode


class Journal:
    """The writing end. Each line reaches the system in one write, so a killed process loses none.

    It keeps what it has not synced. On a network disk, the error of one write may mean that earlier ones are lost.
    """

    def __init__(self, path: Path, check: Callable[[int, dict[str, float]], None] | None = None) -> None:
        self._path = path
        self._check = check
        self._file = disk.writing(path, lambda: path.open("ab", buffering=0))
        self._unsynced = bytearray()
        self.size = disk.reading(path, path.stat).st_size

    def append(self, record: dict[str, Any], *, checked: bool = True) -> None:
        try:
            line = _encode(record)
        except ValueError:
            line = _encode(strict(record))
        data = (line + "\n").encode()
        self._unsynced += data
        self.size += len(data)
        try:
            _write_all(self._file, data)
            if len(self._unsynced) > _MOST_UNSYNCED:
                os.fsync(self._file.fileno())
                self._unsynced.clear()
        except OSError:
            disk.writing(self._path, self._write_again)
        if self._check and checked:
            self._check(record["step"], record["metrics"])

    def cut(self, size: int) -> None:
        disk.writing(self._path, lambda: os.truncate(self._path, size))
        del self._unsynced[max(0, len(self._unsynced) - (self.size - size)) :]
        self.size = size

    def _write_again(self) -> None:
        self.close()
        with self._path.open("r+b", buffering=0) as file:
            file.seek(self.size - len(self._unsynced))
            _write_all(file, bytes(self._unsynced))
            os.fsync(file.fileno())
        self._file = self._path.open("ab", buffering=0)
        self._unsynced.clear()

    def close(self) -> None:
        with suppress(OSError):  # each checkpoint has synced its lines, and a resume writes later ones again
            self._file.close()


def _write_all(file: io.FileIO, data: bytes) -> None:
    while data:  # a disk that fills up takes part of a line, and raises on the rest
        data = data[file.write(data) :]


def _lines(path: Path, offset: int) -> Iterator[bytes]:
    """The whole lines from `offset` on. The file is opened for each block, so that a fault costs only that block."""

    def block() -> list[bytes]:
        with path.open("rb") as file:
            file.seek(offset)
            # The first line that has no end may get one before the next is read.
            return list(takewhile(lambda line: line.endswith(b"\n"), file.readlines(1 << 18)))

    with suppress(FileNotFoundError):
        while lines := disk.reading(path, block):
            yield from lines
            offset += sum(map(len, lines))


def parse(line: bytes) -> dict[str, Any] | None:
    """The record, whose values are floats, or None if the line is damaged."""
    with suppress(ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
        record: dict[str, Any] = json.loads(line)
        record["metrics"] = {name: float(value) for name, value in record["metrics"].items()}
        if type(record["step"]) is int and 0 <= record["step"] < _HUGE and 0 <= record["time"] < _HUGE:
            return record
    return None


def read(path: Path, offset: int = 0) -> Iterator[tuple[dict[str, Any], int]]:
    """Each sound record from byte `offset` on, with the offset that follows it."""
    before = 0
    parsed = chain(((parse(line), len(line)) for line in _lines(path, offset)), [(None, 0)] * 2)
    for ((record, size), (second, _)), (_, (third, _)) in pairwise(pairwise(parsed)):
        offset += size
        if record and _in_order(before, record["step"], second, third):
            before = record["step"]
            yield record, offset
        else:
            log.warning(f"{path} has a damaged line before byte {offset}; its values are left out.")
            before = min(before, record["step"]) if record else before


def _in_order(before: int, step: int, *following: dict[str, Any] | None) -> bool:
    """Steps never decrease. One that damage has raised would hide the later ones from a tracker."""
    after = [record["step"] for record in following if record]
    return before <= step and not (after and before <= min(after) and max(after) < step)


def last(path: Path, tail: int = _TAIL) -> dict[str, Any]:
    """The newest `step`, and the newest value of each of the `metrics` in the journal's last few lines."""
    newest: dict[str, Any] = {"step": 0, "metrics": {}}
    size = disk.reading(path, lambda: path.stat().st_size if path.exists() else 0)
    if start := max(0, size - tail):
        start += len(next(_lines(path, start), b""))
    for record, _ in read(path, start):
        newest = {"step": record["step"], "metrics": {**newest["metrics"], **record["metrics"]}}
    return newest


def at(content: bytes, step: int) -> Iterator[tuple[dict[str, float], int]]:
    """The metrics of each line of `step` in a whole journal, with the line's offset. It parses no other line."""
    for line in re.finditer(rb'\{"step": %d,.*\n' % step, content):
        if record := parse(line[0]):
            yield record["metrics"], line.start()


def cut(path: Path, size: int, step: int) -> None:
    """Cut the journal back to the `size` that it had when the checkpoint of `step` was taken."""
    disk.writing(path, path.touch)
    if size and not _ends_step(path, size, step):
        text = f"{path} is not as the checkpoint left it. The curves may have a gap before step {step}."
        log.warning(text, extra={"kept": True})
        size = max((end for record, end in read(path) if record["step"] <= step), default=0)
    disk.writing(path, lambda: os.truncate(path, size))


def _ends_step(path: Path, size: int, step: int) -> bool:
    """Whether a line ends at `size`, with no later step before it and no earlier one after it."""
    end = max(0, size - _TAIL)
    for line in _lines(path, end):
        end += len(line)
        if end >= size:
            before, after = parse(line), parse(next(_lines(path, end), b""))
            return end == size and not (
                (before and before["step"] > step) or (after and after["step"] < step)
            )
    return False


def exact(metrics: Mapping[str, float]) -> dict[str, str]:
    """Those that every training of a job must log alike, as texts that are equal if the bits are, or both are NaN."""
    return {
        name: repr(float(value))
        for name, value in metrics.items()
        if not name.startswith(("speed/", "system/"))
    }


def exact_curves(path: Path) -> dict[tuple[int, str], str]:
    """A whole journal's `exact` values, by step and name."""
    return {
        (record["step"], name): value
        for record, _ in read(path)
        for name, value in exact(record["metrics"]).items()
    }
