"""Imports a run's own modules, beside those of other runs that have modules of the same names."""

import builtins
import filecmp
import os
import pkgutil
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import invalidate_caches
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

OURS = {"onward", "onward_launchers", "hydra_plugins", "__main__"}  # the running ones are never replaced

_swapping = threading.RLock()


def is_library(module: str) -> bool:
    """Whether a top-level module is found without any project: in Python, in Onward or among the installed packages."""
    installed = [each for each in sys.path if os.path.basename(each) in ("site-packages", "dist-packages")]
    return module in OURS | sys.stdlib_module_names or PathFinder.find_spec(module, installed) is not None


def in_place_if_unedited(frozen: list[str], home: Path) -> list[str]:
    """The project stands in for its frozen copy while they are alike, so that a notebook's classes are the same."""
    files = (Path(folder, name) for folder, _, names in os.walk(frozen[0]) for name in names)
    copies = [path for path in files if path.suffix != ".pyc" and not path.is_symlink()]
    names = [path.relative_to(frozen[0]) for path in copies]
    _, edited, gone = filecmp.cmpfiles(frozen[0], home, names, shallow=False)
    return frozen if edited or gone else [str(home), *frozen[1:]]


class Code:
    """Owns the modules of some folders. They are in `sys.modules` only while it is active.

    An `import` statement in one of them makes it active again, so a `forward` finds its own helpers at any time.
    """

    def __init__(self, folders: list[str]) -> None:
        self.folders = folders
        self._added = [each for each in folders if each not in map(os.path.abspath, sys.path)]
        self._regular = {each.name for each in pkgutil.iter_modules(folders)}
        plain = {each.name for folder in folders for each in os.scandir(folder) if each.is_dir()}
        self._names = (self._regular | plain) - OURS - sys.stdlib_module_names
        self._modules: dict[str, ModuleType] = {}
        self._builtins = {**vars(builtins), "__import__": self._import}
        invalidate_caches()

    @contextmanager
    def active(self) -> Iterator[None]:
        """Inside, these folders' modules win. Afterwards `import` gives what it would have."""
        with _swapping:
            path = list(sys.path)
            shadowed = set(filter(self._shadows, self._names))
            others = _take_out(shadowed)
            known = self._names & sys.modules.keys()
            sys.modules.update(self._modules)
            writes_no_bytecode = sys.dont_write_bytecode
            sys.dont_write_bytecode = True  # the folder may be part of a run
            sys.path[:0] = self.folders
            sys.meta_path.insert(0, self)
            try:
                yield
            finally:
                own = {name for name in self._names - known if _comes_from(name, self._added)}
                self._modules = _take_out(own | shadowed)
                sys.modules.update(others)
                sys.meta_path.remove(self)
                sys.dont_write_bytecode = writes_no_bytecode
                sys.path[:] = path

    def _shadows(self, name: str) -> bool:
        """Whether another module of this name is imported. A plain folder only competes with another."""
        if name not in sys.modules or _comes_from(name, self.folders):
            return False
        return name in self._regular or getattr(sys.modules[name], "__file__", "") is None

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        """As a finder in `sys.meta_path`."""
        spec = PathFinder.find_spec(name, path) if name.partition(".")[0] in self._names else None
        if spec is None or not isinstance(spec.loader, SourceFileLoader):
            return None
        if not any(Path(spec.loader.path).is_relative_to(folder) for folder in self._added):
            return None
        spec.loader = _Loader(name, spec.loader.path, self._builtins)
        return spec

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        is_own = level or name.partition(".")[0] in self._names
        if not is_own or self in sys.meta_path:
            return builtins.__import__(name, globals, locals, fromlist, level)
        with self.active():
            return builtins.__import__(name, globals, locals, fromlist, level)


class _Loader(SourceFileLoader):
    """Gives a module built-ins of its own."""

    def __init__(self, name: str, path: str, own: dict[str, Any]) -> None:
        super().__init__(name, path)
        self._builtins = own

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = self._builtins
        super().exec_module(module)


def _comes_from(name: str, folders: list[str]) -> bool:
    """Of a top-level module."""
    about = vars(sys.modules[name]) if name in sys.modules else {}
    places = list(about.get("__path__") or filter(None, [about.get("__file__")]))
    return bool(places) and os.path.realpath(os.path.dirname(places[0])) in map(os.path.realpath, folders)


def _take_out(names: set[str]) -> dict[str, ModuleType]:
    """These modules and their submodules, from `sys.modules`."""
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in names}
