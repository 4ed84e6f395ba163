"""The user's functions of `(completion, record)`, as `task.reward` and `task.scores` name them."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from onward import InputError
from onward.config.targets import locate

Function = Callable[[str, Mapping[str, Any]], Any]

BUILT_IN: dict[str, Function] = {}


def listed(value: Any) -> list[Any]:
    """One value stands for a list of one."""
    several = isinstance(value, Sequence) and not isinstance(value, str)
    return list(value) if several else [] if value is None else [value]


class Rewards:
    """Owns the functions under `task.<field>`, by the names that they are logged under.

    `given` is a function, its dotted name or a built-in name, or a list of those.
    """

    def __init__(self, field: str, given: Any) -> None:
        self._key = f"task.{field}"
        self.functions: dict[str, Function] = {}
        for each in listed(given):
            function = BUILT_IN.get(str(each)) or locate(each, "task", field)
            named = each if isinstance(each, str) else getattr(each, "__name__", type(each).__name__)
            name = named.rpartition(".")[2].strip("<>")
            if name in self.functions:
                raise InputError(f"{self._key} has two functions named {name}. Rename one, for its curve.")
            self.functions[name] = function

    def __call__(self, completion: str, record: Mapping[str, Any], place: str) -> dict[str, float]:
        """What each makes of the completion. `place` is the record's file and line."""
        return {name: self._value(name, completion, record, place) for name in self.functions}

    def _value(self, name: str, completion: str, record: Mapping[str, Any], place: str) -> float:
        try:
            # What a function wrote into the record itself would be lost at a resume.
            value = self.functions[name](completion, copy.deepcopy(record))
        except InputError as error:
            raise InputError(f"{place}: {error}") from None
        except Exception as error:
            raise RuntimeError(
                f"{place}: {name} of {self._key} raised {error!r} for the completion {completion!r:.200}."
            ) from error
        one = hasattr(value, "__float__") and math.prod(getattr(value, "shape", ())) == 1
        if not one or isinstance(value, str) or not math.isfinite(value):
            raise InputError(
                f"{place}: {name} of {self._key} returned {value!r:.80} for the completion {completion!r:.200}. "
                "Make it return a finite number for any text."
            )
        return float(value)
