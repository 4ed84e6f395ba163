"""`onward status`: the runs below a path, joined with SLURM's queue and ranked within each sweep."""

import logging
import math
import shlex
import shutil
import sys
import time
from argparse import Namespace
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onward.errors import InputError, abridge
from onward.job import swept
from onward.runs import disk, files, mirror, status
from onward.runs.directory import Run, default_root, find_runs
from onward.runs.record import Record, Status
from onward.terminal import printable
from onward_launchers import outcomes

log = logging.getLogger(__name__)

_PHASES = ("queued", "starting", "training", "evaluating", "saving", "redone")
_MOST_KEYS = 6
_MOST_NOTES = 10
_WIDEST_VALUE = 28


@dataclass
class _Row:
    """What is shown of one run."""

    run: Run
    record: Record
    status: Status
    varying: dict[str, Any]

    @property
    def job(self) -> str | None:
        return self.record.ticket.slurm_job if self.record.ticket else None

    def seconds(self) -> dict[str, float]:
        spent = {
            phase: sum(each.seconds.get(phase, 0.0) for each in self.record.attempts) for phase in _PHASES
        }
        if self.status == self.record.status == "queued" and self.record.ticket:
            spent["queued"] += max(0.0, time.time() - self.record.ticket.time)
        return spent

    def rank(self) -> tuple[bool, str, float]:
        best = self.record.best
        if best is None or not math.isfinite(value := float(best["value"])):
            return True, "", 0.0
        return False, best["metric"], value if best["mode"] == "min" else -value

    def note(self) -> str | None:
        """Why the run is not going on, if that needs saying."""
        if self.status == "failed":
            return outcomes.cause(self.record)
        withdrawn = (self.status, self.record.status) == ("paused", "queued")
        if self.status != "lost" and not withdrawn:
            return None
        if self.status == "lost" and (obstacle := disk.obstacle(self.run.path)):
            return obstacle
        if self.job and not outcomes.slurm_log(self.run, self.job).exists():
            return (
                f"SLURM job {self.job} left no log. It was cancelled while it waited, or its node cannot see "
                "this folder: run.root must be one that all nodes share."
            )
        if withdrawn:
            return None if self.job else "The jobs that were to launch it have ended. Resume it."
        return f"It ended without a word. See `onward logs {shlex.quote(str(self.run))}`, or resume it."

    def setbacks(self) -> str | None:
        """The retries and excluded nodes of the newest launch, with their caps."""
        ticket = self.record.ticket
        if ticket is None or not (ticket.retries or ticket.excluded):
            return None
        cap = self.run.config().get("launcher", {}).get("retries", "launcher.retries")
        text = f"retries: {ticket.retries} (at most {cap} in a row without progress)"
        if ticket.excluded:
            text += f"; excluded nodes: {', '.join(ticket.excluded)} (at most {outcomes.MOST_EXCLUDED})"
        return text


def run(arguments: Namespace) -> int:
    path = Path(arguments.path or default_root()).expanduser()
    runs = find_runs(path)
    if arguments.path and not runs and not path.is_dir():
        raise InputError(f"{path} is not a folder. Name a run, a sweep or a folder of them.")
    if arguments.json:
        print(files.to_json([_as_json(row) for rows in _groups(runs).values() for row in rows]), end="")
    elif runs:
        show(runs)
    else:
        log.info(f"There are no runs below {path}. `onward train` starts one.")
    return 0


def show(runs: list[Run]) -> None:
    """Print a table for each folder of runs, best first."""
    tables = []
    for folder, rows in _groups(runs).items():
        counts = ", ".join(f"{count} {word}" for word, count in Counter(row.status for row in rows).items())
        notes = [f"{row.run.path.name}: {note}" for row in rows if (note := row.note())]
        notes += [f"{row.run.path.name}: {note}" for row in rows if (note := row.setbacks())]
        if len(notes) > _MOST_NOTES:
            notes[_MOST_NOTES:] = [f"{len(notes) - _MOST_NOTES} more notes; --json has them all."]
        tables.append("\n".join([f"{Run(folder)}: {counts}", *_table(rows), *notes]))
    log.info("\n\n".join(tables))


def show_sweep(runs: list[Run]) -> None:
    """Print how a sweep's runs stand after a launch, if it had any."""
    if not runs:
        return
    sweep = Run(runs[0].path.parent)
    if all(run.read().status == "queued" for run in runs):
        log.info(f"Follow them with: onward status {shlex.quote(str(sweep))}")
    else:
        show(runs)
        mirror.advise(runs, sweep)
    log.info(f"See the curves with: {mirror.hint(sweep)}")


def _groups(runs: list[Run]) -> dict[Path, list[_Row]]:
    queue = status.Queue()
    groups = defaultdict(list)
    problems = []
    for each in runs:
        try:
            record = each.read()
        except InputError as error:
            problems.append(error)
        else:
            groups[each.path.parent].append(_Row(each, record, status.read(each, record, queue), {}))
    if problems and not groups:
        raise problems[0]
    for problem in problems:
        log.warning(problem)
    for folder, rows in groups.items():
        if len(rows) > 1:
            varying = swept.read(folder, {row.run.path.name: row.record for row in rows})
            for row in rows:
                row.varying = varying[row.run.path.name]
        rows.sort(key=_Row.rank)
    return groups


def _table(rows: list[_Row]) -> list[str]:
    """Plain text: a table library takes seconds over a thousand rows."""
    columns: list[tuple[str, list[str]]] = [
        ("run", [row.run.path.name for row in rows]),
        ("status", [row.status for row in rows]),
        ("step", [_step(row.record) for row in rows]),
    ]
    bests = [row.record.best for row in rows]
    for metric in dict.fromkeys(best["metric"] for best in bests if best):
        values = [
            f"{float(best['value']):.5g}" if best and best["metric"] == metric else "" for best in bests
        ]
        columns.append((f"best {metric}", values))
    keys = list(rows[0].varying)
    columns += [(key, [_value(row.varying[key]) for row in rows]) for key in keys[:_MOST_KEYS]]
    if any(row.job for row in rows):
        columns.append(("job", [row.job or "" for row in rows]))
    spent = [row.seconds() for row in rows]
    times = [(phase, [_duration(seconds[phase]) for seconds in spent]) for phase in _PHASES]
    lines = _aligned(columns + times)
    if sys.stdout.isatty() and max(map(len, lines)) > shutil.get_terminal_size().columns:
        lines = [*_aligned(columns), "", *_aligned(columns[:1] + times)]
    return [*lines, f"Also varying: {abridge(keys[_MOST_KEYS:])}."] if keys[_MOST_KEYS:] else lines


def _aligned(columns: list[tuple[str, list[str]]]) -> list[str]:
    padded: list[list[str]] = []
    for title, cells in columns:
        texts = [printable(text).replace("\n", "\\n") for text in (title, *cells)]
        width = max(map(len, texts))
        padded.append([text.rjust(width) if title in _PHASES else text.ljust(width) for text in texts])
    return ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]


def _step(record: Record) -> str:
    return f"{record.step}/{record.total_steps}" if record.total_steps else str(record.step)


def _value(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    text = "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
    return text if len(text) <= _WIDEST_VALUE else "..." + text[3 - _WIDEST_VALUE :]


def _duration(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.1f}{unit}"
    return f"{seconds:.1f}s" if seconds else "-"


def _as_json(row: _Row) -> dict[str, Any]:
    record = row.record
    return {
        "dir": str(row.run.path),
        "status": row.status,
        "step": record.step,
        "total_steps": record.total_steps,
        "checkpoint_step": record.checkpoint_step,
        "best": record.best,
        "varying": row.varying,
        "attempts": len(record.attempts),
        "seconds": row.seconds(),
        "error": row.note(),
        "slurm_job": row.job,
        "retries": record.ticket.retries if record.ticket else 0,
        "excluded_nodes": record.ticket.excluded if record.ticket else [],
        "mlflow_run_id": record.mlflow_run_id,
    }
