"""Fits names and values to what MLflow accepts. What has to change gains a digest, so no two collide."""

import json
import re
from functools import lru_cache
from typing import Any

from onward.tracking.bookkeeping import digest

# Tags of a sweep's runs, by which the list of runs is sorted.
RANK = "onward.rank"
MEAN = "onward.mean"
# Those of a pipeline's current runs: its id, and the places of the stage and of the run in it.
PIPELINE = "onward.pipeline"
ORDER = "onward.order"

_LONGEST_KEY = 250
_LONGEST_VALUE = 5000


def hidden(name: str) -> str:
    """A tag of the mirror's own. The UI shows none that begins with `mlflow.`."""
    return f"mlflow.onward.{name}"


@lru_cache(maxsize=1 << 16)
def key(name: str, longest: int = _LONGEST_KEY) -> str:
    """The name of a metric, param or artifact."""
    parts = re.sub(r"[^\w/.\-: ]", "_", name).split("/")
    fitted = "/".join(re.sub(r"^\.(\.|$)", "_", part) for part in parts if part)[:longest]
    # A thousand names must fit in a request of 1 MB, where a letter beyond ASCII takes up to 12 bytes.
    while len(json.dumps(fitted)) > 700:
        fitted = fitted[:-1]
    return name if name and fitted == name else f"{fitted[: longest - 11]}-{digest(name)}"


def best_key(metric: str) -> str:
    return key(f"best/{metric}")


def value(content: Any, longest: int = _LONGEST_VALUE) -> str:
    """The value of a param or tag, or the name of a run or experiment."""
    text = str(content).encode(errors="backslashreplace").decode().replace("\0", "\\0")
    return text if len(text) <= longest else f"{text[: longest - 14]}... {digest(text)}"


def changed_params(wanted: dict[str, str], stored: dict[str, str]) -> dict[str, str]:
    """The params to add. One cannot change, so the later values of `lr` are `lr.v2`, `lr.v3` and so on."""
    additions = {}
    for name, content in wanted.items():
        slot = name
        newest = None
        version = 1
        while slot in stored or (version > 1 and slot in wanted):
            if version == 1 or slot not in wanted:
                newest = stored[slot]
            version += 1
            slot = key(f"{name}.v{version}")
        if newest != content:
            additions[slot] = content
    return additions


def as_text(content: Any) -> str:
    """For Markdown."""
    words = " ".join(str(content).split())
    return re.sub(r"[^\w ,./=:-]|_|(?<=:)/|(?<=www)\.", lambda match: f"&#{ord(match[0])};", words)
