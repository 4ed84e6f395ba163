"""A config on its way into a run directory: how it differs from the stored one, and what may not enter."""

import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onward.config import secrets, trees, yaml_files
from onward.errors import InputError
from onward.run import disk, upgrade
from onward.run.directory import Run, find_runs

if TYPE_CHECKING:  # a script does without Hydra
    from onward.config.composing import Composed, Composer

log = logging.getLogger(__name__)

_RED = 31
_GREEN = 32


def apply_resume_overrides(
    run: Run,
    overrides: Sequence[str],
    config: dict[str, Any] | None = None,
    composer: "Composer | None" = None,
) -> "Composed":
    """The run's config, or a checkpoint's `config`, with what was typed. Enter its launch directory first."""
    from onward.config.composing import Composed, Composer
    from onward.config.overrides import rebased

    stored = config or run.config()
    references = run.read().references
    if not overrides:
        return Composed(stored, references)
    composer = composer or Composer()
    typed = composer.parse([rebased(each, Run.typed_in or Path.cwd(), stored) for each in overrides])
    changed = composer.change(Composed(stored, references), typed)
    return Composed(upgrade.retargeted(changed.config, stored), changed.references)


def show(differences: trees.Diff, heading: str = "The config differs from the run's:") -> None:
    if differences:
        log.info(heading)
    for key, (old, new) in differences.items():
        for sign, value, colour in (("-", old, _RED), ("+", new, _GREEN)):
            if value != trees.ABSENT:
                text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
                log.info(f"  {sign} {key}: {text}", extra={"colour": colour})


def check_secrets(config: Mapping[str, Any], folder: str | Path | None) -> None:
    """Refuse a secret that is written out, unless a run in `folder` has it already, and must be able to go on."""
    found = secrets.in_config(config)
    stored = [secrets.in_config(run.config()) for run in find_runs(folder)] if found and folder else []
    for key, values in found.items():
        if not any(each.get(key) == values for each in stored):
            cure = "write ${oc.env:NAME} in its place (in single quotes, in a shell)"
            if key.startswith("launcher.setup"):
                cure = "leave it out here: jobs inherit your environment, and ${oc.env:NAME} reads it"
            raise InputError(
                f"{key} holds a password or token, which would be stored with the run and its checkpoints. "
                f"Export it as a variable, and {cure}."
            )


def shareable(path: Path) -> bytes:
    """A config.yaml, or a checkpoint's tree of state, as it may leave the run.

    A stored run may have secrets in the first. The data, task or a hook may put one into the second.
    """
    if path.suffix == ".json":
        raw = disk.read_bytes(path)
        tree = json.loads(raw)
        clean = {
            key: secrets.blank_tree(part) if key in ("loop", "holders", "stream", "rewind") else part
            for key, part in tree.items()
        }
        return raw if clean == tree else json.dumps(clean).encode()
    config = disk.read_yaml(path)
    if secrets.in_config(config):
        return yaml_files.dump(secrets.blank_tree(config)).encode()
    return disk.read_bytes(path)
