"""The `_target_`s that a config names: finding them, checking their arguments and calling them."""

import inspect
import pkgutil
from collections.abc import Callable, Collection, Mapping
from dataclasses import is_dataclass
from functools import partial
from typing import Any

from onward.config import trees
from onward.errors import InputError, suggest


def locate(target: Any, key: str, field: str = "_target_") -> Callable[..., Any]:
    """What the `field` of `key` names. An error raised by the code of its module passes through."""
    if callable(target):
        return target  # type: ignore[no-any-return]
    shown = f"{key}.{field}={target}"
    try:
        found = pkgutil.resolve_name(str(target))
    except ModuleNotFoundError as error:
        raise InputError(
            f"{shown} does not import: there is no module {error.name}. "
            "Check the spelling, install it, or launch from the folder that holds it."
        ) from None
    except AttributeError as error:
        if (
            not inspect.ismodule(error.obj) and not inspect.isclass(error.obj)
        ) or error.name not in target.split("."):
            raise
        if hasattr(error.obj, "__path__"):  # `resolve_name` hides a submodule's own failure to import
            _raise_import_failure(f"{error.obj.__name__}.{error.name}", shown)
        if target == "torch.optim.Muon":
            raise InputError(f"{key}=muon needs torch 2.9 or later. Upgrade it, or choose adamw.") from None
        names = [name for name in dir(error.obj) if not name.startswith("_")]
        raise InputError(f"{shown} does not exist. {suggest(str(error.name), names)}") from None
    except ValueError as error:
        if "invalid format" not in str(error):
            raise
        raise InputError(f"{shown} is not a dotted name. Write it as module.Name.") from None
    if not callable(found):
        raise InputError(f"{shown} cannot be called. Name a class or a function.")
    return found  # type: ignore[no-any-return]


def _raise_import_failure(module: str, shown: str) -> None:
    try:
        __import__(module)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise InputError(
                f"{shown} does not import: it needs the module {error.name}. Install it."
            ) from None


def parameters(target: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(target).parameters
    except ValueError:  # compiled code that does not say
        return {"anything": inspect.Parameter("anything", inspect.Parameter.VAR_KEYWORD)}


def is_variadic(parameter: inspect.Parameter) -> bool:
    return parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)


def inherited_parameters(target: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    """With those of its base classes, as far as a subclass passes `**kwargs` on."""
    found: dict[str, inspect.Parameter] = {}
    for each in target.__mro__[:-1] if isinstance(target, type) else [target]:
        own = parameters(each)
        found = {**own, **found}
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in own.values()):
            break
    return found


def check_arguments(
    target: Callable[..., Any], given: Collection[str], key: str, *, supplied: Collection[str] | None = ()
) -> None:
    """Refuse arguments that `target` does not take, and missing ones, unless `supplied` is None."""
    known = parameters(target)
    named = {name: each for name, each in known.items() if not is_variadic(each)}
    title = getattr(target, "__name__", repr(target))
    if not any(each.kind is each.VAR_KEYWORD for each in known.values()):
        for name in given:
            if name not in named:
                cure = (
                    f"{suggest(name, named, f'{key}.')} If a config file sets it, '~{key}.{name}' removes it."
                )
                raise InputError(f"{key}.{name} is not an argument of {title}. {cure}")
    for name, each in named.items():
        if supplied is not None and each.default is each.empty and name not in given and name not in supplied:
            raise InputError(f"{title} needs the argument {name}. Set {key}.{name}.")


def build(value: Any, key: str) -> Any:
    """`value` with each `_target_` in it instantiated."""
    if isinstance(value, list):
        return [build(item, key) for item in value]
    if not isinstance(value, Mapping):
        return value
    if "_target_" in value:
        return instantiate(value, key, {})
    return {name: build(item, f"{key}.{name}") for name, item in value.items()}


def instantiate(node: Mapping[str, Any], key: str, supplied: Mapping[str, Any]) -> Any:
    """Hydra's `instantiate`, with `supplied` as further arguments. A target's own error passes through."""
    import hydra

    locate(node["_target_"], key)
    try:
        # As a partial, so that what is supplied does not pass through OmegaConf.
        maker = hydra.utils.instantiate({"_convert_": "all", **_for_hydra(node), "_partial_": True})
        if maker.func is _call:
            maker = partial(*maker.args, **maker.keywords)
        if node.get("_partial_"):  # a plain one: Hydra's would run its checks again on every call
            return partial(maker.func, *maker.args, **maker.keywords, **supplied)
        if not maker.args:
            check_arguments(maker.func, [*maker.keywords, *supplied], key)
        return maker(**supplied)
    except hydra.errors.InstantiationException as wrapped:
        error: BaseException = wrapped
    while isinstance(error, hydra.errors.InstantiationException):
        if error.__cause__ is None:
            raise InputError(f"{key} cannot be built: {' '.join(str(error).split())}")
        error = error.__cause__
    raise error


def _for_hydra(value: Any) -> Any:
    """Keeps a script's values whole: Hydra turns tuples to lists, dataclasses to dicts and targets to names."""
    if isinstance(value, list):
        return [_for_hydra(item) for item in value]
    if isinstance(value, Mapping) and all(isinstance(name, str | int | float) for name in value):
        node = dict(value)
        if callable(node.get("_target_")):
            node.update(_target_=f"{__name__}._call", _args_=[node["_target_"], *node.get("_args_", ())])
        protect = trees.escape if node.get("_recursive_") is False else _for_hydra
        return {name: protect(item) for name, item in node.items()}
    special_text = isinstance(value, str) and ("${" in value or value == "???")
    if special_text or isinstance(value, tuple | Mapping) or is_dataclass(value):
        return _for_hydra({"_target_": lambda: value})
    return value


def _call(target: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return target(*args, **kwargs)
