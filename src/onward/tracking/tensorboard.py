"""One run's TensorBoard files, in its `tensorboard/`. They are their own record of what has been written."""

import io
import itertools
import re
import threading
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml
from PIL import Image
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from onward.tracking.tracker import Copy, Point, TrackedRun

_FILES = "events.out.tfevents.*.onward"
_STATUS = "onward/status"
_CONFIG = "onward/config"


class TensorBoardTracker:
    """Owns one new event file. The earlier ones are only read, since a kill may have left half a record in them."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # `upload` has a thread of its own

    def open(self, run: TrackedRun) -> Copy | None:
        return self._read(run) if run.record.attempts else None

    def _read(self, run: TrackedRun) -> Copy:
        self._folder = run.path / "tensorboard"
        self._file: Path | None = None
        self._newest: dict[str, int] = {}
        self._described: dict[str, Summary] = {}
        cursor = ""
        for path in sorted(self._folder.glob(_FILES)):
            for event in LegacyEventFileLoader(str(path)).Load():
                cursor = event.session_log.msg or cursor
                self._note(event)
        return Copy(dict(self._newest), cursor)

    def _note(self, event: Event) -> None:
        for value in event.summary.value:
            if value.tag in (_STATUS, _CONFIG):
                self._described[value.tag] = event.summary
            else:
                self._newest[value.tag] = event.step

    def log(self, points: list[Point], cursor: str) -> None:
        events = []
        for (step, moment), line in itertools.groupby(points, lambda point: (point.step, point.time)):
            values = [Summary.Value(tag=_encodable(each.name), simple_value=each.value) for each in line]
            events.append(Event(step=step, wall_time=moment, summary=Summary(value=values)))
        # A cursor comes alone with each new attempt. The later ones would only spare some reading.
        self._write(events or [_mark(SessionLog.CHECKPOINT, cursor)])

    def rewind(self, run: TrackedRun, step: int) -> Copy:
        """All is written again, since not every reader heeds a purge marker."""
        with self._lock:
            for path in sorted(self._folder.glob(_FILES), reverse=True):
                path.write_bytes(b"")  # a reader whose file is gone never turns to the next
            return self._read(run)

    def describe(self, run: TrackedRun) -> None:
        settings = run.settings
        status = run.conceal(f"{run.status}\n{run.record.cause()}".strip())
        for tag, text in ((_CONFIG, yaml.safe_dump(settings, allow_unicode=True)), (_STATUS, status)):
            if (summary := _text(tag, text)) == self._described.get(tag):
                continue
            events = [Event(step=run.record.step, wall_time=time.time(), summary=summary)]
            if tag == _CONFIG:
                cells = {key: _cell(value) for key, value in settings.items()}
                table = hparams_pb(cells, f"{run.name} ({run.id[:6]})")
                events.insert(0, Event(wall_time=time.time(), summary=table))
            self._write(events)

    def upload(self, run: TrackedRun) -> None:
        newest = self._newest
        for name, step, path in run.media():
            if step > newest.get(name, -1):
                is_text = path.suffix == ".txt"
                summary = _text(name, run.conceal(path.read_text("utf-8"))) if is_text else _image(name, path)
                with self._lock:
                    if newest is self._newest:  # else a rewind or the end has come between
                        self._write([Event(step=step, wall_time=path.stat().st_mtime, summary=summary)])

    def close(self) -> None:
        with self._lock:
            self._newest = {}  # an upload that is under way writes no more

    def _write(self, events: list[Event]) -> None:
        with self._lock:
            try:
                if self._file is None:
                    self._file = self._begin_file()
                _append(self._file, events)
            except OSError:
                self._file = None  # no reader gets past half a record
                raise
            for event in events:
                self._note(event)

    def _begin_file(self) -> Path:
        """Readers take the files in the order of their names, whatever the hosts' clocks say."""
        self._folder.mkdir(exist_ok=True)
        earlier = {int(path.suffixes[-2][1:]): path.stat().st_size for path in self._folder.glob(_FILES)}
        path = self._folder / _FILES.replace("*", str(max([time.time_ns(), *earlier]) + 1))
        # A TensorBoard that is open is to forget what a rewind has emptied. It skips a run's first marker.
        purge = [] if any(earlier.values()) else [_mark(SessionLog.START)]
        _append(path, [Event(wall_time=time.time(), file_version="brain.Event:2"), *purge])
        return path


def _append(path: Path, events: Iterable[Event]) -> None:
    records = io.BytesIO()
    for event in events:
        RecordWriter(records).write(event.SerializeToString())
    with path.open("ab") as file:
        file.write(records.getvalue())


def _mark(status: int, text: str = "") -> Event:
    return Event(wall_time=time.time(), session_log=SessionLog(status=status, msg=text))


def _text(tag: str, text: str) -> Summary:
    """Fenced, or TensorBoard would take it for Markdown."""
    fence = max(re.findall("`+", f"`` {text}"), key=len) + "`"
    return text_pb(tag, _encodable(f"{fence}\n{text}\n{fence}"))


def _image(tag: str, path: Path) -> Summary:
    with Image.open(path) as opened:
        image = Summary.Image(
            width=opened.width, height=opened.height, encoded_image_string=path.read_bytes()
        )
    return Summary(value=[Summary.Value(tag=tag, image=image)])


def _cell(value: Any) -> float | str:
    return value if isinstance(value, int | float) else _encodable("null" if value is None else str(value))


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
