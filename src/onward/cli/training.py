"""The commands that launch a job: `onward train`, `resume`, `drill` and `doctor`."""

import logging
import os
from argparse import Namespace

from onward.cli.hydra_flags import answer_flags, read_flags
from onward.cli.status import show_sweep
from onward.errors import InputError
from onward.job import execution
from onward.launch import launching, resuming, sweep_resuming, sweeping
from onward.run.directory import Run
from onward.search.sweep import Sweep

log = logging.getLogger(__name__)

_UNUSED = ("hydra.run.", "hydra.sweep.", "hydra.job.chdir", "hydra.job.env_copy", "hydra.output_subdir")
_SEARCHING = ("search.trials", "search.rungs")


def train(arguments: Namespace) -> int:
    flags, composer = read_flags(arguments.argv)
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


def resume(arguments: Namespace) -> int:
    path = Run(arguments.path).path
    if arguments.fork is not None:
        source = Run.open(arguments.path)
        code = resuming.fork(source, arguments.checkpoint, Run(arguments.fork).path, arguments.overrides)
    elif arguments.checkpoint is not None:
        raise InputError(
            "Going back to a checkpoint would discard what follows it. Add --fork DIR to branch."
        )
    elif Sweep(path).exists():
        code, runs = sweep_resuming.resume(Sweep(path), arguments.overrides)
        show_sweep(runs)
    elif resuming.is_in_a_search(trial := Run.open(arguments.path)):
        code, runs = sweep_resuming.resume(Sweep(path.parent), arguments.overrides, only=trial)
        show_sweep(runs)
    else:
        code = resuming.resume(trial, arguments.overrides)
    return execution.finish_process(code)


def drill(arguments: Namespace) -> int:
    from onward.diagnose.drill import runner

    flags, composer = read_flags(arguments.argv)
    if flags.multirun:
        raise InputError("A drill tries one job. Leave out -m, and give each key one value.")
    overrides = composer.parse(flags.overrides)
    typed_duration = any(each.key_or_group == "duration" for each in overrides)
    return runner.drill(composer.compose(overrides).config, typed_duration=typed_duration)


def doctor(arguments: Namespace) -> int:
    from onward.diagnose.doctor import runner

    flags, composer = read_flags(arguments.argv)
    if flags.multirun:
        raise InputError("The doctor checks one job's settings. Leave out -m, and give each key one value.")
    return runner.doctor(composer.compose(composer.parse(flags.overrides)).config)
