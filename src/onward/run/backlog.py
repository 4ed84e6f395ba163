"""The runs of a sweep for which SLURM has no room yet, and the jobs that will launch them as they end."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path

from onward import signals
from onward.run import disk, files, locks
from onward.run.directory import Run


@dataclass
class Job:
    """A job of the launch that has not ended its work."""

    batch: str  # names the settings and code that it was submitted with
    cluster: str | None
    time: float


@dataclass
class Contents:
    """The names of the waiting runs by batch, and the jobs by id."""

    waiting: dict[str, list[str]] = field(default_factory=dict)
    jobs: dict[str, Job] = field(default_factory=dict)


class Backlog:
    """One launch's folder in a sweep: `<sweep>/.backlog/<name>`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = path / "backlog.json"

    @classmethod
    def beside(cls, run: Run, name: str) -> "Backlog":
        return cls(run.path.parent / ".backlog" / name)

    def run(self, name: str) -> Run:
        return Run(self.path.parent.parent / name)

    def pointer(self, job: str) -> Path:
        """The file that tells a requeued job which run it has moved on to."""
        return self.path / f"job_{job}"

    def read(self) -> Contents:
        if not disk.reading(self._file, self._file.exists):
            return Contents()
        content = json.loads(disk.read_bytes(self._file))
        return Contents(content["waiting"], {name: Job(**job) for name, job in content["jobs"].items()})

    @contextmanager
    def editing(self) -> Iterator[Contents]:
        """What was changed is kept after an error too, since jobs may have been submitted by then."""
        disk.make_folder(self.path.parent)
        disk.make_folder(self.path)
        lock = locks.Lock(self.path / "lock")
        with signals.blocked():  # a signal would end the wait for the lock with an error
            lock.acquire(wait=True)
        try:
            contents = self.read()
            try:
                yield contents
            finally:
                files.write_atomically(self._file, files.to_json(asdict(contents)))
        finally:
            lock.release()
