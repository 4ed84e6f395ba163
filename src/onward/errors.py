"""The two errors that commands show without a traceback. Each message names the cause and the cure."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """What the user gave is refused. Commands exit with 2."""


class RunError(RuntimeError):
    """A run cannot go on, for a reason that needs no traceback. Commands exit with 1."""


def suggest(word: str, choices: Iterable[str], prefix: str = "") -> str:
    """A sentence that offers the nearest choice, or lists the choices when none is near."""
    options = sorted(choices)
    if nearest := get_close_matches(word, options, n=1):
        return f"Did you mean {prefix}{nearest[0]}?"
    return f"Choose from {abridge(options, 30)}." if options else "There are none."


def abridge(items: Iterable[object], most: int = 8) -> str:
    """A comma-separated list that stays short."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest
