"""Reads YAML as editors save it and as people mean it, and writes YAML that reads back the same."""

import re
from pathlib import Path
from typing import Any

import yaml
from yaml.reader import Reader, ReaderError

from onward.errors import InputError

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 20_000
_SHORT = 4096  # characters, which without aliases or merges cannot be too many or too deep to build

_INT = re.compile(r"[-+]?(0|[1-9][0-9_]*|0x[0-9a-fA-F_]+)$")
_FLOAT = re.compile(
    r"[-+]?([0-9][0-9_]*\.[0-9_]*|\.[0-9]+)([eE][-+]?[0-9]+)?$|[-+]?[0-9][0-9_]*[eE][-+]?[0-9]+$"
    r"|[-+]?\.(inf|Inf|INF)$|\.(nan|NaN|NAN)$"
)


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """Refuses a key that is set twice."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                continue
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
            seen.add(key.value)
        return super().construct_mapping(node, deep)


class _Dumper(getattr(yaml, "CSafeDumper", yaml.SafeDumper)):  # type: ignore[misc]
    """Writes each value in full, without aliases."""

    def ignore_aliases(self, data: object) -> bool:
        return True


# YAML 1.1 reads 1e-3 as text, 12:00 as 720, 010 as 8 and 2026-01-01 as a date. Nobody means that.
_Loader.yaml_implicit_resolvers = {
    first: [rule for rule in rules if not rule[0].endswith((":int", ":float", ":timestamp", ":value"))]
    for first, rules in _Loader.yaml_implicit_resolvers.items()
}
for _class in (_Loader, _Dumper):
    _class.add_implicit_resolver("tag:yaml.org,2002:int", _INT, list("-+0123456789"))
    _class.add_implicit_resolver("tag:yaml.org,2002:float", _FLOAT, list("-+0123456789."))


def read_text(path: Path) -> str:
    """A config file's text, in the encoding that YAML's own reader finds."""
    if path.stat().st_size > MAX_BYTES:
        raise InputError(
            f"{path} is over the limit of 1 MB for a config. Keep data in a file, and name its path."
        )
    raw = path.read_bytes()
    try:
        return raw.decode(Reader(raw).encoding).removeprefix("\ufeff")
    except ReaderError as error:
        raise InputError(f"{path} is not plain UTF-8 text: {error.reason}. Save it as such.") from None


def parse(text: str, source: object) -> dict[str, Any]:
    """The mapping in `text`. `source` names it in errors."""
    try:
        if "*" in text or "<<" in text or len(text) > _SHORT:
            _check_events(text, source)
        tree = yaml.load(text, _Loader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None)
        where = f"{source}, line {mark.line + 1}" if mark else str(source)
        cure = "Correct the YAML (use plain spaces, not tabs or no-break spaces)."
        raise InputError(f"{where}: {problem or error}. {cure}") from None
    if tree is not None and not isinstance(tree, dict):
        raise InputError(f"{source} must hold `key: value` lines, with a space after each colon.")
    check_size(tree, source)
    return tree or {}


def _check_events(text: str, source: object) -> None:
    """Before it is built: the C parser recurses without a guard, and `<<` copies what its aliases name."""
    opened: list[tuple[str | None, int]] = []
    sizes: dict[str | None, int] = {}
    count = 0
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, count))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            sizes[anchor] = count - start
        count += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(opened) > MAX_DEPTH:
            raise _too_deep(source)
        if count > 4 * MAX_VALUES:  # a value is at most a key, a start and an end
            raise _too_large(source)


def check_size(tree: object, source: object) -> None:
    """Refuse a config that is too deep or too large, also once its aliases are followed."""
    level = [tree]
    count = 0
    length = 0
    for _ in range(MAX_DEPTH + 1):
        branches = [n.values() if isinstance(n, dict) else n for n in level if isinstance(n, dict | list)]
        count += sum(map(len, branches))
        keys = [key for node in level if isinstance(node, dict) for key in node]
        length += sum(len(node) for node in (*level, *keys) if isinstance(node, str | bytes))
        if count > MAX_VALUES or length > MAX_BYTES:
            raise _too_large(source)
        level = [node for branch in branches for node in branch]
    if level:
        raise _too_deep(source)


def _too_deep(source: object) -> InputError:
    return InputError(f"{source} nests deeper than the limit of {MAX_DEPTH} levels. Flatten it.")


def _too_large(source: object) -> InputError:
    return InputError(
        f"{source} has over {MAX_VALUES:,} values or 1 MB of text, the limit. Keep data in a file of its own."
    )


def load(path: Path) -> dict[str, Any]:
    return parse(read_text(path), path)


def dump(tree: object) -> str:
    check_text(tree)
    return yaml.dump(tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1 << 20)


def check_text(node: object) -> None:
    """Refuse bytes that Python could not decode, as in a file name from another locale."""
    if isinstance(node, dict | list | tuple):
        for item in node.items() if isinstance(node, dict) else node:
            check_text(item)
    elif isinstance(node, str) and re.search("[\ud800-\udfff]", node):
        raise InputError(
            f"{node!a} has bytes that are not text in this locale, so no config can hold it. "
            "Give it a UTF-8 name, and use a UTF-8 locale or set PYTHONUTF8=1."
        )
