"""The process of one rank, as the launchers start it."""

import sys
from typing import NoReturn

from onward import signals, terminal


def main() -> NoReturn:
    """Train the run whose directory is the only argument."""
    signals.catch_until_exit()  # before the imports, which take long enough for a signal to arrive
    from onward.job import execution
    from onward.run.directory import Run

    code = terminal.exit_code(lambda: execution.execute(Run.open(sys.argv[1])))
    sys.exit(execution.finish_process(code))


if __name__ == "__main__":
    main()
