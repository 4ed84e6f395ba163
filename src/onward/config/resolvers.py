"""Works out a config's `${...}`: at launch all that can be, and in the job what reads the environment."""

import os
import re
import sys
from collections.abc import Iterator, Mapping
from datetime import datetime
from functools import cache, cached_property, reduce
from importlib import import_module
from importlib.util import find_spec
from operator import getitem
from typing import Any

from onward.config import trees, yaml_files
from onward.errors import InputError

Place = tuple[Any, ...]

# Hydra imports this before it composes. A job imports it only if its stored config still needs it.
_OWN = "hydra_plugins.resolvers"
_UNKNOWN = re.compile(r"Unsupported interpolation type (\S+)")
_REFERENCE = re.compile(r"\$\{\s*(?:oc\.(?!env)[\w.]+:\s*['\"]?)?(\.*)([\w.\[\]-]+)['\"]?\s*[,}]")
# A config's size is that of its texts, and this much for each value.
_VALUE = 100
_LARGEST = yaml_files.MAX_VALUES * _VALUE + yaml_files.MAX_BYTES


def cpu_count() -> int:
    """The CPUs that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def register() -> None:
    from omegaconf import OmegaConf

    register = OmegaConf.register_new_resolver
    register("abspath", lambda path: os.path.abspath(os.path.expanduser(str(path))), replace=True)
    register("cpu_count", cpu_count, replace=True)
    register("date", now, replace=True)
    register("now", now, replace=True)


def now(pattern: str = "%Y-%m-%d") -> str:
    return _moment().strftime(pattern)


@cache
def _moment() -> datetime:
    """All that one command composes sees the same one."""
    return datetime.now()


def resolve(config: Mapping[str, Any], key: str | None = None) -> Any:
    """A stored config, or its section `key`, with `${oc.env:...}` filled in. Never write the result down."""
    wanted = config if key is None else config.get(key)
    return _Resolver(config).read(() if key is None else (key,)) if "${" in repr(wanted) else wanted


def for_storing(config: dict[str, Any]) -> dict[str, Any]:
    """A composed config with everything worked out, once, but for what reads the environment."""
    try:
        stored: dict[str, Any] = _Resolver(config).pin_all()
    except RecursionError:
        raise InputError(
            "The config's references form too long a chain. Refer to the value itself."
        ) from None
    yaml_files.check_size(stored, "With its references filled in, the config")
    return stored


class _Resolver:
    """Owns one config as OmegaConf sees it."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self._config = dict(config)
        self._sizes: dict[Place, int] = {}
        self._values: dict[Place, Any] = {}  # of the interpolations, each after those that it refers to

    @cached_property
    def _root(self) -> Any:  # slow, and many configs have nothing to resolve
        from omegaconf import OmegaConf

        register()
        return OmegaConf.create(self._config)

    def _node(self, place: Place) -> Any:
        return reduce(getitem, place, self._root)

    def read(self, place: Place, text: str | None = None) -> Any:
        """The value at `place`, or that which `text` has there."""
        from omegaconf import OmegaConf
        from omegaconf.errors import OmegaConfBaseException

        try:
            if text is not None:
                self._node(place[:-1])[place[-1]] = text
            node = self._node(place)
            return OmegaConf.to_container(node, resolve=True) if OmegaConf.is_config(node) else node
        except OmegaConfBaseException as error:
            if not _UNKNOWN.search(str(error)) or _OWN in sys.modules or find_spec(_OWN) is None:
                raise _refusal(error.full_key or _dotted(place), error) from None
        import_module(_OWN)
        return self.read(place)

    def pin_all(self) -> Any:
        self._measure((), self._config)
        for place, text in self._values.items():
            value, reads_environment = self._evaluate(place, text)
            self._values[place] = self._pinned(place, text) if reads_environment else trees.escape(value)
            self._node(place[:-1])[place[-1]] = self._values[place]
        return self._filled((), self._config)

    def _filled(self, place: Place, node: Any) -> Any:
        if isinstance(node, dict):
            return {key: self._filled((*place, key), item) for key, item in node.items()}
        if isinstance(node, list):
            return [self._filled((*place, index), item) for index, item in enumerate(node)]
        if place in self._values:
            return self._values[place]
        return os.path.expanduser(node) if isinstance(node, str) and node.startswith("~/") else node

    def _measure(self, place: Place, node: Any) -> int:
        """Its size once it is resolved. OmegaConf would take for ever over references that multiply."""
        if place in self._sizes:
            return self._sizes[place]
        self._sizes[place] = 0  # for a circle, which OmegaConf reports
        size = _VALUE + (len(node) if isinstance(node, str) else 0)
        size += sum(self._measure((*place, key), item) for key, item in _children(node).items())
        if isinstance(node, str) and "${" in node:
            size += sum(self._measure(*found) for found in self._referred(place, node))
            self._values[place] = node
        if size > _LARGEST:
            raise InputError(
                f"With its references filled in, {_dotted(place) or 'the config'} is over the limit of "
                f"{yaml_files.MAX_VALUES:,} values or 1 MB. Keep data in a file of its own."
            )
        self._sizes[place] = size
        return size

    def _referred(self, place: Place, text: str) -> list[tuple[Place, Any]]:
        found = []

        def look_up(match: re.Match[str]) -> str:
            keys = [*(place[: -len(match[1])] if match[1] else ()), *re.findall(r"[\w-]+", match[2])]
            reached: Place = ()
            node: Any = self._config
            for key in map(str, keys):
                if isinstance(node, str):  # a reference to what holds the rest
                    break
                children = _children(node)
                slot = int(key) if key not in children and key.isdecimal() else key
                if slot not in children:
                    return ""
                reached = (*reached, slot)
                node = children[slot]
            found.append((reached, node))
            could_be_a_key = isinstance(node, str | int) and re.fullmatch(r"[\w.-]{1,100}", str(node))
            return str(node) if could_be_a_key else ""

        count = 1
        while count:  # one reference may spell the key of another
            text, count = _REFERENCE.subn(look_up, text)
        return found

    def _evaluate(self, place: Place, text: str) -> tuple[Any, bool]:
        """What `text` gives at `place`, and whether it reads the environment."""
        from omegaconf import OmegaConf
        from omegaconf.resolvers import oc

        variables: list[str] = []

        def environment(*arguments: Any) -> Any:
            variables.append(arguments[0])
            return oc.env(*arguments)

        OmegaConf.register_new_resolver("oc.env", environment, replace=True)
        try:
            return trees.plain(self.read(place, text)), bool(variables)
        finally:
            OmegaConf.register_new_resolver("oc.env", oc.env, replace=True)

    def _pinned(self, place: Place, text: str) -> str:
        """`text` with the result of each resolver that does not read the environment in the place of its call."""
        from omegaconf import grammar_parser
        from omegaconf.grammar.gen.OmegaConfGrammarParser import OmegaConfGrammarParser as Grammar

        def calls(node: Any) -> Iterator[tuple[Any, Any]]:
            if isinstance(node, Grammar.InterpolationResolverContext):
                value, reads_environment = self._evaluate(place, text[node.start.start : node.stop.stop + 1])
                if not reads_environment:
                    yield node, value
                    return
            for child in getattr(node, "children", None) or ():
                yield from calls(child)

        for call, value in reversed(list(calls(grammar_parser.parse(text)))):
            holder = call.parentCtx.parentCtx
            # As all of another resolver's argument, the type of the result counts.
            is_argument = isinstance(holder, Grammar.PrimitiveContext) and holder.getChildCount() == 1
            is_bare = value is not None and re.fullmatch(r"[\w./:@%+-]+", str(value), re.ASCII)
            # No key is named none, so this gives the value, with its type and in any position.
            spelt = (
                str(value)
                if is_bare and not is_argument
                else f"${{oc.select:none,{literal(trees.escape(value))}}}"
            )
            text = text[: call.start.start] + spelt + text[call.stop.stop + 1 :]
        return text


def _children(node: Any) -> dict[Any, Any]:
    if isinstance(node, list):
        return dict(enumerate(node))
    return node if isinstance(node, dict) else {}


def _dotted(place: Place) -> str:
    return ".".join(map(str, place))


def _refusal(key: object, error: Exception) -> InputError:
    if unknown := _UNKNOWN.search(str(error)):
        return InputError(
            f"{key} uses the resolver {unknown[1]}, which is not registered. Call "
            f'OmegaConf.register_new_resolver("{unknown[1]}", ...) in ./hydra_plugins/resolvers.py.'
        )
    return InputError(f"{key} cannot be resolved: {str(error).splitlines()[0]}. Correct or set it.")


def literal(value: Any) -> str:
    """`value` in Hydra's grammar."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(literal, value))}]"
    if isinstance(value, str):
        return quoted(value)
    return "null" if value is None else str(value)


def quoted(text: str) -> str:
    """`text` as a string in Hydra's grammar."""
    return "'" + re.sub(r"(\\*)('|\Z)", lambda match: match[1] * 2 + ("\\'" if match[2] else ""), text) + "'"
