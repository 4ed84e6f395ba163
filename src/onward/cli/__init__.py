"""The `onward` command. Arguments are read here; a command's module is imported only when it runs."""

import atexit
import sys
from argparse import Namespace
from collections.abc import Callable
from contextlib import nullcontext
from typing import NoReturn

from onward import signals, terminal
from onward.cli.arguments import complete, parse


def main(argv: list[str] | None = None, *, command: str | None = None) -> NoReturn:
    given = sys.argv[1:] if argv is None else argv
    arguments = parse([command, *given] if command else given)
    if arguments.command in ("train", "resume", "drill", "doctor"):
        signals.catch_until_exit()
    if arguments.command in ("train", "resume"):
        from onward.run import leftovers

        atexit.register(leftovers.end)  # now, to run last: libraries end their own processes in good order
    runs_users_code = arguments.command in ("train", "resume", "eval", "predict")
    with terminal.showing_user_logging() if runs_users_code else nullcontext():
        code = terminal.exit_code(lambda: _command(arguments.command)(arguments))
    sys.exit(code)


def _command(name: str) -> Callable[[Namespace], int]:
    if name == "status":
        from onward.cli import status

        return status.status
    if name in ("stop", "logs"):
        from onward.cli import jobs

        return {"stop": jobs.stop, "logs": jobs.logs}[name]
    if name in ("sync", "ui"):
        from onward.cli import tracking

        return {"sync": tracking.sync, "ui": tracking.ui}[name]
    if name in ("eval", "predict", "sample", "export"):
        from onward.cli import results

        return {
            "eval": results.evaluate,
            "predict": results.predict,
            "sample": results.sample,
            "export": results.export,
        }[name]
    if name == "complete":
        return complete
    from onward.cli import training

    return {
        "train": training.train,
        "resume": training.resume,
        "drill": training.drill,
        "doctor": training.doctor,
    }[name]
