"""Successive halving over run directories. Any process may advance a search, and all come to the same result."""

import json
import logging
import math
import statistics
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from onward.errors import InputError, abridge
from onward.run import disk, files, lifecycle, locks
from onward.run.directory import Run
from onward.run.record import Record
from onward.search.sweep import Sweep, SweepSpec

log = logging.getLogger(__name__)

BY_THE_CLOCK = "A rung that is a time falls on another update in each search, so the winner may differ too."


class Verdict(NamedTuple):
    """What a rung made of one run."""

    score: float | None  # None: it failed or diverged
    goes_on: bool


Verdicts = dict[str, Verdict]  # by the name of the run


@dataclass
class Rung:
    """How the runs that have come this far stand at one rung."""

    verdicts: Verdicts
    arrived: dict[str, float | None] = field(default_factory=dict)  # with no verdict yet, and their scores
    awaited: list[str] = field(default_factory=list)


def read_verdicts(sweep: Sweep, rungs: int = 0) -> list[Verdicts]:
    """For each rung. Until the first decision, those are as many as `rungs` says."""
    path = sweep.path / "rungs.json"
    try:
        content = json.loads(disk.read_bytes(path))
        files.check_format(content, path)
        return [{name: Verdict(**each) for name, each in rung.items()} for rung in content["rungs"]]
    except FileNotFoundError:
        return [{} for _ in range(rungs)]
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError):
        raise InputError(
            f"{path} is damaged. Restore it, or delete it to have the rungs decided again."
        ) from None


def standing(records: Mapping[str, Record], verdicts: list[Verdicts]) -> list[Rung]:
    rungs = [Rung(each) for each in verdicts]
    for name, record in records.items():
        for index, rung in enumerate(rungs):
            if record.trial is None or (name in rung.verdicts and not rung.verdicts[name].goes_on):
                break
            if name in rung.verdicts:
                continue
            if index < len(record.trial.arrivals):
                rung.arrived[name] = record.trial.arrivals[index].score
            elif record.status == "finished":  # early, as a hook may decide
                rung.arrived[name] = record.last if isinstance(record.last, float) else None
            elif record.failed_for_good():
                rung.arrived[name] = None
            else:
                rung.awaited.append(name)
            break
    return rungs


def is_given_up(sweep: Sweep, name: str, record: Record) -> bool:
    """Whether a search has decided against the run, and nobody has taken it further since."""
    if record.trial is None or record.trial.passed == len(record.trial.rungs):
        return False
    if record.status == "pruned":
        return True
    return any(name in rung and not rung[name].goes_on for rung in read_verdicts(sweep))


def is_undecided(sweep: Sweep, run: Run) -> bool:
    """Whether a rung has yet to decide on the run."""
    record = run.read()
    if record.trial is None or record.trial.passed == len(record.trial.rungs) or not sweep.spec().rungs:
        return False
    return not is_given_up(sweep, run.path.name, record)


def judge(
    rung: Rung, settings: Mapping[str, str], spec: SweepSpec, crashed: Collection[str] = ()
) -> Verdicts:
    """Verdicts for the runs that have arrived. `settings` has each run's setting, in the order that breaks ties.

    They are ranked among all that ever reached the rung. A new repeat shares its setting's earlier verdict.
    A repeat that diverged rules its setting out, and one that `crashed` on the way is left out of the mean.
    """
    scores: dict[str, list[float | None]] = defaultdict(list)
    earlier: dict[str, bool] = {}
    for name, setting in settings.items():
        if name in crashed:
            scores.setdefault(setting, [])
        elif name in rung.verdicts:
            scores[setting].append(rung.verdicts[name].score)
            earlier[setting] = earlier.get(setting, False) or rung.verdicts[name].goes_on
        elif name in rung.arrived:
            scores[setting].append(rung.arrived[name])
    sign = 1 if spec.mode == "min" else -1
    means = {
        setting: sign * statistics.fmean(each for each in values if each is not None)
        for setting, values in scores.items()
        if values and None not in values
    }
    best = set(sorted(means, key=means.__getitem__)[: math.ceil(len(scores) / spec.reduction)])
    return {
        name: Verdict(score, score is not None and earlier.get(settings[name], settings[name] in best))
        for name, score in rung.arrived.items()
    }


class Advance(NamedTuple):
    """What `advance` leaves to its caller."""

    survivors: list[Run]  # to be launched
    pruned: bool  # whether it has pruned any run


def advance(sweep: Sweep) -> Advance:
    """Decide each rung that waits for no run, and carry out all decisions. A kill at any point loses nothing."""
    spec = sweep.spec()
    if not spec.rungs:
        return Advance([], False)
    with locks.Lock(sweep.path / ".rungs.lock"):
        records = sweep.records()
        verdicts = read_verdicts(sweep, len(spec.rungs))
        _decide(sweep, spec, records, verdicts)
        pruned = False
        for name, record in records.items():
            if record.trial and record.waits_at_rung() and name in verdicts[record.trial.passed]:
                records[name] = _carry_out(sweep.run(name), verdicts)
                pruned = pruned or records[name].status == "pruned"
    survivors = [sweep.run(name) for name, record in records.items() if is_promoted(record)]
    return Advance([run for run in survivors if not run.stop_request.exists()], pruned)


def _decide(sweep: Sweep, spec: SweepSpec, records: Mapping[str, Record], verdicts: list[Verdicts]) -> None:
    settings = {name: record.trial.setting for name, record in records.items() if record.trial}
    for index, span in enumerate(spec.rungs):
        rung = standing(records, verdicts)[index]
        if rung.awaited:
            return
        # Where all have failed, the cause is not their settings, and a resume should try them again.
        if all(records[name].status == "failed" for name in rung.arrived):
            continue
        crashed = {
            name
            for name in (*rung.verdicts, *rung.arrived)
            if (record := records.get(name)) and record.trial
            if record.status == "failed" and len(record.trial.arrivals) <= index
        }
        new = judge(rung, settings, spec, crashed)
        verdicts[index].update(new)
        stored = [{name: verdict._asdict() for name, verdict in each.items()} for each in verdicts]
        content = {"format_version": files.FORMAT_VERSION, "rungs": stored}
        files.write_atomically(sweep.path / "rungs.json", files.to_json(content))
        names = [name for name, verdict in new.items() if verdict.goes_on]
        log.info(
            f"Rung {span}: {len(names)} of {len(new)} runs go on"
            + (f" ({abridge(names)})." if names else ".")
        )


def _carry_out(run: Run, verdicts: list[Verdicts]) -> Record:
    with run.editing(copied=False) as record:
        trial = record.trial
        if trial and record.waits_at_rung() and (verdict := verdicts[trial.passed].get(run.path.name)):
            if verdict.goes_on:
                trial.passed += 1
            else:
                lifecycle.apply(record, "prune")
    return record


def is_promoted(record: Record) -> bool:
    """Whether the run has been let past a rung, and has not started since."""
    trial = record.trial
    if (
        trial is None
        or record.status not in ("paused", "queued")
        or not 0 < len(trial.arrivals) == trial.passed
    ):
        return False
    return trial.arrivals[-1].attempts == len(record.attempts)
