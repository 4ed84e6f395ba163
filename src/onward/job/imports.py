"""Imports a run's own modules, beside those of another project that has modules of the same names."""

import filecmp
import os
import pkgutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import invalidate_caches
from pathlib import Path
from typing import Any

from onward.runs.directory import Run
from onward_launchers.environment import frozen_path

OURS = {"onward", "onward_launchers", "hydra_plugins", "__main__"}  # the running ones are never replaced


def code_of(run: Run) -> list[str]:
    """Where the code is that trained the run: in its project, unless that has been edited or is gone."""
    home = run.launch_dir()
    frozen = [folder for folder in frozen_path(run) if os.path.isdir(folder)]
    if not frozen or frozen[0] == str(home):
        return [str(home)]
    sources = [str(path.relative_to(frozen[0])) for path in Path(frozen[0]).rglob("*.py")]
    _, edited, gone = filecmp.cmpfiles(frozen[0], home, sources, shallow=False)
    return frozen if edited or gone else [str(home), *frozen[1:]]


@contextmanager
def importing_from(folders: list[str]) -> Iterator[None]:
    """Inside, these folders' modules win. Afterwards `import` gives what it would have, or else one of these."""
    path = list(sys.path)
    added = [each for each in folders if each not in map(os.path.abspath, path)]
    others = _take_out({name for name in _shadowed(folders) if not _comes_from(name, folders)})
    known = set(sys.modules)
    writes_no_bytecode = sys.dont_write_bytecode
    sys.dont_write_bytecode = True  # the folder may be part of a run
    sys.path[:0] = folders
    invalidate_caches()
    try:
        yield
    finally:
        copies = {name for name in sys.modules.keys() - known if _comes_from(name, added)}
        _take_out(copies | {name for name in others if "." not in name})
        sys.modules.update(others)
        sys.dont_write_bytecode = writes_no_bytecode
        sys.path[:] = [*path, *added]  # for an import inside `forward`


def _shadowed(folders: list[str]) -> set[str]:
    """The imported modules whose names these folders have too. A plain folder only competes with another."""
    names = {each.name for each in pkgutil.iter_modules(folders)}
    plain = {each.name for folder in folders for each in os.scandir(folder) if each.is_dir()}
    names |= {name for name in plain if getattr(sys.modules.get(name), "__file__", "") is None}
    return (names & sys.modules.keys()) - OURS - sys.stdlib_module_names


def _comes_from(name: str, folders: list[str]) -> bool:
    """Of a top-level module."""
    about = vars(sys.modules[name]) if "." not in name and name not in OURS else {}
    places = list(about.get("__path__") or filter(None, [about.get("__file__")]))
    return bool(places) and os.path.realpath(os.path.dirname(places[0])) in map(os.path.realpath, folders)


def _take_out(names: set[str]) -> dict[str, Any]:
    """These modules and their submodules, from `sys.modules`."""
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in names}
