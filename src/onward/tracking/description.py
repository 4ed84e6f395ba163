"""What MLflow is told about a run besides its points: its experiment, name, params and tags."""

import shlex
from functools import lru_cache
from pathlib import Path
from typing import Any

from onward.config import fields, trees
from onward.config.launcher import LauncherSettings
from onward.errors import InputError, abridge
from onward.run import events
from onward.run.directory import Run
from onward.run.record import Record
from onward.search import varying
from onward.search.sweep import Sweep
from onward.tracking import names, stores
from onward.tracking.labels import as_text

# Tags that a later attempt may make untrue.
PASSING_TAGS = ("onward.error", "onward.warning", "onward.events")
_MOST_EVENTS = 10
_ALWAYS_USED = ("kind", "ranks")
_USED_LOCALLY = ("max_parallel", "runs_per_gpu", "retries")


def experiment(record: Record, config: dict[str, Any]) -> str:
    # The runs of a sweep may differ in name, and nest only within one experiment.
    default = record.sweep["name"].rpartition("/")[0] if record.sweep else record.name
    name = str(stores.setting(config, "experiment") or "").strip() or default or record.name
    return names.value(name, 240)


def chosen_experiment(config: dict[str, Any]) -> str:
    """`mlflow.experiment` as it is stored, which is the same in every shell."""
    return names.value((config.get("mlflow") or {}).get("experiment"))


def title(run: Run, record: Record, config: dict[str, Any], status: str = "") -> str:
    """A legend shows only its start, so that has the swept values. MLflow has one icon for all early ends."""
    words = (f"{key}={varying.text(value, 4)}" for key, value in swept_values(run, record, config).items())
    values = abridge(words, 4)
    name = stores.conceal(f"{values} ({place(run, record)})", config) if values else place(run, record)
    return f"[{status}] {name}" if status in ("paused", "lost", "failed", "pruned") else name


def swept_values(run: Run, record: Record, config: dict[str, Any]) -> dict[str, Any]:
    sweep = Sweep(run.path.parent)
    if not record.sweep or not sweep.exists():
        return {}
    keys, options = _swept(sweep.path, sweep.file.stat().st_mtime_ns)
    flat = {**_settings(record, config), **options.get(run.path.name, {})}
    return {key: flat[key] for key in keys if key in flat}


@lru_cache(maxsize=64)
def _swept(folder: Path, version: int) -> tuple[list[str], varying.Table]:
    sweep = Sweep(folder)
    try:
        table = sweep.read().get("swept") or varying.read(folder, sweep.records())
    except InputError:  # a damaged record, which `onward sync` reports for that run
        return [], {}
    keys = sorted(next(iter(table.values()), {}), key=lambda key: not key.endswith("._target_"))
    return keys, varying.axes_of(folder).options


def untried_changes(record: Record) -> list[trees.Diff]:
    """Those that no attempt has used yet. They may turn out to belong to the MLflow run that supersedes this."""
    return [each["changes"] for each in record.config_history if each["attempt"] >= len(record.attempts) > 0]


def _settings(record: Record, config: dict[str, Any]) -> dict[str, Any]:
    """By dotted key, as the newest attempt had them."""
    flat = trees.flatten(config)
    for changes in reversed(untried_changes(record)):
        for key, (old, _) in changes.items():
            if "[" in key or old == trees.ABSENT:  # of a list, the history has only the items that changed
                flat.pop(key.partition("[")[0], None)
            else:
                flat[key] = old
    return dict(trees.without_secrets(flat))


def note(run: Run, record: Record, config: dict[str, Any], status: str) -> str:
    """What a person wants to know first, in Markdown."""
    cause = stores.conceal(record.cause() or "see the log", config)[:1000]
    lines = {
        "failed": [f"**Failed** at step {record.step}: {as_text(cause)}"],
        "lost": [f"**Lost** after step {record.step}: its process was killed, or its node went away."],
        "paused": [f"**Paused** at step {record.step}."],
        "pruned": [f"**Pruned** by its search at step {record.step}."],
        "finished": [f"**Finished** at step {record.step}."],
    }.get(status, [f"**{status.capitalize()}**."])
    if status in ("lost", "paused") or (status == "failed" and not _names_its_cure(record)):
        lines.append(f"Carry on with: onward resume {as_text(shlex.quote(str(run.path)))}")
    if record.best and status != "running":
        best = record.best
        lines.append(f"Best {as_text(best['metric'])}: {float(best['value']):.5g}, at step {best['step']}.")
    return "\n\n".join(
        [*lines, *(f"**Warning:** {as_text(stores.conceal(each, config))}" for each in record.all_warnings())]
    )


def _names_its_cure(record: Record) -> bool:
    """Onward's own errors do, in one line, and the cure may be anything but a resume. Others have a traceback."""
    return record.failed_for_good() and bool(record.attempts) and record.attempts[-1].error == record.cause()


def current_values(run: Run, record: Record, config: dict[str, Any]) -> dict[str, str]:
    """As tags, since a param cannot change: each setting that is swept, or that a resume has changed."""
    changed = {key.partition("[")[0] for entry in record.config_history for key in entry["changes"]}
    values = {key: value for key, value in _settings(record, config).items() if key in changed}
    values.update(swept_values(run, record, config))
    return {
        names.key(key): names.value(value) for key, value in values.items() if not key.startswith("mlflow.")
    }


def owner(path: Path) -> str:
    try:
        return path.owner()
    except KeyError:  # a container may not know the name
        return str(path.stat().st_uid)


def place(run: Run, record: Record) -> str:
    return f"{record.sweep['name'].rpartition('/')[2]}/{run.path.name}" if record.sweep else run.path.name


def params(record: Record, config: dict[str, Any]) -> dict[str, str]:
    flat = _settings(record, config)
    for name, default in fields.defaults(LauncherSettings).items():
        is_read = flat.get("launcher.kind") != "local" or name in _USED_LOCALLY
        for key in [key for key in flat if f"{key}.".startswith(f"launcher.{name}.")]:
            if name not in _ALWAYS_USED and (flat[key] == default or not is_read):
                del flat[key]
    return {names.key(name): names.value(value) for name, value in flat.items()}


def tags(run: Run, record: Record, config: dict[str, Any]) -> dict[str, str]:
    attempt = record.attempts[-1] if record.attempts else None
    process = attempt or record.ticket
    found = {
        "mlflow.source.git.commit": record.git_commit,
        "mlflow.user": owner(run.path),
        "mlflow.source.name": "onward",
        "mlflow.source.type": "LOCAL",
        "onward.command": record.command,
        "onward.dir": run.path,
        "onward.attempts": len(record.attempts),
        "onward.host": process and process.host,
        "onward.slurm_job": process and process.slurm_job,
        "onward.device": attempt and attempt.device,
        "onward.error": record.cause() or None,
        "onward.warning": record.warning,
        "onward.events": _events(run, record),
        "onward.forked_from": record.forked_from and "{id} at step {step}".format(**record.forked_from),
    }
    return {
        name: names.value(stores.conceal(str(value), config))
        for name, value in found.items()
        if value is not None
    }


def _events(run: Run, record: Record) -> str | None:
    if not record.events:
        return None
    return " ".join(
        [f"{events.summarise(record.events)}.", *events.describe(events.read(run.events), _MOST_EVENTS)]
    )


def ended(record: Record) -> float:
    return record.attempts[-1].heartbeat if record.attempts else record.created
