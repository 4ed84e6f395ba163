"""Freezes the code of a launch, so that a job runs what was submitted however long it waits.

A copy is `code/<digest>/`: the launch directory as `project`, and editable installs from elsewhere in
`packages`. Its name is its content, so freezing again never touches a copy that a run is using.
"""

import hashlib
import logging
import os
import re
import stat
import sys
from codecs import BOM_UTF8
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from onward.errors import InputError, abridge
from onward.run import disk, files
from onward.run.directory import Run
from onward.run.source_files import Selection, TooLargeError, editable_locations, imported_from, is_code

log = logging.getLogger("onward.launchers")

_IMPORT = re.compile(rb"[\n;:][ \t]*(?:from[ \t]+(\w+)[\w.]*[ \t\\\n]+import|import[ \t]+([\w., \t]+))")
_LOOKS_BESIDE_ITSELF = re.compile(rb"__file__|__path__|getfile|pkgutil|(?:importlib|pkg).*resources")


def freeze(runs: list[Run], home: Path, modules: list[str], *, required: bool = True) -> None:
    """Copy the code of the runs' launch directory below `home`, and point each run at it."""
    if runs:
        take(runs[0].launch_dir(), home, modules, required=required).assign(runs)


def take(source: Path, home: Path, modules: list[str], *, required: bool = True) -> "FrozenCode":
    """Copy the code in `source` below `home`. `modules` are those that the configs name.

    Unless all of `source` is `required`, one that is too large gives only what is imported.
    """
    source = source.resolve()
    try:
        snapshot = disk.reading(source, lambda: _Snapshot(source, modules, required))
        folder = disk.writing(home, lambda: snapshot.write(home.absolute() / "code"))
    except OSError as error:
        if error.errno in disk.PASSING:  # no fault of the input
            raise disk.explained(error, home) from error
        raise InputError(f"The code cannot be frozen: {str(error).rstrip('.')}.") from None
    left_out = [path for path in dict.fromkeys(snapshot.left_out) if not folder.is_relative_to(path)]
    if required and left_out:
        names = abridge((os.path.relpath(path, source) for path in left_out), 4)
        log.info(f"The frozen code leaves out, as data: {names}. Jobs read those in place.")
    for warning in snapshot.warnings:
        log.warning(warning)
    return FrozenCode(snapshot, folder)


class FrozenCode(NamedTuple):
    """A copy of the code, and the folder that holds it."""

    snapshot: "_Snapshot"
    folder: Path

    @property
    def python_path(self) -> list[str]:
        """The folders to import from."""
        return [str(self.folder / each) for each in self.snapshot.python_path]

    def assign(self, runs: list[Run]) -> None:
        snapshot, folder = self
        changes: dict[str, list[str]] = {}
        for run in runs:
            saved = max((each.step for each in run.checkpoints.all()), default=None)
            with run.editing() as record:
                if record.code and (old := os.path.normpath(run.path / record.code["path"])) not in changes:
                    changes[old] = snapshot.changes(record.code, Path(old))
                path = os.path.relpath(folder, run.path)
                code = {"path": path, "python_path": snapshot.python_path, "digests": snapshot.digests}
                record.code = {**code, "earlier": _earlier(record.code, path, saved)}
                record.warnings += [each for each in snapshot.warnings if each not in record.warnings]
        if changed := sorted({name for names in changes.values() for name in names}):
            log.info(
                f"The code has changed since the last launch ({abridge(changed, 4)}). Using the current code."
            )


def _earlier(code: dict[str, Any] | None, path: str, saved: int | None) -> list[dict[str, Any]]:
    """The copies that trained the checkpoints up to the step `saved`, as the copy at `path` takes over."""
    if code is None or saved is None:
        return []
    earlier = [{**each, "until": min(each["until"], saved)} for each in code.get("earlier", [])]
    if code["path"] != path and all(each["until"] < saved for each in earlier):
        earlier.append({"path": code["path"], "python_path": code["python_path"], "until": saved})
    return earlier


def copy(source: Path, home: Path, modules: list[str]) -> list[str]:
    """For a job that is no run. Returns the folders to import from."""
    return take(source, home, modules).python_path


class _Snapshot:
    """The content of one copy of the code, in memory until it is written."""

    def __init__(self, source: Path, modules: list[str], required: bool) -> None:
        self._source = source
        self._files: dict[str, bytes] = {}  # by place in the copy
        self._origins: dict[str, Path] = {}
        self._absent: dict[str, Path] = {}  # what is left out, by the place that it would have
        self._oversized: dict[str, Path] = {}  # packages of the project that are imported in place
        self.digests: dict[str, str] = {}  # of the code alone, for each root's place in the copy
        self.python_path = ["project"]
        self.left_out: list[Path] = []
        self.warnings: list[str] = []
        try:
            self._add(Selection(source).scan(), "project")
        except TooLargeError as limit:
            if required:
                raise InputError(
                    f"{source} is too large to freeze as code: it is over the limit of {limit}. "
                    "Launch from the project's own folder, or list what is not code in a .gitignore there."
                ) from None
            # It trains in place, so what it imports will do.
            self._absent = {f"project/{path.name}": path for path in source.glob("[!.]*")}
        for path in imported_from(source):
            self._read(path, f"project/{path.relative_to(source).as_posix()}")
        waiting = {"onward", "onward_launchers", *(module.partition(".")[0] for module in modules)}
        seen = set(sys.stdlib_module_names)
        read = set[str]()
        while waiting:
            for name in sorted(waiting):
                self._add_package(name)
            seen |= waiting
            waiting = {name for place in self._files.keys() - read for name in self._imports(place)} - seen
            read |= self._files.keys()

    def _imports(self, place: str) -> list[str]:
        text = b"\n" + self._files[place].removeprefix(BOM_UTF8)
        found = _IMPORT.findall(text) if place.endswith(".py") else []
        clauses = (
            clause.split() for one, several in found for clause in (one or several).decode().split(",")
        )
        return [words[0].partition(".")[0] for words in clauses if words]

    def _add_package(self, name: str) -> None:
        for location in editable_locations(name, self._source):
            inside = location.is_relative_to(self._source) and location.name.partition(".")[0] == name
            folder = (
                Path("project", location.parent.relative_to(self._source)) if inside else Path("packages")
            )
            place = (folder / (name if location.is_dir() else location.name)).as_posix()
            # A plain folder of the project may be one of data, which only has the name of a module.
            plain = (
                folder == Path("project") and location.is_dir() and not (location / "__init__.py").exists()
            )
            for only_code in (plain, True):
                with suppress(TooLargeError):
                    self._add(Selection(location, package=True, only_code=only_code).scan(), place)
                    break
            else:
                self.warnings.append(
                    f"{location} is too large to freeze, so it is imported in place, with any later edits."
                )
                if not inside:
                    continue
                self._oversized[place] = location
                self._files = {n: c for n, c in self._files.items() if not Path(n).is_relative_to(place)}
            if folder.as_posix() not in self.python_path:
                self.python_path.append(folder.as_posix())

    def _add(self, selection: Selection, place: str) -> None:
        root = selection.root
        self.left_out += [] if selection.only_code else selection.left_out
        for path in (*selection.left_out, *selection.ignored):
            for each in path.parent.glob(path.name) if path.name.startswith("*") else [path]:
                self._absent[(place / each.relative_to(root)).as_posix()] = each
        code = hashlib.sha256()
        for path in sorted(selection.files):
            name = (place / path.relative_to(root)).as_posix()
            if self._read(path, name) and is_code(name):
                code.update(os.fsencode(name) + hashlib.sha256(self._files[name]).digest())
        self.digests[place] = code.hexdigest()[:16]

    def _read(self, path: Path, place: str) -> bool:
        try:
            if place not in self._files:
                self._files[place] = path.read_bytes()
                self._origins[place] = path
        except (FileNotFoundError, PermissionError) as error:  # then no job could read it either
            log.info(f"The frozen code leaves out {path}: {error.strerror}.")
        return place in self._files

    def _links(self, copy: Path) -> dict[str, Path]:
        """What is left out, and yet may be reached by a path that the user's code builds from `__file__`."""
        if not any(
            _LOOKS_BESIDE_ITSELF.search(text)
            for place, text in self._files.items()
            if place.endswith(".py") and not place.startswith("packages/onward")
        ):
            return {}
        taken = {folder for place in self._files for folder in (Path(place), *Path(place).parents)}
        return {
            place: path
            for place, path in self._absent.items()
            if not is_code(place)
            and Path(place) not in taken
            and not any(map(Path(place).is_relative_to, self._oversized))
            and self._absent.keys().isdisjoint(str(each) for each in Path(place).parents if each not in taken)
            and not copy.resolve().is_relative_to(path.resolve())
        }

    def write(self, parent: Path) -> Path:
        links = {**self._links(parent), **self._oversized}
        digest = hashlib.sha256()
        for name, content in sorted(self._files.items()):
            digest.update(os.fsencode(name) + hashlib.sha256(content).digest())
        for name, path in sorted(links.items()):
            digest.update(os.fsencode(f"{name} {path}"))
        folder = parent / digest.hexdigest()[:12]
        if folder.is_dir():
            self._keep_private(folder)
            return folder
        parent.mkdir(parents=True, exist_ok=True)
        (parent / ".gitignore").write_text("*\n")  # for git, editors, and the next snapshot
        newest = max(parent.glob("[!.]*"), key=os.path.getmtime, default=None)

        def write(draft: Path) -> None:
            (draft / "project").mkdir(parents=True)
            usual = draft.stat().st_mode
            draft.chmod(0o700)  # until what is private has been closed
            for name in {**self._files, **links}:
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
            for name, content in self._files.items():
                mode = 0o600
                with suppress(FileNotFoundError):  # deleted since it was read
                    mode |= self._origins[name].stat().st_mode & 0o777
                if not (newest and _share(newest / name, draft / name, content, mode)):
                    (draft / name).write_bytes(content)
                    (draft / name).chmod(mode)
            for name, path in links.items():
                (draft / name).symlink_to(path)
            self._keep_private(draft)
            draft.chmod(usual)

        try:
            files.replace(folder, write, durable=False)
        except OSError:
            if not folder.is_dir():  # else another launch has just frozen the same code
                raise
        return folder

    def _keep_private(self, copy: Path) -> None:
        """A folder's copy guards what it holds, so a file that is open to all needs no look at its way.

        For Onward's own files that takes 0.01 s at each launch, where a look at every file's way takes 0.12 s.
        """
        origins: dict[str, Path] = {}
        for name in self._files:
            place = name
            origin = self._origins[name]
            while (place := os.path.dirname(place)) not in origins and place not in ("", "packages"):
                origin = origins[place] = origin.parent
            with suppress(FileNotFoundError):
                mode = self._origins[name].lstat().st_mode
                if stat.S_ISLNK(mode) or not mode & stat.S_IROTH or os.path.dirname(name) == "packages":
                    origins[name] = self._origins[name]
        for place, origin in origins.items():
            with suppress(FileNotFoundError):
                files.keep_private(origin, copy / place)

    def changes(self, code: dict[str, Any], copy: Path) -> list[str]:
        """What differs from an earlier snapshot: files if its copy is at hand, else whole roots."""
        roots = [root for root, digest in code["digests"].items() if self.digests.get(root, digest) != digest]
        if not roots or not copy.is_dir():
            return [root.removeprefix("project/").removeprefix("packages/") for root in roots]
        paths = [path for path in copy.rglob("*") if is_code(path.name) and path.is_file()]
        old = {path.relative_to(copy).as_posix(): path.read_bytes() for path in paths}
        new = {name: content for name, content in self._files.items() if is_code(name)}
        names = [name for name in {**old, **new} if old.get(name) != new.get(name)]
        return [name.partition("/")[2] for name in names if name.startswith(tuple(roots))]


def _share(earlier: Path, target: Path, content: bytes, mode: int) -> bool:
    """A file that is as in an earlier copy takes no room, so a resume fits on a disk that is nearly full."""
    with suppress(OSError):  # it is new, or the file system has no hard links
        if earlier.lstat().st_mode == stat.S_IFREG | mode and earlier.read_bytes() == content:
            os.link(earlier, target)
    return target.exists()
