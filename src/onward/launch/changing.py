"""Overrides for runs that exist."""

import logging
from pathlib import Path
from typing import Any

from onward.config import trees
from onward.config.composing import Composed, Composer
from onward.config.overrides import rebased
from onward.config.schema import Settings
from onward.job import execution
from onward.run import disk, upgrade
from onward.run.checkpoints import Checkpoint
from onward.run.directory import Run

log = logging.getLogger(__name__)


class Changer:
    """Owns the typed overrides for stored configs. Making one enters the folder that the run was launched from."""

    def __init__(self, first: Run, words: list[str], *, sweeping: bool = False) -> None:
        """With `sweeping`, a word may have several values. Such a word changes no run."""
        execution.require_buildable(first)
        typed_in = Path.cwd()
        execution.enter(first)
        self._composer = Composer() if words else None
        self.words = [rebased(word, typed_in, first.config()) for word in words]
        given = self._composer.parse(self.words, sweeping=sweeping) if self._composer else []
        self._overrides = [each for each in given if not each.is_sweep_override()]
        self.is_sweeping = len(self._overrides) < len(given)

    def words_keeping_axes(self, swept: list[str]) -> list[str]:
        """The typed words, less those for a key to which the words in `swept` give several values."""
        if self._composer is None:
            return []
        parser = self._composer.reader
        keys = {axis.key_or_group for axis in parser.axes(swept) if axis.is_sweep_override()}
        return [word for word in self.words if parser.parse(word, True).key_or_group not in keys]

    def __call__(self, run: Run, config: dict[str, Any] | None = None) -> Composed:
        stored = Composed(trees.with_defaults(config or run.config()), run.read().references)
        if self._composer is None:
            return stored
        dated = Composed(upgrade.with_launch_date(stored.config, run), stored.references)
        return self._composer.change(dated, self._overrides)


def show_rates(checkpoint: Checkpoint, composed: Composed, settings: Settings) -> None:
    """What the job will say of its rates as it starts, for one that starts elsewhere or not at all."""
    from onward.launch import preview
    from onward.train import summary

    earlier = trees.with_defaults(disk.read_yaml(checkpoint.path / "config.yaml"))
    changed = trees.diff(earlier, composed.config)
    if not summary.may_move_rates(changed):
        return
    sections = set(map(trees.section, changed))
    other_epochs = sections & {"data", "drop_last"} or (settings.drop_last and "batch_size" in sections)
    components = None if other_epochs else preview.stand_ins(checkpoint, settings)
    if components is None:
        log.info("The rate may jump. That depends on the model or the data, so the job's log will show it.")
    else:
        summary.describe_rates(components, changed, checkpoint.step)
