"""The `onward` command. Arguments are read here; a command's module is imported only when it runs."""

import atexit
import sys
from argparse import Namespace
from contextlib import nullcontext
from importlib import import_module
from typing import NoReturn

from onward import signals, terminal
from onward.cli.arguments import parse

# Each command is the function of its name in one of these modules.
_MODULES = {
    "training": ("train", "resume", "drill", "doctor"),
    "pipeline": ("pipeline",),
    "results": ("eval", "predict", "sample", "export"),
    "jobs": ("stop", "logs"),
    "comparing": ("diff", "reproduce"),
    "cleaning": ("clean",),
    "tracking": ("sync", "ui"),
    "status": ("status",),
    "scores": ("table",),
    "replaying": ("replay",),
    "arguments": ("complete",),
}


def main(argv: list[str] | None = None, *, command: str | None = None) -> NoReturn:
    given = sys.argv[1:] if argv is None else argv
    arguments = parse([command, *given] if command else given)
    if arguments.command in (*_MODULES["training"], "pipeline"):
        signals.catch_until_exit()
    if arguments.command in ("train", "resume", "pipeline"):
        from onward.run import leftovers

        atexit.register(leftovers.end)  # now, to run last: libraries end their own processes in good order
    runs_users_code = arguments.command in ("train", "resume", "pipeline", "eval", "predict")
    with terminal.showing_user_logging() if runs_users_code else nullcontext():
        code = terminal.exit_code(lambda: _run(arguments))
    sys.exit(code)


def _run(arguments: Namespace) -> int:
    module = next(name for name, commands in _MODULES.items() if arguments.command in commands)
    function = "evaluate" if arguments.command == "eval" else arguments.command
    return int(getattr(import_module(f"onward.cli.{module}"), function)(arguments))
