"""`onward train`."""

import logging
import os
from argparse import Namespace

from onward.cli.hydra_flags import answer_flags, read_flags
from onward.cli.status import show_sweep
from onward.errors import InputError
from onward.job import execution
from onward.launch import launching, sweeping

log = logging.getLogger(__name__)

_UNUSED = ("hydra.run.", "hydra.sweep.", "hydra.job.chdir", "hydra.job.env_copy", "hydra.output_subdir")
_SEARCHING = ("search.trials", "search.rungs")


def run(arguments: Namespace) -> int:
    flags, composer = read_flags(arguments.words)
    if answer_flags(flags, composer):
        return 0
    given = composer.parse(flags.overrides, sweeping=True)
    for key in (each.key_or_group for each in given if each.key_or_group.startswith(_UNUSED)):
        log.warning(
            f"{key} has no effect: Onward makes the directories and the jobs. See run.dir and run.root."
        )
    if flags.config_name is None and os.path.exists("conf/config.yaml"):
        log.info(
            "conf/config.yaml is not read. Presets go in conf/experiment/, and are chosen with experiment=NAME."
        )
    fixed = [each for each in given if not each.is_sweep_override()]
    hydra = composer.base(fixed)[0].hydra
    if hydra.job.env_set:
        raise InputError(
            f"hydra.job.env_set is not applied, so the job would run without {', '.join(hydra.job.env_set)}. "
            "Export the variable in your shell, or on SLURM in launcher.setup."
        )
    if flags.multirun or str(hydra.mode).endswith("MULTIRUN"):
        code, runs = sweeping.sweep(composer, flags.overrides)
        show_sweep(runs)
    else:
        if typed := [each.input_line for each in fixed if each.key_or_group in _SEARCHING and each.value()]:
            raise InputError(f"{typed[0]} compares the runs of a sweep. Add -m, or leave it out.")
        code = launching.train(composer.compose(composer.parse(flags.overrides)))
    return execution.finish_process(code)
