"""`onward status`: the runs below a path, as tables, JSON or CSV."""

import csv
import io
import json
import logging
import math
import shlex
import sys
from argparse import Namespace
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from onward.cli import listing, tables
from onward.cli.listing import Folder, Row
from onward.errors import InputError
from onward.run import events, files
from onward.run.directory import Run, default_root, find_runs
from onward.search.sweep import Sweep
from onward.tracking import mirror

log = logging.getLogger(__name__)

_FORMULA = ("=", "+", "-", "@", "\t", "\r")


def status(arguments: Namespace) -> int:
    path = Path(arguments.path or default_root()).expanduser()
    runs = find_runs(path)
    if arguments.path and not runs and not path.is_dir():
        raise InputError(f"{path} is not a folder. Name a run, a sweep or a folder of them.")
    if arguments.json and arguments.csv:
        raise InputError("--json and --csv are two forms of one table. Choose one.")
    folders = listing.folders(runs)
    rows = [row for folder in folders for row in folder.rows]
    if arguments.json:
        print(files.to_json(_groups(folders) if arguments.groups else list(map(_as_json, rows))), end="")
    elif arguments.csv and arguments.groups:
        _write_csv([{**each.pop("settings"), **each} for each in _groups(folders)])
    elif arguments.csv:
        _write_csv(list(map(_as_cells, rows)))
    elif runs:
        log.info("\n\n".join(tables.render(each, only_groups=arguments.groups) for each in folders))
    else:
        log.info(f"There are no runs below {path}. `onward train` starts one.")
    return 0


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
        log.info(tables.render(folder))
        mirror.advise(runs, sweep)
        if folder.sweep.figure.exists():
            log.info(f"The sweep's figure is {Run(folder.sweep.figure)}")
    log.info(f"See the curves with: {mirror.hint(sweep)}")


def _groups(folders: list[Folder]) -> list[dict[str, Any]]:
    return [
        {
            **({"dir": str(folder.sweep.path)} if len(folders) > 1 else {}),
            "settings": group.settings,
            "runs": len(group.scores),
            "mean": group.mean,
            "std": group.deviation,
            "unfinished": group.unfinished,
        }
        for folder in folders
        for group in folder.groups
    ]


def _as_cells(row: Row) -> dict[str, Any]:
    return {
        "run": row.run.path.name,
        "status": row.status,
        "step": row.record.step,
        "total_steps": row.record.total_steps,
        "metric": (row.record.best or {}).get("metric"),
        "best": row.score,
        "best_step": (row.record.best or {}).get("step"),
        "last": row.last,
        **row.varying,
        "training_seconds": round(row.seconds()["training"], 1),
        "error": row.note(),
        "warning": " ".join(row.record.all_warnings()) or None,
        "dir": str(row.run.path),
    }


def _as_json(row: Row) -> dict[str, Any]:
    record = row.record
    return {
        "dir": str(row.run.path),
        "status": row.status,
        "step": record.step,
        "total_steps": record.total_steps,
        "checkpoint_step": record.checkpoint_step,
        "best": record.best,
        "last": row.last,
        "waits_at_rung": record.waits_at_rung(),
        "varying": row.varying,
        "attempts": len(record.attempts),
        "seconds": row.seconds(),
        "error": row.note(),
        "warning": record.warning,
        "warnings": record.all_warnings(),
        "events": events.read(row.run.events),
        "slurm_job": row.job,
        "retries": record.ticket.retries if record.ticket else 0,
        "excluded_nodes": record.ticket.excluded if record.ticket else [],
        "mlflow_run_id": record.mlflow_run_id,
    }


def _write_csv(rows: Sequence[Mapping[str, Any]]) -> None:
    """In a form that a spreadsheet opens safely."""
    columns = list(dict.fromkeys(name for row in rows for name in row))
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    if rows:
        writer.writerow(map(_cell, columns))
    writer.writerows([_cell(row.get(name)) for name in columns] for row in rows)
    # Without the mark, Excel reads the file in the system's old encoding.
    encoding = "utf-8" if text.getvalue().isascii() else "utf-8-sig"
    sys.stdout.buffer.write(text.getvalue().encode(encoding, "backslashreplace"))


def _cell(value: Any) -> Any:
    if value is None or (type(value) in (int, float) and math.isfinite(value)):
        return value
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return f"'{text}" if text.startswith(_FORMULA) or text.lstrip().startswith(_FORMULA) else text
