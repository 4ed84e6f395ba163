"""Takes a search from rung to rung on this machine. On SLURM its jobs do that themselves."""

import logging
from collections import Counter

from onward import signals
from onward.config import fields, resolvers
from onward.config.launcher import LauncherSettings
from onward.run import lifecycle, status
from onward.run.directory import Run
from onward.run.record import Record
from onward.search import rungs
from onward.search.sweep import Sweep
from onward.tracking import mirror
from onward_launchers import launch, outcomes

log = logging.getLogger(__name__)


class _Rounds:
    """Owns the count of each run's restarts, and the list of the runs that this process has launched."""

    def __init__(self, sweep: Sweep) -> None:
        self._sweep = sweep
        self._restarts: Counter[tuple[str, int | None]] = Counter()
        self._launched: dict[str, Run] = {}

    def finish(self, runs: list[Run]) -> int:
        """`runs` are those of the round that has just ended."""
        while not (signals.pending() or any(run.stop_request.exists() for run in runs)):
            self._launched.update({run.path.name: run for run in runs})
            if not (runs := self._next_round(runs)):
                break
            groups: dict[str, list[Run]] = {}
            for run in runs:
                launcher = _launcher_of(run)
                groups.setdefault("local" if launcher.kind == "local" else repr(launcher), []).append(run)
            codes = [launch.launch(group, _launcher_of(group[0])) for group in groups.values()]
            if groups.keys() != {"local"}:
                return max(codes)
        records = self._sweep.records()
        ours = self._launched.keys() | {run.path.name for run in runs}
        unfinished = ("queued", "running", "paused")
        counted = [record for name, record in records.items() if name in ours or record.status in unfinished]
        return outcomes.exit_code(counted, signals.pending())

    def _next_round(self, ended: list[Run]) -> list[Run]:
        if restarted := [run for run in ended if self._restart(run)]:
            return restarted
        survivors, pruned = rungs.advance(self._sweep)
        if pruned and survivors:
            mirror.close_sweep(self._sweep.path)
        return [run for run in survivors if _queue_survivor(run)]

    def _restart(self, run: Run) -> bool:
        """A kill must not change who wins, and nor may a trial that always dies hold up the rest."""
        record = run.read()
        if record.status != "failed" or record.failed_for_good():
            return False
        self._restarts[run.path.name, record.checkpoint_step] += 1
        if self._restarts[run.path.name, record.checkpoint_step] > _launcher_of(run).retries:
            outcomes.give_up(run)
            return False
        log.info(f"{run} starts again, since its rung waits for it.")
        with run.editing() as record:
            return record.status == "failed" and _queue(record)


def _queue_survivor(run: Run) -> bool:
    with run.editing() as record:  # another process may have been quicker
        return record.status == "paused" and rungs.is_promoted(record) and _queue(record)


def _queue(record: Record) -> bool:
    lifecycle.apply(record, "queue")
    record.ticket = status.this_owner()
    return True


def _launcher_of(run: Run) -> LauncherSettings:
    return fields.fill(LauncherSettings, resolvers.resolve(run.config(), "launcher"))
