"""From a command line to checked configs, and from a run directory to a trained model."""

import sys
from typing import NoReturn

from onward import signals, terminal


def main() -> NoReturn:
    """One rank of the run whose directory is the only argument."""
    signals.catch_until_exit()
    from onward.job import execution
    from onward.runs.directory import Run

    sys.exit(execution.concluded(terminal.exit_code(lambda: execution.execute(Run.open(sys.argv[1])))))
