"""What each command wants: the configs of its runs, and their folder. Nothing is written here."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from onward.config import trees
from onward.config.composing import Composed, Composer
from onward.config.overrides import rebased
from onward.config.schema import RunSettings
from onward.errors import InputError
from onward.launch import checks
from onward.launch.plan import Wanted
from onward.run.changes import apply_resume_overrides
from onward.run.directory import Run
from onward.search import growth, rungs
from onward.search.space import Space
from onward.search.sweep import Sweep, SweepLayout, SweepSpec

log = logging.getLogger(__name__)

_UNUSED = ("hydra.run.", "hydra.sweep.", "hydra.job.chdir", "hydra.job.env_copy", "hydra.output_subdir")
_SEARCHING = ("search.trials", "search.rungs")


def read_hydra(composer: Composer, overrides: Sequence[str], multirun: bool) -> tuple[Any, bool]:
    """Hydra's own section for `onward train`, and whether that is to sweep. `multirun` is the flag."""
    given = composer.parse(overrides, sweeping=True)
    for key in (each.key_or_group for each in given if each.key_or_group.startswith(_UNUSED)):
        log.warning(
            f"{key} has no effect: Onward makes the directories and the jobs. See run.dir and run.root."
        )
    fixed = [each for each in given if not each.is_sweep_override()]
    hydra = composer.base(fixed)[0].hydra
    if hydra.job.env_set:
        raise InputError(
            f"hydra.job.env_set is not applied, so the job would run without {', '.join(hydra.job.env_set)}. "
            "Export the variable in your shell, or on SLURM in launcher.setup."
        )
    is_sweep = multirun or str(hydra.mode).endswith("MULTIRUN")
    searching = [each.input_line for each in fixed if each.key_or_group in _SEARCHING and each.value()]
    if searching and not is_sweep:
        raise InputError(f"{searching[0]} compares the runs of a sweep. Add -m, or leave it out.")
    return hydra, is_sweep


def is_grid(hydra: Any) -> bool:
    return bool(hydra.sweeper._target_.endswith(".basic_sweeper.BasicSweeper"))


def listed_overrides(hydra: Any) -> list[str]:
    """Those of a grid that a preset holds."""
    return [f"{key}={value}" for key, value in (hydra.sweeper.params or {}).items()]


def train(composed: Composed) -> Wanted:
    """One new run, or the one that `run.dir` names."""
    return Wanted({"": composed}, _folder(checks.settings_of(composed.config).run))


def sweep(composer: Composer, overrides: Sequence[str]) -> Wanted:
    """A grid or a search."""
    space = Space(composer, overrides)
    settings = checks.settings_of(space.configs[0].config)
    names = [f"run_{number}" for number in range(len(space.configs))]
    configs = dict(zip(names, space.configs, strict=True))
    layout = space.layout(
        space.spec(settings.eval.mode), configs, dict(zip(names, space.points, strict=True))
    )
    return Wanted(configs, _folder(settings.run), layout)


def _folder(settings: RunSettings) -> Path | None:
    return None if settings.dir is None else Run(settings.dir).path


def fork(source: Run, choice: str | None, folder: Path, overrides: Sequence[str]) -> Wanted:
    """A new run that goes on from a checkpoint of `source`, by default its latest."""
    source.require_trainable()
    checkpoint = source.checkpoints.choose(choice or "latest")
    _enter(source)
    composed = apply_resume_overrides(source, overrides, checkpoint.config())
    return Wanted({"": composed}, folder, resuming=True, fork=(source, checkpoint))


def resume(run: Run, overrides: Sequence[str]) -> Wanted:
    """The rest of one run. While a rung has yet to decide on it, it stays a part of its search."""
    _enter(run)
    composed = apply_resume_overrides(run, overrides)
    search = Sweep(run.path.parent)
    if not rungs.is_undecided(search, run):
        return Wanted({"": composed}, run.path, resuming=True)
    _require_same_search(run, composed, search.spec(), may_grow=False)
    return Wanted({run.path.name: composed}, search.path, SweepLayout(), resuming=True)


def resume_sweep(sweep: Sweep, overrides: Sequence[str]) -> Wanted:
    """The rest of a sweep. One value for a key changes its unfinished runs, and several add the runs that it lacks."""
    records = sweep.records()
    if not records:
        raise InputError(f"{sweep} holds no runs. Start the sweep again with `onward train -m`.")
    first = sweep.run(next(iter(records)))
    _enter(first)
    idle = f"No run in {sweep} is left to resume."
    if not overrides:
        configs = {name: apply_resume_overrides(sweep.run(name), []) for name in records}
        return Wanted(configs, sweep.path, SweepLayout(), resuming=True, if_idle=idle)

    composer = Composer()
    overrides = [rebased(each, Run.typed_in or Path.cwd(), first.config()) for each in overrides]
    parsed = dict(zip(overrides, composer.parse(overrides, sweeping=True), strict=True))
    single = [each for each in overrides if not parsed[each].is_sweep_override()]
    configs = {name: apply_resume_overrides(sweep.run(name), single, composer=composer) for name in records}
    spec = growth.spec_of(sweep, records)
    for name, composed in configs.items() if single else ():
        _require_same_search(sweep.run(name), composed, spec, may_grow=True)
    if single != overrides or any(each.key_or_group.startswith("search.") for each in parsed.values()):
        added, layout = growth.grow(sweep, records, configs, overrides)
        return Wanted(configs | added, sweep.path, layout, resuming=True, if_idle=idle)

    # Runs that are added later are to get these too, but a key that was swept stays so.
    swept = {axis.key_or_group for axis in composer.reader.axes(spec.overrides) if axis.is_sweep_override()}
    lasting = [each for each in overrides if parsed[each].key_or_group not in swept]
    if lasting != overrides:
        idle += "\nOne value for a swept key changes the unfinished runs. To add runs, give several values."
    layout = SweepLayout(replace(spec, overrides=[*spec.overrides, *lasting]))
    return Wanted(configs, sweep.path, layout, resuming=True, if_idle=idle)


def _enter(run: Run) -> None:
    if "model" not in run.config():
        raise InputError(
            f"{run} was made by a script, which alone can build its model. Run the script again."
        )
    run.enter()


def _require_same_search(run: Run, composed: Composed, spec: SweepSpec, *, may_grow: bool) -> None:
    for key in trees.diff(run.config(), composed.config):
        of_the_search = trees.section(key) == "search" and not (may_grow and key == "search.trials")
        if of_the_search or (spec.rungs and key in ("eval.metric", "eval.mode")):
            raise InputError(
                f"{key.partition('[')[0]} cannot be changed, since the sweep's runs were chosen and ranked by it. "
                "A higher search.trials for the whole sweep adds runs; for anything else, start a new sweep."
            )
