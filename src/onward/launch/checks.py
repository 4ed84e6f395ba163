"""Refuses a config before anything is made or queued."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from onward.config import fields, options, resolvers, secrets, targets, trees
from onward.config.schema import OBJECT_KEYS, Settings, settings_in
from onward.errors import InputError, suggest
from onward.run import upgrade
from onward.run.directory import Run
from onward.tracking import destinations

if TYPE_CHECKING:
    from onward.launch.build_check import DataFacts


def settings_of(config: Mapping[str, Any]) -> Settings:
    """The checks that need no torch, so that a typing mistake is answered at once."""
    known = {*fields.defaults(Settings), *OBJECT_KEYS}
    for key in config:
        if key not in known:
            raise InputError(f"{key} is not a setting. {suggest(str(key), {*known, *options.GROUPS})}")
    try:
        settings = fields.fill(Settings, settings_in(upgrade.with_direction(resolvers.resolve(config))))
        destinations.check_config(config)
    except InputError as error:
        raise InputError(secrets.redact(str(error), config)) from None
    return settings


class Checker:
    """The checks that import the user's code. Runs of a sweep that share a part have it checked once."""

    def __init__(self, is_awaited: Callable[[object], bool] | None = None) -> None:
        self._is_awaited = is_awaited  # of a value, whether it names what an earlier stage is yet to make
        self._passed: set[str] = set()
        self._data: dict[str, DataFacts | None] = {}  # None: its build raised an error

    def _is_new(self, *parts: object) -> bool:
        known = len(self._passed)
        self._passed.add(repr(parts))
        return len(self._passed) > known

    def check(
        self, stored: Mapping[str, Any], settings: Settings, run: Run | None, *, build: bool
    ) -> "DataFacts | None":
        config = resolvers.resolve(stored)
        try:
            is_new = run is None and not upgrade.stored_in(config["run"])
            self.check_targets(
                config, settings, plateaus=is_new
            )  # else the job judges them, by the run's age
            if build:
                self._try_building(config, settings, run)
        except InputError as error:
            raise InputError(secrets.redact(str(error), stored)) from None
        return self._data.get(_data_key(config))

    def check_targets(self, config: Mapping[str, Any], settings: Settings, *, plateaus: bool = False) -> None:
        from onward.optim import optimizers, schedule
        from onward.train import from_config

        from_model = not config.get("data") and from_config.data_adapter(config)
        for key in ("model", "task") if from_model else ("model", "data", "task"):
            if self._is_new(key, config.get(key)):
                from_config.target_of(config, key)
                from_config.check_node(config[key], key, complete=False)
        for key, node in from_config.hook_nodes(config).items():
            from_config.check_node(node, key)
        for name in {"default", *settings.components}:
            _, optimizer, scheduler = options.of_component(name, settings)
            if self._is_new(optimizer.spec, scheduler.spec):
                optimizers.check(optimizer)
                schedule.check(scheduler)
            if plateaus and (contradiction := schedule.describe_contradiction(scheduler, settings.eval)):
                raise InputError(contradiction)

    def _try_building(self, config: Mapping[str, Any], settings: Settings, run: Run | None) -> None:
        from onward.launch import build_check
        from onward.train import from_config

        matches = {name: component.match for name, component in settings.components.items()}
        built = [config.get(key) for key in ("data", "model", "task", "hooks", "init")]
        key = _data_key(config)
        awaited = self._awaited(config)
        if "init" in awaited:
            settings = replace(settings, init=replace(settings.init, path=None))
        try:
            if key not in self._data and "data" not in awaited:
                self._data[key] = None
                self._data[key] = build_check.build_data(config, settings, run)
            data = self._data.get(key)
            if (data is None and "data" not in awaited) or not self._is_new(
                built, matches, settings.eval.metric, settings.memory.meta_init
            ):
                return
            if awaited.isdisjoint({"task", "hooks"}):
                task = from_config.build_task(config, settings.seed)
                hooks = from_config.build_hooks(config, settings.seed)
                from_config.check_metric(settings.eval.metric, task, hooks)
        except InputError:
            raise
        except Exception as error:
            build_check.warn(f"{type(error).__name__}: {error}")
        else:
            if data and "model" not in awaited:
                build_check.check_model(config, settings, data.info)

    def _awaited(self, config: Mapping[str, Any]) -> set[str]:
        """The sections that cannot be built yet. Data that takes the tokenizer of `init.path` waits for that."""
        from onward.train import from_config

        if self._is_awaited is None:
            return set()
        flat = trees.flatten(config, lists=True)
        found = {trees.section(key) for key, value in flat.items() if self._is_awaited(value)}
        if "init" in found and "tokenizer_json" in targets.parameters(from_config.target_of(config, "data")):
            found.add("data")
        return found


def _data_key(config: Mapping[str, Any]) -> str:
    return repr([config.get("data") or config.get("model"), config["init"], config.get("data_seed")])
