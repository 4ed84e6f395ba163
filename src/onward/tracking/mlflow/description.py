"""What MLflow is told about a run besides its points: its experiment, name, params and tags."""

import re
import shlex
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onward.config import direction, fields
from onward.config.launcher import LauncherSettings
from onward.errors import InputError, abridge
from onward.run import events
from onward.run.record import Record
from onward.search import varying
from onward.search.sweep import Sweep
from onward.tracking.mlflow import names, uris
from onward.tracking.mlflow.names import as_text
from onward.tracking.tracker import TrackedRun

if TYPE_CHECKING:
    from mlflow.entities import Run as MlflowRun

# Tags that a later attempt may make untrue.
PASSING_TAGS = ("onward.error", "onward.warning", "onward.events")
_MOST_EVENTS = 10
_ALWAYS_USED = ("kind", "ranks")
_USED_LOCALLY = ("max_parallel", "runs_per_gpu", "retries")


def rule(config: dict[str, Any]) -> tuple[str, str]:
    """`eval.metric` and `eval.mode`."""
    given = config.get("eval") or {}
    metric = str(given.get("metric") or "val/loss")
    return metric, str(given.get("mode") or direction.of_name(metric) or "min")


def experiments(run: TrackedRun, user: str | None) -> list[str]:
    """The run goes to the first of these that takes it. A server may let only its creator add to one."""
    if chosen := str(uris.setting(run.config, "experiment") or "").strip():
        return [names.value(chosen, 240)]
    # The runs of a sweep may differ in name, and nest only within one experiment.
    default = (run.sweep or "").rpartition("/")[0] or run.record.name
    if run.pipeline:
        default = run.pipeline.read().name
    return [names.value(name, 240) for name in (default, f"{default} ({user or owner(run.path)})")]


def chosen_experiment(run: TrackedRun) -> str:
    """`mlflow.experiment` as it is stored, which is the same in every shell."""
    return names.value((run.config.get("mlflow") or {}).get("experiment"))


def title(run: TrackedRun) -> str:
    """A legend shows only its start, so that has the swept values."""
    values = abridge((f"{key}={varying.text(value, 4)}" for key, value in _swept_values(run).items()), 4)
    return run.conceal(f"{values} ({run.name})") if values else run.name


def marked_title(run: TrackedRun) -> str:
    """MLflow has one icon for all early ends."""
    return (
        f"[{run.status}] {title(run)}" if run.status in ("paused", "lost", "failed", "pruned") else title(run)
    )


def _swept_values(run: TrackedRun) -> dict[str, Any]:
    sweep = Sweep(run.path.parent)
    if not run.sweep or not sweep.exists():
        return {}
    keys, options = _swept(sweep.path, sweep.file.stat().st_mtime_ns)
    flat = {**run.settings, **options.get(run.path.name, {})}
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


def link(text: str, target: "MlflowRun") -> str:
    return f"[{as_text(text)}](#/experiments/{target.info.experiment_id}/runs/{target.info.run_id})"


def note(run: TrackedRun, source: "MlflowRun | None" = None) -> str:
    """What a person wants to know first, in Markdown. `source` is the run that it started from."""
    record = run.record
    status = run.status
    cause = run.conceal(record.cause() or "see the log")[:1000]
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
    if source and (origin := record.started_from or record.forked_from):
        name = re.sub(r"^\[\w+\] ", "", source.info.run_name)  # less its status, which may change
        lines.insert(1, f"Started from step {origin['step']} of {link(name, source)}.")
    return "\n\n".join(
        [*lines, *(f"**Warning:** {as_text(run.conceal(each))}" for each in record.all_warnings())]
    )


def _names_its_cure(record: Record) -> bool:
    """Onward's own errors do, in one line, and the cure may be anything but a resume. Others have a traceback."""
    return record.failed_for_good() and bool(record.attempts) and record.attempts[-1].error == record.cause()


def current_values(run: TrackedRun) -> dict[str, str]:
    """As tags, since a param cannot change: each setting that is swept, or that a resume has changed."""
    changed = {key.partition("[")[0] for entry in run.record.config_history for key in entry["changes"]}
    values = {key: value for key, value in run.settings.items() if key in changed}
    values.update(_swept_values(run))
    return {
        names.key(key): names.value(value) for key, value in values.items() if not key.startswith("mlflow.")
    }


def owner(path: Path) -> str:
    try:
        return path.owner()
    except KeyError:  # a container may not know the name
        return str(path.stat().st_uid)


def params(run: TrackedRun) -> dict[str, str]:
    flat = run.settings
    is_local = flat.get("launcher.kind") == "local" and "launcher._target_" not in flat
    for name, default in fields.defaults(LauncherSettings).items():
        is_read = not is_local or name in _USED_LOCALLY
        for key in [key for key in flat if f"{key}.".startswith(f"launcher.{name}.")]:
            if name not in _ALWAYS_USED and (flat[key] == default or not is_read):
                del flat[key]
    return {names.key(name): names.value(value) for name, value in flat.items()}


def tags(run: TrackedRun) -> dict[str, str]:
    record = run.record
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
        "onward.events": _events(run),
        "onward.forked_from": record.forked_from and "{id} at step {step}".format(**record.forked_from),
    }
    return {name: names.value(run.conceal(str(value))) for name, value in found.items() if value is not None}


def _events(run: TrackedRun) -> str | None:
    if not run.record.events:
        return None
    each = events.describe(events.read(run.directory.events), _MOST_EVENTS)
    return " ".join([f"{events.summarise(run.record.events)}.", *each])


def ended(record: Record) -> float:
    return record.attempts[-1].heartbeat if record.attempts else record.created
