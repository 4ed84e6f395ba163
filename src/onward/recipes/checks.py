"""Refusals that recipes and hooks share. Their arguments are read as Onward's own settings are."""

import inspect
import math
from collections.abc import Callable
from functools import wraps
from importlib import import_module
from types import ModuleType, NoneType
from typing import Annotated, Any, ParamSpec, TypeVar, get_args, get_origin

from onward import InputError
from onward.config.fields import check

P = ParamSpec("P")
T = TypeVar("T")

# For `checked`: a type, its least value, and what it stays below.
Count = Annotated[int, 1, math.inf]
Whole = Annotated[int, 0, math.inf]
Amount = Annotated[float, 0, math.inf]
Fraction = Annotated[float, 0, 1]


def checked(section: str, base: type | None = None) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Converts and checks each argument that is annotated with `bool` or a type above, as a key of `section`.

    With `base`, the function's `**options` are that class's arguments, so that a misspelt one is refused.
    """

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        signature = inspect.signature(function)
        if base:
            *own, _ = signature.parameters.values()
            theirs = inspect.signature(base).parameters.values()
            more = [
                each.replace(kind=each.KEYWORD_ONLY)
                for each in theirs
                if each.name not in signature.parameters
            ]
            signature = signature.replace(parameters=[*own, *more])

        @wraps(function)
        def call(*arguments: P.args, **named: P.kwargs) -> T:
            bound = signature.bind(*arguments, **named)
            for name, value in bound.arguments.items():
                hint = signature.parameters[name].annotation
                bound.arguments[name] = _converted(f"{section}.{name}", value, hint)
            return function(*bound.args, **bound.kwargs)

        vars(call)["__signature__"] = signature
        return call

    return decorate


def _converted(key: str, value: object, hint: Any) -> Any:
    if get_args(hint)[1:] == (NoneType,):
        return None if value is None else _converted(key, value, get_args(hint)[0])
    if get_origin(hint) is Annotated:
        kind, least, below = get_args(hint)
        return check(key, value, kind, least=least, below=below)
    return check(key, value, bool) if hint is bool else value


def whole(key: str, value: object, least: int = 1) -> int:
    return int(check(key, value, int, least=least))


def number(key: str, value: object, below: float = math.inf) -> float:
    """`value` as a float from 0 up to `below`."""
    return float(check(key, value, float, least=0, below=below))


def unreadable(error: OSError) -> InputError:
    return InputError(f"Cannot read {error.filename}: {error.strerror}. Check the path and its permissions.")


def pair(task: str, batch: Any) -> tuple[Any, Any]:
    """A batch's inputs and integer targets."""
    cure = "Change the dataset, or write a task for it."
    if not isinstance(batch, tuple | list) or len(batch) != 2 or not hasattr(batch[1], "is_floating_point"):
        raise InputError(
            f"task={task} needs batches of (inputs, targets), but got a {type(batch).__name__} "
            f"that is no such pair. {cure}"
        )
    if batch[1].is_floating_point():
        raise InputError(f"task={task} needs integer targets, but they are {batch[1].dtype}. {cure}")
    return batch[0], batch[1].long()


def hf_extra(module: str) -> ModuleType:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        raise InputError(
            f"This recipe needs {module}, from Onward's hf extra. "
            "In Onward's checkout, run: pip install -e '.[hf]'"
        ) from None


def first_line(error: object) -> str:
    """Of a library's message, to stand within one of ours."""
    return str(error).strip().partition("\n")[0].rstrip(".")
