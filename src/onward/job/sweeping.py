"""Launches a sweep: a grid of our own, or the batches that a Hydra sweeper asks for."""

import math
from collections.abc import Sequence
from pathlib import Path

from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from omegaconf import DictConfig

from onward import signals
from onward.errors import InputError
from onward.job import checks, launching, overrides, swept
from onward.job.composing import Composed, Composer
from onward.runs import creation
from onward.runs.directory import Run
from onward.settings import trees
from onward.settings.schema import RunSettings


class _Sweep:
    """Owns a sweep's directory and its runs, which are added a batch at a time."""

    def __init__(self, composer: Composer, *, wait: bool) -> None:
        self._composer = composer
        self._wait = wait
        self._configs: list[Composed] = []
        self.claims = launching.Claims()
        self.path: Path | None = None
        self.runs: list[Run] = []
        self.code = 0

    def claim(self, settings: RunSettings) -> Path:
        if self.path is None:
            self.path = creation.claim(settings, "sweep")
            self._is_new = not (self.path / "sweep.json").exists()
            self._identity = creation.open_sweep(self.path, str(settings.name))
            if self._is_new:
                self.claims.made(self.path)
        return self.path

    def train(self, batch: Sequence[Sequence[Override]]) -> list[launching.Job]:
        first = len(self.runs)
        configs = [self._composer.compose(each, number) for number, each in enumerate(batch, first)]
        jobs = launching.check(configs, [None] * len(configs), sweep=True)
        if len({(job.settings.run.dir, job.settings.run.root) for job in jobs}) > 1:
            raise InputError("Under -m, run.dir and run.root place the whole sweep. Give each one value.")
        if launching.print_scripts(jobs):
            return []
        path = self.claim(jobs[0].settings.run)
        places = [path / f"run_{number}" for number in range(first, first + len(jobs))]
        unfinished = [
            job
            for job, place in zip(jobs, places, strict=True)
            if self.claims.open(job, place, sweep=self._identity)
        ]
        self.runs += map(Run, places)
        self._configs += configs
        if self._is_new:  # in one that is launched again, a refusal may yet put the earlier configs back
            flat = {f"run_{number}": trees.flatten(each.config) for number, each in enumerate(self._configs)}
            swept.store(path, flat, [each.references for each in self._configs])
        self.code = max(self.code, launching.start(unfinished, path, sweep=True, wait=self._wait))
        return jobs


class _Stopped(Exception):
    """Ends a sweeper early."""


def sweep(composer: Composer, words: list[str]) -> tuple[int, list[Run]]:
    """Returns the exit code, and the runs that a refusal has not removed."""
    given = composer.parse(words, sweeping=True)
    hydra = composer.base([each for each in given if not each.is_sweep_override()])[0].hydra
    grid = hydra.sweeper._target_.endswith(".basic_sweeper.BasicSweeper")
    state = _Sweep(composer, wait=not grid)

    def work() -> int:
        if grid and not hydra.callbacks:  # Hydra would compose every run twice, at a tenth of a second each
            listed = [f"{key}={value}" for key, value in (hydra.sweeper.params or {}).items()]
            state.train(composer.reader.grid([*listed, *words]))
        else:
            _ask_sweeper(composer, given, state)
        return state.code

    code = state.claims.undo_if_refused(work)
    return code, [run for run in state.runs if run.exists()]


def _ask_sweeper(composer: Composer, given: list[Override], state: _Sweep) -> None:
    fixed = [each for each in given if not each.is_sweep_override()]
    own = [each for each in fixed if each.is_hydra_override()]
    settings = checks.settings_of(composer.compose(fixed).config)
    _refuse_repeated_dicts(given)
    direction = _direction(composer.base(fixed)[0].hydra.sweeper, own, settings.eval.mode)
    path = state.claim(settings.run)

    def train(batch: Sequence[Sequence[str]]) -> list[tuple[str, float]]:
        jobs = state.train([[*own, *composer.parse(words)] for words in batch])
        if not jobs or signals.pending():
            raise _Stopped
        return [(str(job.run.path), _objective(job.run, job.settings.eval.mode)) for job in jobs if job.run]

    lines = [
        *map(composer.for_hydra, given),
        *direction,
        "hydra.launcher._target_=hydra_plugins.onward_launcher.OnwardLauncher",
        f"hydra.sweep.dir={overrides.quoted(str(path))}",
        "hydra.mode=MULTIRUN",
    ]
    try:
        composer.hydra.multirun(train, lines)
    except _Stopped:
        if not state.runs:  # a dry run
            state.claims.undo()
    except HydraException as error:
        raise InputError(f"The sweeper refuses the sweep: {' '.join(str(error).split())}") from None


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
