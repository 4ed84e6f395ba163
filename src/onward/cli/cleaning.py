"""`onward clean`."""

import logging
import shlex
from argparse import Namespace
from contextlib import suppress

from rich.filesize import decimal

from onward.config.spans import parse_span
from onward.errors import InputError, RunError
from onward.results import cleaning
from onward.run import status
from onward.run.directory import Run, find_runs

log = logging.getLogger(__name__)


def clean(arguments: Namespace) -> int:
    age = 0 if arguments.older_than is None else _seconds(arguments.older_than)
    runs = find_runs(arguments.path, replaced=True) if arguments.path else []
    if not runs:
        raise InputError(f"There is no run at or below {arguments.path}. `onward status` lists the runs.")
    needs = cleaning.needs_around(Run(arguments.path).path, runs)
    queue = status.Queue()
    tally = cleaning.Tally()
    total = 0
    code = 0
    for run in runs:
        try:
            if reason := cleaning.reason_to_leave(run, needs, age, queue):
                log.info(f"{run} is left alone: {reason}.")
            else:
                total += _clean(run, cleaning.Tally() if arguments.yes else tally, arguments.yes)
        except (InputError, RunError, OSError) as error:  # the others may free the room that this one lacks
            log.error(f"{run} is not cleaned. {error}")
            code = 1
    if arguments.yes:
        log.info(f"Freed {decimal(total)}.")
    elif total:
        log.info(
            f"{decimal(total)} can be freed in {shlex.quote(arguments.path)}. Add --yes to delete it. "
            "Those runs keep their results, and can then be neither extended nor forked."
        )
    else:
        log.info("There is nothing to free.")
    return code


def _seconds(given: str) -> float:
    with suppress(InputError):  # its cure would offer updates and epochs
        if (span := parse_span(given, "--older-than")).unit == "seconds":
            return span.amount
    raise InputError(f"--older-than {given} is no time. Write one such as 30d or 12h.")


def _clean(run: Run, tally: cleaning.Tally, delete: bool) -> int:
    """Returns the bytes."""
    found = cleaning.Cleaning(run)
    sizes = {name: max(0, tally.freed(paths) - new) for name, paths, new in found.items()}
    if sizes:
        log.info(f"{run} keeps its result, step {found.result.step}. Besides that it holds:")
    for name, size in sizes.items():
        log.info(f"  {decimal(size):>9}  {name}")
    if sizes and delete:
        found.apply()
    return sum(sizes.values())
