"""Onward's interpolations, and the resolving of a stored config in the process that uses it."""

import os
import re
import sys
from collections.abc import Mapping
from datetime import datetime
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any, cast

from onward.errors import InputError

# Hydra imports this before it composes. A job imports it only if its stored config still needs it.
_OWN = "hydra_plugins.resolvers"
_UNKNOWN = re.compile(r"Unsupported interpolation type (\S+)")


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


def refusal(key: object, error: Exception, cure: str) -> InputError:
    if unknown := _UNKNOWN.search(str(error)):
        return InputError(
            f"{key} uses the resolver {unknown[1]}, which is not registered. Call "
            f'OmegaConf.register_new_resolver("{unknown[1]}", ...) in ./hydra_plugins/resolvers.py.'
        )
    return InputError(f"{key} cannot be resolved: {str(error).splitlines()[0]}. {cure}")


def resolve(config: Mapping[str, Any], key: str | None = None) -> Any:
    """A stored config, or its section `key`, with `${oc.env:...}` filled in. Never write the result down."""
    wanted = config if key is None else config.get(key)
    if "${" not in repr(wanted):
        return wanted
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    register()
    try:
        root = OmegaConf.create(dict(config))
        node = root if key is None else root[key]
        return cast(Any, OmegaConf.to_container(node, resolve=True) if OmegaConf.is_config(node) else node)
    except OmegaConfBaseException as error:
        if not _UNKNOWN.search(str(error)) or _OWN in sys.modules or find_spec(_OWN) is None:
            raise refusal(error.full_key, error, "Set it, and try again.") from None
    import_module(_OWN)
    return resolve(config, key)
