"""`onward status`: the runs below a path, as tables, JSON or CSV."""

import logging
import shlex
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

from onward.cli import costs, listing, scores, stages, tables
from onward.cli.formats import write_csv
from onward.cli.listing import Folder, Row
from onward.errors import InputError
from onward.run import events, files
from onward.run.bill import Ledger
from onward.run.directory import Run, default_root, find_runs, walk
from onward.run.pipeline import Pipeline
from onward.run.status import Queue
from onward.search.sweep import Sweep
from onward.tracking import mirror

log = logging.getLogger(__name__)


def status(arguments: Namespace) -> int:
    path = Path(arguments.path or default_root()).expanduser()
    found = walk(path)
    runs = [each for each in found if isinstance(each, Run)]
    if arguments.path and not runs and not path.is_dir():
        raise InputError(f"{path} is not a folder. Name a run, a sweep or a folder of them.")
    if arguments.json and arguments.csv:
        raise InputError("--json and --csv are two forms of one table. Choose one.")
    if arguments.stages and arguments.groups:
        raise InputError("--stages and --groups are two different tables. Choose one.")
    queue = Queue()
    pipelines = stages.at(path, [each for each in found if isinstance(each, Path)], queue)
    folders = [] if arguments.stages else listing.folders(runs, queue)
    rows = [row for folder in folders for row in folder.rows]
    ledger = Ledger([*(run.path for run in runs), *(each[0].pipeline.path for each in pipelines)])
    staged = [each.as_json(ledger) for pipeline in pipelines for each in pipeline]
    if arguments.json and arguments.stages:
        print(files.to_json(staged), end="")
    elif arguments.json:
        waits = {each["dir"]: each["waits_for"] for each in staged}
        listed = [
            _as_json(row, waits.get(str(each.path), []), ledger) for each in folders for row in each.rows
        ]
        print(files.to_json(_groups(folders, ledger) if arguments.groups else listed), end="")
    elif arguments.csv and arguments.groups:
        write_csv([{**each.pop("settings"), **costs.cells(each)} for each in _groups(folders, ledger)])
    elif arguments.csv:
        write_csv(
            list(map(costs.cells, staged if arguments.stages else (_as_cells(row, ledger) for row in rows)))
        )
    elif folders or pipelines:
        log.info(_render(pipelines, folders, ledger, only_groups=arguments.groups))
    elif arguments.stages:
        log.info(f"There are no pipelines below {path}. `onward pipeline` starts one.")
    else:
        log.info(f"There are no runs below {path}. `onward train` starts one.")
    return 0


def _render(
    pipelines: list[list[stages.Row]], folders: list[Folder], ledger: Ledger, *, only_groups: bool = False
) -> str:
    """A pipeline's table stands for the runs of its stages that wait, and follows those of the others."""
    left = {each.path: each for each in folders}
    render = partial(tables.render, ledger=ledger, only_groups=only_groups)
    parts = []
    for rows in pipelines:
        own = [left.pop(row.folder.path) for row in rows if row.folder.path in left]
        shown = [each for each in own if len(rows) == 1 or not each.rows[0].waits_for_stage]
        parts += [*map(render, shown), stages.render(rows, ledger)]
    return "\n\n".join([*map(render, left.values()), *parts])


def show_pipeline(pipeline: Pipeline) -> None:
    """Print how a pipeline stands after a launch, with the results so far."""
    queue = Queue()
    rows = stages.at(pipeline.path, [pipeline.path], queue)
    runs = find_runs(pipeline.path)
    log.info(_render(rows, listing.folders(runs, queue), Ledger([pipeline.path])))
    scores.show(pipeline.path)
    if runs:
        mirror.advise(runs, Run(pipeline.path))
        log.info(f"See the curves with: {mirror.hint(Run(pipeline.path))}")


def show_sweep(path: Path | None) -> None:
    """Print how a sweep's runs stand after a launch, if it has any."""
    runs = Sweep(path).runs() if path else []
    if not runs:
        return
    sweep = Run(runs[0].path.parent)
    if all(run.read().status == "queued" for run in runs):
        log.info(f"Follow them with: onward status {shlex.quote(str(sweep))}")
    else:
        (folder,) = listing.folders(runs)
        log.info(tables.render(folder, Ledger([sweep.path])))
        mirror.advise(runs, sweep)
        if folder.sweep.figure.exists():
            log.info(f"The sweep's figure is {Run(folder.sweep.figure)}")
    log.info(f"See the curves with: {mirror.hint(sweep)}")


def _groups(folders: list[Folder], ledger: Ledger) -> list[dict[str, Any]]:
    return [
        {
            **({"dir": str(folder.path)} if len(folders) > 1 else {}),
            **_stage(folder.rows[0]),
            "settings": group.settings,
            "runs": len(group.counted),
            "mean": group.mean,
            "std": group.deviation,
            "unfinished": group.unfinished,
            **tables.bill_of(group.entries, ledger).as_json(),
        }
        for folder in folders
        for group in folder.groups
    ]


def _stage(row: Row) -> dict[str, str]:
    return {"stage": row.stage.name} if row.stage else {}


def _as_cells(row: Row, ledger: Ledger) -> dict[str, Any]:
    return {
        **_stage(row),
        "run": row.run.path.name,
        "status": "waiting" if row.waits_for_stage else row.status,
        "step": row.record.step,
        "total_steps": row.record.total_steps,
        "metric": (row.record.best or {}).get("metric"),
        "best": row.score,
        "best_step": (row.record.best or {}).get("step"),
        "last": row.last,
        **row.varying,
        "training_seconds": round(row.seconds()["training"], 1),
        **ledger.of_run(row.run, row.record).as_json(),
        "error": row.note(),
        "warning": " ".join(row.record.all_warnings()) or None,
        "dir": str(row.run.path),
    }


def _as_json(row: Row, waits_for: list[str], ledger: Ledger) -> dict[str, Any]:
    record = row.record
    return {
        "dir": str(row.run.path),
        "stage": row.stage and row.stage.name,
        "status": "waiting" if row.waits_for_stage else row.status,
        "waits_for": waits_for,
        "step": record.step,
        "total_steps": record.total_steps,
        "checkpoint_step": record.checkpoint_step,
        "best": record.best,
        "last": row.last,
        "waits_at_rung": record.waits_at_rung(),
        "varying": row.varying,
        "attempts": len(record.attempts),
        "seconds": row.seconds(),
        **ledger.of_run(row.run, record).as_json(),
        "error": row.note(),
        "warning": record.warning,
        "warnings": record.all_warnings(),
        "events": events.read(row.run.events),
        "slurm_job": row.job,
        "retries": record.ticket.retries if record.ticket else 0,
        "excluded_nodes": record.ticket.excluded if record.ticket else [],
        "mlflow_run_id": record.mlflow_run_id,
    }
