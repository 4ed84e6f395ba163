"""Overrides for runs that exist."""

from pathlib import Path
from typing import Any

from onward.job import execution
from onward.job.composing import Composed, Composer
from onward.job.rebasing import rebased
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
        self._words = [rebased(word, typed_in, first.config()) for word in words]

    def __call__(self, run: Run, config: dict[str, Any] | None = None) -> Composed:
        stored = Composed(
            trees.merge(fields.defaults(Settings), config or run.config()), run.read().references
        )
        if self._composer is None:
            return stored
        return self._composer.change(stored, self._composer.parse(self._words))
