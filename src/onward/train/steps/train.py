"""One update: the next batch is fetched and differentiated, and then either applied or discarded."""

import logging
import operator
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import count as counting
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from onward.backend import compat, seeds
from onward.backend.stateful import is_stateful
from onward.config.schema import Settings
from onward.data.batch import NON_FINITE, Batch, StepResult
from onward.data.loader import Loader
from onward.errors import InputError, RunError
from onward.loss import add_sums
from onward.metrics.progress import Progress
from onward.model import structure
from onward.model.strays import Strays
from onward.optim import optimizers
from onward.optim.components import Components
from onward.parallel.mesh import Mesh, local
from onward.train.steps.backward import Backward, Gradients
from onward.train.steps.memory import MicroBatchSizes, copy_state, release_memory
from onward.train.steps.task_runner import total_loss

log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class TrainStep:
    """Owns the batch in hand. Under `micro_batch_size=auto`, it fetches it again for as long as memory runs out."""

    loader: Loader
    progress: Progress
    sizes: MicroBatchSizes
    strays: Strays
    backward: Backward
    update: "Update"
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


class NonFiniteError(RunError):
    """An update went wrong after it had begun to change the weights."""


class Update:
    """Owns the steps of the optimizers, and the further passes that a closure or a task that yields asks for."""

    def __init__(self, backward: Backward, components: Components, settings: Settings) -> None:
        self._backward = backward
        self._components = components
        self._settings = settings
        self._runner = runner = backward.runner
        self._parameters = runner.placed.parameters
        self._seeded = components.foreign
        self.makes_passes = runner.takes_turns or any(map(optimizers.takes_closure, components.optimizers))
        self.keeps_gradients = self._seeded or self.makes_passes  # past the next pass
        searching = [each for each in components.optimizers if optimizers.searches(each)]
        exempt = {id(each) for optimizer in searching for each in optimizers.parameters_of(optimizer)}
        self._clipped = Gradients([each for each in self._parameters if id(each) not in exempt], runner)
        if searching and (settings.clip_norm or settings.clip_value):
            name = type(searching[0]).__name__
            log.info(f"{name} compares losses with their gradients, so its gradients are not clipped.")
        self.lost_turn = False  # in the last update

    def apply(self, batch: Batch, result: StepResult) -> None:
        self._step(batch, result)
        if self._runner.takes_turns:
            self._take_later_turns(batch, result)
        self._components.advance()
        self._backward.scale.succeed()

    def _step(self, batch: Batch, result: StepResult) -> None:
        self._clip(result.grad_norm)
        if self._seeded:
            self._seed()
        self._components.step(
            lambda *which: self._step_with_closure(batch, result, *which), self._backward.component
        )

    def _clip(self, norm: float) -> None:
        if self._settings.clip_norm is not None:
            self._clipped.multiply(min(1.0, self._settings.clip_norm / (norm + 1e-6)))
        if self._settings.clip_value is not None:
            self._clipped.clamp(self._settings.clip_value)

    def _seed(self, *stream: object) -> None:
        """What an optimizer draws must be the same on every rank."""
        turn = [self._backward.turn] if self._backward.turn else []
        step = self._backward.counters.step
        self._runner.device.seed(
            seeds.derive(self._settings.seed, "optimizer", *turn, *stream, position=step)
        )

    def _take_later_turns(self, batch: Batch, first: StepResult) -> None:
        """Adds their losses to `first`. The batch can no longer be dropped, so a faulty turn alone is skipped."""
        backward = self._backward
        taken = []
        gradients = {}
        self.lost_turn = False
        while backward.component is not None:
            taken.append(backward.component)
            gradients.update({each: each.grad for each in self._parameters if each.grad is not None})
            if (result := backward.next_turn(batch)) is None:
                break
            if result.fault:
                self.lost_turn |= not (result.fault == NON_FINITE and backward.scale.back_off())
                update = backward.counters.step + 1
                text = f"Skipped the turn of {backward.component} in update {update} for {result.fault}."
                log.warning(text, extra={"kept": True})
                continue
            self._step(batch, result)
            add_sums(first.sums, [result.sums])
            if first.feeds is not None:
                first.feeds.extend(result.feeds or ())
        first.sums["loss"] = total_loss(first.sums, taken)
        for parameter, gradient in gradients.items():  # for `after_step` hooks to look at
            parameter.grad = gradient

    def _step_with_closure(
        self, batch: Batch, result: StepResult, optimizer: Optimizer, searches: bool
    ) -> None:
        own = optimizers.parameters_of(optimizer)
        held = set(map(id, own))
        others = [(each, each.grad) for each in self._parameters if id(each) not in held]
        total, count = result.sums["loss"]
        # A search needs all its evaluations to be of one function.
        changed = self._backward.changed_by_hook or any(gradient is not None for _, gradient in others)
        calls = counting()

        def evaluate() -> float:
            if self._runner.takes_turns:
                raise InputError(
                    f"{type(optimizer).__name__} evaluates the loss again, which a task that yields cannot do. "
                    "Choose another optimizer."
                )
            loss = self._evaluate_again(batch, searches)
            if self._seeded:
                self._seed("closure", next(calls))
            return loss

        loss = None if searches and changed else total / count
        closure: Any = Closure(own, loss, evaluate, self._runner.mesh)
        optimizer.step(closure=closure)
        for parameter, gradient in others:
            parameter.grad = gradient

    def _evaluate_again(self, batch: Batch, searches: bool) -> float:
        """At the weights that an optimizer has moved to, with the same random numbers."""
        backward = self._backward
        result = backward.differentiate(batch)
        while result.fault == NON_FINITE and backward.scale.value > 1 and backward.scale.back_off():
            result = backward.differentiate(batch)
        # A search backs away from a point that is not finite. Any other step would spoil the weights.
        if result.fault and not (searches and result.fault == NON_FINITE):
            raise NonFiniteError(
                f"In update {backward.counters.step + 1}, the optimizer's closure met {result.fault}, too late to "
                f"drop {batch.describe()}."
            )
        self._clip(result.grad_norm)
        total, count = result.sums["loss"]
        return total / count


class Closure:
    """Owns one step's evaluations of the loss. The first one has been made already, and is used if it still holds.

    So an optimizer that only calls the closure to get its gradients costs no second pass, and sees them
    as the hooks left them. So does a subclass that edits them and then passes the closure on.
    """

    def __init__(
        self, parameters: list[nn.Parameter], loss: float | None, evaluate: Callable[[], float], mesh: Mesh
    ) -> None:
        """`loss` goes with the gradients that the parameters have. `evaluate` makes both anew."""
        self._parameters = parameters
        self._loss = loss
        self._evaluate = evaluate
        self._mesh = mesh
        self._gradients = [each.grad for each in parameters]
        self._moving = [each for each in parameters if each.grad is not None and not each.is_sparse]
        self._before = self._marks()
        self._gradient_versions = [compat.version(each) for each in self._gradients if each is not None]

    def _marks(self) -> tuple[list[int], list[torch.Tensor]]:
        """Versions tell of changes in place, and norms of those made through `.data`, which has no version."""
        weights = [local(each) for each in self._moving]
        norms = [torch.stack(list(compat.norm_of_each(weights)))] if weights else []
        return [compat.version(each) for each in self._parameters], norms

    def _on_any_rank(self, found: bool) -> bool:
        return [1] in self._mesh.ranks.gather_numbers([found]) if self._mesh.sharded else found

    def _weights_moved(self) -> bool:
        versions, norms = self._marks()
        same = versions == self._before[0] and all(map(torch.equal, norms, self._before[1]))
        return self._on_any_rank(not same)

    def _gradients_cleared(self) -> bool:
        now = [each.grad for each in self._parameters]
        left = [each for each in now if each is not None]
        untouched = all(map(operator.is_, now, self._gradients))
        untouched = untouched and [compat.version(each) for each in left] == self._gradient_versions
        return not self._on_any_rank(untouched or any(local(each).any() for each in left))

    def __call__(self) -> torch.Tensor:
        loss = self._loss
        self._loss = None
        # torch's own steps need no closure. A subclass that moves the weights first, to decay them say,
        # is stepped without one in a plain loop.
        is_needless = sys._getframe(1).f_globals.get("__name__", "").startswith("torch.optim.")
        if loss is None or self._gradients_cleared() or (not is_needless and self._weights_moved()):
            self._gradients = []  # or they would stay in memory beside the new ones
            with torch.enable_grad():
                loss = self._evaluate()
        return torch.tensor(loss, dtype=torch.float64)
