"""Builds a scheduler of torch's, timm's or the user's: resolves spans, and builds the schedulers inside it."""

import math
import re
from collections.abc import Callable, Mapping
from inspect import Parameter
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ChainedScheduler, LRScheduler, ReduceLROnPlateau, SequentialLR

from onward import schedules
from onward.backend.stateful import is_stateful
from onward.config import options
from onward.config.choices import Choice
from onward.config.direction import Mode
from onward.config.spans import Span, parse_span
from onward.errors import InputError

Count = Callable[[Span, str], int]  # a span and its key, to the scheduler's own steps


def is_built_in(target: Callable[..., Any]) -> bool:
    return getattr(target, "__module__", None) == schedules.__name__


def is_a(target: object, *classes: type) -> bool:
    return isinstance(target, type) and issubclass(target, classes)


def optimizer_parameter(target: Callable[..., Any]) -> str:
    takes = options.parameters(target)
    return "optimizer" if "optimizer" in takes else next(iter(takes), "")


def follows_metric(scheduler: object) -> bool:
    if isinstance(scheduler, ReduceLROnPlateau):
        return True
    takes = options.parameters(type(scheduler).step)  # type: ignore[attr-defined]
    return not is_timm(scheduler) and any(
        name.startswith("metric") and each.default is each.empty for name, each in takes.items()
    )


def is_timm(scheduler: object) -> bool:
    """Those are told the count of updates and of epochs, and apply each group's `lr_scale` themselves."""
    return hasattr(scheduler, "step_update")


def build(choice: Choice, optimizer: Optimizer, supplied: Mapping[str, Any], count: Count) -> Any:
    """`supplied` are further arguments. None if a factory chose to make no scheduler."""
    target = choice.target
    key = choice.key
    takes = options.inherited_parameters(target)
    resolved = {}
    inner = {}
    for name, value in choice.given.items():
        if name == "schedulers" and is_a(target, SequentialLR, ChainedScheduler):
            items = enumerate(value if isinstance(value, list | tuple) else [value])
            inner[name] = [_build_inner(item, f"{key}.{name}[{i}]", optimizer, count) for i, item in items]
        elif _is_unbound_scheduler(value, f"{key}.{name}"):
            inner[name] = _build_inner(value, f"{key}.{name}", optimizer, count)
        elif name == "lr_lambda" and isinstance(value, str):
            resolved[name] = options.locate(value, f"{key}.{name}")
        elif not _takes_text(takes.get(name)):
            resolved[name] = _with_spans_counted(value, f"{key}.{name}", count)
    arguments = {**choice.replace(**resolved).arguments(*inner), **inner, **supplied}
    try:
        if is_a(target, ChainedScheduler):
            scheduler = target(optimizer=optimizer, **arguments)
        else:
            scheduler = target(optimizer, **arguments)
    except (ValueError, TypeError) as error:
        raise InputError(f"{key} refuses its settings: {error}. Correct the values under {key}.") from None
    if isinstance(scheduler, tuple):  # timm's factory also returns a count of epochs
        scheduler = scheduler[0]
        if scheduler is None:
            return None
    if not (hasattr(scheduler, "step") and is_stateful(scheduler)):
        raise InputError(
            f"{key}._target_ made a {type(scheduler).__name__}, which lacks step, state_dict or load_state_dict. "
            "Name an LRScheduler, or a function that returns one."
        )
    if is_timm(scheduler) and isinstance(getattr(scheduler, "lr_scheduler", None), ReduceLROnPlateau):
        raise InputError(f"{key} saves only part of its state, so it cannot resume. Use scheduler=plateau.")
    return scheduler


def _is_unbound_scheduler(value: object, key: str) -> bool:
    if not isinstance(value, Mapping) or "_target_" not in value or value.get("_partial_"):
        return False
    return is_a(options.locate(value["_target_"], key), LRScheduler)


def _build_inner(value: object, key: str, optimizer: Optimizer, count: Count) -> Any:
    if isinstance(value, Mapping) and "_target_" not in value:
        raise InputError(f"{key} has no _target_. Name a torch scheduler.")
    choice = Choice(options.expand("scheduler", value, None, key), key)
    if is_built_in(choice.target):
        raise InputError(
            f"{key} is one of Onward's schedules, which cannot be nested. Name a torch scheduler."
        )
    options.check_arguments(choice.target, choice.given, key, supplied=[optimizer_parameter(choice.target)])
    return build(choice, optimizer, {}, count)


def _takes_text(parameter: Parameter | None) -> bool:
    if parameter is None:
        return False
    return isinstance(parameter.default, str) or re.search(r"\bstr\b", str(parameter.annotation)) is not None


def _with_spans_counted(value: Any, key: str, count: Count) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_with_spans_counted(item, key, count) for item in value)
    if isinstance(value, Span):
        return count(value, key)
    if not isinstance(value, str) or not re.match(r"\s*\.?\d", value):
        return value
    try:
        number = float(value)
    except ValueError:
        return count(parse_span(value, key), key)
    return int(number) if number.is_integer() else number


def turn_towards(scheduler: object, mode: Mode) -> None:
    """Have a plateau scheduler look for `mode`, with no score to beat. The rate stays where it is."""
    if isinstance(scheduler, ReduceLROnPlateau):
        scheduler.mode = mode
        scheduler.mode_worse = scheduler.best = math.inf if mode == "min" else -math.inf
        scheduler.num_bad_epochs = 0
