"""`onward resume` for a sweep: its unfinished runs, the runs that it lacks, and the rest of its search."""

import logging
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace

from onward.config import trees
from onward.config.composing import Composed
from onward.errors import InputError, abridge
from onward.job import execution
from onward.launch import budget, checks, frozen_code, launching, rounds
from onward.launch.adding import Addition, plan_of
from onward.launch.changing import Changer
from onward.run import status
from onward.run.directory import Run
from onward.run.record import Record
from onward.search import rungs, varying
from onward.search.sweep import Sweep, SweepSpec
from onward.tracking import mirror

log = logging.getLogger(__name__)

_FIXED_BY_RUNGS = ("eval.metric", "eval.mode")


def resume(sweep: Sweep, words: list[str], only: Run | None = None) -> tuple[int, list[Run]]:
    """Returns the exit code, and all of the sweep's runs if any was launched. `only` is a trial that was named."""
    records = sweep.records()
    if not records:
        raise InputError(f"{sweep} holds no runs. Start the sweep again with `onward train -m`.")
    plan = plan_of(sweep, records)
    change = Changer(sweep.run(next(iter(records))), words, sweeping=only is None)
    configs = {name: change(sweep.run(name)) for name in records if only is None or only.path.name == name}
    for name, composed in configs.items() if words else ():
        _check_changes(sweep.run(name), composed, plan, alone=only is not None)
    grows = change.is_sweeping or any(word.lstrip("+").startswith("search.") for word in words)
    addition = Addition(sweep, records, configs, change.words) if grows and only is None else None
    dry = checks.settings_of(next(iter(configs.values())).config).launcher.dry_run
    if not dry:
        rungs.advance(sweep)
        records = sweep.records()
    wanted, waiting = _sort_out(sweep, {name: records[name] for name in configs}, configs)
    new = addition.configs if addition else {}
    jobs = launching.check(
        [*(configs[name] for name in wanted), *new.values()],
        [*map(sweep.run, wanted), *(None for _ in new)],
        sweep=True,
    )
    added = dict(zip(new, jobs[len(wanted) :], strict=True))
    budget.check_rungs(list(added.values()))
    trials = addition.trials({name: job.settings for name, job in added.items()}) if addition else {}
    if dry:
        launching.print_scripts(jobs)
        _show_resumed(sweep, {name: records[name] for name in [*wanted, *waiting]}, jobs)
    if addition and dry and added:
        settings = len({trial.setting for trial in trials.values() if trial}) or len(added)
        budget.show(list(added.values()), list(added), addition.points, addition.swept_keys, settings)
    elif addition:
        log.info(f"Adding {len(added)} run{'s' * (len(added) != 1)} to {sweep}.")
    if dry:
        return 0, []
    claims = launching.LaunchTransaction()
    lasting = change.words_keeping_axes(plan.overrides)

    def work() -> int:
        for name in wanted:
            claims.reopen(sweep.run(name), configs[name])
        for name in waiting:
            claims.change(sweep.run(name), configs[name])
        if words and only is None and (jobs or waiting):
            claims.remember(sweep.file)
            sweep.store(addition.plan if addition else replace(plan, overrides=[*plan.overrides, *lasting]))
        for name, job in added.items():
            claims.open(job, sweep.path / name, sweep=next(iter(records.values())).sweep, trial=trials[name])
        if addition and added:
            varying.store_axes(sweep.path, addition.axes)
            varying.renew(sweep.path, sweep.records())
        if waiting and jobs:  # they are to go on with the same code as the others
            modules = trees.target_modules([configs[name].config for name in waiting])
            frozen_code.freeze(list(map(sweep.run, waiting)), sweep.path, modules)
        return rounds.start(sweep, jobs) if jobs else 0

    code = claims.undo_if_refused(work)
    if not jobs:
        _leave_as_it_is(sweep, only)
        if lasting != change.words and not (only or addition):
            log.info(
                "One value for a swept key changes the unfinished runs. To add runs, give several values."
            )
    if plan.was_cut_short():
        return code or 1, list(map(sweep.run, records))
    return code, list(map(sweep.run, sweep.records())) if jobs or plan.rungs else []


def _sort_out(
    sweep: Sweep, records: Mapping[str, Record], configs: Mapping[str, Composed]
) -> tuple[list[str], list[str]]:
    """The runs to launch, and those that wait at a rung."""
    queue = status.Queue()
    wanted = []
    waiting = []
    for name, record in records.items():
        run = sweep.run(name)
        if (now := status.read(run, record, queue)) in ("running", "queued"):
            log.info(f"{run} is {now}, and is left alone.")
        elif record.waits_at_rung():
            waiting.append(name)
        elif rungs.is_given_up(sweep, name, record):
            continue
        elif execution.has_more_to_do(run, configs[name], {"duration"}):
            wanted.append(name)
    return wanted, waiting


def _show_resumed(sweep: Sweep, records: Mapping[str, Record], jobs: Sequence[launching.Job]) -> None:
    """For a dry run, whose output on SLURM must stay a batch script."""
    if records:
        mark = "# " * any(job.settings.launcher.kind == "slurm" for job in jobs)
        runs = (f"{name} (from update {each.checkpoint_step or 0:,})" for name, each in records.items())
        log.info(f"{mark}To resume: {abridge(runs)}.")
    elif not jobs:
        log.info(f"No run in {sweep} is left to resume.")


def _check_changes(run: Run, composed: Composed, plan: SweepSpec, *, alone: bool) -> None:
    for key in trees.diff(execution.stored_config(run), composed.config):
        of_the_search = trees.section(key) == "search" and (alone or key != "search.trials")
        if of_the_search or (plan.rungs and key in _FIXED_BY_RUNGS):
            raise InputError(
                f"{key.partition('[')[0]} cannot be changed, since the sweep's runs were chosen and ranked by it. "
                "A higher search.trials for the whole sweep adds runs; for anything else, start a new sweep."
            )


def _leave_as_it_is(sweep: Sweep, only: Run | None) -> None:
    if only is not None and only.read().waits_at_rung():
        log.info(
            f"{only} waits at a rung for other runs. `onward resume {shlex.quote(str(sweep))}` launches those."
        )
    else:
        log.info(f"No run in {only or sweep} is left to resume.")
    if not sweep.is_at_work():
        mirror.close_sweep(sweep.path)
