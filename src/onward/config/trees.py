"""Configs as plain nested data: flattening, comparing and merging."""

import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from onward.config import fields
from onward.config.schema import FREE_KEYS, Settings
from onward.config.spans import Span, parse_span
from onward.errors import InputError

ABSENT = "<absent>"
_SPAN_KEYS = ("duration", "every", "keep_every", "warmup", "start_after", "stop_after")
_NAMES_CODE = r"[^=]*\._target_=.*|task\.(reward|scores)(\[\d+\])?=[^\W\d]\w*(\.\w+)+"

Diff = dict[str, tuple[Any, Any]]


def flatten(tree: Any, prefix: str = "", *, lists: bool = False) -> dict[str, Any]:
    """Dotted keys and their values. With `lists`, list items get keys too, as in `betas[1]`."""
    if isinstance(tree, Mapping):
        items = [(f"{prefix}.{key}" if prefix else str(key), value) for key, value in tree.items()]
    elif lists and isinstance(tree, list) and tree:
        items = [(f"{prefix}[{index}]", value) for index, value in enumerate(tree)]
    else:
        return {prefix: tree}
    return {key: leaf for path, value in items for key, leaf in flatten(value, path, lists=lists).items()}


def targets(config: Mapping[str, Any]) -> dict[str, str]:
    """Each `_target_` at any depth, and each function that a task's key names, by its dotted key."""
    flat = {key: str(value) for key, value in flatten(config, lists=True).items()}
    return {key: name for key, name in flat.items() if re.fullmatch(_NAMES_CODE, f"{key}={name}")}


def target_modules(configs: Iterable[Mapping[str, Any]]) -> list[str]:
    """The top-level modules that the configs name."""
    return sorted({target.partition(".")[0] for config in configs for target in targets(config).values()})


def diff(old: Mapping[str, Any], new: Mapping[str, Any]) -> Diff:
    """The keys whose values differ, each with its old and new value."""
    before = flatten(old, lists=True)
    after = flatten(new, lists=True)
    pairs = {key: (before.get(key, ABSENT), after.get(key, ABSENT)) for key in {**before, **after}}
    return {key: pair for key, pair in pairs.items() if not _same(key, *pair)}


def _same(key: str, old: Any, new: Any) -> bool:
    if old == new or repr(old) == repr(new):
        return True
    with suppress(InputError):
        return key.rpartition(".")[2] in _SPAN_KEYS and parse_span(old) == parse_span(new)
    return False


def spans(config: Mapping[str, Any]) -> dict[str, Span]:
    """The spans in a config, by key. A user's own object may mean something else by such a key."""
    found = {}
    for key, value in flatten(config).items():
        if key.rpartition(".")[2] in _SPAN_KEYS:
            with suppress(InputError):
                found[key] = parse_span(value)
    return found


def timed(config: Mapping[str, Any]) -> list[str]:
    """The keys that hold a span of time. Any argument of a scheduler may."""
    found = []
    for key, value in flatten(config, lists=True).items():
        with suppress(InputError):
            if isinstance(value, str) and parse_span(value).unit == "seconds":
                found.append(key)
    return found


def section(key: str) -> str:
    """The top-level name of a dotted key."""
    return re.split(r"[.\[]", key, maxsplit=1)[0]


def keys_affecting_training(keys: Iterable[str]) -> list[str]:
    """Those of `keys` that change what a run computes by more than rounding."""
    return [key for key in keys if key not in FREE_KEYS and section(key) not in FREE_KEYS]


def plain(value: Any) -> Any:
    """Settings from a script as YAML can hold them: a class or function by its name."""
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, partial):
        return plain({"_target_": value.func, **value.keywords})
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, os.PathLike | Span | str):
        return str(value)
    if hasattr(value, "__float__"):
        return float(value)
    named = value if hasattr(value, "__qualname__") else type(value)
    return f"{named.__module__}.{named.__qualname__}"


def merge(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        nested = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        merged[key] = merge(base[key], value) if nested else value
    return merged


def relocated(config: Mapping[str, Any], folder: str | None) -> dict[str, Any]:
    """With `folder` as `run.dir`, also where the task or a hook has a path into the run, as by `${run.dir}`."""
    old = config["run"]["dir"]

    def move(key: str, node: Any) -> Any:
        if isinstance(node, Mapping):
            return {name: move(str(name), value) for name, value in node.items()}
        is_path = isinstance(node, str) and ("/" in node or key.endswith(("dir", "path", "folder", "root")))
        if old and folder and is_path and Path(node).is_relative_to(old):
            return str(folder / Path(node).relative_to(old))
        return node

    moved = {key: move(key, config[key]) for key in ("task", "hooks") if key in config}
    return {**config, **moved, "run": {**config["run"], "dir": folder}}


def with_defaults(config: Mapping[str, Any]) -> dict[str, Any]:
    """`config` with the default of each setting that it lacks, and of each section that it leaves empty."""
    defaults = fields.defaults(Settings)
    sections = [key for key, value in defaults.items() if isinstance(value, dict) or key == "optimizer"]
    full = merge(
        defaults, {key: value for key, value in config.items() if value is not None or key not in sections}
    )
    scoring, saving = full["eval"], full["checkpoint"]
    if isinstance(scoring, dict) and isinstance(saving, dict):
        # With no metric named, a preset may leave the result to be the last weights.
        if saving["keep_best"] is None:
            full["checkpoint"] = {**saving, "keep_best": int(scoring["metric"] is not None)}
        if scoring["metric"] is None:
            full["eval"] = {**scoring, "metric": defaults["eval"]["metric"]}
    return full


def escape(node: Any) -> Any:
    """Resolved values as OmegaConf must be given them: any `${` that is left is text."""
    if isinstance(node, Mapping):
        return {key: escape(value) for key, value in node.items()}
    if isinstance(node, list):
        return [escape(item) for item in node]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", node) if isinstance(node, str) else node
