"""Finds or makes the run directory of a `Trainer` in a plain script."""

import json
import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from onward.config import options, trees
from onward.config.schema import OBJECT_KEYS, Settings
from onward.errors import InputError, abridge
from onward.parallel import strategy
from onward.run import changes, creation, disk, files, logs, placement, status
from onward.run.directory import Run
from onward.tracking import destinations

log = logging.getLogger(__name__)


def open_run(given: Mapping[str, Any], settings: Settings, model: object, identity: Mapping[str, str]) -> Run:
    """`identity` has a digest for each of the script's objects."""
    strategy.build(settings, placement.own().size)
    config = trees.with_defaults(trees.plain(given))
    config["strategy"] = trees.plain(options.stored_strategy(settings.strategy))
    for group in ("optimizer", "scheduler"):
        config[group] = trees.plain(options.of_run(group, settings))
    name = settings.run.name or type(model).__name__.lower()
    config["run"] = {**config["run"], "name": name}
    destinations.check_config(config)
    changes.check_secrets(config, settings.run.dir)
    path = creation.claim(replace(settings.run, name=name))
    if run := creation.create_run(path, config):
        files.write_atomically(run.path / "script.json", files.to_json(dict(identity)))
        destinations.announce(run)
        return run
    run = Run.open(path)
    stored = run.config()
    config = {**{key: stored[key] for key in OBJECT_KEYS if key in stored}, **config, "run": stored["run"]}
    config["data_seed"] = stored["data_seed"]  # of a run that a config began
    differences = trees.diff(stored, config)
    # A script has no `onward resume`, so it may change the one setting that cannot be a mistake to change.
    refused = [key for key in trees.keys_affecting_training(differences) if key != "duration"]
    if refused and not run.read().failed_before_saving():
        changes.show(differences)
        raise InputError(
            f"{run} was started with another {abridge(refused)}. Put that back to resume it, "
            f"or use a new run.dir, with init.path={run} for its weights."
        )
    trains = run.read().status != "finished" or "duration" in differences
    with logs.keeping(run):
        _compare(run, identity, trains=trains)
    if trains:
        status.enqueue(run)
        changes.show(run.change_config(config) if differences else {})
    return run


def _compare(run: Run, identity: Mapping[str, str], *, trains: bool) -> None:
    """Code may be mended before a run carries on, but a finished run is not the result of other code."""
    path = run.path / "script.json"
    stored = json.loads(disk.read_bytes(path)) if path.exists() else {}
    differing = {key.partition("@")[0] for key in identity if stored.get(key, identity[key]) != identity[key]}
    # A script that does not seed its model has other starting weights each time.
    names = abridge(sorted(differing - {"starting weights"}))
    if names and not trains:
        raise InputError(
            f"{run} holds the result of a job with another {names}. Give each job its own run.dir. "
            f"For that run's weights, use init.path={run} or `onward export`."
        )
    if names:
        text = f"{run} was started with another {names}, and carries on with this script's."
        log.warning(text, extra={"kept": True})
    elif differing and not trains:
        log.warning(f"{run} started from other weights than this model's. For a new job, use a new run.dir.")
    if trains:
        files.write_atomically(path, files.to_json({**stored, **identity}))
