"""The checkpoints of a run, as files: committing, verifying, choosing and pruning. Knows no tensors."""

import copy
import hashlib
import json
import logging
import os
import re
import shutil
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, fields, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from onward.errors import InputError, RunError, abridge
from onward.run import disk, files, upgrade

log = logging.getLogger(__name__)

_NAME = re.compile(r"step_(\d+)")
_FROZEN = re.compile(r"frozen\.([\w.]+)\.([0-9a-f]{16})\.safetensors")
# In a folder of weights alone: the parts of rank 0's tree that are about the model.
WEIGHTS_TREE = "model.json"
FROZEN_FOLDER = "frozen"  # beside the checkpoints, where a store has no links
STRIPPED_STATE = "cleaned.rank{}.safetensors"  # a rank's tensors, less the optimizers'
_warned: set[Path] = set()


class DamagedError(RunError):
    """A checkpoint's files are not the ones that were written."""


class Part(NamedTuple):
    """Bytes of a checkpoint's file, and their checksum."""

    name: str
    start: int
    size: int
    sha256: str


def file_entry(path: Path, part_bytes: int | None = None) -> dict[str, Any]:
    """What a manifest says of a file. With checksums of its parts too, several ranks can share its check."""
    size = path.stat().st_size
    if part_bytes is None or size <= part_bytes:
        return {"bytes": size, "sha256": files.sha256(path)}
    with ThreadPoolExecutor(1) as beside:  # so that the save takes no longer
        whole = beside.submit(files.sha256, path)
        parts = [files.sha256(path, start, part_bytes) for start in range(0, size, part_bytes)]
    return {"bytes": size, "sha256": whole.result(), "part_bytes": part_bytes, "part_sha256": parts}


def frozen_name(table: str, sha256: str) -> str:
    """Of a file that holds frozen tensors of the file `table`. The same name means the same bytes."""
    return f"frozen.{table.removesuffix('.safetensors')}.{sha256[:16]}.safetensors"


def frozen_origin(name: str) -> str | None:
    """The table that a frozen file serves. None for any other file."""
    match = _FROZEN.fullmatch(name)
    return f"{match[1]}.safetensors" if match else None


def frozen_file(folder: Path, name: str) -> Path:
    """For a checkpoint that may have no manifest: the file, checked against its own name."""
    path = _locate(folder, name)
    if not path.is_file():
        raise _missing(folder, name)
    if frozen_name(frozen_origin(name) or "", files.sha256(path)) != name:
        raise DamagedError(f"{folder} is damaged: {name} does not match its checksum")
    return path


def _locate(folder: Path, name: str) -> Path:
    path = folder / name
    beside = folder.parent / FROZEN_FOLDER / name
    return beside if frozen_origin(name) and not os.path.exists(path) and os.path.exists(beside) else path


def _missing(folder: Path, name: str) -> DamagedError:
    hint = f" (from MLflow, fetch checkpoints/{FROZEN_FOLDER} too)" if frozen_origin(name) else ""
    return DamagedError(f"{folder} is damaged: {name} is missing{hint}")


def is_checkpoint(folder: Path) -> bool:
    names = set(disk.names(folder)) if os.path.isdir(folder) else set()
    held = names & {"manifest.json", "model.safetensors", "model.rank0.safetensors"}
    return "config.yaml" in names and bool(held) and "run.json" not in names


def _format_of(names: Collection[str]) -> int:
    """2 only where tensors are stored apart, and 3 where some are gone. An older Onward must refuse those."""
    if STRIPPED_STATE.format(0) in names:
        return 3
    return 2 if any(name.endswith(".index.json") for name in names) else files.FORMAT_VERSION


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint's folder, and what its manifest says."""

    path: Path
    step: int
    ranks: int
    journal_bytes: int
    metric: str
    mode: str
    score: float | None  # the finite value of `metric` at this step, if it was evaluated
    keep: bool  # exempt from pruning
    files: dict[str, dict[str, Any]]  # name -> its `file_entry`
    era: int = 0  # how often the validation set had changed. Scores of two eras cannot be compared

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        try:
            content = json.loads(disk.read_bytes(path / "manifest.json"))
            intact = "sha256" in content and content.pop("sha256") == _digest(content)
            # A newer release's checkpoints are the last ones. Before those, a higher digit may be damage.
            if intact or Checkpoints(path.parent).folders()[-1:] in ([], [path]):
                files.check_format(content, path / "manifest.json", _format_of(_listed(content)))
            if not intact:
                raise DamagedError(f"{path} is damaged: manifest.json does not match its checksum")
            content.setdefault("era", 0)
            return cls(path, **{item.name: content[item.name] for item in fields(cls)[1:]})
        except (FileNotFoundError, json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
            raise DamagedError(f"{path} is damaged: manifest.json is missing or unreadable") from error

    @classmethod
    def open(cls, path: Path) -> "Checkpoint":
        """Any folder that a user names: a whole checkpoint, which is verified, or its weights as MLflow keeps them."""
        names = disk.names(path)
        if "manifest.json" in names:
            checkpoint = cls.read(path)
            checkpoint.verify()
            return checkpoint
        ranks = sum(bool(re.fullmatch(r"model\.rank\d+\.safetensors", name)) for name in names)
        step = int(match[1]) if (match := _NAME.fullmatch(path.name)) else 0
        if WEIGHTS_TREE in names:
            tree = json.loads(disk.read_bytes(path / WEIGHTS_TREE))
            step = tree["step"]
            if missing := [name for name in tree["files"] if not _locate(path, name).is_file()]:
                raise _missing(path, missing[0])
        elif ranks:
            raise InputError(
                f"{path} has shards of weights, but no {WEIGHTS_TREE} to join them by. Name the run, "
                "or download the folder again after `onward sync RUN`."
            )
        entries = {name: file_entry(path / name) for name in names if (path / name).is_file()}
        return cls(path, step, ranks or 1, 0, "val/loss", "min", None, False, entries)

    def manifest(self) -> str:
        content = {"format_version": _format_of(self.files), **asdict(self)}
        del content["path"]
        if not self.era:
            del content["era"]
        return files.to_json({**content, "sha256": _digest(content)})

    @property
    def has_only_weights(self) -> bool:
        return "state.rank0.json" not in self.files

    @property
    def is_stripped(self) -> bool:
        return STRIPPED_STATE.format(0) in self.files

    def file(self, name: str) -> Path:
        return _locate(self.path, name)

    def text(self, name: str) -> str | None:
        """Of one of its files, which is verified first. None if it has no such file."""
        if name not in self.files:
            return None
        self.verify([name])
        return disk.read_bytes(self.path / name).decode()

    def config(self) -> dict[str, Any]:
        """The one that it was made with, with every setting."""
        return copy.deepcopy(self._config)

    @cached_property
    def _config(self) -> dict[str, Any]:
        return upgrade.translate(disk.read_yaml(self.path / "config.yaml"), self.path.parent.parent)

    def tree(self, rank: int = 0) -> Any:
        """A rank's state, less its tensors, to read and not to change. None for weights that came without one."""
        name = WEIGHTS_TREE if self.has_only_weights else f"state.rank{rank}.json"
        if name not in self._trees and name in self.files:
            self._trees[name] = json.loads(disk.read_bytes(self.path / name))
        return self._trees.get(name)

    @cached_property
    def _trees(self) -> dict[str, Any]:
        return {}

    def verify(self, names: list[str] | None = None) -> None:
        for name in self.files if names is None else names:
            self.verify_part(Part(name, 0, self.files[name]["bytes"], self.files[name]["sha256"]))

    def parts(self) -> list[Part]:
        """All of its bytes, in the smallest pieces that have a checksum."""
        found = []
        for name, entry in self.files.items():
            size = entry.get("part_bytes", entry["bytes"])
            for index, digest in enumerate(entry.get("part_sha256", [entry["sha256"]])):
                found.append(Part(name, index * size, min(size, entry["bytes"] - index * size), digest))
        return found

    def verify_part(self, part: Part) -> None:
        path = self.file(part.name)
        if not disk.reading(path, path.is_file):
            raise _missing(self.path, part.name)
        same_size = disk.reading(path, path.stat).st_size == self.files[part.name]["bytes"]
        if not same_size or files.sha256(path, part.start, part.size) != part.sha256:
            raise DamagedError(f"{self.path} is damaged: {part.name} does not match its checksum")

    def weight_bytes(self) -> int:
        return sum(self.files[name]["bytes"] for name in self.weight_files())

    def weight_files(self) -> list[str]:
        """The model's weights: one file, or one for each rank under FSDP, with any index and frozen files."""
        return [name for name in self.files if (frozen_origin(name) or name).startswith("model.")]


Verifier = Callable[[Checkpoint], None]  # raises DamagedError


class Checkpoints:
    """A run's `checkpoints` folder: the names in it, and its `latest` and `best` links."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.cleaned = path / ".cleaned"  # empty, so that a full disk takes it

    def are_cleaned(self) -> bool:
        """Whether `onward clean` has begun to delete. A copy may have come without the hidden file."""
        return self.cleaned.name in disk.names(self.path) or any(
            STRIPPED_STATE.format(0) in disk.names(folder) for folder in self.folders()[-1:]
        )

    def folders(self) -> list[Path]:
        """Every checkpoint folder, sound or not, oldest first."""
        names = disk.names(self.path)
        return [self.path / name for name in sorted(filter(_NAME.fullmatch, names), key=lambda n: int(n[5:]))]

    def all(self) -> list[Checkpoint]:
        """Those with a sound manifest, oldest first. `latest` reports the others."""
        found = []
        for folder in self.folders():
            try:
                found.append(Checkpoint.read(folder))
            except DamagedError as error:
                log.debug(error)
        return found

    def ranked(self) -> list[Checkpoint]:
        """Those whose score can be compared with the newest one's, best first. The earlier wins a tie."""
        found = self.all()
        return _ranked([each for each in found if each.era == found[-1].era])

    def latest(self, verify: Verifier = Checkpoint.verify) -> Checkpoint | None:
        """The newest that verifies, with a warning for each newer one. None if there are none at all."""
        folders = self.folders()
        for folder in reversed(folders):
            try:
                checkpoint = Checkpoint.read(folder)
                verify(checkpoint)
                return checkpoint
            except DamagedError as error:
                log.warning(f"{error}. Trying the checkpoint before it.")
        if folders:
            raise RunError(
                f"Every checkpoint in {self.path} is damaged ({abridge(f.name for f in folders)}). "
                "Restore one from a copy, or start a new run in another directory."
            )
        return None

    def first_sound(self, steps: Iterable[int]) -> Checkpoint | None:
        """The first of these that verifies, with a warning for each before it."""
        for step in steps:
            try:
                checkpoint = Checkpoint.read(self.path / f"step_{step:08d}")
                checkpoint.verify()
                return checkpoint
            except DamagedError as error:
                log.warning(f"The run cannot go back to step {step}: {error}", extra={"kept": True})
        return None

    def choose(self, which: str) -> Checkpoint:
        """The verified checkpoint that a user named: `latest`, `best` or a step."""
        steps = {int(folder.name[5:]): folder for folder in self.folders()}
        if which == "latest" or not steps:
            if latest := self.latest():
                return latest
            raise InputError(f"{self.path.parent} has no checkpoint yet. Let it train, or resume it, first.")
        number = which.removeprefix("step_")
        if which == "best":
            if not (ranked := self.ranked()):
                raise InputError(f"{self.path.parent} has no evaluated checkpoint. Use --checkpoint latest.")
            chosen = ranked[0]
        elif number.isdecimal() and int(number) in steps:
            chosen = Checkpoint.read(steps[int(number)])
        else:
            raise InputError(
                f"There is no checkpoint {which}. Choose latest, best or a step: {abridge(steps, 20)}."
            )
        chosen.verify()
        return chosen

    def staging(self, step: int, attempt: str) -> Path:
        """Where the ranks write a checkpoint before it is committed."""
        return self.path / f".writing_{step}_{attempt}"

    def commit(self, checkpoint: Checkpoint) -> Path:
        """Write the manifest into the staged folder, whose files are synced, and give it its final name."""
        files.write_atomically(checkpoint.path / "manifest.json", checkpoint.manifest())
        disk.writing(checkpoint.path, lambda: files.sync(checkpoint.path))
        target = self.path / f"step_{checkpoint.step:08d}"
        replaced = self.path / f".replaced_{target.name}"
        if target.name in disk.names(self.path):
            disk.rename(target, replaced)
        disk.rename(checkpoint.path, target)
        disk.writing(self.path, lambda: files.sync(self.path))
        self._remove(self._named(".replaced_"))
        self.share(replace(checkpoint, path=target), filter(frozen_origin, checkpoint.files))
        return target

    def share(self, sound: Checkpoint, names: Iterable[str]) -> None:
        """Link these frozen files of `sound` into the checkpoints that have a copy, which may be a damaged one."""
        names = list(names)
        for other in self.all() if names else ():
            for name in names:
                source = sound.path / name
                target = other.path / name
                same = name in other.files and other.files[name]["sha256"] == sound.files[name]["sha256"]
                with suppress(OSError):  # there are no hard links here, and each keeps its own
                    if same and not (target.exists() and target.samefile(source)):
                        files.replace(target, partial(os.link, source), durable=False, alone=True)

    def prune(self, keep_last: int | None, keep_best: int, spared: Collection[int] = ()) -> None:
        """`spared` are further steps to keep."""
        with self._tidying():
            found = self.all()
            needed = found[-(keep_last or len(found)) :]
            for era in {each.era for each in found}:
                needed += _ranked([each for each in found if each.era == era])[:keep_best]
            needed += [each for each in found if each.step in spared]
            self.relink()
            self._remove(each.path for each in found if each not in needed and not each.keep)
            self.relink()

    def leftovers(self) -> list[Path]:
        return [
            each for each in self._named(".replaced_", ".writing_", ".removing_") if not each.is_symlink()
        ]

    def discard(self, checkpoints: list[Checkpoint]) -> None:
        """In their order, and with the leftovers. A link to one goes too, rather than lead to another step."""
        for link in (self.path / "latest", self.path / "best"):
            if link.is_symlink() and Path(os.readlink(link)).name in (each.path.name for each in checkpoints):
                link.unlink()
        for each in checkpoints:
            disk.rename(each.path, self.path / f".removing_{uuid.uuid4().hex}")
        for folder in self.leftovers():
            disk.writing(folder, partial(shutil.rmtree, folder))

    def relink(self) -> None:
        for name, choices in (("latest", self.all()[::-1]), ("best", self.ranked())):
            link = self.path / name
            if link.is_dir() and not link.is_symlink():  # a copy that followed the link
                self._remove([link])
            with self._tidying():
                if choices:
                    files.replace(link, partial(os.symlink, choices[0].path.name), durable=False, alone=True)
                else:
                    disk.writing(link, partial(link.unlink, missing_ok=True))

    def recover(self) -> None:
        """Clear up after a writer that died. Only the run's writer may call this."""
        for folder in self._named(".replaced_step_"):
            if not (target := self.path / folder.name.removeprefix(".replaced_")).exists():
                disk.rename(folder, target)
        self._remove(self._named(".replaced_", ".writing_"))

    def set_aside_after(self, step: int) -> None:
        """Rename the damaged checkpoints that a resume from `step` passed over, and keep them to look at."""
        for folder in self.folders():
            if int(folder.name[5:]) > step:
                disk.rename(folder, self.path / f"damaged_{folder.name}_{uuid.uuid4().hex[:6]}")

    def _named(self, *prefixes: str) -> list[Path]:
        return [self.path / name for name in disk.names(self.path) if name.startswith(prefixes)]

    def _remove(self, folders: Iterable[Path]) -> None:
        """Delete these, and whatever could not be deleted before."""
        # Renamed first, so that a kill cannot leave half a checkpoint under a real name.
        for folder in list(folders):
            with self._tidying():
                disk.rename(folder, self.path / f".removing_{uuid.uuid4().hex}")
        for folder in self._named(".removing_"):
            shutil.rmtree(folder, ignore_errors=True)  # goes on past a file that must stay
            with self._tidying():
                if folder.exists():
                    disk.writing(folder, partial(shutil.rmtree, folder))  # for the reason

    @contextmanager
    def _tidying(self) -> Iterator[None]:
        """Work that a run can do without. NFS cannot delete a folder while any process has a file of it open."""
        try:
            yield
        except OSError as error:
            if self.path not in _warned:
                _warned.add(self.path)
                log.warning(
                    f"{self.path} could not be tidied ({error.strerror or error}). That is tried again at each save."
                )


def _ranked(found: list[Checkpoint]) -> list[Checkpoint]:
    rule = (found[-1].metric, found[-1].mode) if found else None
    scored = [each for each in found if each.score is not None and (each.metric, each.mode) == rule]
    return sorted(scored, key=lambda each: (each.score or 0.0) * (1 if each.mode == "min" else -1))


def _listed(content: Any) -> Collection[str]:
    """The files that a manifest names, whatever its format."""
    found = content.get("files") if isinstance(content, dict) else None
    return found if isinstance(found, dict) else ()


def _digest(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
