"""The runs below a path, joined with SLURM's queue and ranked within each folder."""

import logging
import shlex
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from onward.errors import InputError, abridge
from onward.launch import outcomes
from onward.run import disk, oom, status
from onward.run.directory import Run
from onward.run.pipeline import Pipeline, Stage
from onward.run.record import Record, Status
from onward.run.status import Queue
from onward.search import ranking, rungs
from onward.search.sweep import Sweep, SweepSpec

log = logging.getLogger(__name__)

PHASES = ("queued", "starting", "training", "evaluating", "saving", "redone")


@dataclass
class Row(ranking.Entry):
    """What is shown of one run."""

    status: Status
    queue: Queue
    stage: Stage | None = None

    @property
    def waits_for_stage(self) -> bool:
        return self.status == "paused" and self.stage is not None and not self.stage.launched

    @property
    def word(self) -> str:
        return "waiting" if self.waits_for_stage else ranking.word(self.record, self.status)

    @property
    def job(self) -> str | None:
        return self.record.ticket.slurm_job if self.record.ticket else None

    def seconds(self) -> dict[str, float]:
        spent = {
            phase: sum(each.seconds.get(phase, 0.0) for each in self.record.attempts) for phase in PHASES
        }
        if self.status == self.record.status == "queued" and self.record.ticket:
            spent["queued"] += max(0.0, time.time() - self.record.ticket.time)
        return spent

    def note(self) -> str | None:
        """Why the run is not going on, if that needs saying."""
        if self.status == "failed":
            return self.record.cause()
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
        if self.status == "lost" and self.job and self.record.ticket:
            state = self.queue.state_of(self.run, self.record.ticket)
            if state == oom.CODE or oom.is_reported(outcomes.slurm_log(self.run, self.job)):
                return oom.describe("Resume with more launcher.memory")
        if self.record.status == "running" and self.record.cause():  # from its mirror, which outlived it
            return self.record.cause()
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


@dataclass
class Folder:
    """A sweep or another folder, and its runs, best first."""

    sweep: Sweep
    spec: SweepSpec
    groups: list[ranking.Group]
    rows: list[Row]
    path: Path  # the sweep's, unless this is a pipeline's stage of one run

    def describe_search(self) -> list[str]:
        """A line for each rung, or one for a sweeper that has not finished."""
        if self.spec.was_cut_short():
            return [
                f"This search is not complete: {self.spec.sweeper} was interrupted, and only its own process "
                "chooses more runs. Start it again, or use search.trials, which needs no such process."
            ]
        if not self.spec.rungs or self.rows[0].waits_for_stage:
            return []
        rows = self.rows if len(self.rows) > 1 else folders(self.sweep.runs())[0].rows
        words = {row.run.path.name: row.word for row in rows}
        records = {row.run.path.name: row.record for row in rows}
        standing = rungs.standing(records, rungs.read_verdicts(self.sweep, len(self.spec.rungs)))
        lines = [_describe_rung(*pair, words) for pair in zip(self.spec.rungs, standing, strict=True)]
        trials = [each.trial for each in records.values() if each.trial]
        if any(unit == "seconds" for trial in trials for _, unit in trial.rungs):
            lines.append(rungs.BY_THE_CLOCK)
        stuck = {"lost", "paused"} & set(words.values()) or any(
            words[name] == "failed" for rung in standing for name in rung.awaited
        )
        if stuck or ("waiting" in words.values() and not {"running", "queued"} & set(words.values())):
            lines.append(f"`onward resume {shlex.quote(str(self.sweep))}` completes the search.")
        return lines


def _describe_rung(span: str, rung: rungs.Rung, words: dict[str, str]) -> str:
    parts = []
    if rung.verdicts:
        parts.append(
            f"{sum(each.goes_on for each in rung.verdicts.values())} of {len(rung.verdicts)} went on"
        )
    if rung.arrived or rung.awaited:
        more = " more" if rung.verdicts else ""
        parts.append(f"{len(rung.arrived)} of {len(rung.arrived) + len(rung.awaited)}{more} have arrived")
    if rung.awaited:
        # First those that will not come by themselves.
        names = sorted(rung.awaited, key=lambda name: (words[name] in ("running", "queued"), len(name), name))
        parts.append(f"waits for {abridge(f'{name} ({words[name]})' for name in names)}")
    return f"Rung {span}: {'; '.join(parts) or 'not reached yet'}."


def folders(runs: list[Run], queue: Queue | None = None) -> list[Folder]:
    """A pipeline's stages are never ranked against each other."""
    records: dict[Path, dict[str, Record]] = defaultdict(dict)
    is_pipeline = cache(lambda path: Pipeline(path).exists())
    problems = []
    for run in runs:
        try:
            record = run.read()
        except InputError as error:
            problems.append(error)
        else:
            records[run.path if is_pipeline(run.path.parent) else run.path.parent][run.path.name] = record
    if problems and not records:
        raise problems[0]
    for problem in problems:
        log.warning(problem)
    queue = queue or Queue()
    found = []
    for path, own in records.items():
        sweep = Sweep(path.parent if is_pipeline(path.parent) and Run(path).exists() else path)
        stage = None
        with suppress(InputError):  # a damaged pipeline.json, which the pipeline's own table reports
            stage = Pipeline(path.parent).read().stages.get(path.name) if is_pipeline(path.parent) else None
        groups = ranking.rank(sweep, own)
        entries = ranking.entries_of(groups)
        rows = [
            Row(**vars(each), status=status.read(each.run, each.record, queue), queue=queue, stage=stage)
            for each in entries
        ]
        found.append(Folder(sweep, sweep.spec(), groups, rows, path))
    return found
