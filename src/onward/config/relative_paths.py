"""Makes a relative path in an override mean what it meant in the folder where it was typed."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from onward.config import trees
from onward.config.overrides import quoted
from onward.config.schema import OBJECT_KEYS

_PATH_SETTINGS = ("init.path", "run.dir", "run.root")
_PATH_KEY = re.compile(r".*(paths?|[._](dir|directory|folder|root|file|filename)s?)")
_LIKE_A_PATH = re.compile(r".*(/.*|\.[A-Za-z]\w*)")


def rebased(word: str, typed_in: Path, config: Mapping[str, Any]) -> str:
    """`word` for a process in the run's launch directory. A name that merely matches a file stays a name."""
    head, _, value = word.partition("=")
    key = head.lstrip("+")
    of_an_object = "." in key and trees.section(key) in OBJECT_KEYS and not key.endswith("._target_")
    if typed_in == Path.cwd() or not (of_an_object or key in _PATH_SETTINGS):
        return word
    stored = trees.flatten(config).get(key)
    was_a_path = isinstance(stored, str) and os.path.exists(stored)

    def is_path(text: str) -> bool:
        if not text or not os.path.exists(typed_in / text):
            return False
        may_be = was_a_path or _LIKE_A_PATH.fullmatch(text)
        return bool(_PATH_KEY.fullmatch(key) or (may_be and not os.path.exists(text)))

    if is_path(value):
        return f"{head}={typed_in / value}"
    if "," in value and all(map(is_path, swept := value.split(","))):
        return f"{head}={','.join(quoted(str(typed_in / each)) for each in swept)}"
    items = [item.strip() for item in value[1:-1].split(",")] if value[:1] + value[-1:] == "[]" else []
    if any(map(is_path, items)):
        return (
            f"{head}=[{','.join(quoted(str(typed_in / each) if is_path(each) else each) for each in items)}]"
        )
    return word
