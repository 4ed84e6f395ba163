"""The one validator: converts a value by its annotation, for the schema and for recipes' arguments.

It is not pydantic, whose import and schema take 0.09 CPU seconds in each process, and 0.19 once torch is
loaded. This takes 0.0005 for a config, and 0.02 for a sweep of 100.
"""

import math
import types
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import Field, field, fields, is_dataclass
from functools import cache
from os import PathLike, fspath
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from onward.config.spans import Span, parse_span
from onward.errors import InputError, suggest

T = TypeVar("T")

_TRUE = ("true", "yes", "on", "1")
_FALSE = ("false", "no", "off", "0")
_hints = cache(get_type_hints)


def setting(
    default: Any,
    help: str,
    *,
    least: float = -math.inf,
    positive: bool = False,
    if_null: Callable[[dict[str, Any]], Any] | None = None,
) -> Any:
    """A schema field. `default` is written as a user would write it; `least` and `positive` bound it.

    `if_null` works a value out from the section's earlier fields.
    """
    about = {"default": default, "help": help, "least": least, "positive": positive, "if_null": if_null}
    return field(metadata=about)


def _settings(schema: type) -> list[Field[Any]]:
    return [item for item in fields(schema) if item.metadata]


def defaults(schema: type) -> dict[str, Any]:
    """The schema's defaults as plain, nested data."""
    values = {}
    for item in _settings(schema):
        hint = _hints(schema)[item.name]
        values[item.name] = defaults(hint) if _is_section(hint) else deepcopy(item.metadata["default"])
    return values


def describe(schema: type, prefix: str = "") -> dict[str, tuple[Any, str]]:
    """Each dotted key's default and line of help."""
    rows = {}
    for item in _settings(schema):
        hint = _hints(schema)[item.name]
        key = prefix + item.name
        if _is_section(hint):
            rows.update(describe(hint, f"{key}."))
        elif get_origin(hint) is dict and _is_section(get_args(hint)[1]):
            rows.update(describe(get_args(hint)[1], f"{key}.<name>."))
        else:
            rows[key] = item.metadata["default"], item.metadata["help"]
    return rows


def fill(schema: type[T], values: object, prefix: str = "") -> T:
    """Build `schema` from a mapping, refusing unknown keys, wrong types and values out of range.

    A schema with the field `option` may name a `_target_`, and that field then gets the unknown keys.
    """
    known = {item.name: item.metadata for item in _settings(schema)}
    if not isinstance(values, Mapping):
        raise InputError(f"{prefix[:-1]}={values} is a section. Set one of its keys: {', '.join(known)}.")
    filled: dict[str, Any] = {}
    unknown = {name: value for name, value in values.items() if name not in known}
    if "_target_" in unknown and "option" in _hints(schema):  # type: ignore[arg-type]
        filled["option"] = unknown
    elif unknown:
        name = next(iter(unknown))
        raise InputError(f"{prefix}{name} is not a setting. {suggest(str(name), known, prefix)}")
    for name, about in known.items():
        given = values.get(name, about["default"])
        if given is None and about["if_null"]:
            given = about["if_null"](filled)
        hint = _hints(schema)[name]  # type: ignore[arg-type]
        filled[name] = check(prefix + name, given, hint, least=about["least"], positive=about["positive"])
    return schema(**filled)


def check(
    key: str, given: Any, hint: Any, least: float = -math.inf, below: float = math.inf, positive: bool = False
) -> Any:
    """`given` as the type `hint`, and within its bounds. `key` names it in the error."""
    value = _convert(given, hint, key)
    for item in value if isinstance(value, list) else [value]:
        amount = item.amount if isinstance(item, Span) else item
        if hint is Any or not isinstance(amount, int | float):
            continue
        if positive and amount <= 0:
            raise InputError(f"{key}={given} must be greater than 0.")
        if amount < least:
            raise InputError(f"{key}={given} must be at least {least:g}.")
        if amount >= below:
            raise InputError(f"{key}={given} must be less than {below:g}.")
    return value


def _is_section(hint: Any) -> bool:
    return is_dataclass(hint) and hint is not Span


def _convert(value: Any, hint: Any, key: str) -> Any:
    origin = get_origin(hint)
    arguments = get_args(hint)
    if hint is Any:
        return value
    if origin in (Union, types.UnionType):
        words = get_args(arguments[1])  # of a Literal, as in `int | Literal["auto"]`
        if str(value).lower() in words or (value is None and types.NoneType in arguments):
            return value and value.lower()
        return _convert(value, arguments[0], key)
    if _is_section(hint):
        return fill(hint, {} if value is None else value, f"{key}.")
    if origin is list:
        items = value if isinstance(value, list | tuple) else [] if value is None else [value]
        return [_convert(item, arguments[0], key) for item in items]
    if origin is dict:
        if value is not None and not isinstance(value, Mapping):
            raise InputError(f"{key}={value} must be a mapping. Write {key}.<name>=... for each entry.")
        entries = (value or {}).items()
        return {str(name): _convert(item, arguments[1], f"{key}.{name}") for name, item in entries}
    if value is None:
        raise InputError(f"{key} cannot be null. Give it a value, or leave it out to get the default.")
    if origin is Literal:
        if str(value).lower() not in arguments:
            raise InputError(f"{key}={value} is not a choice. {suggest(str(value), arguments)}")
        return str(value).lower()
    return _convert_scalar(value, hint, key)


def _convert_scalar(value: Any, hint: Any, key: str) -> Any:
    if hint is Span:
        return parse_span(value, key)
    if hint is bool:
        if str(value).lower() not in _TRUE + _FALSE:
            raise InputError(f"{key}={value} must be true or false.")
        return str(value).lower() in _TRUE
    if hint is str:
        if not isinstance(value, str | int | float | PathLike):
            raise InputError(f"{key}={value} must be text. Put it in quotes.")
        return fspath(value) if isinstance(value, PathLike) else str(value)
    if isinstance(value, hint) and not isinstance(value, bool) and -math.inf < value < math.inf:
        return hint(value)
    text = str(value).strip().lower()
    try:
        number = float(text[:-1] + "e3" if text.endswith("k") else text)
    except ValueError:
        number = math.nan
    if not math.isfinite(number) or (hint is int and not number.is_integer()):
        wanted = "a whole number, such as 32" if hint is int else "a number, such as 3e-4"
        raise InputError(f"{key}={value} must be {wanted}.")
    return hint(number)
