"""The user's functions of `(completion, record)`, as `task.reward` and `task.scores` name them."""

import copy
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from onward import InputError
from onward.config.targets import locate
from onward.recipes.conversations import TURNS, conversation, turns_of
from onward.signals import Interrupted

Function = Callable[[str, Mapping[str, Any]], Any]

REASONING_END = re.compile(r"</think>|<\|channel\|>final<\|message\|>")


class Answered(dict[str, Any]):
    """A record, with the reply that its reader took from it, in which calls are as the template writes them."""

    reference: str | None = None


def any_case(record: Mapping[str, Any]) -> dict[str, Any]:
    """With each column under its name in small letters too, since a spreadsheet's are often capitalised."""
    return {**{name.lower(): each for name, each in record.items()}, **record}


def exact_match(completion: str, record: Mapping[str, Any]) -> float:
    """Whether it is the record's last reply, or else its `answer`, but for reasoning and the space around it."""
    columns = any_case(record)
    wanted = getattr(record, "reference", None) or _last_reply(columns) or columns.get("answer")
    answers = listed(wanted) if wanted != "" else []
    if not answers or not all(isinstance(each, str | int | float) for each in answers):
        raise InputError('exact_match has no text to compare with. Give the record a reply, or an "answer".')
    # A table's column of integers holds floats if one is missing.
    texts = [str(each).removesuffix(".0" if isinstance(each, float) else "") for each in answers]
    given, *expected = (REASONING_END.split(each)[-1].strip() for each in (completion, *texts))
    return float(given in expected)


def _last_reply(record: Mapping[str, Any]) -> str | None:
    if any(record.get(name) for name in (*TURNS, "instruction")):
        last = conversation(dict(record), "The record").messages[-1]
    elif record.get("completion"):
        last = turns_of(record["completion"], "assistant", "completion", "The record")[-1]
    else:
        return None
    return last["content"] if last["role"] == "assistant" else None


BUILT_IN: dict[str, Function] = {"exact_match": exact_match}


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
        except Interrupted:
            raise
        except (Exception, SystemExit) as error:  # code that the model wrote may call exit()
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
