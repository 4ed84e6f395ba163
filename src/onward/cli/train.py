"""`onward train`."""

import logging
import os
from argparse import Namespace

from onward.cli import hydra_flags, launching
from onward.job import execution
from onward.job.composing import Composed
from onward.runs import creation
from onward.runs.directory import Run

log = logging.getLogger(__name__)

_UNUSED = ("hydra.run.", "hydra.sweep.", "hydra.job.chdir", "hydra.job.env_", "hydra.output_subdir")


def run(arguments: Namespace) -> int:
    execution.make_importable()
    flags, composer = hydra_flags.read(arguments.words)
    if hydra_flags.answer(flags, composer):
        return 0
    given = [composer.reader.parse(word, True) for word in flags.overrides]
    for key in (each.key_or_group for each in given if each.key_or_group.startswith(_UNUSED)):
        log.warning(
            f"{key} has no effect: Onward makes the directories and the jobs. See run.dir and run.root."
        )
    if flags.config_name is None and os.path.exists("conf/config.yaml"):
        log.info(
            "conf/config.yaml is not read. Presets go in conf/experiment/, and are chosen with experiment=NAME."
        )
    fixed = [each for each in given if not each.is_sweep_override()]
    if flags.multirun or str(composer.base(fixed)[0].hydra.mode).endswith("MULTIRUN"):
        from onward.cli import sweeping

        return execution.concluded(sweeping.sweep(composer, flags.overrides))
    return execution.concluded(
        train(composer.compose([composer.reader.parse(word) for word in flags.overrides]))
    )


def train(composed: Composed) -> int:
    (job,) = launching.check([composed], [None], sweep=False)
    if launching.print_scripts([job]):
        return 0
    claims = launching.Claims()

    def claim() -> Run | None:
        return job.run if claims.open(job, creation.claim(job.settings.run)) else None

    def work() -> int:
        job.run = launching.on_first_rank(claim)
        return launching.start([job], job.run.path, sweep=False) if job.run else 0

    return launching.or_undo(claims, work)
