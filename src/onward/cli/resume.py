"""`onward resume`."""

from argparse import Namespace

from onward.cli.status import show_sweep
from onward.errors import InputError
from onward.job import execution, resuming
from onward.runs.directory import Run


def run(arguments: Namespace) -> int:
    path = Run(arguments.path).path
    if arguments.fork is not None:
        source = Run.open(arguments.path)
        code = resuming.fork(source, arguments.checkpoint, Run(arguments.fork).path, arguments.overrides)
    elif arguments.checkpoint is not None:
        raise InputError(
            "Going back to a checkpoint would discard what follows it. Add --fork DIR to branch."
        )
    elif (path / "sweep.json").exists():
        code, runs = resuming.resume_sweep(path, arguments.overrides)
        show_sweep(runs)
    else:
        code = resuming.resume(Run.open(arguments.path), arguments.overrides)
    return execution.concluded(code)
