"""Tells one script's job from another. No config describes its model, task and hooks, so their code does."""

import contextlib
import dataclasses
import dis
import hashlib
import inspect
import re
import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping
from functools import lru_cache, partial
from types import CodeType, SimpleNamespace
from typing import Any, NamedTuple

from torch import nn

from onward.backend.stateful import is_stateful
from onward.config import targets, trees
from onward.data.dataset import Data
from onward.deferred import Deferred
from onward.parallel.mesh import local

_DEPTH = 3
_MOST_ITEMS = 64
_SET_OF_TEXTS = re.compile(r"(?<=\{)'[^']*'(, '[^']*')+(?=\})")  # its order changes from process to process


def of_job(
    model: nn.Module, data: Data, task: Any, hooks: Mapping[str, Any], given: Mapping[str, Any]
) -> dict[str, str]:
    """A digest of each part, by the name that a message gives it."""
    functions = {"task": task, "collate": data.collate, "order": data.order}
    functions["val_collate"] = data.val_collate
    functions.update({f"hook {name}": hook for name, hook in hooks.items()})
    functions.update({key: value for key, value in trees.flatten(given).items() if callable(value)})
    weights = [each for each in model.parameters() if not (each.is_meta or nn.parameter.is_lazy(each))]
    parts = {
        "model": _SET_OF_TEXTS.sub(_in_order, re.sub(r"0x[0-9a-f]+", "", repr(model))),
        "set of hooks": sorted(name for name, hook in hooks.items() if is_stateful(hook)),
        "starting weights": [_first_numbers(each) for each in weights[-8:]],
    }
    # Bytecode differs between versions of Python, so each has its own entries.
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    parts[f"model@{python}"] = [_described(each) for each in model.modules()]
    parts.update({f"{name}@{python}": _described(value) for name, value in functions.items()})
    return {name: hashlib.sha256(repr(part).encode()).hexdigest()[:16] for name, part in parts.items()}


def _first_numbers(weight: Any) -> Any:
    rows = weight.read(slice(4) if weight.ndim else ...) if isinstance(weight, Deferred) else local(weight)
    return rows.to_dense().flatten()[:4].tolist()


def _in_order(members: re.Match[str]) -> str:
    return ", ".join(sorted(members[0].split(", ")))


def _described(value: Any, depth: int = 0) -> Any:
    """Its code and the numbers that it was given, but nothing that training or the clock would change."""
    if isinstance(value, bool | int | float | None):
        return value
    if depth > _DEPTH or isinstance(value, str):
        return None
    inner = partial(_described, depth=depth + 1)
    if isinstance(value, partial):
        keywords = {name: _argument(each, depth) for name, each in value.keywords.items()}
        return inner(value.func), [_argument(each, depth) for each in value.args], keywords
    if inspect.ismethod(value):
        return inner(value.__func__), inner(value.__self__)
    if inspect.isfunction(value):
        return _function(value, depth)
    kind = value if isinstance(value, type) else type(value)
    held = {} if value is kind else getattr(value, "__dict__", {})
    taken = targets.parameters(kind) if held else {}
    arguments = {name: _argument(held[name], depth) for name in taken if name in held}
    call = inspect.getattr_static(kind, "forward" if isinstance(value, nn.Module) else "__call__", None)
    return kind.__qualname__, arguments, inner(call) if inspect.isfunction(call) else None


def _argument(value: Any, depth: int) -> Any:
    if isinstance(value, str):  # a path or a device says where the job runs, and not what it is
        return None if re.search(r"/|^(cpu|cuda|mps)\b", value) else value
    if type(value) is tuple and len(value) <= _MOST_ITEMS and depth <= _DEPTH:
        return [_argument(each, depth + 1) for each in value]
    return _described(value, depth + 1)


def _function(function: Any, depth: int) -> Any:
    if function.__module__ is not None and function.__module__.startswith(("torch.", "onward.")):
        return function.__qualname__  # an upgrade makes no other job
    names = _names(function.__code__)
    outer = {name: function.__globals__.get(name) for name in names.variables}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not assigned yet
            outer[name] = cell.cell_contents
    used = {
        name: _argument(each, depth)
        for variable, value in outer.items()
        if variable not in names.assigned
        for name, each in _read_of(variable, value, names)
        if isinstance(each, int | float | str | tuple) or callable(each)
    }
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    return _code(function.__code__), used, [_argument(each, depth) for each in defaults]


class _Names(NamedTuple):
    """What a function and those inside it mention."""

    variables: list[str]  # the global ones
    words: set[str]  # attributes and constant texts, by which it may read a setting
    assigned: set[str]  # variables that it changes itself, such as counters


@lru_cache(maxsize=1024)
def _names(code: CodeType) -> _Names:
    steps = list(_instructions(code))
    assigned = {each.argval for each in steps if each.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    texts = {each.argval for each in steps if each.opname == "LOAD_CONST" and isinstance(each.argval, str)}
    if any(each.opname == "STORE_SUBSCR" for each in steps):
        texts = set()  # any of them may be the key of a counter
    attributes = {each.argval for each in steps if each.opname in ("LOAD_ATTR", "LOAD_METHOD")}
    attributes -= {each.argval for each in steps if each.opname == "STORE_ATTR"}
    variables = sorted({each.argval for each in steps if each.opname == "LOAD_GLOBAL"})
    return _Names(variables, texts | attributes, assigned)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _instructions(each)


def _read_of(name: str, value: Any, names: _Names) -> list[tuple[str, Any]]:
    """The variable, or for a dict or namespace of settings, those that the function mentions."""
    is_namespace = isinstance(value, Namespace | SimpleNamespace) or dataclasses.is_dataclass(type(value))
    held = getattr(value, "__dict__", {}) if is_namespace and not callable(value) else value
    if not isinstance(held, dict):
        return [(name, value)]
    return [(f"{name}.{key}", held[key]) for key in sorted(names.words) if key in held]


def _code(code: CodeType) -> Any:
    constants = [
        _code(each) if isinstance(each, CodeType) else each
        for each in code.co_consts
        if not isinstance(each, frozenset)  # its order changes from process to process
    ]
    return code.co_code, code.co_names, constants
