"""The `onward` command. Arguments are read here; each command's module is imported only when it runs."""

import atexit
import os
import sys
from contextlib import nullcontext
from importlib import import_module
from typing import NoReturn

from onward import signals, terminal
from onward.cli.arguments import parse


def main(argv: list[str] | None = None, *, command: str | None = None) -> NoReturn:
    if argv is None:
        _leave_ascii()
    words = sys.argv[1:] if argv is None else argv
    arguments = parse([command, *words] if command else words)
    if arguments.command in ("train", "resume", "drill", "doctor"):
        signals.catch_until_exit()
    if arguments.command in ("train", "resume"):
        from onward.run import leftovers

        atexit.register(leftovers.end)  # now, to run last: libraries end their own processes in good order
    runs_users_code = arguments.command in ("train", "resume", "eval", "predict")
    with terminal.showing_user_logging() if runs_users_code else nullcontext():
        code = terminal.exit_code(lambda: import_module(f"onward.cli.{arguments.command}").run(arguments))
    sys.exit(code)


def _leave_ascii() -> None:
    """Start again in Python's UTF-8 mode, if the locale could not even name a file with an accent.

    The variable passes the mode on to every process that this one starts.
    """
    if sys.getfilesystemencoding() == "ascii" and os.environ.get("PYTHONUTF8") != "1" and sys.argv[0] != "-":
        os.execve(
            sys.executable,
            [sys.executable, "-X", "utf8", *sys.orig_argv[1:]],
            {**os.environ, "PYTHONUTF8": "1"},
        )
