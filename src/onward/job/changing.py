"""Overrides for runs that exist."""

import os
from pathlib import Path
from typing import Any

from onward.job import execution
from onward.job.composing import Composed, Composer
from onward.runs.directory import Run
from onward.settings import fields, trees
from onward.settings.schema import Settings


class Changer:
    """Owns the typed overrides for stored configs. Making one enters the folder that the run was launched from."""

    def __init__(self, first: Run, words: list[str]) -> None:
        execution.require_buildable(first)
        typed_in = Path.cwd()
        execution.enter(first)
        self._composer = Composer() if words else None
        self._words = [_rebased(word, typed_in) for word in words]

    def __call__(self, run: Run, config: dict[str, Any] | None = None) -> Composed:
        stored = Composed(
            trees.merge(fields.defaults(Settings), config or run.config()), run.read().references
        )
        if self._composer is None:
            return stored
        return self._composer.change(stored, self._composer.parse(self._words))


def _rebased(word: str, typed_in: Path) -> str:
    """A relative path means what it meant where it was typed."""
    key, _, value = word.partition("=")
    is_path = "." in key and value and typed_in != Path.cwd() and os.path.exists(typed_in / value)
    if is_path and (key.endswith("path") or not os.path.exists(value)):
        return f"{key}={typed_in / value}"
    return word
