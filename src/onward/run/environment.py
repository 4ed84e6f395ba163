"""`environment.json`: the versions and the hardware that each attempt trained with."""

import json
import logging
import os
import platform
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from onward.config import trees
from onward.run import disk, files
from onward.run.directory import Run
from onward.run.record import DAMAGE

log = logging.getLogger(__name__)

# `python`, `packages` and `hardware`, and the indices of the `attempts` in a row that had them.
Environment = dict[str, Any]

_NAME = "environment.json"
_INSTALLED = re.compile(r"(.+?)-(\d[^-]*)(-.+)?\.(dist|egg)-info")


def packages() -> dict[str, str]:
    """By their folders' names, which takes a listing where `importlib.metadata` reads a file for each."""
    found: dict[str, str] = {}
    for folder in sys.path:
        if folder.endswith("_vendor"):  # it is on the path only once something has imported setuptools
            continue
        with suppress(OSError):  # Python passes over such an entry too
            for match in filter(None, map(_INSTALLED.fullmatch, sorted(os.listdir(folder or ".")))):
                found.setdefault(re.sub(r"[_.]+", "-", match[1].lower()), match[2])
    return dict(sorted(found.items()))


def machine() -> dict[str, str]:
    found = {"cpu": platform.machine()}
    with suppress(OSError), open("/proc/cpuinfo") as lines:
        names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
        found["cpu"] = next(names, found["cpu"])
    with suppress(OSError):
        found["driver"] = Path("/sys/module/nvidia/version").read_text().strip()
    return found


def read(run: Run) -> list[Environment]:
    """Oldest first. There are none before the first attempt, nor in a run of an earlier release."""
    try:
        return [
            {**each, "attempts": [*each["attempts"]]}
            for each in json.loads(disk.read_bytes(run.path / _NAME))
        ]
    except FileNotFoundError:
        return []
    except DAMAGE:
        log.warning(f"{run.path / _NAME} is damaged, so the earlier attempts' environments are not known.")
        return []


def add(run: Run, attempt: int, hardware: Mapping[str, Any], loaded: Mapping[str, str]) -> list[str]:
    """Record this process's, and return what has changed. `loaded` are the versions that modules themselves give."""
    known = read(run)
    now = {"python": platform.python_version(), "hardware": hardware, "packages": {**packages(), **loaded}}
    changes = differences(known[-1], now) if known else []
    if changes or not known:
        known.append({"attempts": [], **now})
    known[-1]["attempts"].append(attempt)
    files.write_atomically(run.path / _NAME, files.to_json(known), durable=False)
    return changes


def differences(old: Environment, new: Environment) -> list[str]:
    """A line for each, as in `packages.torch: 2.8.0 -> 2.9.0`."""
    changes = trees.diff({**old, "attempts": None}, {**new, "attempts": None})
    return [f"{key}: {before} -> {after}" for key, (before, after) in changes.items()]
