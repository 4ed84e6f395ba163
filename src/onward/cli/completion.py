"""Tab completion. Hydra's shell code knows nothing of commands, so it asks `onward -sc query=SHELL`."""

import os
import sys
from argparse import Namespace
from contextlib import suppress

from onward.cli.arguments import flags_by_command
from onward.errors import InputError

_SHELLS = ("bash", "zsh", "fish")
_COMPOSING = ("train", "drill", "doctor")


def run(arguments: Namespace) -> int:
    action, _, shell = " ".join(arguments.words).partition("=")
    if action not in ("install", "uninstall", "query") or shell not in _SHELLS:
        raise InputError("-sc takes install=SHELL or uninstall=SHELL, where SHELL is bash, zsh or fish.")
    if action != "query":
        _ask_hydra(arguments.words[0], [])
        return 0
    line = os.environ.get("COMP_LINE", "")
    line = line[: int(os.environ.get("COMP_POINT") or len(line))]
    *before, word = (line.split()[1:] + ([""] if line[-1:].isspace() else [])) or [""]
    commands = flags_by_command()
    if not before or word.startswith("-"):
        choices = commands.get(before[0], []) if before else commands
        print("\n".join(choice for choice in choices if choice.startswith(word)))
    elif before[0] in _COMPOSING or (before[0] in ("resume", "eval") and len(before) > 1):
        with suppress(InputError):  # a mistake earlier in the line is told of when the command runs
            _ask_hydra(arguments.words[0], before[1:] if before[0] in _COMPOSING else [], word)
    return 0  # the shell offers files where nothing else is


def _ask_hydra(request: str, before: list[str], word: str = "") -> None:
    from onward.cli.hydra_flags import read_flags

    flags, composer = read_flags(before)
    # Only the choices of files change which keys there are, and Hydra would refuse a key without its +.
    chosen = [each for each in composer.parse(flags.overrides, sweeping=True) if not each.is_sweep_override()]
    lines = [composer.for_hydra(each) for each in chosen if composer.is_for_hydra(each)]
    composer.base(chosen)
    os.environ["COMP_LINE"] = " ".join(["onward", *lines, word])
    sys.argv[0] = "onward"  # the command that Hydra's shell code completes
    flags.shell_completion = True
    composer.hydra.show(flags, [request])
