"""What a tracker does, and what it is told of a run."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Protocol
from urllib.parse import unquote

from onward.config import secrets, trees
from onward.run.directory import Run
from onward.run.pipeline import Pipeline
from onward.run.record import Record


class Point(NamedTuple):
    """One value of a curve."""

    name: str
    step: int
    time: float  # in seconds since 1970
    value: float


class Media(NamedTuple):
    """A text or an image that was logged."""

    name: str
    step: int
    path: Path  # a .txt or a .png


@dataclass(frozen=True)
class Copy:
    """What a tracker has of a run."""

    newest: Mapping[str, int]  # each curve's last step. The tracker gets only later points
    cursor: str = ""  # the last that `log` was given
    # From a journal line's metrics to the tracker's curves, if it has other names or adds some.
    translate: Callable[[dict[str, float]], dict[str, float]] = dict


@dataclass(frozen=True)
class TrackedRun:
    """A run as it was when a pass over it began."""

    directory: Run
    record: Record
    config: dict[str, Any]  # as it is stored, and so perhaps with secrets
    status: str  # as `onward status` shows it

    @property
    def id(self) -> str:
        return self.record.id

    @property
    def path(self) -> Path:
        return self.directory.path

    @property
    def sweep(self) -> str | None:
        """The name of its sweep, as in `gpt/sweep_0`."""
        return self.record.sweep["name"] if self.record.sweep else None

    @property
    def folder(self) -> Path:
        """Its sweep's, or else its own."""
        return self.path.parent if self.sweep else self.path

    @cached_property
    def pipeline(self) -> Pipeline | None:
        """The one that `folder` is a stage of, or was until a change replaced it."""
        around = Pipeline(self.folder.parent)
        return around if around.exists() else None

    @property
    def name(self) -> str:
        """As in `run_3`, or `sweep_0/run_3`."""
        return f"{self.sweep.rpartition('/')[2]}/{self.path.name}" if self.sweep else self.path.name

    @property
    def settings(self) -> dict[str, Any]:
        """The config of its newest attempt, by dotted key and without secrets."""
        flat = trees.flatten(self.config)
        for changes in reversed(self.untried_changes()):
            for key, (old, _) in changes.items():
                if "[" in key or old == trees.ABSENT:  # of a list, the history has only the changed items
                    flat.pop(key.partition("[")[0], None)
                else:
                    flat[key] = old
        return dict(secrets.blank_tree(flat))

    def media(self) -> list[Media]:
        """In order of step."""
        found = []
        for path in files_below(self.directory.media):
            relative = path.relative_to(self.directory.media).as_posix()
            if match := re.fullmatch(r"(.+)/step_(\d+)\.(png|txt)", relative):
                found.append(Media(unquote(match[1]), int(match[2]), path))
        return sorted(found, key=lambda each: each.step)

    def untried_changes(self) -> list[trees.Diff]:
        """Those that no attempt has used yet. They may turn out to belong to a copy that is yet to be made."""
        attempts = len(self.record.attempts)
        return [each["changes"] for each in self.record.config_history if each["attempt"] >= attempts > 0]

    def conceal(self, text: str) -> str:
        """A log may also hold a secret that a resume has since taken out of the config."""
        history = [entry["changes"].items() for entry in self.record.config_history]
        earlier = [{key: old for key, (old, _) in changed} for changed in history]
        return conceal(text, {**self.config, "earlier": earlier})


class Tracker(Protocol):
    """Keeps a copy of one run. After any error or kill, a new object carries on from what `open` finds.

    If it has a `close()`, that comes last, also after an error.
    """

    def open(self, run: TrackedRun) -> Copy | None:
        """Find the run's copy, or make an empty one. None leaves the run out."""

    def log(self, points: list[Point], cursor: str) -> None:
        """Store the points, which are in order of step, and after them the cursor."""

    def rewind(self, run: TrackedRun, step: int) -> Copy:
        """The points after `step` have been undone: remove them, or begin a new copy."""

    def describe(self, run: TrackedRun) -> None:
        """Store the settings and the status. Only `running` ever comes ahead of the points."""

    def upload(self, run: TrackedRun) -> None:
        """Send the files that are new. Except in a sync, this has a thread of its own."""


def conceal(text: str, config: Mapping[str, Any]) -> str:
    """`text` as it may leave the run. A URI's user goes too, since that may be a token."""
    return re.sub(r"(?<=://)[^/\s]+@", "***@", secrets.redact(text, config))


def files_below(folder: Path) -> Iterator[Path]:
    def on_error(error: OSError) -> None:
        if not isinstance(error, FileNotFoundError | NotADirectoryError | PermissionError):
            raise error  # `os.walk` would take a folder that failed to be read for an empty one

    for parent, subfolders, leaves in os.walk(folder, onerror=on_error):
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        yield from (Path(parent, name) for name in sorted(leaves) if not name.startswith("."))
