"""The only wiring: builds each object, and hands it what it uses."""

from collections.abc import Collection
from contextlib import ExitStack
from functools import partial
from typing import Any, Protocol

from torch import nn

from onward.backend import seeds
from onward.backend.device import Device
from onward.checkpoint.checkpointer import Checkpointer
from onward.checkpoint.model_state import ModelState, TaskState
from onward.config import trees
from onward.config.schema import Settings
from onward.data.batch import Batching
from onward.data.dataset import Data, test_sets, validation_sets
from onward.data.fingerprint import Fingerprint
from onward.data.info import SavedInfo
from onward.data.loader import open_loader
from onward.data.splits import make_splits
from onward.metrics.best import BestScores
from onward.metrics.console import Console
from onward.metrics.flops import FlopMeter
from onward.metrics.logger import MetricLogger
from onward.metrics.progress import Progress, State
from onward.metrics.recorder import Recorder
from onward.model.freezing import Freezing
from onward.model.strays import Strays
from onward.optim.averaging import AveragedModelState
from onward.optim.components import Components, partition
from onward.parallel import ranks, strategy
from onward.parallel.mesh import Mesh
from onward.run.checkpoints import Checkpoint
from onward.run.events import EventLog
from onward.tracking.mlflow import calls
from onward.train.attempt import Attempt
from onward.train.coordinator import Coordinator, LoopState, garbage_collected_together
from onward.train.hook_runner import HookRunner
from onward.train.loop import Loop
from onward.train.recovery.bad_batches import BadBatchHandler, Rewind
from onward.train.recovery.policy import SpikePolicy
from onward.train.saver import Saver
from onward.train.scoring import Results
from onward.train.steps import elastic
from onward.train.steps.backward import Backward, LossScale
from onward.train.steps.evaluate import EvalStep
from onward.train.steps.memory import MicroBatchSizes
from onward.train.steps.predict import sample_scores
from onward.train.steps.task_runner import TaskRunner
from onward.train.steps.train import TrainStep, Update
from onward.train.validation import Validator

# At any other event a hook may change the dataset for the very next batch.
_RARE_EVENTS = {"before_fit", "after_fit", "on_pause", "before_epoch", "after_epoch"}


class Job(Protocol):
    """What the user gave, as `Trainer` holds it. Hooks are called with this object."""

    model: nn.Module
    data: Data
    task: Any
    settings: Settings
    state: State
    _progress: Progress | None


class Engine:
    """Owns the objects that training and evaluation share. None of them sees this."""

    backward: Backward  # once the loop is built

    def __init__(
        self,
        job: Job,
        hook_class: type,
        checkpoint: Checkpoint | None,
        changes: Collection[str],
        cleanup: ExitStack,
        device: Device | None = None,
    ) -> None:
        """`changes` are the config's keys that differ from those of `checkpoint`."""
        self.settings = settings = job.settings
        self.data = job.data
        self.checkpoint = checkpoint
        self.changes = list(changes)
        self.hook_called_model = False
        self.strategy = strategy.choose(settings, ranks.join())
        self.mesh = mesh = Mesh(ranks.join(), self.strategy.shards, elastic=self.strategy.elastic)
        self.device = device = device or Device(settings, mesh.ranks.local)
        device.threads = self.strategy.threads
        cleanup.enter_context(device.kernels())
        cleanup.enter_context(seeds.preserved(device.torch))
        if mesh.ranks.size > 1:
            cleanup.enter_context(garbage_collected_together())

        self.batching = batching = Batching(settings, mesh, pin=device.is_discrete)
        train, validation = make_splits(job.data, settings.drop_last, mesh)
        self.loader = open_loader(train, batching, mesh.ranks, arrange=job.data.order)
        cleanup.callback(self.loader.close)
        self.progress = Progress(job.state, settings.duration, settings.batch_size, self.loader.epoch_length)
        job._progress = self.progress  # an optimizer's factory may ask for it
        self.objections = batching.objections
        self.objections.strict = checkpoint is None or checkpoint.has_only_weights  # until it is restored
        self.objections.changed = self.changed
        position = {"progress": self.progress, "batching": batching, "objections": self.objections}
        self.checkpointer = Checkpointer(position, checkpoint, self.changed, mesh, device, cleanup)
        self.checkpointer.restore_position()

        self.runner = TaskRunner(job.model, job.task, self.strategy, settings, device, mesh, batching)
        parts = partition(job.model, settings)
        self.freezing = Freezing(job.model, parts, keeps_modes=getattr(job.task, "keeps_modes", False))
        cleanup.callback(self.freezing.close)
        self.components = Components(job.model, parts, self.freezing, settings, self.progress)
        self.scale = LossScale(device.precision == "fp16")
        self.recorder = Recorder(job.state)
        self.hooks = HookRunner(job, hook_class, device, self.recorder)
        self.strays = Strays(job.model, self.hooks.hooks_and_task, self.objections)
        cleanup.callback(self.strays.close)

        self.events = EventLog()
        noisy = getattr(job.task, "noisy_loss", False)
        should_fall = not (self.runner.takes_turns or noisy)
        self.spikes = SpikePolicy(
            settings.spikes, job.state, self.components, self.events, should_fall, noisy
        )
        self.rewind = Rewind(self.hooks, enabled=settings.non_finite_retries is not None)
        auto = settings.micro_batch_size == "auto"
        self.sizes = MicroBatchSizes(batching, self.progress, mesh.ranks, self.events, auto=auto)
        self.eval_step = EvalStep(
            runner=self.runner,
            splits=validation,
            max_batches=settings.eval.batches,
            batching=batching,
            sizes=self.sizes,
            eval_weights=self.hooks.eval_weights,
            averaging=self.components.averaging,
            sample_scores=sample_scores,
        )

        cleanup.enter_context(calls.routed_to(self.recorder))
        perplexity = getattr(job.task, "perplexity", False) is True
        self.console = Console(show_perplexity=perplexity, attended=mesh.ranks.rank == 0)
        cleanup.callback(self.console.close)
        self.flops = FlopMeter(device, mesh.ranks, lambda: tuple(self.freezing.flags))
        self.logger = MetricLogger(
            self.progress,
            self.components.rates,
            self.recorder,
            self.console,
            device,
            self.flops,
            self.spikes.counts,
            every=settings.log.every,
            taken=lambda: getattr(job.task, "logged_names", ()),
        )
        self.best = BestScores(settings.eval, settings.checkpoint.keep_best)
        self.loop_state = LoopState(["eval"] if settings.eval.at_start and validation else [])
        self.info = SavedInfo(job.data.info)
        self.checkpointer.add(self._states())
        self.rewind.owners = self.checkpointer.states
        self.results = Results(
            data=job.data, eval_step=self.eval_step, checkpointer=self.checkpointer, console=self.console
        )

    def _states(self) -> dict[str, Any]:
        """The rest of what a checkpoint holds."""
        runner = self.runner
        model = ModelState(
            runner.model, runner.model_buffers, self.device.torch, rebuilt=self.changed("model")
        )
        hooks: dict[str, Any] = self.hooks.stateful()
        if "task" in hooks:
            hooks["task"] = TaskState(runner.task, runner.task_buffers, model, rebuilt=self.changed("task"))
        tests = Fingerprint(test_sets(self.data), self.mesh.ranks)
        return {
            "fingerprint": Fingerprint(
                {"train": self.data.train, **validation_sets(self.data)}, self.mesh.ranks
            ),
            "model": AveragedModelState(model, self.components.averaging),
            "freezing": self.freezing,
            "components": self.components,
            "loss_scale": self.scale,
            "recorder": self.recorder,
            "logger": self.logger,
            "best": self.best,
            "loop": self.loop_state,
            "spike_policy": self.spikes,
            "spike_window": self.spikes.detector,
            "loss_level": self.spikes.level,
            "anchors": self.spikes.anchors,
            "micro_batch_sizes": self.sizes,
            "events": self.events,
            **hooks,
            "loader": self.loader,
            "rewind": self.rewind,
            "eval_weights": self.hooks.eval_weights,  # for `onward export`
            "info": self.info,  # to build the model without the data
            "data_seed": lambda: self.settings.data_seed,
            "test_fingerprint": tests.state_dict,  # for `onward eval`
        }

    def changed(self, section: str) -> bool:
        """Whether anything in that section of the config differs from the checkpoint's."""
        return any(f"{key}.".startswith(f"{section}.") for key in self.changes)


def build_loop(engine: Engine, attempt: Attempt) -> Loop:
    """The objects that only training needs, once the engine is where the run stands."""
    if engine.mesh.elastic:
        elastic.check_job(engine.runner, engine.data, engine.settings)
    state = engine.loop_state
    progress = engine.progress
    hooks = engine.hooks
    hooked = bool(hooks.listeners("after_step", "on_log"))
    coordinator = Coordinator(state, progress, engine.components, engine.checkpointer, attempt, hooked=hooked)
    step = _train_step(engine, attempt, coordinator)
    saver = Saver(
        checkpointer=engine.checkpointer,
        settings=engine.settings.checkpoint,
        progress=progress,
        best=engine.best,
        components=engine.components,
        hooks=hooks,
        logger=engine.logger,
        anchors=engine.spikes.anchors.steps,
        check_replicas=partial(elastic.check_replicas, engine.runner, hooks.stateful()),
    )
    recovery = BadBatchHandler(
        state=state,
        progress=progress,
        step=step,
        spikes=engine.spikes,
        rewind=engine.rewind,
        saver=saver,
        attempt=attempt,
    )
    validator = Validator(
        step=engine.eval_step,
        progress=progress,
        best=engine.best,
        components=engine.components,
        hooks=hooks,
        console=engine.console,
        saver=saver,
        attempt=attempt,
        settings_changed=bool(trees.keys_affecting_training(engine.changes)),
    )
    return Loop(state, progress, step, recovery, hooks, engine.logger, validator, saver, coordinator, attempt)


def _train_step(engine: Engine, attempt: Attempt, coordinator: Coordinator) -> TrainStep:
    engine.backward = backward = Backward(
        runner=engine.runner,
        components=engine.components,
        freezing=engine.freezing,
        scale=engine.scale,
        counters=engine.progress.state,
        batches_before=engine.progress.batches_before,
        clock=attempt.stopwatch.elapsed,
        counting_flops=engine.flops.watching,
        needs_sync=coordinator.needs_sync,
    )
    events = engine.hooks.users_events()
    return TrainStep(
        loader=engine.loader,
        progress=engine.progress,
        sizes=engine.sizes,
        strays=engine.strays,
        backward=backward,
        update=Update(backward, engine.components, engine.settings),
        # Workers read ahead anyway.
        reads_ahead=engine.device.is_async and bool(engine.settings.workers or events <= _RARE_EVENTS),
        watched=bool(events),
    )
