"""What a run that has ended holds besides its record and its result, who still needs that, and its deletion."""

import logging
import os
import re
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path

from onward.checkpoint import result
from onward.checkpoint.stripping import Stripping, has_foreign_files
from onward.config import resolvers, trees
from onward.errors import InputError
from onward.results.checkpoint_source import CheckpointSource
from onward.run import disk, files, lifecycle, locks, status
from onward.run.checkpoints import Checkpoint, DamagedError
from onward.run.directory import Run, default_root, walk
from onward.run.pipeline import Pipeline
from onward.search.sweep import Sweep

log = logging.getLogger(__name__)

_READERS = ("model", "data", "task", "hooks")
_ARCHIVE = re.compile(r"[0-9a-f]{16}_\d+\.zip")


def needs_around(path: Path, runs: list[Run]) -> dict[Path, str]:
    """The paths that unfinished runs and stages read, each with its reader. It looks where `runs` have neighbours."""
    roots = {path, default_root()}
    for run in runs:
        top = run.path
        while Sweep(top.parent).exists() or Pipeline(top.parent).exists():
            top = top.parent
        numbered = re.fullmatch(r"(run|sweep|pipeline)_\d+", top.name)
        roots.add(top.parent.parent if numbered else top.parent)
        try:
            roots.add(run.launch_dir())
        except InputError as error:  # which also keeps it from being cleaned
            log.debug(error)
    roots = {root.resolve() for root in roots}
    needs: dict[Path, str] = {}
    for root in (root for root in roots if roots.isdisjoint(root.parents)):
        for each in walk(root):
            try:
                needs.update(_read_by_run(each) if isinstance(each, Run) else _read_by_stages(Pipeline(each)))
            except (InputError, OSError) as error:
                raise InputError(
                    f"What {each} needs is not known: {error}\n"
                    "Nothing is cleaned until that is mended, moved away or deleted."
                ) from None
    return needs


def _read_by_run(run: Run) -> Iterator[tuple[Path, str]]:
    """Any argument may be a path, as a teacher's is."""
    if run.read().status not in lifecycle.OVER:
        config = run.config()
        start = run.launch_dir()
        for value in trees.flatten([config.get(key) for key in _READERS], lists=True).values():
            if isinstance(value, str):
                yield _real(start, value), str(run)
        if path := resolvers.resolve(config, "init")["path"]:
            yield _real(start, str(path)), str(run)


def _read_by_stages(pipeline: Pipeline) -> Iterator[tuple[Path, str]]:
    for stage in pipeline.read().stages.values():
        if not pipeline.is_finished(stage):
            named = [_real(stage.workdir, word.rpartition("=")[2]) for word in stage.arguments]
            for path in (*named, *(_real(pipeline.path, name) for name in stage.parents)):
                yield path, f"the stage {stage.name} of {pipeline}"


def _real(start: Path | str, path: str) -> Path:
    return Path(os.path.realpath(os.path.join(start, os.path.expanduser(path))))


def reason_to_leave(run: Run, needs: Mapping[Path, str], age: float, queue: status.Queue) -> str | None:
    """`age` is the seconds that must have passed since its end."""
    record = run.read()
    if record.status not in lifecycle.OVER:
        return (
            f"it {'waits at a rung' if record.waits_at_rung() else f'is {status.read(run, record, queue)}'}"
        )
    if run.writer_lock.is_held():
        return "a process is still at work in it"
    if age and time.time() - max((each.heartbeat for each in record.attempts), default=record.created) < age:
        return "it is more recent than --older-than"
    own = run.path.resolve()
    for path, reader in needs.items():
        if path.is_relative_to(own) or (path == own.parent and Sweep(path).exists()):
            return f"{reader} has not finished, and needs it"
    folder = run.checkpoints.path
    for path in (folder, *folder.glob("step_*"), *folder.glob("step_*/*")):
        if path.is_symlink():
            return f"{Run(path)} is a link"
    return None


class Cleaning:
    """Owns the list of what one run is to lose. Making it verifies the result, and changes nothing."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._record = run.read()
        found = run.checkpoints.all()
        self.result = result.checkpoint_of(run)
        if self.result.score is None and self.result.step != self._record.checkpoint_step:
            raise DamagedError(f"The last checkpoint of {run}, its result, is damaged or gone")
        kept = self._kept(found)
        for each in kept:
            if each != self.result:
                each.verify()
        self._strippings = {each.path.name: Stripping(each) for each in kept}
        self._others = [each for each in found if each not in kept]
        cached = [] if run.compile_cache.is_symlink() else disk.names(run.compile_cache)
        self._archives = [run.compile_cache / name for name in cached if _ARCHIVE.fullmatch(name)]

    def _kept(self, found: list[Checkpoint]) -> list[Checkpoint]:
        """The newest says which scores count, and a script that is run again loads it."""
        kept = [self.result, CheckpointSource(self.result, self._run).data_checkpoint]
        best = (self._record.best or {}).get("step")  # not the result if it was rolled back
        kept += [each for each in found if each.step == best or has_foreign_files(each)]
        if "model" not in self.result.config() or max(each.step for each in kept) > self.result.step:
            kept.append(found[-1])
        return [each for each in found if each in kept]

    def items(self) -> Iterator[tuple[str, list[Path], int]]:
        """Each with its name, its files, and the bytes that take their place."""
        for each in self._others:
            yield f"checkpoints/{each.path.name}{' (keep_every)' * each.keep}", _files([each.path]), 0
        for name, stripping in self._strippings.items():
            if stripping.needless:
                yield f"optimizer state in checkpoints/{name}", stripping.needless, stripping.new_bytes
        if leftovers := self._run.checkpoints.leftovers():
            yield "what killed processes left in checkpoints", _files(leftovers), 0
        if self._archives:
            yield "compile_cache", self._archives, 0

    def apply(self) -> None:
        """On a full disk, the room for the result's new files comes from what is deleted first."""
        run = self._run
        lock = run.writer_lock
        if not lock.acquire():
            raise InputError(f"Another process has begun to work in {run}. Clean it afterwards.")
        try:
            with locks.exclusively(run.path / ".record.lock"):  # as a launch does, to queue it
                now = run.read()
                same = (now.status, now.attempts) == (self._record.status, self._record.attempts)
                if not same or Checkpoint.read(self.result.path) != self.result:
                    raise InputError(f"{run} has changed since it was looked at. Clean it again.")
                if self._others or any(each.needless for each in self._strippings.values()):
                    disk.writing(run.checkpoints.cleaned, run.checkpoints.cleaned.touch)
                    files.sync(run.checkpoints.path)
            for path in self._archives:
                disk.writing(path, partial(path.unlink, missing_ok=True))
            run.checkpoints.discard(self._others)
            for stripping in self._strippings.values():
                stripping.apply()
        finally:
            lock.release()


def _files(folders: Iterable[Path]) -> list[Path]:
    return [Path(parent, name) for each in folders for parent, _, names in os.walk(each) for name in names]


class Tally:
    """Counts a file's bytes once its last hard link has been named, since only then are they freed."""

    def __init__(self) -> None:
        self._links = Counter[tuple[int, int]]()

    def freed(self, paths: Iterable[Path]) -> int:
        total = 0
        for found in map(os.lstat, paths):
            self._links[found.st_dev, found.st_ino] += 1
            if self._links[found.st_dev, found.st_ino] == found.st_nlink:
                total += found.st_size
        return total
