"""The only wiring: builds each object, hands it what it uses, and brings all to where the run stands."""

import logging
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, Protocol

from torch import nn

from onward import tokenizer_json
from onward.backend import seeds
from onward.backend.device import Device
from onward.backend.stateful import is_stateful
from onward.checkpoint import init_weights
from onward.checkpoint.checkpointer import Checkpointer
from onward.checkpoint.model_state import ModelState, TaskState, check_filled
from onward.config import trees
from onward.config.schema import NO_VALIDATION, Settings
from onward.data import hf_streams
from onward.data.batching import Batching
from onward.data.dataset import Data, is_stream, test_sets, validation_sets
from onward.data.fingerprint import Fingerprint
from onward.data.info import SavedInfo
from onward.data.loader import open_loader
from onward.data.splits import choose_splits, make_splits
from onward.errors import InputError
from onward.metrics import console, mlflow_calls
from onward.metrics.best import BestScores
from onward.metrics.flops import FlopMeter
from onward.metrics.logger import MetricLogger
from onward.metrics.progress import Progress, State
from onward.metrics.recorder import Recorder
from onward.model import structure
from onward.model.buffers import Buffers
from onward.model.freezing import Freezing
from onward.model.strays import Strays
from onward.optim.averaging import AveragedModelState
from onward.optim.components import Components
from onward.optim.partition import partition
from onward.parallel import ranks, strategy
from onward.parallel.mesh import Mesh
from onward.parallel.placed import PlacedModel
from onward.run import upgrade
from onward.run.checkpoints import Checkpoint
from onward.run.events import EventLog
from onward.train import garbage, summary
from onward.train.attempt import Attempt
from onward.train.hook_runner import HookRunner
from onward.train.loop import Loop
from onward.train.loop_state import LoopState
from onward.train.recovery.memory import MicroBatchSizes
from onward.train.recovery.policy import SpikePolicy
from onward.train.recovery.rewind import Rewind
from onward.train.scoring import Results, changes_in
from onward.train.steps import turns
from onward.train.steps.evaluate import EvalStep, look_for_repeats
from onward.train.steps.loss_scale import LossScale
from onward.train.steps.sanity_check import SanityCheck
from onward.train.steps.train import TrainStep

log = logging.getLogger(__name__)


class Job(Protocol):
    """What the user gave, as `Trainer` holds it. Hooks are called with this object."""

    model: nn.Module
    data: Data
    task: Any
    hooks: dict[str, Any]
    settings: Settings
    state: State


class Engine:
    """Owns the objects of one attempt or evaluation. `Trainer` delegates to them; none of them sees this."""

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
        self._job = job
        self._checkpoint = checkpoint
        self._changes = changes
        self.hook_called_model = False
        settings = job.settings
        self.strategy = strategy.choose(settings, ranks.join())
        self.mesh = mesh = Mesh(ranks.join(), self.strategy.shards)
        self.device = device = device or Device(settings, mesh.ranks.local)
        cleanup.enter_context(device.kernels())
        cleanup.enter_context(seeds.preserved(device.torch))
        if mesh.ranks.size > 1:
            cleanup.enter_context(garbage.collected_by_hand())

        data = job.data
        batching = Batching(settings, mesh, pin=device.kind == "cuda")
        train, validation = make_splits(data, settings.drop_last, mesh)
        self.batching = batching
        self.loader = open_loader(train, batching, mesh.ranks, arrange=data.order)
        cleanup.callback(self.loader.close)
        self.progress = Progress(job.state, settings.duration, settings.batch_size, self.loader.epoch_length)
        self._objections = batching.objections
        self._objections.strict = checkpoint is None or checkpoint.has_only_weights  # until it is restored
        self._objections.changed = self._changed
        position = {"progress": self.progress, "batching": batching, "objections": self._objections}
        self.checkpointer = Checkpointer(position, checkpoint, self._changed, mesh, device, cleanup)
        self.checkpointer.restore_position()

        called = turns.for_strategy(job.task, settings, sharded=mesh.sharded)
        self.placed = PlacedModel(job.model, called, self.strategy, settings, device, mesh)
        self._buffers = [Buffers(job.model), Buffers(job.task)]
        parts = partition(job.model, settings)
        self._freezing = Freezing(job.model, parts)
        cleanup.callback(self._freezing.close)
        self.components = Components(job.model, parts, self._freezing, settings, self.progress)
        self._strays = Strays(
            job.model, {"task": job.task, **{f"hooks.{k}": v for k, v in job.hooks.items()}}, self._objections
        )
        cleanup.callback(self._strays.close)
        self._scale = LossScale(device.precision == "fp16")
        self.hooks = HookRunner(job, job.hooks, job.task, hook_class, settings.seed, device)
        self._events = EventLog()
        self.spikes = SpikePolicy(
            settings.spikes,
            job.state,
            self.components,
            self._events,
            loss_should_fall=not turns.takes_turns(job.task),
        )
        self.sizes = MicroBatchSizes(
            batching, self.progress, mesh.ranks, self._events, auto=settings.micro_batch_size == "auto"
        )
        self.eval_step = EvalStep(
            splits=validation,
            batching=batching,
            max_batches=settings.eval.batches,
            model=job.model,
            task=job.task,
            buffers=self._buffers[0],
            placed=self.placed,
            eval_weights=self.hooks.eval_weights,
            averaging=self.components.averaging,
            device=device,
            ranks=mesh.ranks,
            fitted=self.sizes.evaluate,
        )

        self.recorder = Recorder(job.state, self.hooks)
        cleanup.enter_context(mlflow_calls.routed_to(self.recorder))
        perplexity = getattr(job.task, "perplexity", False) is True
        self.console = console.Console(show_perplexity=perplexity, attended=mesh.ranks.rank == 0)
        cleanup.callback(self.console.close)
        self._flops = FlopMeter(device, mesh.ranks, lambda: tuple(self._freezing.flags))
        self._logger = MetricLogger(
            self.progress,
            self.components.rates,
            self.recorder,
            self.console,
            device,
            self._flops,
            self.spikes.counts,
        )
        self._best = BestScores(settings.eval, settings.checkpoint.keep_best)
        self.loop_state = LoopState(["eval"] if settings.eval.at_start and self.eval_step.splits else [])
        self._rewind = Rewind(self.hooks, enabled=settings.non_finite_retries is not None)
        self._info = SavedInfo(data.info)
        self.checkpointer.add(self._states())
        self._rewind.owners = self.checkpointer.states
        self.results = Results(
            data=data, eval_step=self.eval_step, mesh=mesh, console=self.console, load=self._load_scored
        )

    def _states(self) -> dict[str, Any]:
        """The rest of what a checkpoint holds."""
        job = self._job
        model_buffers, task_buffers = self._buffers
        model = ModelState(job.model, model_buffers, self.device.torch, rebuilt=self._changed("model"))
        hooks: dict[str, Any] = self.hooks.stateful()
        if "task" in hooks:
            hooks["task"] = TaskState(job.task, task_buffers, model, rebuilt=self._changed("task"))
        tests = Fingerprint(test_sets(job.data), self.mesh.ranks)
        return {
            "fingerprint": Fingerprint(
                {"train": job.data.train, **validation_sets(job.data)}, self.mesh.ranks
            ),
            "model": AveragedModelState(model, self.components.averaging),
            "freezing": self._freezing,
            "components": self.components,
            "loss_scale": self._scale,
            "recorder": self.recorder,
            "logger": self._logger,
            "best": self._best,
            "loop": self.loop_state,
            "spike_policy": self.spikes,
            "spike_window": self.spikes.detector,
            "loss_level": self.spikes.level,
            "anchors": self.spikes.anchors,
            "micro_batch_sizes": self.sizes,
            "events": self._events,
            **hooks,
            "loader": self.loader,
            "rewind": self._rewind,
            "eval_weights": self.hooks.eval_weights,  # for `onward export`
            "info": self._info,  # to build the model without the data
            "data_seed": lambda: job.settings.data_seed,
            "test_fingerprint": tests.state_dict,  # for `onward eval`
        }

    def _changed(self, section: str) -> bool:
        return any(f"{key}.".startswith(f"{section}.") for key in self._changes)

    def require_same_data(self) -> None:
        start = self.checkpointer.start
        differences = (changes_in(self._job.data, split, start) for split in ("train", "val"))
        may_differ = not start.has("verbatim_text") and upgrade.read_language_otherwise(start.checkpoint)
        if may_differ and any(differences):
            log.warning(upgrade.READ_ANEW, extra={"kept": True})
            self._changes = [*self._changes, "data"]
        else:
            self.checkpointer.require_same_data()

    def restore_for_evaluation(self) -> None:
        """Model, task and hooks as the checkpoint has them, with no training to follow."""
        self.components.averaging.finish()
        if self.checkpointer.start.checkpoint.has_only_weights:
            self.eval_step.eval_weights = dict  # a hook that has no state has no average either
        self.checkpointer.load_result(self._set_up_again, self._set_up_new)

    def _load_scored(self, checkpoint: Checkpoint) -> dict[str, Any]:
        return self.checkpointer.load_scored(checkpoint, structure.weights(self._job.model))

    def _set_up_again(self) -> bool:
        """Once the model is restored: `before_fit` of the unchanged. Returns whether it may have touched the model."""
        if trees.keys_affecting_training(self._changes):
            self.loop_state.stop_reason = None
        if self.placed.was_meta:
            check_filled(self._job.model)
        changed = set(filter(self._changed, self.hooks.hooks_and_task))
        if self.hooks.wanted("before_fit"):
            media = self.recorder.media
            self.recorder.media = None  # the first start has written them
            self._before_fit(skip=changed)
            self.recorder.media = media
        # A forward pass may change weights too, as that of an embedding with `max_norm` does.
        return self.hook_called_model or "before_fit" in self.hooks.users_events()

    def _set_up_new(self) -> None:
        if self.hooks.wanted("before_fit"):
            self._before_fit(skip=[name for name in self.hooks.hooks_and_task if not self._changed(name)])

    def start(self, attempt: Attempt, given: Mapping[str, Any]) -> Loop:
        """Bring all to where the run stands, and refuse whatever can be refused before the run is touched."""
        job = self._job
        settings = job.settings
        tokenizer = tokenizer_json.dumps(job.data.info.get("tokenizer"))
        self._info.leave_out_secrets(trees.redactor(attempt.run.config()))
        self.recorder.media = attempt.run.media if self.mesh.ranks.rank == 0 else None
        summary.describe_model(
            job.model, attempt.run, self.device, self.mesh.ranks.size, type(self.strategy).__name__
        )
        summary.describe_length(self.progress, self.loader.epoch_length, settings, given)
        summary.describe_repeats(job.data.train, self.progress, self.loader.epoch_length, settings)
        if self._checkpoint is None:
            self._initialise(tokenizer)
        else:
            self._resume()
            if (scores := attempt.inherited_scores()) is not None:
                self._best.inherit(scores)
        self.checkpointer.save_to(attempt, settings, job.model, tokenizer)
        summary.describe_rates(self.components, self._changes, job.state.step)
        validated = bool(self.eval_step.splits)
        summary.check_settings(
            self.progress, self.components, job.hooks, settings, self._objections, validated=validated
        )
        self._check_streams()
        if leak := getattr(job.data.test, "leak", None):
            self._objections.refuse(leak, "data")
        self._strays.watch()
        if attempt.next_rung() and not validated:
            raise InputError(NO_VALIDATION)
        self.recorder.skip_repeated_opening()
        if unregistered := self.components.describe_unregistered_parameters():
            raise InputError(unregistered)
        self.checkpointer.check()
        if is_stream(job.data.train) and is_stateful(job.data.train):
            self.checkpointer.check({"loader": job.data.train})
        loop = self._loop(attempt)
        if self.strategy.rounds_weights:
            attempt.note_rounded_weights()
        attempt.begin(job.state, loop.standing, self.device, self.checkpointer.collect_after_failure)
        self.recorder.journal = attempt.journal
        self.sizes.attach(attempt.run)
        if attempt.journal:
            self._events.open(attempt.run.events)
        if logged := attempt.logged_at_rung():
            self.recorder.restate(logged)
        return loop

    def _check_streams(self) -> None:
        data = self._job.data
        hf_streams.check_seed(data.train, "train", self._objections)
        if self._checkpoint is None and self._job.settings.eval.check:
            tests = choose_splits(data, "test", self.mesh) if test_sets(data) else []
            look_for_repeats([*self.eval_step.splits, *tests], self.batching, self.mesh.ranks)

    def _initialise(self, tokenizer: str | None) -> None:
        init = self._job.settings.init
        if init.path is not None:
            init_weights.initialise(self._job.model, init, tokenizer)
        if self.placed.was_meta:
            check_filled(self._job.model)
        self._before_fit(skip=())

    def _before_fit(self, skip: Collection[str]) -> None:
        with self._buffers[0].building(), self._buffers[1].building():
            self.hooks.call("before_fit", skip=skip)

    def _resume(self) -> None:
        if not self._changed("data"):
            self.require_same_data()
        assert self._checkpoint is not None
        watched = self._job.settings.eval
        other_set = "eval.batches" in self._changes or (
            self._changed("data") and bool(changes_in(self._job.data, "val", self.checkpointer.start))
        )
        rule = (watched.metric, watched.mode)
        rescored = other_set or (self._checkpoint.metric, self._checkpoint.mode) != rule
        for component in self.components if rescored else ():
            component.schedule.expect_other_scores()
        seconds = self.checkpointer.resume(self._set_up_again, self._set_up_new)
        if self.progress.epoch_over and "epoch" not in self.loop_state.pending_actions:
            self.loop_state.pending_actions.append("epoch")  # the data now ends before the run's place in it
        if other_set:
            self._best.begin_era()
            log.info("The validation set has changed, so only its scores choose the run's result.")
        for hook in self._job.hooks.values() if rescored else ():
            getattr(hook, "forget_scores", lambda: None)()
        self._logger.timings["speed/load_time"] = seconds
        log.info(
            f"Resuming from step {self._job.state.step}: loaded its checkpoint in {console.seconds(seconds)}."
        )

    def _rehearsal(self) -> SanityCheck | None:
        """None where an evaluation under these settings has already passed."""
        settings = self._job.settings
        tried = self._best.evaluated_step is not None and not trees.keys_affecting_training(self._changes)
        if tried or not (settings.eval.check and self.eval_step.splits) or settings.eval.at_start:
            return None
        alone_on_cpu = self.device.kind == "cpu" and self.mesh.ranks.size == 1
        return SanityCheck(
            eval_step=self.eval_step,
            metric=settings.eval.metric,
            may_fork=alone_on_cpu and not (settings.compile or self.sizes.auto),
            users_events=self.hooks.users_events(),
            logged=self.recorder.current,
            recorder=self.recorder,
        )

    def _loop(self, attempt: Attempt) -> Loop:
        events = self.hooks.users_events()
        # A hook may change the dataset for the very next batch, unless workers read ahead anyway.
        hooked = events - {"before_fit", "after_fit", "on_pause", "before_epoch", "after_epoch"}
        reads_ahead = self.device.is_async and (self._job.settings.workers or not hooked)
        train_step = TrainStep(
            placed=self.placed,
            buffers=self._buffers,
            freezing=self._freezing,
            strays=self._strays,
            task=self._job.task,
            components=self.components,
            scale=self._scale,
            counters=self._job.state,
            clock=attempt.stopwatch.elapsed,
            counting_flops=self._flops.watching,
            settings=self._job.settings,
            device=self.device,
            mesh=self.mesh,
            needs_sync=partial(self.loop_state.needs_sync, self.checkpointer),
            takes_turns=turns.takes_turns(self._job.task),
            watched=bool(events),
        )
        return Loop(
            state=self.loop_state,
            progress=self.progress,
            loader=self.loader,
            train_step=train_step,
            eval_step=self.eval_step,
            results=self.results if test_sets(self._job.data) else None,
            rehearsal=self._rehearsal(),
            components=self.components,
            hooks=self.hooks,
            logger=self._logger,
            recorder=self.recorder,
            console=self.console,
            best=self._best,
            checkpointer=self.checkpointer,
            attempt=attempt,
            settings=self._job.settings,
            ranks=self.mesh.ranks,
            spikes=self.spikes,
            rewind=self._rewind,
            sizes=self.sizes,
            events=self._events,
            rung=attempt.next_rung(),
            read_ahead=partial(self.loader.read_ahead, self.device.put) if reads_ahead else None,
        )
