"""Saves, resumes and rolls back a run's state, and loads its result."""

import logging
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from torch import nn

from onward.backend.device import Device
from onward.checkpoint import huggingface, layout, writer
from onward.checkpoint.compile_cache import CompileCache
from onward.checkpoint.reader import CheckpointReader
from onward.config.schema import Settings
from onward.metrics import console
from onward.metrics.timing import Stopwatch
from onward.parallel.mesh import Mesh
from onward.run.checkpoints import Checkpoint
from onward.run.directory import Run

log = logging.getLogger(__name__)

_POSITION = {"progress", "batching", "objections"}
_ROLLED_BACK = {"model", "loss_scale", "spike_window", "loss_level"}
# After a change in these sections of the config, earlier losses are no measure, or earlier state may not fit.
_NEW_LOSS = ("model", "task", "data", "batch_size")
_NEW_STATE = (*_NEW_LOSS, "hooks", "components", "optimizer", "precision")


class Attempt(Protocol):
    """What a save needs of the attempt that it belongs to."""

    run: Run
    id: str
    config_text: str
    stopwatch: Stopwatch
    compile_cache: CompileCache

    def journal_bytes(self) -> int: ...

    def recording_save(self, step: int) -> AbstractContextManager[None]:
        """Inside, the checkpoint gets its name. Entered on rank 0, by the thread that writes."""

    def waited_for_save(self, seconds: float | None) -> None:
        """`seconds` are those that the save took, if there was one."""


class Checkpointer:
    """Owns what a checkpoint holds, the order in which it comes back, and the save in flight.

    Every rank must make each call, and between two updates.
    """

    def __init__(
        self,
        states: Mapping[str, Any],
        start: Checkpoint | None,
        changed: Callable[[str], bool],
        mesh: Mesh,
        device: Device,
        cleanup: ExitStack,
    ) -> None:
        """`start` is the checkpoint to go on from, and `changed` says whether a config section differs from its."""
        self.states: dict[str, Any] = {}
        self.add(states)
        self._changed = changed
        self._mesh = mesh
        self._device = device
        self._cleanup = cleanup
        self._reader = cleanup.enter_context(CheckpointReader(start, device.torch)) if start else None
        self._writer: writer.CheckpointWriter | None = None
        self.saved_step = start.step if start else None
        self.on_saved: Callable[[writer.Saved], None] = lambda saved: None

    def add(self, states: Mapping[str, Any]) -> None:
        """Objects with `state_dict`, under the names of `layout`. A function is only saved, by its value."""
        self.states = layout.in_order({**self.states, **states})

    @property
    def start(self) -> CheckpointReader:
        """The one reader of the checkpoint that the run goes on from."""
        assert self._reader is not None
        return self._reader

    def restore_position(self) -> None:
        """Before the rest is built, since the components count their updates by it."""
        if self._reader is not None and not self._reader.checkpoint.has_only_weights:
            self.restore(self._reader, _POSITION)

    def require_same_data(self) -> None:
        self.restore(self.start, {"fingerprint"})

    def resume(self, set_up_again: Callable[[], bool], set_up_new: Callable[[], None]) -> float:
        """Restore all the rest. The arguments are as for `_restore_start`. Returns the seconds that loading took."""
        names = self.states.keys() - _POSITION - {"fingerprint"}
        if any(map(self._changed, _NEW_LOSS)):
            names -= {"spike_window", "loss_level"}
        if any(map(self._changed, _NEW_STATE)):
            names -= {"anchors"}
        return self._restore_start(names, set_up_again, set_up_new)

    def load_result(self, set_up_again: Callable[[], bool], set_up_new: Callable[[], None]) -> None:
        """Restore model, task and hooks, with no training to follow."""
        others = {"freezing", "micro_batch_sizes", *self._hooks_and_task()}
        names = {"model"} if self.start.checkpoint.has_only_weights else {"model", *others}
        self._restore_start(names, set_up_again, set_up_new)

    def _restore_start(
        self, names: set[str], set_up_again: Callable[[], bool], set_up_new: Callable[[], None]
    ) -> float:
        """Hooks are set up once the model is restored, and before their own state is.

        `set_up_again` calls those that the run has had before, and says whether they may have changed the model.
        `set_up_new` calls those that are new or have other settings, whose changes stay.
        """
        since = time.perf_counter()
        later = {*self._hooks_and_task(), "loader", "rewind"}
        with self.start as reader:
            self.restore(reader, names - later)
            seconds = time.perf_counter() - since
            # They did the same at the first start, and training has moved on from there. To undo it without
            # a second reading, every rank would have to hold another copy of the weights.
            if set_up_again():
                self.restore(reader, names & {"model", "freezing"})
            set_up_new()
            self.restore(reader, names & later)
        return seconds

    def load_scored(self, checkpoint: Checkpoint, like: Mapping[str, Any]) -> dict[str, Any]:
        """Restore model and task. Returns the average that was saved, so that no hook has to go back in time.

        `like` are the model's weights, whose shards the average is to match.
        """
        with CheckpointReader(checkpoint, self._device.torch) as reader:
            self.restore(reader, {"model", "task"})
            return reader.average(like)

    def roll_back(self, steps: Iterable[int]) -> int | None:
        """To the first of these checkpoints that is sound, whose step is returned. None if there is none.

        Weights, optimizers, hooks and task are as they were then. Counters, data and schedule go on.
        """
        with self._attempt.stopwatch.setting_aside("saving"):
            checkpoint = self._mesh.ranks.on_first(lambda: self._attempt.run.checkpoints.first_sound(steps))
            if checkpoint is None:
                return None
            with CheckpointReader(checkpoint, self._device.torch) as reader:
                self.restore(reader, {*_ROLLED_BACK, *self._hooks_and_task()})
                self.states["components"].roll_back(self._read(reader, "components"))
        return checkpoint.step

    def restore(self, reader: CheckpointReader, names: Collection[str]) -> None:
        for name, owner in self.states.items():
            if name not in names or not hasattr(owner, "load_state_dict"):
                continue
            if reader.has(name, rank=self._saved_rank(reader, name)):
                owner.load_state_dict(self._read(reader, name))
            elif name not in layout.OPTIONAL:
                log.warning(
                    f"The checkpoint has no state for {name}, so it starts afresh.", extra={"kept": True}
                )

    def _read(self, reader: CheckpointReader, name: str) -> Any:
        """Shards are read to fit those that the object has now, or says that it will have."""
        owner = self.states[name]
        like = getattr(owner, "state_layout", owner.state_dict)() if self._mesh.sharded else None
        ranks = {key: self._saved_rank(reader, name, key) for key in layout.paths(name)}
        if None in ranks:
            return reader.state(name, None, ranks[None], like)
        held = [key for key, rank in ranks.items() if reader.has(name, key, rank)]
        return {key: reader.state(name, key, ranks[key], like and like.get(key)) for key in held}

    def _saved_rank(self, reader: CheckpointReader, name: str, key: str | None = None) -> int:
        """Whose state this rank takes. On another number of ranks, all take rank 0's."""
        per_rank = layout.scope(name, key, self.states[name]) is layout.Scope.PER_RANK
        return self._mesh.ranks.rank if per_rank and reader.checkpoint.ranks == self._mesh.ranks.size else 0

    def _hooks_and_task(self) -> list[str]:
        return [name for name in self.states if name == "task" or name.startswith("hooks.")]

    def check(self, states: Mapping[str, Any] | None = None) -> None:
        """Refuse state that cannot be stored now, and not at the first preemption. By default, check all."""
        writer.encode(states or self.states, self._mesh)

    def save_to(self, attempt: Attempt, settings: Settings, model: nn.Module, tokenizer: str | None) -> None:
        """Call once the hooks have had their say on the model. Nothing is written yet."""
        self._attempt = attempt
        self._settings = settings
        texts = {
            layout.CONFIG: attempt.config_text,
            layout.TOKENIZER: tokenizer,
            layout.HUGGINGFACE: huggingface.describe(model),
        }
        self._texts = {name: text for name, text in texts.items() if text is not None}
        previous = self._reader.checkpoint if self._reader else None
        self._writer = writer.CheckpointWriter(self._device, self._mesh.ranks, previous)
        self._cleanup.callback(self._writer.staging.close)

    def prepare(self) -> None:
        """For a quick first save. Call at the start, and once the first update has made the optimizers' state."""
        assert self._writer is not None
        with self._attempt.stopwatch.setting_aside("saving"):
            self._writer.reserve(writer.encode(self.states, self._mesh))
            self._attempt.compile_cache.keep()

    def save(
        self,
        step: int,
        *,
        score: float | None,
        era: int,
        keep: bool,
        spared: Collection[int],
        awaited: bool = False,
    ) -> None:
        """Returns once the state may change again. The last save must have been collected.

        `score`, `era` and `keep` are the manifest's. `spared` are steps that are not to be pruned this time.
        With `awaited` the state must not change before `collect`, and is spared a copy.
        """
        assert self._writer is not None
        attempt = self._attempt
        with attempt.stopwatch.setting_aside("saving"):
            since = time.perf_counter()
            contents = writer.encode(self.states, self._mesh)
            if self._mesh.ranks.rank == 0:
                contents.texts.update(self._texts)
            checkpoint = Checkpoint(
                path=attempt.run.checkpoints.staging(step, attempt.id),
                step=step,
                ranks=self._mesh.ranks.size,
                journal_bytes=attempt.journal_bytes(),
                metric=self._settings.eval.metric,
                mode=self._settings.eval.mode,
                score=score,
                keep=keep,
                files={},
                era=era,
            )
            self.saved_step = step
            self._writer.start(contents, checkpoint, partial(self._commit, spared), since, awaited)
            attempt.compile_cache.keep()

    def _commit(self, spared: Collection[int], checkpoint: Checkpoint) -> Path:
        run = self._attempt.run
        with self._attempt.recording_save(checkpoint.step):
            path = run.checkpoints.commit(checkpoint)
        # A run that is extended keeps the checkpoint that it had finished with.
        ends = [each.step for each in run.read().attempts if each.status == "finished"]
        saving = self._settings.checkpoint
        run.checkpoints.prune(saving.keep_last, saving.keep_best, [*ends, *spared])
        return path

    def ready(self) -> bool:
        """Whether this rank's save has ended and waits to be collected. One rank may ask alone."""
        return self._writer is not None and self._writer.ready()

    def collect(self, *, announce: bool = True, timeout: float | None = None) -> None:
        """Wait for the save in flight, if any, and raise its error. If `announce`, `on_saved` hears of it."""
        assert self._writer is not None
        with self._attempt.stopwatch.setting_aside("saving"):
            saved = self._writer.collect(timeout)
        if saved is not None:
            took = console.seconds(saved.seconds)
            waited = console.seconds(saved.blocked)
            log.info(f"Saved checkpoint {saved.path.name} in {took}; training waited {waited}.")
        self._attempt.waited_for_save(saved.seconds if saved else None)
        if saved is not None and announce:
            self.on_saved(saved)

    def collect_after_failure(self) -> None:
        """A rank whose peer has died would wait for ever."""
        self.collect(announce=False, timeout=None if self._mesh.ranks.size == 1 else 4)

    def saved_steps(self) -> list[int]:
        return self._mesh.ranks.on_first(lambda: [each.step for each in self._attempt.run.checkpoints.all()])
