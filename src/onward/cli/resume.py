"""`onward resume`."""

from argparse import Namespace

from onward.cli.status import show_sweep
from onward.errors import InputError
from onward.job import execution
from onward.launch import resuming, sweep_resuming
from onward.run.directory import Run
from onward.search.sweep import Sweep


def run(arguments: Namespace) -> int:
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
