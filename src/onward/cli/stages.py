"""A pipeline's stages as `onward status` shows them: how each stands, what it waits for and what it printed."""

import logging
import os
import shlex
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onward import capture
from onward.cli import costs, tables
from onward.errors import InputError, abridge
from onward.run.bill import Bill, Ledger
from onward.run.directory import Run
from onward.run.pipeline import AT_WORK, Pipeline, Stage, StageFolder, State
from onward.run.status import Queue
from onward.terminal import printable

log = logging.getLogger(__name__)

_MOST_LINES = 10
_MOST_BYTES = 4096


@dataclass
class Row:
    """What is shown of one stage."""

    pipeline: Pipeline
    stage: Stage
    state: State
    waits_for: dict[str, State]  # its parents that have not finished

    @property
    def folder(self) -> StageFolder:
        return self.pipeline.folder(self.stage)

    @property
    def job(self) -> str | None:
        ticket = self.stage.ticket
        return ticket.slurm_job or ticket.job if ticket else None

    @property
    def is_ready(self) -> bool:
        return self.state == "waiting" and not self.waits_for

    def waits(self, *, others_at_work: bool) -> str:
        if self.state != "waiting":
            return ""
        if self.folder.stop_request.exists():
            return "a resume"
        if self.waits_for:
            return abridge(f"{name} ({state})" for name, state in self.waits_for.items())
        return "room in the queue" if others_at_work and self.stage.ticket else "its launch"

    def note(self) -> str | None:
        """Why it is not going on, unless its runs say that."""
        if self.state == "failed" and self.stage.error:
            return self.stage.error
        if not self.stage.is_program or self.state not in ("failed", "lost"):
            return None
        ending = f"with exit code {self.folder.exit_code()}" if self.state == "failed" else "without a word"
        return f"It ended {ending}. See `onward logs {shlex.quote(str(self.folder))}`."

    def printed(self) -> list[str]:
        """The last lines of a program that has ended, which have its result or its error."""
        files = list(self.folder.logs.glob("*.out")) if self.stage.is_program else []
        if not files or self.state not in ("finished", "failed"):
            return []
        with max(files, key=os.path.getmtime).open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _MOST_BYTES))
            text = capture.without_escapes(file.read().decode(errors="replace"))
        lines = list(filter(str.strip, text.splitlines()))
        if self.stage.kind == "run" or self.state == "failed":
            return lines[-_MOST_LINES:]
        # Onward's own commands end with one line, and indent what belongs to it.
        return lines[max((n for n, line in enumerate(lines) if not line.startswith(" ")), default=0) :]

    def bill(self, ledger: Ledger) -> Bill:
        if self.stage.is_program:
            return ledger.of_program(self.folder.path)
        return sum(map(ledger.of_run, self.pipeline.runs(self.stage)), Bill())

    def as_json(self, ledger: Ledger) -> dict[str, Any]:
        return {
            "stage": self.stage.name,
            "kind": self.stage.kind,
            "status": self.state,
            "waits_for": list(self.waits_for),
            "job": self.job,
            "error": self.note(),
            "dir": str(self.folder.path),
            **self.bill(ledger).as_json(),
        }


def rows_of(pipeline: Pipeline, queue: Queue) -> list[Row]:
    stages = pipeline.read().stages
    states = {name: pipeline.state(stage, queue) for name, stage in stages.items()}
    return [
        Row(
            pipeline,
            stage,
            states[name],
            {each: states[each] for each in stage.parents if states[each] != "finished"},
        )
        for name, stage in stages.items()
    ]


def at(path: Path, pipelines: list[Path], queue: Queue) -> list[list[Row]]:
    """The stages of each of the `pipelines` below `path`, and the one stage that `path` is in."""
    found = []
    for folder in [*pipelines, None]:
        try:
            if folder is not None:
                found.append(rows_of(Pipeline(folder), queue))
                if unmade := Pipeline(folder).read().unmade:
                    log.warning(
                        f"{Run(folder)} still lacks {abridge(unmade)}. If its `onward pipeline` has ended, "
                        "repeat that with this folder as run.dir."
                    )
            elif around := Pipeline.around(path):
                found.append([row for row in rows_of(around[0], queue) if row.stage.name == around[1].name])
            elif any(Pipeline(each).exists() for each in Run(path).path.parents[:2]):
                log.warning(
                    f"{path} is no part of its pipeline as that stands, so it has none of its results."
                )
        except InputError as error:  # one damaged record must not hide the rest
            log.warning(error)
    return list(filter(None, found))


def render(rows: list[Row], ledger: Ledger) -> str:
    pipeline = rows[0].pipeline
    states = Counter(row.state for row in rows)
    counts = ", ".join(f"{count} {state}" for state, count in states.items())
    at_work = bool(states.keys() & AT_WORK)
    bills = [row.bill(ledger) for row in rows]
    columns: list[tables.Column] = [
        ("stage", [row.stage.name for row in rows]),
        ("kind", [row.stage.kind for row in rows]),
        ("status", [row.state for row in rows]),
        ("job", [row.job or "" for row in rows]),
        *costs.columns([each.as_json() for each in bills]),
        ("waits for", [row.waits(others_at_work=at_work) for row in rows]),
    ]
    lines = [f"Stages of {pipeline}: {counts}", *tables.aligned([each for each in columns if any(each[1])])]
    lines += costs.describe(sum(bills, Bill()))
    for row in rows:
        lines += [printable(f"{row.stage.name}: {line}") for line in (*row.printed(), row.note()) if line]
    is_held = any(
        row.waits(others_at_work=at_work) == "a resume" or (row.is_ready and not at_work) for row in rows
    )
    if states.keys() & {"paused", "failed", "lost"} or is_held:
        lines.append(f"`onward resume {shlex.quote(str(pipeline))}` carries on.")
    return "\n".join(lines)
