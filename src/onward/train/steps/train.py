"""One update: the next batch is fetched and differentiated, and then either applied or discarded."""

import time
from dataclasses import dataclass
from functools import partial
from typing import Any

from onward.backend.stateful import is_stateful
from onward.data.batch import Batch, StepResult
from onward.data.loader import Loader
from onward.metrics.progress import Progress
from onward.model import structure
from onward.model.strays import Strays
from onward.train.steps.backward import Backward
from onward.train.steps.memory import MicroBatchSizes, copy_state, release_memory
from onward.train.steps.update import Update


@dataclass(kw_only=True)
class TrainStep:
    """Owns the batch in hand. Under `micro_batch_size=auto`, it fetches it again for as long as memory runs out."""

    loader: Loader
    progress: Progress
    sizes: MicroBatchSizes
    strays: Strays
    backward: Backward
    update: Update
    reads_ahead: bool  # while the device works
    watched: bool  # by a hook that may keep a gradient

    def __post_init__(self) -> None:
        self._runner = runner = self.backward.runner
        self._meanwhile = partial(self.loader.read_ahead, runner.device.put) if self.reads_ahead else None
        self._first = True
        self.cursor: Any = None  # the loader's state from before the batch
        self.data_seconds = 0.0

    def prepare(self) -> bool:
        """Follow what progress and the hooks have frozen or changed. False if nothing is left to train."""
        components = self.backward.components
        placed = self._runner.placed
        if self._first and not self.progress.state.step:
            for component in components:
                component.begin()
        self.strays.check()
        if components.refresh():
            if not any(self.backward.freezing.flags):
                return False
            placed.rewrap(gradients_kept=self.watched or self.update.keeps_gradients)
        placed.keep_layouts()
        return True

    def forward_backward(self) -> tuple[Batch, StepResult]:
        """Fill the gradients with those of the next batch's mean loss. No weight changes."""
        task = self._runner.task
        self.cursor = self.loader.state_dict()
        may_redo = self.sizes.auto and self._runner.ranks.size == 1
        task_state = copy_state(task) if may_redo and is_stateful(task) else None
        modes = self._runner.modes() if may_redo else {}
        while True:
            batch = self._fetch()
            try:
                return batch, self.backward.begin(batch, self._meanwhile)
            except Exception as error:
                self.sizes.shrink("training", error)
            self.backward.abandon()
            structure.set_modes(modes)
            if task_state is not None:
                task.load_state_dict(task_state)
                task_state = copy_state(task)
            release_memory()

    def _fetch(self) -> Batch:
        if self.sizes.follow():
            self.loader.load_state_dict(self.cursor)
        start = time.perf_counter()
        batch = self.loader.next(self.progress.state.epoch, self.progress.offset)
        self.data_seconds = time.perf_counter() - start
        return batch

    def apply(self, batch: Batch, result: StepResult) -> None:
        """Clip the gradients, and step the optimizers."""
        try:
            self.update.apply(batch, result)
        except Exception as error:
            if self.update.makes_passes:
                self.sizes.shrink("training", error, can_redo=False)
            raise
        if self._first:  # the first forward pass may have made buffers
            self._first = False
            self._runner.model_buffers.find()
            self._runner.task_buffers.find()
        if self.sizes.auto:
            self.sizes.announce("training")
