"""Finds the user's source files: the code and small files of a folder, but no data, runs, tools or installs.

The walk is ours so that it can turn back at a folder of data. Beside 100,000 images it takes 0.01 s. `git ls-files`
takes 0.11 s and pathspec's walk 0.25 s, and both list every image, whose sizes then take 0.6 s more.
"""

import logging
import os
import re
import site
import sys
import sysconfig
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any

from pathspec import GitIgnoreSpec

from onward.run import disk

log = logging.getLogger(__name__)

MAX_FILES = 10_000
MAX_BYTES = 100 << 20
# What is not code counts as data past these sizes: a file, and a folder with no code in it.
DATA_FILE_BYTES = 1 << 20
DATA_FOLDER_BYTES = 10 << 20
DATA_FOLDER_ENTRIES = 500
_MAX_ENTRIES = 100_000

_IMPORTABLE = (".py", ".so", ".pyd", ".dylib")
_CODE = (*_IMPORTABLE, ".pyx", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp")
_TOOLS = {"__pycache__", "node_modules", "site-packages", "mlruns", "mlartifacts"}
_STORES = (".db", ".db-wal", ".db-shm", ".db-journal", ".db.lock", ".sqlite", ".sqlite3")
# Each marks the folder that holds it as a run, a sweep or an environment.
_MARKERS = (".record.lock", "pyvenv.cfg", "conda-meta")

_Rules = list[tuple[str, GitIgnoreSpec]]


class TooLargeError(Exception):
    """Says which limit was passed."""


def is_code(name: str) -> bool:
    return name.endswith(_CODE)


def _is_apart(folder: str | Path) -> bool:
    return any(os.path.lexists(os.path.join(folder, marker)) for marker in _MARKERS)


@cache
def _installed_in(folder: str) -> frozenset[str]:
    """What an installer has put at the top of a folder on PYTHONPATH, from where jobs import it too."""
    listed = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    if os.path.realpath(folder) not in map(os.path.realpath, listed):
        return frozenset()
    records = (path.read_text("utf-8", "replace") for path in Path(folder).glob("*.dist-info/RECORD"))
    return frozenset(name for text in records for name in re.findall(r"(?m)^(?:\.\./)*([^/,\n]+)", text))


@dataclass
class Selection:
    """The files below `root`. A `package` keeps ignored files that Python imports: a build made them."""

    root: Path
    package: bool = False
    only_code: bool = False
    files: dict[Path, int] = field(default_factory=dict)  # each with its size
    left_out: list[Path] = field(default_factory=list)  # as data
    ignored: list[Path] = field(default_factory=list)
    _bytes: int = 0
    _entries: int = 0

    def scan(self) -> "Selection":
        if self.root.is_file():
            self._take(self.root, self.root.stat().st_size)
        else:
            self._walk(str(self.root), _inherited_rules(self.root), ())
        return self

    def _walk(self, folder: str, rules: _Rules, above: tuple[str, ...]) -> None:
        if (real := os.path.realpath(folder)) in above:  # a link that leads back up
            return
        found, folders, rules = self._list(folder, rules, _MAX_ENTRIES)
        most = -1 if self.only_code else DATA_FILE_BYTES
        small = {path: size for path, size in found.items() if not is_code(path) and size <= most}
        # Many small files beside the code, such as a folder of images, are data too.
        data_suffixes = _data_suffixes(small)
        for path, size in sorted(found.items()):
            if is_code(path) or (path in small and os.path.splitext(path)[1] not in data_suffixes):
                self._take(Path(path), size)
            elif path not in small:
                self.left_out.append(Path(path))
        self.left_out += [Path(folder, f"*{suffix}") for suffix in data_suffixes]
        for subfolder in sorted(folders):
            if self._is_data(subfolder, rules):
                self.left_out.append(Path(subfolder))
            else:
                self._walk(subfolder, rules, (*above, real))

    def _is_data(self, folder: str, rules: _Rules) -> bool:
        """Whether the folder is large and shows no code near its top. Quick, however large it is."""
        if os.path.exists(os.path.join(folder, "__init__.py")):
            return False
        waiting = deque([(folder, rules)])
        entries = 0
        size = 0
        while waiting and entries <= DATA_FOLDER_ENTRIES:
            found, folders, inner = self._list(*waiting.popleft(), DATA_FOLDER_ENTRIES * 4)
            if any(map(is_code, found)):
                return False
            entries += len(found) + len(folders)
            size += sum(each for each in found.values() if each <= DATA_FILE_BYTES)
            waiting.extend((subfolder, inner) for subfolder in sorted(folders))
        return entries > DATA_FOLDER_ENTRIES or size > DATA_FOLDER_BYTES

    def _list(self, folder: str, rules: _Rules, most: int) -> tuple[dict[str, int], list[str], _Rules]:
        """The folder's files with their sizes, its subfolders, and the ignore rules that hold in them."""
        found: dict[str, int] = {}
        folders: list[str] = []
        if _is_apart(folder):
            return found, folders, rules
        entries = []
        with _unless_unreadable(), os.scandir(folder) as listing:
            entries = list(islice(listing, most))
        self._entries += len(entries)
        if self._entries >= _MAX_ENTRIES:
            raise TooLargeError(f"{_MAX_ENTRIES:,} entries to look through")
        rules = rules + _read_rules(folder, ".gitignore")
        has_installs = any(entry.name.endswith(".dist-info") for entry in entries)
        installed = _installed_in(folder) if has_installs else frozenset()
        for entry in entries:
            if entry.name.startswith(".") or entry.name in _TOOLS or entry.name.endswith(_STORES):
                continue
            if entry.name in installed:
                continue
            with _unless_unreadable():
                is_folder = entry.is_dir()
                if _is_ignored(entry.path + "/" * is_folder, rules) and not (
                    self.package and _imports(entry)
                ):
                    self.ignored.append(Path(entry.path))
                elif is_folder:
                    folders.append(entry.path)
                elif entry.is_file():
                    found[entry.path] = entry.stat().st_size
        return found, folders, rules

    def _take(self, path: Path, size: int) -> None:
        self.files[path] = size
        self._bytes += size
        if len(self.files) > MAX_FILES:
            raise TooLargeError(f"{MAX_FILES:,} files")
        if self._bytes > MAX_BYTES:
            raise TooLargeError(f"{MAX_BYTES >> 20} MB")


@contextmanager
def _unless_unreadable() -> Iterator[None]:
    """No job could import from a broken link or a closed folder either. A disk that falters is another matter."""
    try:
        yield
    except OSError as error:
        if error.errno in disk.PASSING:
            raise
        log.debug(error)


def _imports(entry: os.DirEntry[str]) -> bool:
    """Whether Python could import it."""
    if not entry.is_dir():
        return entry.name.endswith(_IMPORTABLE)
    with os.scandir(entry) as listing:
        return any(each.name.endswith(".py") for each in islice(listing, DATA_FOLDER_ENTRIES))


def _data_suffixes(sizes: dict[str, int]) -> list[str]:
    """The suffixes of which one folder has too many files, or too many bytes, for anything but data."""
    by_suffix: dict[str, list[int]] = {}
    for path, size in sizes.items():
        by_suffix.setdefault(os.path.splitext(path)[1], []).append(size)
    return sorted(
        s for s, each in by_suffix.items() if len(each) > DATA_FOLDER_ENTRIES or sum(each) > DATA_FOLDER_BYTES
    )


def _read_rules(folder: str | Path, name: str) -> _Rules:
    try:
        lines = Path(folder, name).read_text("utf-8-sig", "replace").splitlines()
    except OSError:
        return []
    patterns: list[Any] = []
    for line in lines:
        with suppress(ValueError):  # git passes over a pattern that it cannot read, too
            patterns += GitIgnoreSpec.from_lines([line]).patterns
    return [(os.path.join(folder, ""), GitIgnoreSpec(patterns))]


def _inherited_rules(root: Path) -> _Rules:
    """The rules from the top of the repository down to `root`, unless they ignore `root` itself."""
    top = next((folder for folder in (root, *root.parents) if (folder / ".git").exists()), None)
    if top is None:
        return []
    rules = _read_rules(top, ".git/info/exclude")
    for folder in reversed(root.parents):
        if folder.is_relative_to(top):
            rules += _read_rules(folder, ".gitignore")
    return [] if root != top and _is_ignored(f"{root}/", rules) else rules


def _is_ignored(path: str, rules: _Rules) -> bool:
    for folder, spec in reversed(rules):
        if (verdict := spec.check_file(path[len(folder) :]).include) is not None:
            return verdict
    return False


def imported_from(launch_dir: Path) -> list[Path]:
    """The files there that this process has imported, by whatever means, and whatever .gitignore says."""
    places = (
        str(vars(each).get("__file__")) for each in list(sys.modules.values()) if type(each) is type(sys)
    )
    paths = [Path(place) for place in places if place.startswith(f"{launch_dir}{os.sep}")]
    own = [path for path in paths if ".." not in path.parts and not _is_installed(path) and path.is_file()]
    return [path for path in own if not any(map(_is_apart, path.parents[: -len(launch_dir.parts)]))]


def _is_installed(path: Path) -> bool:
    """For good, as opposed to being the user's code."""
    if {"site-packages", "dist-packages"} & set(path.parts):
        return True
    homes = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
    return any(path.is_relative_to(os.path.realpath(folder)) for folder in homes) or any(
        each.name in _installed_in(str(each.parent)) for each in (path, *path.parents)
    )


def editable_locations(name: str, launch_dir: Path) -> list[Path]:
    """Where a top-level module's source is, unless it is installed for good. Does not import it."""
    if not name.isidentifier():
        return []
    for path in (launch_dir / name / "__init__.py", launch_dir / f"{name}.py"):
        if path.is_file() and not _is_installed(path):
            return [path.parent if path.name == "__init__.py" else path]
    try:
        spec = find_spec(name)
    except (ImportError, ValueError):
        return []
    if spec is None:
        return []
    places = spec.submodule_search_locations or ([spec.origin] if spec.has_location and spec.origin else [])
    paths = [Path(place).parent.resolve() / Path(place).name for place in places]
    return [path for path in paths if path.exists() and not _is_installed(path)]
