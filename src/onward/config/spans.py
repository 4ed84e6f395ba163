"""Spans: amounts of training, such as `500`, `3ep`, `2e6tokens`, `10min` or `5%`."""

import math
import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from onward.errors import InputError

Unit = Literal["updates", "epochs", "samples", "tokens", "seconds", "percent"]

_SPELLINGS: list[tuple[str, Unit, int]] = [
    ("update updates step steps it iter iters iterations", "updates", 1),
    ("ep epoch epochs", "epochs", 1),
    ("sample samples", "samples", 1),
    ("tok token tokens", "tokens", 1),
    ("s sec secs second seconds", "seconds", 1),
    ("min mins minute minutes", "seconds", 60),
    ("h hr hrs hour hours", "seconds", 3600),
    ("d day days", "seconds", 86400),
    ("%", "percent", 1),
]
_UNITS = {word: (unit, size) for words, unit, size in _SPELLINGS for word in words.split()}
_UNITS[""] = ("updates", 1)
_MULTIPLES = {"k": 10**3, "m": 10**6, "b": 10**9}
_AMOUNT = re.compile(r"([+-]?(?:\d[\d_]*\.?\d*|\.\d+)(?:e[+-]?\d+)?)\s*([a-z%\s]*)")
_EXAMPLES = "such as 500 (updates), 3ep, 10000samples, 2e6tokens, 30s, 10min, 2h or 5%"


@dataclass(frozen=True)
class Span:
    """An amount of training and its unit."""

    amount: float
    unit: Unit

    def __str__(self) -> str:
        suffix = {"updates": "", "epochs": "ep", "seconds": "s", "percent": "%"}.get(self.unit, self.unit)
        return f"{self.amount:.15g}{suffix}"

    def of(self, duration: "Span") -> "Span":
        """This span, with a percentage replaced by that share of `duration`."""
        return Span(duration.amount * self.amount / 100, duration.unit) if self.unit == "percent" else self


@lru_cache(maxsize=1024, typed=True)
def _parse(value: str | float, key: str) -> Span:
    match = _AMOUNT.fullmatch(str(value).strip().lower())
    word = "".join(match[2].split()) if match else "?"
    if match and word == "m":
        raise InputError(
            f"{key}={value} is ambiguous. Write {match[1]}min for minutes, or {match[1]}e6 updates."
        )
    multiple = 1
    if word not in _UNITS and word[0] in _MULTIPLES and _UNITS.get(word[1:], ("seconds",))[0] != "seconds":
        multiple = _MULTIPLES[word[0]]
        word = word[1:]
    if not match or word not in _UNITS:
        raise InputError(f"{key}={value} is not a span. Write an amount {_EXAMPLES}.")
    unit, size = _UNITS[word]
    amount = round(float(match[1].replace("_", "")) * multiple * size, 12)
    if amount < 0 or not math.isfinite(amount):
        raise InputError(f"{key}={value} is out of range. Write a finite amount that is not negative.")
    if unit == "updates" and abs(amount - round(amount)) > 1e-6:
        raise InputError(f"{key}={value} is not a whole number of updates. Add a unit, as in {value}ep.")
    return Span(float(round(amount)) if unit == "updates" else amount, unit)


def parse_span(value: object, key: str = "span") -> Span:
    """Read a span. `key` names it in the error."""
    if isinstance(value, Span):
        return value
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise InputError(f"{key}={value} is not a span. Write an amount {_EXAMPLES}.")
    return _parse(value, key)
