"""Works a config's interpolations out, once, at launch. What reads the environment is left for the job."""

import os
import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from omegaconf import OmegaConf, grammar_parser
from omegaconf.errors import OmegaConfBaseException
from omegaconf.grammar.gen.OmegaConfGrammarParser import OmegaConfGrammarParser as Grammar
from omegaconf.resolvers import oc

from onward.config import resolvers, trees, yaml_files
from onward.config.overrides import quoted
from onward.errors import InputError

Place = tuple[Any, ...]

_REFERENCE = re.compile(r"\$\{\s*(?:oc\.(?!env)[\w.]+:\s*['\"]?)?(\.*)([\w.\[\]-]+)['\"]?\s*[,}]")
# A config's size is that of its texts, and this much for each value.
_VALUE = 100
_LARGEST = yaml_files.MAX_VALUES * _VALUE + yaml_files.MAX_BYTES


def resolve(config: dict[str, Any]) -> dict[str, Any]:
    try:
        resolved: dict[str, Any] = _Resolver(config).resolve()
    except RecursionError:
        raise InputError(
            "The config's references form too long a chain. Refer to the value itself."
        ) from None
    yaml_files.check_size(resolved, "With its references filled in, the config")
    return resolved


class _Resolver:
    """Owns one config as OmegaConf sees it."""

    def __init__(self, config: dict[str, Any]) -> None:
        self._config = config
        self._sizes: dict[Place, int] = {}
        self._values: dict[Place, Any] = {}  # of the interpolations, each after those that it refers to

    @cached_property
    def _root(self) -> Any:  # slow, and many configs have nothing to resolve
        return OmegaConf.create(self._config)

    def resolve(self) -> Any:
        self._measure((), self._config)
        for place, text in self._values.items():
            value, reads_environment = self._evaluate(place, text)
            self._values[place] = self._pinned(place, text) if reads_environment else trees.escape(value)
            self._parent(place)[place[-1]] = self._values[place]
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
        if isinstance(node, dict | list):
            items = node.items() if isinstance(node, dict) else enumerate(node)
            size += sum(self._measure((*place, key), item) for key, item in items)
        elif isinstance(node, str) and "${" in node:
            size += sum(self._measure(*found) for found in self._referred(place, node))
            self._values[place] = node
        if size > _LARGEST:
            raise InputError(
                f"With its references filled in, {'.'.join(map(str, place)) or 'the config'} is over the limit of "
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
                items = (
                    node
                    if isinstance(node, dict)
                    else dict(enumerate(node))
                    if isinstance(node, list)
                    else {}
                )
                slot = int(key) if key not in items and key.isdecimal() else key
                if slot not in items:
                    return ""
                reached = (*reached, slot)
                node = items[slot]
            found.append((reached, node))
            return (
                str(node) if isinstance(node, str | int) and re.fullmatch(r"[\w.-]{1,100}", str(node)) else ""
            )

        count = 1
        while count:  # one reference may spell the key of another
            text, count = _REFERENCE.subn(look_up, text)
        return found

    def _parent(self, place: Place) -> Any:
        node = self._root
        for key in place[:-1]:
            node = node[key]
        return node

    def _evaluate(self, place: Place, text: str) -> tuple[Any, bool]:
        """What `text` gives at `place`, and whether it reads the environment."""
        read: list[str] = []

        def environment(*arguments: Any) -> Any:
            read.append(arguments[0])
            return oc.env(*arguments)

        OmegaConf.register_new_resolver("oc.env", environment, replace=True)
        try:
            parent = self._parent(place)
            parent[place[-1]] = text
            node = parent[place[-1]]
            node = OmegaConf.to_container(node, resolve=True) if OmegaConf.is_config(node) else node
        except OmegaConfBaseException as error:
            key = getattr(error, "full_key", None) or ".".join(map(str, place))
            raise resolvers.refusal(key, error, "Correct or set it.") from None
        finally:
            OmegaConf.register_new_resolver("oc.env", oc.env, replace=True)
        return trees.plain(node), bool(read)

    def _pinned(self, place: Place, text: str) -> str:
        """`text` with the result of each resolver that does not read the environment in the place of its call."""

        def calls(node: Any) -> Iterator[tuple[Any, Any]]:
            if isinstance(node, Grammar.InterpolationResolverContext):
                value, reads_environment = self._evaluate(place, text[node.start.start : node.stop.stop + 1])
                if not reads_environment:
                    yield node, value
                    return
            for child in getattr(node, "children", None) or ():
                yield from calls(child)

        for call, value in reversed(list(calls(grammar_parser.parse(text)))):
            if (
                value is not None
                and re.fullmatch(r"[\w./:@%+-]+", str(value), re.ASCII)
                and not _is_argument(call)
            ):
                spelt = str(value)
            else:  # no key has this name, so it gives the value, with its type and in any position
                spelt = f"${{oc.select:none,{_literal(value)}}}"
            text = text[: call.start.start] + spelt + text[call.stop.stop + 1 :]
        return text


def _is_argument(call: Any) -> bool:
    """Whether it is all of another resolver's argument, where the type of its result counts."""
    holder = call.parentCtx.parentCtx
    return isinstance(holder, Grammar.PrimitiveContext) and holder.getChildCount() == 1


def _literal(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_literal, value))}]"
    if isinstance(value, str):
        return quoted(trees.escape(value))
    return "null" if value is None else str(value)
