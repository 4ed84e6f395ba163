"""`events.jsonl`: a line for each spike, and for each thing that a run did to heal itself."""

import json
import logging
import os
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from onward.run import disk

log = logging.getLogger(__name__)

_NAMES = {
    "spike": ("spike", "spikes"),
    "drop": ("dropped batch", "dropped batches"),
    "skip": ("skipped batch", "skipped batches"),
    "rollback": ("rollback", "rollbacks"),
    "shrink": ("smaller micro-batch size", "smaller micro-batch sizes"),
}


class EventLog:
    """Owns the count of each kind of event. A checkpoint holds the file's size, so a resume repeats no line."""

    def __init__(self) -> None:
        self.counts = Counter[str]()
        self._path: Path | None = None
        self._size = 0

    def open(self, path: Path) -> None:
        """On the one rank that writes."""
        self._path = path
        content = _content(path)
        count = self.counts.total()
        # Damage may have moved the place at which the checkpoint's lines end.
        if content[self._size - 1 : self._size] != b"\n" or content.count(b"\n", 0, self._size) != count:
            self._size = sum(len(line) + 1 for line in content.split(b"\n")[:-1][:count])
        with suppress(FileNotFoundError):
            disk.writing(path, lambda: os.truncate(path, self._size))

    def add(self, step: int, kind: str, reason: str) -> None:
        self.counts = self.counts + Counter([kind])  # a new object, since the heartbeat's thread reads it
        if (path := self._path) is None:
            return
        line = json.dumps({"step": step, "kind": kind, "reason": reason}).encode() + b"\n"

        def write() -> None:
            with path.open("ab") as file:
                file.truncate(self._size)  # a try that failed may have left a part
                file.write(line)
                file.flush()
                os.fsync(file.fileno())

        disk.writing(path, write)
        self._size += len(line)

    def state_dict(self) -> dict[str, Any]:
        return {"counts": dict(self.counts), "bytes": self._size}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.counts = Counter(state["counts"])
        self._size = state["bytes"]


def _content(path: Path) -> bytes:
    with suppress(FileNotFoundError):
        return disk.read_bytes(path)
    return b""


def read(path: Path) -> list[dict[str, Any]]:
    found: list[dict[str, Any]] = []
    for number, line in enumerate(_content(path).split(b"\n")[:-1], 1):
        event: Any = None
        with suppress(ValueError, RecursionError):
            event = json.loads(line)
        match event:
            case {"step": int(), "kind": str(), "reason": str()}:
                found.append(event)
            case _:
                log.warning(f"Line {number} of {path} is damaged, and is left out.")
    return found


def summarise(counts: Mapping[str, int]) -> str:
    return ", ".join(
        f"{counts[kind]:,} {names[counts[kind] > 1]}" for kind, names in _NAMES.items() if counts.get(kind)
    )


def describe(events: list[dict[str, Any]], most: int) -> list[str]:
    """The newest `most` lines. Events of one kind at one step share a line."""
    alike = Counter((each["step"], each["kind"]) for each in events)
    lines = []
    for each in events:
        if count := alike.pop((each["step"], each["kind"]), 0):
            lines.append(f"Step {each['step']}: {each['reason']}" + f" And {count - 1} more." * (count > 1))
    left_out = len(lines) - most
    return [f"{left_out:,} earlier lines are in events.jsonl.", *lines[-most:]] if left_out > 0 else lines
