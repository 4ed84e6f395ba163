"""Freezes the code of a launch, so that a job runs what was submitted however long it waits.

A copy is `code/<digest>/`: the launch directory as `project`, and editable installs from elsewhere in
`packages`. Its name is its content, so freezing again never touches a copy that a run is using.
"""

import hashlib
import logging
import os
import re
import site
import sys
import sysconfig
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from onward.errors import InputError, abridge
from onward.runs import disk
from onward.runs.directory import Run
from onward_launchers.sources import Selection, TooLargeError, is_code

log = logging.getLogger("onward.launchers")

_IMPORT = re.compile(rb"^[ \t]*(?:from[ \t]+(\w+)|import[ \t]+([\w., \t]+))", re.MULTILINE)


def freeze(runs: list[Run], home: Path, modules: list[str], *, required: bool = True) -> None:
    """Copy the code below `home`, and point each run at it. `modules` are those that the configs name."""
    if not runs:
        return
    source = runs[0].launch_dir().resolve()
    try:
        snapshot = _Snapshot(source, modules)
        folder = disk.writing(home, lambda: snapshot.write(home.absolute() / "code"))
    except (InputError, OSError) as error:
        cause = f"The code cannot be frozen: {str(error).rstrip('.')}."
        problem = str(error) if isinstance(error, InputError) else cause
        if required:
            raise InputError(problem) from None
        log.warning(f"{problem} This run goes on without a copy of its code.")
        return
    left_out = [path for path in dict.fromkeys(snapshot.left_out) if not folder.is_relative_to(path)]
    if required and left_out:
        names = abridge((os.path.relpath(path, source) for path in left_out), 4)
        log.info(f"The frozen code leaves out, as data: {names}. Jobs read those in place.")
    changes: dict[str, list[str]] = {}
    for run in runs:
        with run.editing() as record:
            if record.code and (old := os.path.normpath(run.path / record.code["path"])) not in changes:
                changes[old] = snapshot.changes(record.code, Path(old))
            path = os.path.relpath(folder, run.path)
            record.code = {"path": path, "python_path": snapshot.python_path, "digests": snapshot.digests}
    if changed := sorted({name for names in changes.values() for name in names}):
        log.info(
            f"The code has changed since the last launch ({abridge(changed, 4)}). Using the current code."
        )


def copy(source: Path, home: Path, modules: list[str]) -> list[str]:
    """For a job that is no run. Returns the folders to import from."""
    snapshot = _Snapshot(source.resolve(), modules)
    folder = disk.writing(home, lambda: snapshot.write(home / "code"))
    return [str(folder / each) for each in snapshot.python_path]


class _Snapshot:
    """The content of one copy of the code, in memory until it is written."""

    def __init__(self, source: Path, modules: list[str]) -> None:
        self._source = source
        self._files: dict[str, tuple[bytes, int]] = {}  # by place in the copy: content and mode
        self.digests: dict[str, str] = {}  # of the code alone, for each root's place in the copy
        self.python_path = ["project"]
        self.left_out: list[Path] = []
        self._add(source, "project", package=False)
        named = {"onward", "onward_launchers", *(module.partition(".")[0] for module in modules)}
        for name in sorted(named):
            self._add_package(name)
        seen = named | set(sys.stdlib_module_names)
        read = set[str]()
        while unread := self._files.keys() - read:
            read |= unread
            for name in sorted({name for place in unread for name in self._imports(place)} - seen):
                seen.add(name)
                try:
                    self._add_package(name, named=False)
                except InputError:
                    log.warning(
                        f"The editable install {name} is too large to freeze. Jobs import it in place."
                    )

    def _imports(self, place: str) -> list[str]:
        found = _IMPORT.findall(self._files[place][0]) if place.endswith(".py") else []
        clauses = (
            clause.split() for one, several in found for clause in (one or several).decode().split(",")
        )
        return [words[0].partition(".")[0] for words in clauses if words]

    def _add_package(self, name: str, *, named: bool = True) -> None:
        for location in _editable_locations(name, self._source):
            inside = location.is_relative_to(self._source) and location.name.partition(".")[0] == name
            if inside:
                folder = (Path("project") / location.parent.relative_to(self._source)).as_posix()
                # A plain folder of the project is covered already, and may be a folder of data.
                plain = location.is_dir() and not (location / "__init__.py").exists()
                if plain and folder == "project" and not named:
                    continue
            else:
                folder = "packages"
            self._add(location, f"{folder}/{name if location.is_dir() else location.name}", package=True)
            if folder not in self.python_path:
                self.python_path.append(folder)

    def _add(self, root: Path, place: str, *, package: bool) -> None:
        selection = Selection(root, package)
        try:
            selection.scan()
        except TooLargeError as limit:
            raise InputError(
                f"{root} is too large to freeze as code: it is over the limit of {limit}. "
                "Launch from the project's own folder, or list what is not code in a .gitignore there."
            ) from None
        self.left_out += selection.left_out
        code = hashlib.sha256()
        for path in sorted(selection.files):
            name = (place / path.relative_to(root)).as_posix()
            try:
                if name not in self._files:
                    self._files[name] = (path.read_bytes(), path.stat().st_mode)
            except (FileNotFoundError, PermissionError) as error:
                log.warning(f"The frozen code leaves out {path}: {error.strerror}.")
                continue
            if is_code(name):
                code.update(os.fsencode(name) + hashlib.sha256(self._files[name][0]).digest())
        self.digests[place] = code.hexdigest()[:16]

    def write(self, parent: Path) -> Path:
        digest = hashlib.sha256()
        for name, (content, _) in sorted(self._files.items()):
            digest.update(os.fsencode(name) + hashlib.sha256(content).digest())
        folder = parent / digest.hexdigest()[:12]
        if folder.is_dir():
            return folder
        parent.mkdir(parents=True, exist_ok=True)
        (parent / ".gitignore").write_text("*\n")  # for git, editors, and the next snapshot
        with tempfile.TemporaryDirectory(prefix=".", dir=parent) as scratch:
            draft = Path(scratch, "draft")
            (draft / "project").mkdir(parents=True)
            for name, (content, mode) in self._files.items():
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                (draft / name).write_bytes(content)
                (draft / name).chmod(mode & 0o777 | 0o600)
            try:
                draft.rename(folder)
            except OSError:
                if not folder.is_dir():  # else another launch has just frozen the same code
                    raise
        return folder

    def changes(self, code: dict[str, Any], copy: Path) -> list[str]:
        """What differs from an earlier snapshot: files if its copy is at hand, else whole roots."""
        roots = [root for root, digest in code["digests"].items() if self.digests.get(root, digest) != digest]
        if not roots or not copy.is_dir():
            return [root.removeprefix("project/").removeprefix("packages/") for root in roots]
        paths = [path for path in copy.rglob("*") if is_code(path.name) and path.is_file()]
        old = {path.relative_to(copy).as_posix(): path.read_bytes() for path in paths}
        new = {name: content for name, (content, _) in self._files.items() if is_code(name)}
        names = [name for name in {**old, **new} if old.get(name) != new.get(name)]
        return [name.partition("/")[2] for name in names if name.startswith(tuple(roots))]


def _editable_locations(name: str, launch_dir: Path) -> list[Path]:
    """Where a top-level module's source is, unless it is installed for good. Does not import it."""
    if not name.isidentifier():
        return []
    for path in (launch_dir / name / "__init__.py", launch_dir / f"{name}.py"):
        if path.is_file():
            return [path.parent if path.name == "__init__.py" else path]
    try:
        spec = find_spec(name)
    except (ImportError, ValueError):
        return []
    if spec is None:
        return []
    places = spec.submodule_search_locations or ([spec.origin] if spec.has_location and spec.origin else [])
    paths = [Path(place).parent.resolve() / Path(place).name for place in places]
    installed = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
    return [
        path
        for path in paths
        if path.exists()
        and not {"site-packages", "dist-packages"} & set(path.parts)
        and not any(path.is_relative_to(os.path.realpath(folder)) for folder in installed)
    ]
