"""Finds or makes the run directory of a `Trainer` in a plain script."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from onward.errors import InputError, abridge
from onward.runs import changes, creation, status, stores
from onward.runs.directory import Run
from onward.settings import choices, fields, trees
from onward.settings.schema import OBJECT_KEYS, Settings


def open_run(given: Mapping[str, Any], settings: Settings, model: object) -> Run:
    config = trees.merge(fields.defaults(Settings), trees.plain(given))
    for group in ("optimizer", "scheduler"):
        config[group] = trees.plain(choices.of_run(group, settings))
    name = settings.run.name or type(model).__name__.lower()
    config["run"] = {**config["run"], "name": name}
    changes.check_store(config)
    path = creation.claim(replace(settings.run, name=name))
    if run := creation.create_run(path, config):
        stores.announce(run)
        return run
    run = Run.open(path)
    stored = run.config()
    config = {**{key: stored[key] for key in OBJECT_KEYS if key in stored}, **config, "run": stored["run"]}
    differences = trees.diff(trees.merge(fields.defaults(Settings), stored), config)
    # A script has no `onward resume`, so it may change the one setting that cannot be a mistake to change.
    if refused := [key for key in trees.keys_affecting_training(differences) if key != "duration"]:
        changes.show(differences)
        raise InputError(
            f"{run} was started with another {abridge(refused)}. Put that back to resume it, "
            f"or use a new run.dir, with init.path={run} for its weights."
        )
    if run.read().status != "finished" or "duration" in differences:
        status.enqueue(run)
        changes.show(run.change_config(config) if differences else {})
    return run
