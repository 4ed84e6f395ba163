"""Refuses what would make a result wrong, without stranding a stored run that has always had it."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from onward.errors import InputError

log = logging.getLogger(__name__)


@dataclass
class Objections:
    """Owns whether the run has been held to these checks from its start."""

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
