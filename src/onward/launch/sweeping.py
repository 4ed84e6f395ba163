"""Launches a sweep: a grid or a search of our own, or the batches that a Hydra sweeper asks for."""

import logging
import math
import signal
from collections.abc import Sequence
from dataclasses import asdict, replace

from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from omegaconf import DictConfig

from onward import signals
from onward.config import overrides, trees
from onward.config.composing import Composed, Composer
from onward.config.schema import RunSettings
from onward.errors import InputError
from onward.launch import budget, checks, launching, rounds
from onward.run import creation, status, upgrade
from onward.run.directory import Run
from onward.run.record import Trial
from onward.search import varying
from onward.search.space import Space, axes_of, trial_of
from onward.search.sweep import Sweep, SweepSpec
from onward.tracking import mirror

log = logging.getLogger(__name__)


class _Launch:
    """Owns a sweep's directory and its runs, which are added a batch at a time."""

    def __init__(self, composer: Composer) -> None:
        self._composer = composer
        self._configs: list[Composed] = []
        self._points: list[Sequence[Override]] = []
        self.claims = launching.LaunchTransaction()
        self.sweep: Sweep | None = None
        self.runs: list[Run] = []
        self.code = 0

    def claim(self, settings: RunSettings, plan: SweepSpec) -> Sweep:
        if self.sweep is None:
            sweep = self.sweep = Sweep(creation.claim(settings, "sweep"))
            self._is_new = not sweep.exists()
            self._identity = creation.open_sweep(sweep.path, str(settings.name))
            if self._is_new:
                self.claims.made(sweep.path)
            else:
                _require_same_rungs(sweep, plan)
                self.claims.remember(sweep.file)
            sweep.store(plan)
        return self.sweep

    def train_all(self, space: Space) -> None:
        """A grid or a search of Onward's own."""
        jobs = _check(space.configs)
        budget.check_rungs(jobs)
        plan = space.spec(jobs[0].settings.eval.mode)
        names = [f"run_{number}" for number in range(len(jobs))]
        settings: dict[str, str] = {}
        trials = [
            trial_of(job.settings, settings.setdefault(space.identity(flat, plan), name))
            for job, flat, name in zip(jobs, space.flat, names, strict=True)
        ]
        if any(job.settings.launcher.dry_run for job in jobs):
            launching.print_scripts(jobs)
            budget.show(jobs, names, space.points, space.swept_keys, len(settings))
            return
        sweep = self.claim(jobs[0].settings.run, plan)
        if plan.is_search:
            log.info(budget.describe_cost(jobs, len(settings)))
        self.code = rounds.start(sweep, self._open(jobs, space.points, trials))

    def train_batch(self, batch: Sequence[Sequence[Override]], *, wait: bool) -> list[launching.Job]:
        """What a sweeper of Hydra's asks for."""
        assert self.sweep
        jobs = _check(
            [self._composer.compose(each, number) for number, each in enumerate(batch, len(self.runs))]
        )
        if launching.print_scripts(jobs):
            return []
        unfinished = self._open(jobs, batch, [None] * len(jobs))
        self.code = max(self.code, launching.start(unfinished, self.sweep.path, sweep=True, wait=wait))
        return jobs

    def _open(
        self, jobs: list[launching.Job], points: Sequence[Sequence[Override]], trials: Sequence[Trial | None]
    ) -> list[launching.Job]:
        """Returns those to launch."""
        assert self.sweep
        places = [self.sweep.path / f"run_{len(self.runs) + index}" for index in range(len(jobs))]
        oldest = upgrade.stored_in({"dir": self.sweep.path})
        for job in jobs if oldest and not self._is_new else ():
            job.composed = job.composed._replace(config=upgrade.with_direction(job.composed.config, oldest))
        unfinished = [
            job
            for job, place, trial in zip(jobs, places, trials, strict=True)
            if self.claims.open(job, place, sweep=self._identity, trial=trial)
        ]
        self.runs += map(Run, places)
        self._configs += [job.composed for job in jobs]
        self._points += points
        flat = {f"run_{number}": trees.flatten(each.config) for number, each in enumerate(self._configs)}
        named = dict(zip(flat, self._points, strict=True))
        varying.store_axes(self.sweep.path, axes_of(self._composer, named, list(flat.values())))
        if self._is_new:  # in one that is launched again, a refusal may yet put the earlier configs back
            varying.store(self.sweep.path, flat, [each.references for each in self._configs])
        return unfinished


def _check(configs: Sequence[Composed]) -> list[launching.Job]:
    jobs = launching.check(configs, [None] * len(configs), sweep=True)
    if len({(job.settings.run.dir, job.settings.run.root) for job in jobs}) > 1:
        raise InputError("Under -m, run.dir and run.root place the whole sweep. Give each one value.")
    return jobs


def _require_same_rungs(sweep: Sweep, plan: SweepSpec) -> None:
    before = sweep.spec()
    if before.rungs != plan.rungs or (plan.rungs and before.reduction != plan.reduction):
        raise InputError(
            f"{sweep} was started with other search.rungs or search.reduction. Name another run.dir."
        )


class _Stopped(Exception):
    """Ends a sweeper early."""


def sweep(composer: Composer, words: list[str]) -> tuple[int, list[Run]]:
    """Returns the exit code, and the runs that a refusal has not removed."""
    given = composer.parse(words, sweeping=True)
    hydra = composer.base([each for each in given if not each.is_sweep_override()])[0].hydra
    grid = hydra.sweeper._target_.endswith(".basic_sweeper.BasicSweeper")
    state = _Launch(composer)

    def work() -> int:
        listed = [f"{key}={value}" for key, value in (hydra.sweeper.params or {}).items()] if grid else []
        if grid and not hydra.callbacks:  # Hydra would compose every run twice, at a tenth of a second each
            state.train_all(Space(composer, [*listed, *words]))
        else:
            if grid:  # refuses one that is too large, which Hydra would list whole
                composer.reader.grid([*listed, *words])
            sweeper = None if grid else hydra.sweeper._target_.rpartition(".")[2]
            _ask_sweeper(composer, given, state, SweepSpec(overrides=[*listed, *words], sweeper=sweeper))
        return state.code

    code = state.claims.undo_if_refused(work)
    return code, [run for run in state.runs if run.exists()]


def _ask_sweeper(composer: Composer, given: list[Override], state: _Launch, plan: SweepSpec) -> None:
    fixed = [each for each in given if not each.is_sweep_override()]
    own = [each for each in fixed if each.is_hydra_override()]
    settings = checks.settings_of(composer.compose(fixed).config)
    if settings.search.is_asked_for:
        raise InputError(
            "search.trials and search.rungs choose and launch the runs without Hydra. "
            f"Leave them out, or else {'hydra/sweeper' if plan.sweeper else 'hydra.callbacks'}."
        )
    _refuse_repeated_dicts(given)
    direction = _direction(composer.base(fixed)[0].hydra.sweeper, own, settings.eval.mode)
    plan = replace(
        plan, folders=list(composer.folders), primary=composer.hydra.primary, repeated=settings.search.repeats
    )
    sweep = state.claim(
        settings.run, replace(plan, driver=asdict(status.this_owner()) if plan.sweeper else None)
    )

    def train(batch: Sequence[Sequence[str]]) -> list[tuple[str, float]]:
        jobs = state.train_batch([[*own, *composer.parse(words)] for words in batch], wait=bool(plan.sweeper))
        # A run that was stopped has no score, and the sweeper must not be told that it was a bad one.
        stopped = plan.sweeper and any(
            job.run and job.run.read().status not in ("finished", "failed") for job in jobs
        )
        if not jobs or stopped or signals.pending():
            raise _Stopped
        return [(str(job.run.path), _objective(job.run, job.settings.eval.mode)) for job in jobs if job.run]

    lines = [
        *map(composer.for_hydra, given),
        *direction,
        "hydra.launcher._target_=hydra_plugins.onward_launcher.OnwardLauncher",
        f"hydra.sweep.dir={overrides.quoted(str(sweep.path))}",
        "hydra.mode=MULTIRUN",
    ]
    try:
        composer.hydra.multirun(train, lines)
    except _Stopped:
        if not state.runs:  # a dry run
            state.claims.undo()
        else:
            state.code = 128 + (signals.pending() or signal.SIGTERM)
    except HydraException as error:
        raise InputError(f"The sweeper refuses the sweep: {' '.join(str(error).split())}") from None
    else:
        sweep.store(plan)
        if not sweep.is_at_work():
            mirror.close_sweep(sweep.path)


def _refuse_repeated_dicts(given: list[Override]) -> None:
    """Hydra's sweepers keep only the last word for a key."""
    keys = [each.key_or_group for each in given if "={" in str(each.input_line).replace("choice(", "")]
    if repeated := [key for key in keys if keys.count(key) > 1]:
        raise InputError(
            f"{repeated[0]} is given several dicts, of which this sweeper would keep one. "
            f"Sweep their keys instead, as in {repeated[0]}.x=1,2."
        )


def _direction(sweeper: DictConfig, typed: list[Override], mode: str) -> list[str]:
    """The override that makes a sweeper with a `direction`, such as Optuna's, follow `eval.mode`."""
    direction = sweeper.get("direction")
    current = getattr(direction, "name", direction)
    wanted = f"{mode}imize"
    if current not in ("minimize", "maximize") or current == wanted:
        return []
    if current == "maximize" or any(each.key_or_group == "hydra.sweeper.direction" for each in typed):
        raise InputError(
            f"hydra.sweeper.direction={current} contradicts eval.mode={mode}, which picks each run's score. "
            "Set only eval.mode: the direction follows it."
        )
    return [f"hydra.sweeper.direction={wanted}"]


def _objective(run: Run, mode: str) -> float:
    """A run that failed, or never scored, is the worst there could be. The sweep goes on."""
    record = run.read()
    if record.status == "finished" and record.best:
        return float(record.best["value"])
    return math.inf if mode == "min" else -math.inf
