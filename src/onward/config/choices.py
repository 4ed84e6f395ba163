"""Resolves the strategy, and each component's optimizer and scheduler, so that the engine is handed callables."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from onward.config import fields, options
from onward.config.schema import ComponentSettings, Settings
from onward.errors import InputError, suggest

_DEFAULTS = {"optimizer": "adamw", "scheduler": "cosine"}
# Runs store these by name. Frozen code has no conf/ to look them up in.
_STRATEGIES = {
    "single": "onward.parallel.strategy.Single",
    "ddp": "onward.parallel.ddp.DDP",
    "fsdp": "onward.parallel.fsdp.FSDP",
    "hsdp": "onward.parallel.fsdp.HSDP",
}


class Choice:
    """An optimizer, scheduler or strategy: what to call, with which arguments, and the key that chose it."""

    def __init__(self, spec: Mapping[str, Any], key: str) -> None:
        self.spec = spec
        self.key = key
        self.target = options.locate(spec["_target_"], key)
        self.given = {name: value for name, value in spec.items() if name != "_target_"}

    def replace(self, *without: str, **changes: Any) -> "Choice":
        kept = {name: value for name, value in self.spec.items() if name not in without}
        return Choice({**kept, **changes}, self.key)

    def arguments(self, *without: str) -> dict[str, Any]:
        """With any nested `_target_` built anew."""
        wanted = {name: value for name, value in self.given.items() if name not in without}
        # SAM and its like build this one themselves, so it is handed over unbuilt.
        if isinstance(base := wanted.get("base_optimizer"), Mapping):
            wanted["base_optimizer"] = {"_partial_": True, **base}
        elif isinstance(base, str) and "." in base:
            wanted["base_optimizer"] = options.locate(base, f"{self.key}.base_optimizer")
        return dict(options.build(wanted, self.key))

    def inner(self, name: str) -> "Choice":
        """The optimizer under `name`: Muon's `rest`, or the one that a wrapper wraps. It inherits what is decayed."""
        key = f"{self.key}.{name}"
        own = self.given.get(name, {})
        if isinstance(own, str) and "." in own:
            own = {"_target_": own}
        spec = options.expand("optimizer", own, "adamw", key)
        written = own if isinstance(own, Mapping) else getattr(own, "keywords", {})
        if "lr" in written:
            raise InputError(
                f"{key}.lr is not used, since Onward gives the optimizer its rate. Set lr instead."
            )
        for setting in {"weight_decay", "no_decay"} & self.given.keys() - written.keys():
            spec[setting] = self.given[setting]
        return Choice(spec, key)


class Choices(NamedTuple):
    """All that the settings say of one component."""

    own: ComponentSettings
    optimizer: Choice
    scheduler: Choice


def of_run(group: str, settings: Settings) -> dict[str, Any]:
    return options.expand(group, getattr(settings, group) or options.IF_NULL[group], _DEFAULTS[group], group)


def of_component(name: str, settings: Settings) -> Choices:
    own = settings.components.get(name) or fields.fill(ComponentSettings, {})
    keys = {
        group: group if getattr(own, group) is None else f"components.{name}.{group}" for group in _DEFAULTS
    }
    optimizer, scheduler = (
        options.expand(group, getattr(own, group) or {}, of_run(group, settings), key)
        for group, key in keys.items()
    )
    if optimizer.pop("lr", None) not in (None, settings.lr, own.lr):
        cure = "lr" if own.optimizer is None else f"components.{name}.lr"
        raise InputError(
            f"{keys['optimizer']}.lr is not used, since Onward gives the optimizer its rate. Set {cure} instead."
        )
    if own.weight_decay is not None:
        optimizer["weight_decay"] = own.weight_decay
    return Choices(own, Choice(optimizer, keys["optimizer"]), Choice(scheduler, keys["scheduler"]))


def of_strategy(value: Any) -> dict[str, Any]:
    """As a mapping with a `_target_`. `value` may also be a dotted name, or a script's own object."""
    if isinstance(value, str):
        target = _STRATEGIES.get(value.lower(), value)
        if "." in target:
            return {"_target_": target}
        if value not in (known := [*_STRATEGIES, *options.files("strategy")]):
            raise InputError(f"strategy={value} is not a choice. {suggest(value, known)}")
    elif not (isinstance(value, Mapping) or callable(value)):
        return {"_target_": lambda: value}
    return options.expand("strategy", value, {"_target_": _STRATEGIES["ddp"]}, "strategy")


def stored_strategy(value: Any) -> Any:
    """As a run's config holds it. The user's option is written out, so that a queued run depends on no file."""
    is_option = isinstance(value, str) and value.lower() not in _STRATEGIES and "${" not in value
    return of_strategy(value) if is_option else value
