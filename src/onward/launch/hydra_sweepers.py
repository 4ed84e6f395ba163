"""Launches the batches that one of Hydra's sweepers asks for, through the plugin in `hydra_plugins`."""

import math
import signal
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace

from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from omegaconf import DictConfig

from onward import signals
from onward.config import trees
from onward.config.composing import Composer
from onward.config.resolvers import quoted
from onward.errors import InputError
from onward.launch import checks, launching
from onward.launch.plan import Wanted
from onward.run import creation, status
from onward.run.directory import Run
from onward.search.space import Flat, axes_of
from onward.search.sweep import Sweep, SweepLayout, SweepSpec
from onward.tracking import mirror


def launch(composer: Composer, given: list[Override], spec: SweepSpec) -> launching.Launched:
    """`spec` has the overrides, and the sweeper's name unless it is Hydra's own grid."""
    fixed = [each for each in given if not each.is_sweep_override()]
    own = [each for each in fixed if each.is_hydra_override()]
    settings = checks.settings_of(composer.compose(fixed).config)
    if settings.search.is_asked_for:
        raise InputError(
            "search.trials and search.rungs choose and launch the runs without Hydra. "
            f"Leave them out, or else {'hydra/sweeper' if spec.sweeper else 'hydra.callbacks'}."
        )
    _refuse_repeated_dicts(given)
    lines = [
        *map(composer.for_hydra, given),
        *_direction(composer.base(fixed)[0].hydra.sweeper, own, settings.eval.mode),
        "hydra.launcher._target_=hydra_plugins.onward_launcher.OnwardLauncher",
        "hydra.mode=MULTIRUN",
    ]
    folders = list(composer.folders)
    spec = replace(spec, folders=folders, primary=composer.hydra.primary, repeated=settings.search.repeats)

    # The sweeper writes to the folder before it asks for a run.
    sweep = Sweep(Run(creation.claim(settings.run, "sweep")).path)
    sweep.require_same_rungs(spec)
    transaction = launching.LaunchTransaction()
    transaction.open_sweep(sweep.path, str(settings.run.name))
    sweep.store(replace(spec, driver=asdict(status.this_owner()) if spec.sweeper else None))
    batches = _Batches(composer, own, sweep, wait=bool(spec.sweeper))
    try:
        with mirror.sharing():
            composer.hydra.multirun(batches.train, [*lines, f"hydra.sweep.dir={quoted(str(sweep.path))}"])
        sweep.store(spec)
        if spec.sweeper and not sweep.is_at_work():
            mirror.close_sweep(sweep.path)
    except _Ended:
        if batches.code is None:  # a dry run
            transaction.undo()
            return launching.Launched(0, None)
        batches.code = 128 + (signals.pending() or signal.SIGTERM)
    except (InputError, HydraException) as error:
        if batches.code is None:
            transaction.undo()
        if isinstance(error, InputError):
            raise
        raise InputError(f"The sweeper refuses the sweep: {' '.join(str(error).split())}") from None
    return launching.Launched(batches.code or 0, sweep.path)


class _Ended(Exception):
    """Ends a sweeper early: a run was stopped, or a dry run has shown the first batch."""


@dataclass
class _Batches:
    """Owns the runs that a sweeper has asked for so far."""

    composer: Composer
    own: list[Override]  # Hydra's, which the sweeper does not pass on
    sweep: Sweep
    wait: bool
    code: int | None = None  # the worst, once a batch has been launched
    points: dict[str, list[Override]] = field(default_factory=dict)
    flat: list[Flat] = field(default_factory=list)

    def train(self, batch: Sequence[Sequence[str]]) -> list[tuple[str, float]]:
        """Returns each run's folder and score."""
        configs = {}
        for number, overrides in enumerate(batch, len(self.points)):
            name = f"run_{number}"
            self.points[name] = [*self.own, *self.composer.parse(overrides)]
            configs[name] = self.composer.compose(self.points[name], number)
            self.flat.append(trees.flatten(configs[name].config))
        if not configs:
            return []
        layout = SweepLayout(axes=axes_of(self.composer, self.points, self.flat))
        code, folder = launching.launch(Wanted(configs, self.sweep.path, layout), for_sweeper=self.wait)
        if folder is None:
            raise _Ended
        self.code = max(self.code or 0, code)
        runs = [self.sweep.run(name) for name in configs]
        # A run that was stopped has no score, and the sweeper must not be told that it was a bad one.
        stopped = self.wait and any(run.read().status not in ("finished", "failed") for run in runs)
        if stopped or signals.pending():
            raise _Ended
        return [(str(run.path), _objective(run)) for run in runs]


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


def _objective(run: Run) -> float:
    """A run that failed, or never scored, is the worst there could be. The sweep goes on."""
    record = run.read()
    if record.status == "finished" and record.best:
        return float(record.best["value"])
    return math.inf if checks.settings_of(run.config()).eval.mode == "min" else -math.inf
