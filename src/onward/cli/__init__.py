"""The `onward` command. Arguments are read here; each command's module is imported only when it runs."""

import sys
from importlib import import_module
from typing import NoReturn

from onward import signals, terminal
from onward.cli.arguments import parse


def main(argv: list[str] | None = None, *, command: str | None = None) -> NoReturn:
    words = sys.argv[1:] if argv is None else argv
    arguments = parse([command, *words] if command else words)
    if arguments.command in ("train", "resume", "drill"):
        signals.catch_until_exit()
    sys.exit(terminal.exit_code(lambda: import_module(f"onward.cli.{arguments.command}").run(arguments)))
