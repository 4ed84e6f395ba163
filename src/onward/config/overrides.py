"""`key=value` overrides: reading them as people type them, and applying them to a plain config."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from itertools import accumulate, islice, product
from math import prod
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException

from onward.config import options, trees, yaml_files
from onward.config.options import of_strategy
from onward.config.resolvers import quoted
from onward.config.schema import OBJECT_KEYS
from onward.errors import InputError

MAX_RUNS = 10_000
_TOO_MANY = f"The sweep has more runs than the limit of {MAX_RUNS:,}. Change its values."

_WORD = re.compile(r"(\+{0,2}|~)([\w.@/$-]+)(?:=(.*))?", re.DOTALL)
# These name things, so 1.10, 1e-3 and 2024_01 are text to them.
_NAMING = re.compile(r"run\.\w+|mlflow\.experiment|launcher\.(account|partition|qos)|.*[._](path|dir)")
_BARE = re.compile(r"[\w.+-]+(,[\w.+-]+)*")
_LONGEST = 100_000
_PATH_SETTINGS = ("init.path", "run.dir", "run.root")
_PATH_KEY = re.compile(r".*(paths?|[._](dir|directory|folder|root|file|filename)s?)")
_LIKE_A_PATH = re.compile(r".*(/.*|\.[A-Za-z]\w*)")


def _split(value: str) -> list[str]:
    """At the commas outside interpolations, which Hydra's grammar cannot read when they are nested."""
    items: list[str] = []
    for piece in value.split(","):
        if items and items[-1].count("${") > items[-1].count("}"):
            items[-1] += f",{piece}"
        else:
            items.append(piece)
    return items


class OverrideParser:
    """Owns Hydra's parser of overrides, and the words that it has parsed so far."""

    def __init__(self, loader: Any) -> None:
        self._parser = OverridesParser.create(config_loader=loader)
        self.parse = cache(self._parse)

    def _try(self, word: str) -> Override | None:
        try:
            return self._parser.parse_override(word)
        except HydraException:
            return None

    def _parse(self, word: str, sweeping: bool = False) -> Override:
        """Where Hydra's grammar would want quotes, as for ~, accents or brackets, they are added."""
        match = _WORD.fullmatch(word)
        if not match or (match[3] is None and match[1] != "~"):
            raise InputError(f"{word} is not an override. Write key=value, with no spaces around the =.")
        head = f"{match[1]}{match[2]}="
        value = match[3] or ""
        depth = max(accumulate((each in "[{(") - (each in "]})") for each in value), default=0)
        if len(word) > _LONGEST or value.count("[") + value.count("{") > 1000 or depth > yaml_files.MAX_DEPTH:
            raise InputError(
                f"The value of {match[2]} is over the limit of size or nesting. Keep it in a file."
            )
        is_path = "," in value and os.path.exists(os.path.expanduser(value))
        candidates = [] if is_path else [word]
        if _NAMING.fullmatch(match[2]) and _BARE.fullmatch(value) and not is_path:
            candidates = [
                head + ",".join(item if item == "null" else quoted(item) for item in value.split(","))
            ]
        if value[:1] == "[" and value[-1:] == "]":
            candidates.append(f"{head}[{','.join(quoted(item.strip()) for item in value[1:-1].split(','))}]")
        if sweeping and not is_path:
            candidates.append(head + ",".join(map(quoted, _split(value))))
        for candidate in [*candidates, head + quoted(value)]:
            if override := self._try(candidate):
                if override.is_sweep_override() and not sweeping:
                    raise InputError(
                        f"{word} has several values. Add -m to `onward train` to sweep, or write [a,b] for a list."
                    )
                return override
        raise InputError(
            f"{match[2]} is not a valid key. Use letters, digits and _, with dots between levels."
        )

    def choices(self, override: Override) -> list[Override]:
        """One override for each value."""
        if not override.is_sweep_override():
            return [override]
        if not override.is_discrete_sweep():
            raise InputError(
                f"{override.input_line} is continuous. List its values, or add search.trials=N to draw N of them. "
                "A key in search.repeats is never drawn."
            )
        check_range(override)
        values = list(islice(override.sweep_string_iterator(), MAX_RUNS + 1))
        count_runs([len(values)])  # before they are parsed
        return [self.parse(f"{override.get_key_element()}={value}") for value in values]

    def first_choice(self, override: Override) -> Override:
        if override.is_range_sweep() or override.is_interval_sweep():
            return self.parse(f"{override.get_key_element()}={override.value().start}")  # type: ignore[union-attr]
        return self.choices(override)[0]

    def grid(self, words: Sequence[str]) -> list[list[Override]]:
        """Every combination of the swept values."""
        choices = [self.choices(axis) for axis in self.axes(words)]
        count_runs(map(len, choices))
        return [list(combination) for combination in product(*choices)]

    def axes(self, words: Sequence[str]) -> list[Override]:
        """A later word for a key replaces an earlier one, but dicts with other keys are merged, as without -m."""
        axes: dict[tuple[str, frozenset[str]], Override] = {}
        for override in (self.parse(word, True) for word in words):
            key = override.get_key_element()
            choices = (
                [] if override.is_range_sweep() or override.is_interval_sweep() else self.choices(override)
            )
            merged = frozenset(
                name for each in choices if _merges(each.value()) for name in trees.flatten(each.value())
            )
            if not merged:
                axes = {slot: each for slot, each in axes.items() if slot[0] != key or not slot[1]}
            axes[key, merged] = override
        return list(axes.values())


def check_range(override: Override) -> None:
    """Hydra lists all of a range in order to shuffle it."""
    sweep: Any = override.value()
    if override.is_range_sweep() and not (sweep.step and (sweep.stop - sweep.start) / sweep.step <= MAX_RUNS):
        raise InputError(_TOO_MANY)


def count_runs(sizes: Iterable[int]) -> None:
    """Refuse a sweep whose axes have these sizes, if it is empty or too large."""
    if not 0 < (count := prod(sizes)) <= MAX_RUNS:
        raise InputError(_TOO_MANY if count else "The sweep has no runs. Change its values.")


def apply_overrides(config: dict[str, Any], overrides: Sequence[Override], afresh: Sequence[str]) -> None:
    """A key needs no `+`: the schema and the targets' signatures say afterwards whether it exists.

    In the groups `afresh`, another `_target_` does not inherit the last one's arguments.
    """
    for override in overrides:
        group, _, rest = override.key_or_group.partition(".")
        if group in afresh and rest == "_target_" and override.value() != (config.get(group) or {}).get(rest):
            config[group] = {}
    for override in overrides:
        *parents, last = override.key_or_group.split(".")
        node: Any = config
        for depth, name in enumerate(parents):
            slot = _slot(node, name, override)
            child = node[slot] if isinstance(node, list) else node.get(slot)
            if isinstance(child, str) and name in ("optimizer", "scheduler"):
                child = options.expand(name, child, None, ".".join(parents[: depth + 1]))
            elif isinstance(child, str) and (depth, name) == (0, "strategy"):
                child = of_strategy(child)
            node[slot] = {} if child is None else child
            node = node[slot]
        slot = _slot(node, last, override)
        old = node[slot] if isinstance(node, list) else node.get(slot)
        new = override.value()
        if override.is_delete():
            if isinstance(node, dict) and slot not in node:
                raise InputError(f"{override.input_line} has nothing to delete. Check the key.")
            del node[slot]
        else:
            merging = isinstance(old, dict) and _merges(new)
            node[slot] = trees.merge(old, new) if merging else new  # type: ignore[arg-type]


def _merges(value: Any) -> bool:
    return isinstance(value, dict) and "_target_" not in value


def _slot(node: Any, name: str, override: Override) -> Any:
    if isinstance(node, dict):
        return name
    if isinstance(node, list) and name.isdecimal() and int(name) < len(node):
        return int(name)
    raise InputError(
        f"{override.key_or_group} reaches into {node!r}, which has no {name}. Set that value whole."
    )


def rebased(word: str, typed_in: Path, config: Mapping[str, Any]) -> str:
    """`word` with its relative paths as they were meant in `typed_in`. A name that merely matches a file stays."""
    head, _, value = word.partition("=")
    key = head.lstrip("+")
    of_an_object = "." in key and trees.section(key) in OBJECT_KEYS and not key.endswith("._target_")
    if typed_in == Path.cwd() or not (of_an_object or key in _PATH_SETTINGS):
        return word
    stored = trees.flatten(config).get(key)
    was_a_path = isinstance(stored, str) and os.path.exists(stored)

    def is_path(text: str) -> bool:
        if not text or not os.path.exists(typed_in / text):
            return False
        may_be = was_a_path or _LIKE_A_PATH.fullmatch(text)
        return bool(_PATH_KEY.fullmatch(key) or (may_be and not os.path.exists(text)))

    if is_path(value):
        return f"{head}={typed_in / value}"
    if "," in value and all(map(is_path, swept := value.split(","))):
        return f"{head}={','.join(quoted(str(typed_in / each)) for each in swept)}"
    items = [item.strip() for item in value[1:-1].split(",")] if value[:1] + value[-1:] == "[]" else []
    if any(map(is_path, items)):
        return (
            f"{head}=[{','.join(quoted(str(typed_in / each) if is_path(each) else each) for each in items)}]"
        )
    return word
