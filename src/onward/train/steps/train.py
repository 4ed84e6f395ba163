"""One update, in two halves: gradients summed over micro-batches and ranks; then clipped and applied."""

import copy
import logging
import math
import time
import zlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import count as counting
from typing import Any

import torch
from torch.optim import Optimizer

from onward.backend import seeds
from onward.backend.device import Device
from onward.backend.stateful import is_stateful
from onward.config.schema import Settings
from onward.data.batch import NON_FINITE, Batch, MicroBatch, StepResult
from onward.data.collectives import checked_exchanges
from onward.errors import InputError, RunError, suggest
from onward.loss import Feed, Loss, TaskOutput, Term, add_sums, feeds_of, sum_terms, terms_of
from onward.metrics.progress import State
from onward.model.buffers import Buffers, Snapshot, roll_back
from onward.model.freezing import Freezing
from onward.model.strays import Strays
from onward.optim import optimizers
from onward.optim.components import Components
from onward.parallel.exchange import Exchange, Report
from onward.parallel.mesh import Mesh, local
from onward.parallel.placed import PlacedModel
from onward.train.steps.closure import Closure
from onward.train.steps.gradients import Gradients
from onward.train.steps.loss_scale import LossScale
from onward.train.steps.turns import Turns, total_loss

log = logging.getLogger(__name__)


class NonFiniteError(RunError):
    """An update went wrong after it had begun to change the weights."""


def _code(name: str | None) -> int:
    return zlib.crc32(repr(name).encode())


@dataclass(kw_only=True)
class TrainStep:
    """Owns an update in the making. After `forward_backward`, call either `apply` or `discard`."""

    placed: PlacedModel
    buffers: list[Buffers]  # the model's and the task's
    freezing: Freezing
    strays: Strays
    task: Any
    components: Components
    scale: LossScale
    counters: State
    clock: Callable[[], float]  # seconds of training since the last update
    counting_flops: Callable[[Batch], AbstractContextManager[None]]
    settings: Settings
    device: Device
    mesh: Mesh
    needs_sync: Callable[[], bool]  # on this rank, for the loop to agree on
    takes_turns: bool = False  # the task yields
    watched: bool = False  # by a hook of the user's

    def __post_init__(self) -> None:
        self._gradients = Gradients(self.placed.parameters, self.placed, self.device, self.mesh)
        self._exchange = Exchange(
            self.device, self.mesh.ranks, len(self.placed.parameters), self.placed.strategy.carrier
        )
        self.news = False  # whether any rank had some, when they last spoke in this update
        self._first = True
        # An optimizer of the user's may draw random numbers, which must be the same on every rank.
        self._seeded = self.components.foreign
        searching = [each for each in self.components.optimizers if optimizers.searches(each)]
        exempt = {id(each) for optimizer in searching for each in optimizers.parameters_of(optimizer)}
        clipped = [each for each in self.placed.parameters if id(each) not in exempt]
        self._clipped = Gradients(clipped, self.placed, self.device, self.mesh)
        if searching and (self.settings.clip_norm or self.settings.clip_value):
            name = type(searching[0]).__name__
            log.info(f"{name} compares losses with their gradients, so its gradients are not clipped.")
        self._turns: list[Turns] = []  # one for each micro-batch, if the task yields
        self._feeds: list[Feed] = []
        self._turn = 0
        self._component: str | None = None  # whose turn it is
        self.lost_turn = False  # in the last update

    def prepare(self) -> bool:
        """Follow what progress and the hooks have frozen or changed. False if nothing is left to train."""
        if self._first and not self.counters.step:
            for component in self.components:
                component.begin()
        self.strays.check()
        if self.components.refresh():
            if not any(self.freezing.flags):
                return False
            self.placed.rewrap(
                gradients_kept=self.watched or self._seeded or self.applies_with_forward_passes()
            )
        self.placed.keep_layouts()
        return True

    def forward_backward(self, batch: Batch, meanwhile: Callable[[], None] | None = None) -> StepResult:
        """Fill the gradients with those of the batch's mean loss. No weight changes.

        `meanwhile` is called while the device is still at work.
        """
        self._buffers_before = self._snapshot()
        self.transfer_seconds = 0.0
        self._changed_by_hook = False
        self._turns = []
        self._turn = 0
        modes = self.freezing.modes
        undo = modes.any_untried() and is_stateful(self.task)
        task_state = copy.deepcopy(self.task.state_dict()) if undo else None
        result = self._differentiate(batch, meanwhile)
        if result.fault or not modes.follow_gradients(complete=not self.takes_turns):
            return result
        roll_back(*self._buffers_before)
        if undo:
            self.task.load_state_dict(task_state)
        return self._differentiate(batch)

    def measure_again(self, result: StepResult) -> StepResult:
        """A hook may have changed the gradients. One that only looked must not even change the rounding."""
        for optimizer in self.components.optimizers:
            optimizers.align_gradients(optimizer)
        rows = self._exchange.gather([self._gradients.norm(), self.needs_sync()])
        self.news = any(news for _, news in rows)
        norm = self._total_norm([own for own, _ in rows])
        if math.isclose(norm, result.grad_norm, rel_tol=1e-13 if self.device.precision == "fp64" else 1e-5):
            return result
        self._changed_by_hook = True
        return result._replace(grad_norm=norm, fault=None if math.isfinite(norm) else NON_FINITE)

    def apply(self, batch: Batch, result: StepResult) -> None:
        """Clip the gradients, and step the optimizers."""
        self._step(batch, result)
        if self.takes_turns:
            self._take_later_turns(batch, result)
        self.components.advance()
        self.scale.succeed()
        if self._first:  # the first forward pass may have made buffers
            self._first = False
            for buffers in self.buffers:
                buffers.find()

    def discard(self, result: StepResult) -> bool:
        """Leave the model as it was before the batch. True if fp16's scale may be to blame, and was lowered."""
        roll_back(*self._buffers_before)
        return result.fault == NON_FINITE and self.scale.back_off()

    def abandon(self) -> None:
        """After `forward_backward` has raised: leave the model as it was, and let go of the memory."""
        self.placed.strategy.abandon()
        self.freezing.abandon_task()
        self._gradients.clear()
        self._turns = []
        self._feeds = []
        roll_back(*self._buffers_before)

    def weights_are_finite(self) -> bool:
        """On all ranks, which must all call."""
        dense = [local(each) for each in self.placed.parameters if each.layout is torch.strided]
        return all(self.mesh.ranks.gather(all(each.isfinite().all() for each in dense)))

    def applies_with_forward_passes(self) -> bool:
        return self.takes_turns or any(map(optimizers.takes_closure, self.components.optimizers))

    def _step(self, batch: Batch, result: StepResult) -> None:
        self._clip(result.grad_norm)
        self._seed_optimizers()
        self.components.step(lambda *which: self._step_with_closure(batch, result, *which), self._component)

    def _seed_optimizers(self, *stream: object) -> None:
        if self._seeded:
            turn = [self._turn] if self._turn else []
            self.device.seed(
                seeds.derive(self.settings.seed, "optimizer", *turn, *stream, position=self.counters.step)
            )

    def _take_later_turns(self, batch: Batch, first: StepResult) -> None:
        """Adds their losses to `first`. The batch can no longer be dropped, so a faulty turn alone is skipped."""
        taken = []
        gradients = {}
        skipped = False
        while self._component is not None:
            taken.append(self._component)
            gradients.update({each: each.grad for each in self.placed.parameters if each.grad is not None})
            self._turn += 1
            before = self._snapshot()
            result = self._differentiate(batch)
            if self._component is not None and result.fault:
                roll_back(*before)
                self._gradients.clear()
                skipped |= not (result.fault == NON_FINITE and self.scale.back_off())
                log.warning(
                    f"Skipped the turn of {self._component} in update {self.counters.step + 1} for {result.fault}.",
                    extra={"kept": True},
                )
            elif self._component is not None:
                self._step(batch, result)
                add_sums(first.sums, [result.sums])
                if first.feeds is not None:
                    first.feeds.extend(result.feeds or ())
        first.sums["loss"] = total_loss(first.sums, taken)
        for parameter, gradient in gradients.items():  # for `after_step` hooks to look at
            parameter.grad = gradient
        self._turns = []
        self.lost_turn = skipped

    def _snapshot(self) -> list[Snapshot]:
        return [buffers.snapshot() for buffers in self.buffers]

    def _total_norm(self, norms: Sequence[float]) -> float:
        if math.inf in norms:
            norms = [own for (own,) in self.mesh.ranks.gather_numbers([self._gradients.careful_norm()])]
        return self.mesh.total_norm(norms)

    def _differentiate(self, batch: Batch, meanwhile: Callable[[], None] | None = None) -> StepResult:
        parameters = self._gradients.parameters
        self._gradients.clear()
        with self.counting_flops(batch):
            terms, skipped, guess = self._accumulate(batch)
        idle = self.placed.strategy.exchange(parameters)
        if self.takes_turns:
            self._keep_own_gradients()
        own_norm = self._gradients.norm()
        if meanwhile is not None:
            meanwhile()
        reports, sums, unused = self._exchange(
            self._report(own_norm, skipped),
            terms,
            idle,
            none_is_zero=self._gradients.none_is_zero,
        )
        norms, clocks, skips, fed, all_news = zip(*reports, strict=True)
        self.news = any(all_news)
        for index in unused:
            parameters[index].grad = None
        count = sums["loss"][1] if "loss" in sums else 0.0
        factor = guess / (count * self.scale.value) if count > 0 else 1.0
        norm = self._total_norm(norms) * factor
        fault = None
        if any(skips):
            fault = "a task that returned None"
        elif not count > 0:
            fault = "a loss with a count of 0"
        elif not math.isfinite(norm):
            fault = NON_FINITE
        elif (
            all(parameter.grad is None for parameter in parameters)
            and self._component not in self.freezing.held
        ):
            raise RunError(
                f"The loss of update {self.counters.step + 1} has no gradient, though the model has trainable "
                "parameters. Look for detach(), item() or no_grad() in the task, or a loss that uses only frozen parts."
            )
        self._gradients.multiply(factor)
        if self._component is not None and "loss" in sums:
            sums[f"{self._component}_loss"] = list(sums["loss"])
        return StepResult(
            sums, count, norm, clocks[0], fault, self._feeds if any(fed) or self.takes_turns else None
        )

    def _report(self, norm: Any, skipped: bool) -> Report:
        news = self.mesh.ranks.size > 1 and self.needs_sync()
        return Report(norm, self.clock(), skipped, bool(self._feeds), news)

    def _keep_own_gradients(self) -> None:
        """A turn's loss may pass through other components, which it does not train."""
        for component in self.components:
            for parameter in component.parameters if component.name != self._component else ():
                parameter.grad = None

    def _accumulate(self, batch: Batch) -> tuple[list[Term], bool, float]:
        """This rank's terms, whether its task returned None, and the count that the loss was divided by.

        The true count is known only once every rank is through. So the loss is divided by a guess, which
        keeps fp16 in range, and the gradients are put right afterwards if the guess was wrong.
        """
        counters = self.counters
        guess = batch.samples * counters.tokens / counters.samples if counters.samples else 0.0
        terms = []
        self._feeds = []
        skipped = False
        self.freezing.before_task()
        for index, micro in enumerate(batch.micros):
            before = [] if micro.real else self._snapshot()
            last = index == len(batch.micros) - 1
            if self.takes_turns:
                output, loss = self._next_turn(index, micro, last)
            else:
                output, loss = self._forward(micro, last)
            guess = guess or self._first_guess(batch, micro, output)
            if micro.real:
                skipped = skipped or output is None
                terms += [] if output is None else terms_of(output, micro.size)
                self._feeds += feeds_of(output)
            if last and self._exchange.early:
                self._exchange.send_early(self._report(0.0, skipped), terms)
            size = 1 if isinstance(output, Loss) else micro.size
            self.placed.backward(
                loss, micro.real * size * self.placed.divisor * self.scale.value / guess, last=last
            )
            roll_back(*before)
        if (unfrozen := self.freezing.after_task()) and self.mesh.data_size > 1:
            raise RunError(
                f"The task unfroze {unfrozen[0]}, too late for the ranks to exchange its gradient. "
                "Build it trainable, or unfreeze it in a hook's before_step."
            )
        return terms, skipped, guess

    def _put(self, micro: MicroBatch) -> Any:
        start = time.perf_counter()
        data = self.device.put(micro.data)
        self.transfer_seconds += time.perf_counter() - start
        return data

    def _forward(self, micro: MicroBatch, last: bool) -> tuple[TaskOutput, torch.Tensor | None]:
        data = self._put(micro)
        self.device.seed(micro.seed)
        with checked_exchanges(micro, self.mesh.ranks):
            return self.placed(data, last=last)

    def _next_turn(self, index: int, micro: MicroBatch, last: bool) -> tuple[TaskOutput, torch.Tensor | None]:
        if not self._turn:
            self._turns.append(Turns(self._put(micro), micro.seed))
        turns = self._turns[index]
        self.device.seed(turns.next_seed())
        with checked_exchanges(micro, self.mesh.ranks):
            made = self.placed(turns, last=last)
        self._component = self._turns[0].component
        codes = self.mesh.ranks.gather_numbers([_code(turns.component)])
        if any(code != _code(self._component) for (code,) in codes):
            raise InputError(
                "The task yields other components for some micro-batches or ranks than for others. "
                "Let their order depend on the step alone."
            )
        names = [each.name for each in self.components]
        if self._component not in (None, *names):
            raise InputError(
                f"The task yields {self._component}, which is not under components. "
                + suggest(str(self._component), names)
            )
        return made

    def _first_guess(self, batch: Batch, micro: MicroBatch, output: TaskOutput) -> float:
        count = 0.0
        if output is not None:
            sums, _ = sum_terms(self.device, terms_of(output, micro.size))
            _, count = sums["loss"]
        own = batch.samples * count / micro.size if count > 0 else batch.samples
        return self.mesh.ranks.gather_numbers([own])[0][0]

    def _clip(self, norm: float) -> None:
        if self.settings.clip_norm is not None:
            self._clipped.multiply(min(1.0, self.settings.clip_norm / (norm + 1e-6)))
        if self.settings.clip_value is not None:
            self._clipped.clamp(self.settings.clip_value)

    def _step_with_closure(
        self, batch: Batch, result: StepResult, optimizer: Optimizer, searches: bool
    ) -> None:
        own = optimizers.parameters_of(optimizer)
        held = set(map(id, own))
        others = [(each, each.grad) for each in self.placed.parameters if id(each) not in held]
        total, count = result.sums["loss"]
        # A search needs all its evaluations to be of one function.
        stale = searches and (self._changed_by_hook or any(gradient is not None for _, gradient in others))
        calls = counting()

        def evaluate() -> float:
            if self.takes_turns:
                raise InputError(
                    f"{type(optimizer).__name__} evaluates the loss again, which a task that yields cannot do. "
                    "Choose another optimizer."
                )
            loss = self._evaluate_again(batch, searches)
            self._seed_optimizers("closure", next(calls))
            return loss

        closure: Any = Closure(own, None if stale else total / count, evaluate, self.mesh)
        optimizer.step(closure=closure)
        for parameter, gradient in others:
            parameter.grad = gradient

    def _evaluate_again(self, batch: Batch, searches: bool) -> float:
        """At the weights that an optimizer has moved to, with the same random numbers."""
        result = self._differentiate(batch)
        while result.fault == NON_FINITE and self.scale.value > 1 and self.scale.back_off():
            result = self._differentiate(batch)
        # A search backs away from a point that is not finite. Any other step would spoil the weights.
        if result.fault and not (searches and result.fault == NON_FINITE):
            raise NonFiniteError(
                f"In update {self.counters.step + 1}, the optimizer's closure met {result.fault}, too late to "
                f"drop {batch.describe()}."
            )
        self._clip(result.grad_norm)
        total, count = result.sums["loss"]
        return total / count
