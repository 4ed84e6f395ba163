"""The public face: `Trainer`, which a script calls and a hook is handed, and `Hook`."""

import logging
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from onward import signals, terminal
from onward.backend import seeds
from onward.backend.device import Device
from onward.checkpoint import init_weights, result
from onward.checkpoint.reader import CheckpointReader, tokenizer_of
from onward.config import fields, options, targets, trees, yaml_files
from onward.config.schema import Settings
from onward.config.spans import Span, parse_span
from onward.data.batch import Place
from onward.data.dataset import Data
from onward.errors import InputError
from onward.metrics import console
from onward.metrics.progress import Progress, State
from onward.parallel import ranks
from onward.parallel.strategy import Task
from onward.run import logs, placement, predictions, upgrade
from onward.run.checkpoints import Checkpoint
from onward.run.directory import Run
from onward.train import ending, failures, identity, script, starting
from onward.train.attempt import Attempt
from onward.train.hook_runner import name_hooks
from onward.train.scoring import Results
from onward.train.wiring import Engine

log = logging.getLogger(__name__)

# The experiment for a model that brings its own training code, by the name of its base class.
_PRESETS = {"LightningModule": "lightning"}


class Trainer:
    """Trains `model` on `data` with `task(model, batch)`. `settings` are the config's, nested ones as dicts.

    A `LightningModule` needs no task, and its `data` is a `LightningDataModule`, or None if it has the loaders.
    """

    def __init__(
        self,
        model: nn.Module,
        data: Any = None,
        task: Task | None = None,
        hooks: Iterable[Any] | Mapping[str, Any] = (),
        **settings: Any,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise InputError(f"The model is a {type(model).__name__}. Give a torch.nn.Module.")
        if task is None:
            task, settings = _preset_for(model, settings)
        if hasattr(task, "data_of") and not isinstance(data, Data):
            checked = fields.fill(Settings, settings)
            ranks.join(ranks.patience(checked.watchdog, script=True))
            with seeds.preserved(torch.device("cpu")):
                seeds.apply(seeds.derive(0, "build", "data"))  # or a resume would split the data anew
                data = task.data_of(model if data is None else data)
        if data is None:
            raise InputError("The trainer has no data. Give it onward.Data(train, val).")
        if not isinstance(data, Data):
            Data(data)  # has better advice for a DataLoader
            raise InputError(f"The data is a {type(data).__name__}. Wrap it: onward.Data(train, val).")
        if not callable(task) or isinstance(task, type):
            raise InputError(
                f"The task {task!r} cannot be called as task(model, batch). Give a function or an instance."
            )
        self.model = model
        self.data: Data = data
        self.task = task
        self.hooks = name_hooks(hooks or ())
        if isinstance(given := settings.get("eval") or {}, Mapping) and "mode" not in given:  # a script's
            settings = upgrade.with_direction(settings)
        self.settings = fields.fill(Settings, settings)
        self.state = State()
        self.rank, self.world_size, _ = placement.own()
        self._given = settings
        self._identity: dict[str, str] | None = None
        self._engine: Engine | None = None
        self._run: Run | None = None
        self.fitting = False  # and not only evaluating or predicting
        self._progress: Progress | None = None
        if hasattr(task, "adapt"):
            with seeds.preserved(torch.device("cpu")):
                seeds.apply(seeds.derive(self.settings.seed, "build", "adapt"))
                task.adapt(self)
            _let_task_decide(self, settings)

    def fit(self) -> State:
        """Train to the end, resuming `run.dir` if it holds a run. Signal N saves and raises SystemExit(128 + N)."""
        terminal.attach()
        launcher = self.settings.launcher
        wanted = launcher.ranks
        if wanted == "auto":
            alone_on_gpus = self.world_size == 1 and self.settings.device != "cpu"
            wanted = max(1, torch.cuda.device_count()) if alone_on_gpus else self.world_size
        if not launcher.is_default or wanted not in (1, self.world_size):
            raise InputError(
                "A script is not launched by Onward. Start it with torchrun or srun, or use `onward train`."
            )
        if self.settings.search.is_asked_for:
            raise InputError("A script trains one run, so it cannot search. Use `onward train -m`.")
        if self.settings.data_seed is not None:
            raise InputError(
                "A script builds its own data, so data_seed cannot seed it. Seed the split yourself."
            )
        job = self._identify()
        with signals.caught():
            peers = ranks.join(ranks.patience(self.settings.watchdog, script=True))
            run = peers.on_first(lambda: script.open_run(self._given, self.settings, self.model, job))
            if number := fit_run(self, run):
                raise SystemExit(128 + number)
        return self.state

    def evaluate(self, split: str = "val", checkpoint: str | int | None = None) -> dict[str, float]:
        """The metrics of a checkpoint on `split`. It is `best`, `latest` or a step; by default the run's result.

        Every rank must call. The model is left with the run's latest weights.
        """
        with self._holding(checkpoint) as results:
            metrics = results.evaluate(split)
        assert metrics is not None
        return metrics

    def predict(
        self,
        split: str | None = None,
        checkpoint: str | int | None = None,
        *,
        out: str | os.PathLike[str] | None = None,
    ) -> list[dict[str, Any]]:
        """A dict for each sample of `split`, by default of `test` or else `val`, from the run's result.

        With `out`, a `.jsonl` or `.parquet` file, the rows go there instead. Otherwise as `evaluate`.
        """
        path = None if out is None else Path(out).expanduser()
        if path is not None:
            predictions.check(path)
        with self._holding(checkpoint) as results:
            return results.predict(split, path, self.run_dir)

    def _identify(self) -> dict[str, str]:
        """The job as it came, since a later call finds the model trained."""
        if self._identity is None:
            self._identity = identity.of_job(self.model, self.data, self.task, self.hooks, self._given)
        return self._identity

    @contextmanager
    def _holding(self, which: str | int | None) -> Iterator[Results]:
        if self.fitting:
            raise InputError("A hook cannot load a checkpoint. Use trainer.evaluating(), or wait for fit().")
        if self._run is None and self.settings.run.dir is None:
            raise InputError('There is no run yet. Call fit() first, or name one with run={"dir": ...}.')
        terminal.attach()
        peers = ranks.join(ranks.patience(self.settings.watchdog, script=True))
        run = self._run or peers.on_first(lambda: Run.open(str(self.settings.run.dir)))
        chosen = peers.on_first(lambda: result.checkpoint_of(run, which))
        latest = peers.on_first(lambda: run.checkpoints.choose("latest"))
        with ExitStack() as cleanup:
            if (engine := self._engine) is None:
                self._identify()
                engine = _build(self, run, latest, (), cleanup)
                starting.restore_for_evaluation(engine)
            engine.components.averaging.finish()
            cleanup.enter_context(engine.device.kernels())
            cleanup.enter_context(seeds.preserved(engine.device.torch))
            cleanup.enter_context(signals.caught())
            with engine.results.at(chosen, latest):
                yield engine.results
            if number := signals.pending():
                raise SystemExit(128 + number)

    @property
    def device(self) -> torch.device:
        return engine_of(self).device.torch

    @property
    def run_dir(self) -> Path:
        if self._run is None:
            raise InputError("The trainer has no run directory before fit() is called.")
        return self._run.path

    @property
    def batch(self) -> Any:
        """What the task was last given in this update, from `before_update` to `after_step`. Else None."""
        engine = engine_of(self)
        batch = engine.loop_state.batch
        if batch is None:
            return None
        real = [micro for micro in batch.micros if micro.real]
        # Rank 0's first is the only one that is the same on any number of ranks.
        return engine.device.put((real or batch.micros)[0 if batch.in_shares else -1].data)

    @property
    def place(self) -> Place:
        """The `split`, `number` on this rank and `size` of the task's micro-batch. Valid until `after_step`."""
        if (place := engine_of(self).runner.place) is None:
            raise InputError("The task has had no batch yet. Ask for trainer.place in it, or after it.")
        return place

    def count_updates(self, span: Span | str | float) -> int | None:
        """The updates from the run's start to `span`, or None if they cannot be counted in advance."""
        return (self._progress or engine_of(self).progress).exact_updates(parse_span(span))

    @property
    def optimizers(self) -> list[torch.optim.Optimizer]:
        """Every component's, in the order of the components."""
        return list(engine_of(self).components.optimizers)

    def log(self, values: Mapping[str, Any]) -> None:
        """Record numbers, text and images at the current step. Nested names are joined with `/`."""
        engine_of(self).recorder.log(values)

    def stop(self, reason: str = "stopped by a hook") -> None:
        """Finish the run once the current update is complete. One rank's call is enough."""
        engine_of(self).loop_state.stop_reason = str(reason)

    def due(self, span: Span | str | float | None) -> bool:
        """Whether the current update crosses a multiple of `span`. Valid from `before_update` on."""
        parsed = None if span is None else parse_span(span, "every")
        if parsed is not None and not parsed.amount:
            raise InputError(f"An interval of {span} must be greater than 0. Use null for never.")
        return engine_of(self).progress.due(parsed)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Inside, the model can be called as it is in evaluation. Every rank must enter."""
        engine = engine_of(self)
        engine.hook_called_model = True
        with engine.eval_step.eval_mode(), engine.strategy.gathered(), engine.device.autocast():
            yield


class Hook:
    """Code that runs at points of the loop, on every rank. Every method is optional.

    A hook that has `state_dict` and `load_state_dict` is checkpointed. One hook may have `eval_weights()`,
    returning tensors under the model's keys, for evaluation and `onward export` to use.

    With `self_contained = True` in its own class, a hook promises that it changes no dataset, leaves the model
    alone in `before_fit`, keeps no gradient past its update, reads nothing that the task gathers in evaluation,
    and does not log `eval.metric`. A subclass must say so anew.
    """

    def before_fit(self, trainer: Trainer) -> None:
        """At the start of every attempt. The model is restored by now; the hook's own state follows."""

    def before_epoch(self, trainer: Trainer) -> None:
        """Before an epoch's first batch."""

    def before_step(self, trainer: Trainer) -> None:
        """Before each batch, also one that is then dropped."""

    def before_update(self, trainer: Trainer) -> None:
        """When the gradients are whole, finite and unscaled, before they are clipped."""

    def after_step(self, trainer: Trainer) -> None:
        """After each update, which `trainer.state` already counts."""

    def after_epoch(self, trainer: Trainer) -> None:
        """After an epoch's last batch, and any evaluation that fell on it."""

    def after_eval(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        """After a whole evaluation."""

    def after_save(self, trainer: Trainer, path: Path) -> None:
        """Once the checkpoint at `path` is complete. Training may have moved on meanwhile."""

    def on_log(self, trainer: Trainer, record: dict[str, Any]) -> None:
        """For each record of the journal: `step`, `time` and `metrics`."""

    def on_pause(self, trainer: Trainer, signal: int) -> None:
        """After a pause's checkpoint is complete, before the process exits. At a search's rung, `signal` is 0."""

    def after_fit(self, trainer: Trainer) -> None:
        """When the run has finished and its last checkpoint is complete."""


def _preset_for(model: nn.Module, settings: Mapping[str, Any]) -> tuple[Task, dict[str, Any]]:
    """The task that the model needs, and a script's `settings` over those of its experiment."""
    names = [_PRESETS[kind.__name__] for kind in type(model).__mro__ if kind.__name__ in _PRESETS]
    if not names:
        raise InputError(
            "The trainer has no task. Give it a function task(model, batch) that returns the loss."
        )
    preset = yaml_files.load(options.PACKAGED / "experiment" / f"{names[0]}.yaml")
    groups = {key.rpartition("/")[2]: name for each in preset.pop("defaults") for key, name in each.items()}
    task = targets.locate(options.expand("task", groups["task"], None, "task")["_target_"], "task")()
    preset |= {group: groups[group] for group in ("optimizer", "scheduler")}
    return task, trees.with_defaults(trees.merge(preset, settings))


def _let_task_decide(trainer: Trainer, given: Mapping[str, Any]) -> None:
    task: Any = trainer.task
    trainer.settings = fields.fill(Settings, given)
    trainer.settings = fields.fill(Settings, {**given, **task.decide(trainer, given)})


def engine_of(trainer: Trainer) -> Engine:
    if trainer._engine is None:
        raise InputError("The trainer is not running. Call this from a hook, once fit() has begun.")
    return trainer._engine


def _build(
    trainer: Trainer,
    run: Run | None,
    checkpoint: Checkpoint | None,
    changes: Collection[str],
    cleanup: ExitStack,
    device: Device | None = None,
) -> Engine:
    trainer.state = State()
    trainer.rank = ranks.join().rank
    trainer.world_size = ranks.join().size
    trainer._run = run
    _keep_split(trainer, checkpoint)
    if checkpoint and hasattr(trainer.task, "decide") and trainer._given.get("batch_size") is None:
        with CheckpointReader(checkpoint) as reader:  # other ranks must not make it another run
            saved = reader.get("batching", "batch_size")
        resized = any(key.endswith("batch_size") or key == "data._target_" for key in changes)
        _let_task_decide(trainer, {**trainer._given, "batch_size": None if resized else saved})
    trainer._engine = Engine(trainer, Hook, checkpoint, changes, cleanup, device)
    return trainer._engine


def _keep_split(trainer: Trainer, checkpoint: Checkpoint | None) -> None:
    """A script builds a recipe's data without the saved tokenizer, which says how the weights' run split it."""
    rebuild = getattr(trainer.data, "rebuild", None)
    init = trainer.settings.init
    if rebuild and checkpoint:
        trainer.data = rebuild(tokenizer_of(checkpoint)) or trainer.data
    elif rebuild and init.path is not None:
        with init_weights.open_source(init.path, init.checkpoint) as source:
            trainer.data = rebuild(source.tokenizer) or trainer.data


def fit_run(trainer: Trainer, run: Run, packager: Sequence[str] = ()) -> int:
    """One attempt at `run`. Returns the signal that paused it, or 0. `packager` is for its mirror."""
    peers = ranks.join()
    with logs.logging_to(run, peers.rank), ExitStack() as cleanup:
        trainer.fitting = True
        cleanup.callback(setattr, trainer, "fitting", False)
        if peers.on_first(lambda: run.read().status == "finished"):
            last = peers.on_first(lambda: run.checkpoints.choose("latest"))
            engine = _build(trainer, run, last, (), cleanup)
            starting.require_same_data(engine)
            starting.restore_for_evaluation(engine)
            log.info(f"{run} has already finished, at step {trainer.state.step}.")
            return 0
        attempt = None
        try:
            with failures.recorded(run, peers.rank):
                attempt = Attempt(run, trainer.settings, peers, cleanup, trainer.model, packager)
                engine = _build(trainer, run, attempt.checkpoint, attempt.changes, cleanup, attempt.device)
                loop = starting.start(engine, attempt, trainer._given)
                cleanup.callback(_log_totals, trainer.state)
                return ending.end(engine, loop, loop.run())
        except BaseException as error:
            if attempt is not None:
                attempt.abort(error)
            raise


def _log_totals(state: State) -> None:
    log.info(f"Processed {state.samples:,} samples in {console.seconds(state.time)} of training time.")


@contextmanager
def results_of(
    trainer: Trainer, run: Run | None, checkpoint: Checkpoint, changes: Collection[str]
) -> Iterator[Results]:
    """For a command. Nothing is written to the run."""
    with ExitStack() as cleanup:
        engine = _build(trainer, run, checkpoint, changes, cleanup)
        starting.restore_for_evaluation(engine)
        yield engine.results
