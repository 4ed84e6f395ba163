"""Keeps what the compiler has built with the run, so that a restart on another node need not build it again.

The compiler goes on working in the node's own cache, which other runs share and NFS never touches. torch's
`save_cache_artifacts` alone is not enough, since it leaves out what a C++ compiler has built. With it, a small model's
first update on an empty node took 30 s of CPU time, as with no cache. With this it took 4 s (torch 2.13, on a CPU).
"""

import hashlib
import json
import logging
import os
import platform
import sys
import zipfile
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import torch

from onward.backend import compat
from onward.parallel.ranks import Ranks
from onward.run import files

log = logging.getLogger(__name__)

_GRAPHS = "graphs"  # torch's own bundle
_KEYS = "keys.json"


class CompileCache:
    """Owns one archive in the run's folder. There is one for each kind of machine and each rank of a node."""

    def __init__(self, folder: Path, device_name: str, ranks: Ranks, cleanup: ExitStack) -> None:
        self._path = folder / f"{_machine(device_name)}_{ranks.local}.zip"
        self._writes = ranks.rank == ranks.local  # the first node's
        self._cleanup = cleanup
        self._kept: set[str] = set()
        self._compilations = compat.compilations()

    def restore(self) -> None:
        """Fill the node's cache. With no sound archive, the compiler builds what it needs."""
        if not os.path.exists(path := self._path):
            return
        try:
            with zipfile.ZipFile(path) as archive:
                members = {name: archive.read(name) for name in archive.namelist()}  # checks each one's CRC
            keys = set(json.loads(members.pop(_KEYS)))
            torch.compiler.load_cache_artifacts(members.pop(_GRAPHS))
            root = compat.compiler_cache()
            for name, content in members.items():
                target = (root / name).resolve()
                if target.is_relative_to(root) and not target.exists():
                    target.parent.mkdir(parents=True, exist_ok=True)
                    files.replace(target, lambda new: new.write_bytes(content), durable=False)  # noqa: B023
        except Exception as error:  # a damaged archive raises errors of many kinds
            log.warning(f"{path} cannot be used ({error}), so the model is compiled again.")
        else:
            self._kept = keys
            self._cleanup.enter_context(compat.headers_put_off())

    def keep(self) -> None:
        """Write the archive, if the compiler has used anything that it lacks."""
        if not self._writes or self._compilations == (now := compat.compilations()):
            return
        self._compilations = now
        try:
            self._write()
        except (OSError, psutil.Error) as error:
            self._writes = False
            log.warning(
                f"The compiled code could not be kept in {self._path.parent} ({error}). A restart may be slow."
            )

    def _write(self) -> None:
        if (saved := torch.compiler.save_cache_artifacts()) is None:
            return
        graphs, info = saved
        root = compat.compiler_cache()
        libraries = {str(path.relative_to(root)): path for path in _libraries(root)}
        keys = {*libraries, *(key for kind in info.artifacts.values() for key in kind)}
        if keys <= self._kept:
            return

        def write(path: Path) -> None:
            with zipfile.ZipFile(path, "w", strict_timestamps=False) as archive:
                archive.writestr(_KEYS, json.dumps(sorted(keys)))
                archive.writestr(_GRAPHS, graphs)
                for name, library in libraries.items():
                    archive.write(library, name)

        self._path.parent.mkdir(exist_ok=True)
        files.replace(self._path, write, durable=False)
        self._kept = keys


def _libraries(root: Path) -> list[Path]:
    """Those that this process has loaded from the cache, and those with which Inductor tries out the CPU."""
    maps = psutil.Process().memory_maps() if hasattr(psutil.Process, "memory_maps") else []
    loaded = [path for each in maps if (path := Path(each.path)).is_relative_to(root) and path.is_file()]
    on_cpu = any(path.name.endswith(".main.so") for path in loaded)
    return loaded + [path for path in (root.glob("??/*.so") if on_cpu else ()) if "." not in path.stem]


def _machine(device_name: str) -> str:
    """Code is built for one torch, one Python and the very instructions of one CPU."""
    facts = [device_name, torch.__version__, torch.version.git_version, sys.version, platform.machine()]
    facts += platform.libc_ver()
    with suppress(FileNotFoundError), open("/proc/cpuinfo") as lines:
        facts.append(next((line for line in lines if line.lower().startswith(("flags", "features"))), ""))
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
