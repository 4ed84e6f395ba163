"""What MLflow is told about a run besides its points: its experiment, name, params and tags."""

from typing import Any

from onward.runs import events, stores
from onward.runs.directory import Run
from onward.runs.record import Record
from onward.settings import trees
from onward.tracking import names

# Tags that a later attempt may make untrue.
PASSING_TAGS = ("onward.warning", "onward.events")
_MOST_EVENTS = 10


def experiment(record: Record, config: dict[str, Any]) -> str:
    # The runs of a sweep may differ in name, and nest only within one experiment.
    default = record.sweep["name"].rpartition("/")[0] if record.sweep else record.name
    name = str(stores.setting(config, "experiment") or "").strip() or default or record.name
    return names.value(name, 240)


def chosen_experiment(config: dict[str, Any]) -> str:
    """`mlflow.experiment` as it is stored, which is the same in every shell."""
    return names.value((config.get("mlflow") or {}).get("experiment"))


def title(run: Run, record: Record) -> str:
    return f"{record.sweep['name'].rpartition('/')[2]}/{run.path.name}" if record.sweep else run.path.name


def params(config: dict[str, Any]) -> dict[str, str]:
    return {
        names.key(name): names.value(trees.redact(str(value), {}))
        for name, value in trees.flatten(config).items()
    }


def tags(run: Run, record: Record, config: dict[str, Any]) -> dict[str, str]:
    attempt = record.attempts[-1] if record.attempts else None
    process = attempt or record.ticket
    found = {
        "mlflow.source.git.commit": record.git_commit,
        "mlflow.source.name": "onward",
        "mlflow.source.type": "LOCAL",
        "onward.command": record.command,
        "onward.dir": run.path,
        "onward.attempts": len(record.attempts),
        "onward.host": process and process.host,
        "onward.slurm_job": process and process.slurm_job,
        "onward.device": attempt and attempt.device,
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
