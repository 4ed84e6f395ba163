"""`Trainer`: what a script calls, and what a hook is handed."""

import logging
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from onward import signals, terminal
from onward.engine import console, failures, opening, persistence, ranks, summary
from onward.engine.api import Data
from onward.engine.attempt import Attempt
from onward.engine.devices import Device
from onward.engine.events import name_hooks
from onward.engine.loop import Loop
from onward.engine.parallel import Task
from onward.engine.parts import Parts
from onward.engine.persistence import Restorer
from onward.engine.progress import State
from onward.engine.stored import Stored
from onward.engine.streams import StreamBatches
from onward.errors import InputError
from onward.runs import logs, placement
from onward.runs.checkpoints import Checkpoint
from onward.runs.directory import Run
from onward.settings import fields, trees
from onward.settings.schema import Settings
from onward.settings.spans import parse_span

log = logging.getLogger(__name__)


class Trainer:
    """Trains `model` on `data` with `task(model, batch)`. `settings` are the config's, nested ones as dicts."""

    def __init__(
        self,
        model: nn.Module,
        data: Data,
        task: Task,
        hooks: Iterable[Any] | Mapping[str, Any] = (),
        **settings: Any,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise InputError(f"The model is a {type(model).__name__}. Give a torch.nn.Module.")
        if not isinstance(data, Data):
            Data(data)  # has better advice for a DataLoader
            raise InputError(f"The data is a {type(data).__name__}. Wrap it: onward.Data(train, val).")
        if not callable(task) or isinstance(task, type):
            raise InputError(
                f"The task {task!r} cannot be called as task(model, batch). Give a function or an instance."
            )
        self.model, self.data, self.task, self.hooks = model, data, task, name_hooks(hooks or ())
        self.settings = fields.fill(Settings, settings)
        self.state = State()
        self.rank, self.world_size, _ = placement.own()
        self._given = settings
        self._parts: Parts | None = None
        self._run: Run | None = None

    def fit(self) -> State:
        """Train to the end, resuming `run.dir` if it holds a run. Signal N saves and raises SystemExit(128 + N)."""
        terminal.attach()
        launcher = self.settings.launcher
        if launcher.kind != "local" or launcher.ranks not in (1, self.world_size):
            raise InputError(
                "A script is not launched by Onward. Start it with torchrun or srun, or use `onward train`."
            )
        with signals.caught():
            run = ranks.join().first(lambda: opening.open_run(self._given, self.settings, self.model))
            if number := fit_run(self, run):
                raise SystemExit(128 + number)
        return self.state

    @property
    def device(self) -> torch.device:
        return parts_of(self).device.torch

    @property
    def run_dir(self) -> Path:
        if self._run is None:
            raise InputError("The trainer has no run directory before fit() is called.")
        return self._run.path

    def log(self, values: Mapping[str, Any]) -> None:
        """Record numbers, text and images at the current step. Nested names are joined with `/`."""
        parts_of(self).recorder.log(values)

    def stop(self, reason: str = "stopped by a hook") -> None:
        """Finish the run once the current update is complete. One rank's call is enough."""
        parts_of(self).agenda.stop_reason = str(reason)

    def due(self, span: str | float | None) -> bool:
        """Whether the current update crosses a multiple of `span`. Valid from `before_update` on."""
        parsed = None if span is None else parse_span(span, "every")
        if parsed is not None and not parsed.amount:
            raise InputError(f"An interval of {span} must be greater than 0. Use null for never.")
        return parts_of(self).progress.due(parsed)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Inside, the model can be called as it is in evaluation. Every rank must enter."""
        parts = parts_of(self)
        with parts.evaluation.mode(), parts.parallel.gathered(), parts.device.autocast():
            yield


def parts_of(trainer: Trainer) -> Parts:
    if trainer._parts is None:
        raise InputError("The trainer is not running. Call this from a hook, once fit() has begun.")
    return trainer._parts


def _assemble(
    trainer: Trainer, run: Run, checkpoint: Checkpoint | None, changes: Collection[str], cleanup: ExitStack
) -> tuple[Parts, Restorer | None]:
    peers = ranks.join()
    device = Device(trainer.settings, peers.local)
    cleanup.enter_context(device.kernels())
    trainer.state = State()
    trainer._run, trainer.rank, trainer.world_size = run, peers.rank, peers.size
    stored = Stored(checkpoint, device.torch) if checkpoint else None
    parts = trainer._parts = Parts(trainer, device, peers, stored)
    for part in (parts.batches, parts.components.freezing, parts.console):
        cleanup.callback(part.close)
    return parts, Restorer(parts, stored, changes) if stored else None


def _revive(
    trainer: Trainer, run: Run, checkpoint: Checkpoint, changes: Collection[str], cleanup: ExitStack
) -> Parts:
    """Model, task and hooks as a checkpoint has them, with no training to follow."""
    parts, restore = _assemble(trainer, run, checkpoint, changes, cleanup)
    assert restore is not None
    restore.model()
    restore.open()
    return parts


def fit_run(trainer: Trainer, run: Run) -> int:
    """One attempt at `run`. Returns the signal that paused it, or 0."""
    peers = ranks.join()
    with logs.logging_to(run, peers.rank), ExitStack() as cleanup:
        if peers.first(lambda: run.read().status == "finished"):
            _revive(trainer, run, peers.first(lambda: run.checkpoints.choose("latest")), (), cleanup)
            log.info(f"{run} has already finished, at step {trainer.state.step}.")
            return 0
        attempt = None
        try:
            with failures.recorded(run, peers.rank):
                attempt = Attempt(run, trainer.settings, peers, cleanup)
                parts, restore = _assemble(trainer, run, attempt.checkpoint, attempt.changes, cleanup)
                _prepare(parts, restore, attempt, trainer)
                cleanup.callback(_account, trainer.state)
                loop = Loop(parts, attempt, trainer.settings)
                loop.run()
                return loop.signal
        except BaseException as error:
            if attempt is not None:
                attempt.abort(error)
            raise


def _prepare(parts: Parts, restore: Restorer | None, attempt: Attempt, trainer: Trainer) -> None:
    """Bring the parts to where the run stands, and refuse whatever can be refused before it is touched."""
    start = time.perf_counter()
    parts.recorder.media = attempt.run.media if parts.ranks.rank == 0 else None
    if restore is None:
        parts.start_afresh()
    else:
        if not restore.differs("data"):
            parts.ranks.first(restore.check_data)
        restore.model()
        restore.training()
        if trees.keys_affecting_training(attempt.changes):
            parts.agenda.stop_reason = None
    took = time.perf_counter() - start
    summary.summarise(parts, trainer.settings, trainer._given, attempt.run)
    if restore is None:
        parts.events.call("before_fit")
    else:
        restore.open()
        parts.reports.timings["speed/load_time"] = took
        log.info(
            f"Resuming from step {parts.progress.state.step}: loaded its checkpoint in {console.seconds(took)}."
        )
    parts.recorder.skip_repeated_opening()
    if complaint := parts.components.complaint(parts.model):
        raise InputError(complaint)
    persistence.check_storable(parts)
    if isinstance(parts.batches, StreamBatches):
        parts.batches.reopen()
    attempt.begin(parts)


def _account(state: State) -> None:
    log.info(f"Processed {state.samples:,} samples in {console.seconds(state.time)} of training time.")


def evaluate_checkpoint(
    trainer: Trainer, run: Run, checkpoint: Checkpoint, changes: Collection[str]
) -> dict[str, float] | None:
    """The metrics of a checkpoint, or None after a signal. Nothing is written to the run."""
    with ExitStack() as cleanup:
        parts = _revive(trainer, run, checkpoint, changes, cleanup)
        if not parts.evaluation.sets:
            raise InputError(
                "The data has no validation set. Give Data a val, or name other data with data=..."
            )
        return parts.evaluation(parts.console.evaluating)
