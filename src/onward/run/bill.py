"""What runs and programs have cost, in GPU-hours and CPU-hours, and what that went to."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from onward.errors import InputError
from onward.run import disk, meter
from onward.run.directory import Run
from onward.run.meter import Holding
from onward.run.pipeline import Pipeline
from onward.run.record import Attempt, Record

log = logging.getLogger(__name__)

UNITS = ("gpu_hours", "cpu_hours")
PARTS = ("training", "starting", "redone", "pruned", "programs", "idle")
_SLACK = 2  # seconds by which a holding may seem to end early
_WORK = ("training", "evaluating", "saving")


@dataclass
class Bill:
    """Hours, by unit and part."""

    hours: dict[str, dict[str, float]] = field(
        default_factory=lambda: {unit: dict.fromkeys(PARTS, 0.0) for unit in UNITS}
    )

    def __add__(self, other: "Bill") -> "Bill":
        return Bill({u: {p: self.hours[u][p] + other.hours[u][p] for p in PARTS} for u in UNITS})

    def total(self, unit: str) -> float:
        return sum(self.hours[unit].values())

    def as_json(self) -> dict[str, Any]:
        return {**{unit: self.total(unit) for unit in UNITS}, "bill": self.hours}


@dataclass
class _Stay:
    """A holding, with the hours that fall to it once its neighbours have had their share."""

    holding: Holding
    hours: dict[str, float] = field(default_factory=lambda: dict.fromkeys(UNITS, 0.0))


class Ledger:
    """Owns the holdings of the given runs and stages, and of all in their sweeps and pipelines."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._stays: dict[Path, list[_Stay]] = {}
        self._overheads: dict[Path, Bill] = defaultdict(Bill)  # each run's share of its packed jobs' own time
        self._bills: dict[Path, Bill] = {}
        self._packs: dict[Path, list[Path]] = {}  # each sweep's runs
        for path in paths:
            self._read_around(path)
        places = defaultdict(list)
        for stays in self._stays.values():
            for stay in stays:
                places[stay.holding.place].append(stay)
        for stays in places.values():
            _share(stays)
        for sweep, runs in self._packs.items():
            self._spread(meter.read(sweep), runs)

    def _read_around(self, path: Path) -> None:
        if path not in self._stays:
            while _is_sweep(path.parent) or Pipeline(path.parent).exists():
                path = path.parent
            self._read(path)

    def _read(self, path: Path) -> None:
        self._stays[path] = []
        if _is_sweep(path):
            inside = self._packs[path] = [path / name for name in disk.names(path) if name.startswith("run_")]
        elif Pipeline(path).exists():
            inside = [path / name for name in disk.names(path) if not name.startswith(".")]
        else:
            inside = []
            self._stays[path] = list(map(_Stay, meter.read(path)))
        for each in inside:
            self._read(each)

    def _spread(self, allocations: list[Holding], runs: list[Path]) -> None:
        """Make each packed job's runs add up to the job: its own start, and `idle` where none held a device."""
        inside = defaultdict(list)
        for run in runs:
            for stay in self._stays[run]:
                inside[stay.holding.place].append((run, stay))
        for unit in UNITS:
            totals: dict[str, float] = defaultdict(float)
            starts: dict[str, float] = defaultdict(float)
            for job in allocations:
                first = min([job.end, *(stay.holding.start for _, stay in inside[job.place])])
                totals[job.place] += _size(job)[unit] * (job.end - job.start) / 3600
                starts[job.place] += _size(job)[unit] * max(0.0, first - job.start) / 3600
            for place, total in totals.items():
                if used := sum(stay.hours[unit] for _, stay in inside[place]):
                    unheld = max(0.0, total - used)
                    starting = min(starts[place], unheld)
                    for run, stay in inside[place]:
                        own = self._overheads[run].hours[unit]
                        own["starting"] += starting * stay.hours[unit] / used
                        own["idle"] += (unheld - starting) * stay.hours[unit] / used
                        stay.hours[unit] *= min(1.0, total / used)
                else:
                    for run in (payers := [run for run, _ in inside[place]] or runs):
                        self._overheads[run].hours[unit]["idle"] += total / len(payers)

    def of_program(self, path: Path) -> Bill:
        bill = Bill()
        for unit in UNITS:
            bill.hours[unit]["programs"] = sum(stay.hours[unit] for stay in self._stays.get(path, []))
        return bill

    def of_run(self, run: Run, record: Record | None = None) -> Bill:
        if run.path not in self._bills:
            bill = self._bills[run.path] = self._overheads[run.path]
            for stay, seconds in _spending(run, record or run.read(), self._stays.get(run.path, [])):
                whole = sum(seconds.values())
                for unit in UNITS:
                    for part, spent in seconds.items():
                        bill.hours[unit][part] += spent and stay.hours[unit] * spent / whole
        return self._bills[run.path]


def _is_sweep(path: Path) -> bool:
    return disk.reading(path, (path / "sweep.json").is_file) and not Run(path).exists()


def _size(holding: Holding) -> dict[str, int]:
    return {"gpu_hours": len(holding.gpus), "cpu_hours": holding.cpus}


def _share(stays: list[_Stay]) -> None:
    """Divide each moment of one place's devices among those who held them then."""
    starts = [(stay.holding.start, index) for index, stay in enumerate(stays)]
    ends = [(stay.holding.end, index) for index, stay in enumerate(stays)]
    present: set[int] = set()
    before = 0.0
    for moment, index in sorted(starts + ends):
        holdings = [stays[each].holding for each in present]
        holders = Counter(gpu for each in holdings for gpu in each.gpus)
        threads = sum(each.cpus for each in holdings)
        hours = (moment - before) / 3600
        for stay in (stays[each] for each in present):
            own = stay.holding
            stay.hours["gpu_hours"] += hours * sum(1 / holders[gpu] for gpu in own.gpus)
            stay.hours["cpu_hours"] += hours * own.cpus * min(1.0, own.cpus_in_place / threads)
        present ^= {index}
        before = moment


def _spending(run: Run, record: Record, stays: list[_Stay]) -> Iterator[tuple[_Stay, dict[str, float]]]:
    """Each stay with its seconds by part, and one more for each attempt that nothing has metered."""
    spent: list[dict[str, float]] = [dict.fromkeys(PARTS, 0.0) for _ in stays]
    first_update = [stay.holding.end for stay in stays]
    owed = 0.0  # the work that a kill lost is noted on the newest attempt, which may have done none of it
    for attempt in reversed(record.attempts):
        owed += attempt.seconds.get("redone", 0.0)
        redone = min(owed, attempt.seconds.get("training", 0.0))
        owed -= redone
        work = sum(attempt.seconds.get(phase, 0.0) for phase in _WORK)
        starting = attempt.seconds.get("starting", 0.0)
        if not (starting or work):  # it stands for a failed start
            continue
        own = {"pruned" if record.status == "pruned" else "training": work - redone, "redone": redone}
        born = attempt.started - starting
        earlier = [index for index, stay in enumerate(stays) if stay.holding.start <= attempt.started]
        if earlier and born <= stays[index := earlier[-1]].holding.end + _SLACK:
            for part, seconds in own.items():
                spent[index][part] += seconds
            first_update[index] = attempt.started
        else:
            own["starting"] = starting
            own["idle"] = max(0.0, attempt.heartbeat - attempt.started - work)
            size = _guess_size(run, record, attempt)
            hours = {unit: size[unit] * sum(own.values()) / 3600 for unit in UNITS}
            yield _Stay(Holding(attempt.host, [], 0, 0, born), hours), own
    for stay, seconds_by_part, began in zip(stays, spent, first_update, strict=True):
        seconds_by_part["starting"] = began - stay.holding.start
        length = stay.holding.end - stay.holding.start
        seconds_by_part["idle"] = max(0.0, length - sum(seconds_by_part.values()))
        yield stay, seconds_by_part


def _guess_size(run: Run, record: Record, attempt: Attempt) -> dict[str, float]:
    """For a script, torchrun's ranks and the runs of earlier releases: from the attempt and the config."""
    gpus = 0.0 if attempt.device == "cpu" else float(attempt.ranks)
    cpus = attempt.ranks * (record.threads or 1)
    if attempt.slurm_job or (gpus and record.sweep):
        from onward.config import fields, resolvers
        from onward.config.launcher import LauncherSettings

        try:
            asked = fields.fill(LauncherSettings, resolvers.resolve(run.config(), "launcher"), "launcher.")
        except InputError as error:
            log.warning(f"The bill of {run} counts only its ranks' devices: {error}")
        else:
            if attempt.slurm_job and asked.kind == "slurm":
                gpus = max(gpus, asked.gpus_per_node * attempt.ranks / asked.tasks_per_node)
                cpus = attempt.ranks * asked.cpus if asked.cpus else cpus
            elif record.sweep:
                gpus /= asked.runs_per_gpu
    return {"gpu_hours": gpus, "cpu_hours": cpus}
