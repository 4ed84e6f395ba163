"""The two errors that commands show without a traceback. Each message names the cause and the cure."""

import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

log = logging.getLogger(__name__)


class InputError(ValueError):
    """What the user gave is refused. Commands exit with 2."""


class NoRoomError(InputError):
    """A launcher's queue takes no more of the user's jobs until one of them has ended."""


class RunError(RuntimeError):
    """A run cannot go on, for a reason that needs no traceback. Commands exit with 1."""


@dataclass
class Objections:
    """Refuses what would make a result wrong. A run that was not `strict` from its start is only warned."""

    strict: bool = True
    changed: Callable[[str], bool] = lambda section: False  # since the checkpoint

    def refuse(self, text: str, *sections: str) -> None:
        """`sections` are those of the config that can bring the problem about."""
        if self.strict or any(map(self.changed, sections)):
            raise InputError(text)
        log.warning(text, extra={"kept": True})

    def state_dict(self) -> dict[str, Any]:
        return {"strict": self.strict}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.strict = state["strict"]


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
