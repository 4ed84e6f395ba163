"""One update, in two halves: gradients summed over micro-batches and ranks; then clipped and applied."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from onward.engine.core import seeds
from onward.engine.core.batch import NON_FINITE, Batch, MicroBatch, StepResult
from onward.engine.core.device import Device
from onward.engine.core.loss import Loss, TaskOutput, Term, add_sums, means, sum_terms, terms_of
from onward.engine.core.mesh import Mesh
from onward.engine.core.progress import State
from onward.engine.model.buffers import Buffers, Snapshot, roll_back
from onward.engine.model.freezing import Freezing
from onward.engine.model.strategies import Strategy
from onward.engine.optim.components import Components
from onward.engine.steps.gradients import Gradients
from onward.engine.steps.loss_scale import LossScale
from onward.errors import RunError
from onward.settings.schema import Settings


@dataclass(kw_only=True)
class TrainStep:
    """Owns an update in the making. After `forward_backward`, call either `apply` or `discard`."""

    strategy: Strategy
    buffers: list[Buffers]  # the model's and the task's
    freezing: Freezing
    components: Components
    scale: LossScale
    counters: State
    clock: Callable[[], float]  # seconds of training since the last update
    settings: Settings
    device: Device
    mesh: Mesh

    def __post_init__(self) -> None:
        self._gradients = Gradients(self.strategy.parameters, self.device, sharded=self.mesh.sharded)
        self._first = True
        # An optimizer of the user's may draw random numbers, which must be the same on every rank.
        self._seeded = any(
            not type(each).__module__.startswith("torch.") for each in self.components.optimizers
        )

    def prepare(self) -> bool:
        """Follow what progress and the hooks have frozen or changed. False if nothing is left to train."""
        if self.components.refresh():
            if not any(self.freezing.flags):
                return False
            self.strategy.rewrap()
        self.strategy.keep_layouts()
        return True

    def forward_backward(self, batch: Batch) -> StepResult:
        """Fill the gradients with those of the batch's mean loss. No weight changes."""
        self._buffers_before = self._snapshot()
        self.transfer_seconds = 0.0
        return self._differentiate(batch)

    def measure_again(self, result: StepResult) -> StepResult:
        """A hook may have changed the gradients. One that only looked must not even change the rounding."""
        norm = self.mesh.total_norm(self.mesh.ranks.gather(self._gradients.measure([])[1]))
        if math.isclose(norm, result.grad_norm, rel_tol=1e-13 if self.device.precision == "fp64" else 1e-5):
            return result
        return result._replace(grad_norm=norm, fault=None if math.isfinite(norm) else NON_FINITE)

    def apply(self, batch: Batch, result: StepResult) -> None:
        """Clip the gradients, and step the optimizers."""
        self._clip(result.grad_norm)
        if self._seeded:
            self.device.seed(seeds.derive(self.settings.seed, "optimizer", position=self.counters.step))
        self.components.step(lambda: self._closure(batch))
        self.scale.succeed()
        if self._first:  # the first forward pass may have made buffers
            self._first = False
            for buffers in self.buffers:
                buffers.find()

    def discard(self, result: StepResult) -> bool:
        """Leave the model as it was before the batch. True if fp16's scale may be to blame, and was lowered."""
        roll_back(*self._buffers_before)
        return result.fault == NON_FINITE and self.scale.back_off()

    def _snapshot(self) -> list[Snapshot]:
        return [buffers.snapshot() for buffers in self.buffers]

    def _differentiate(self, batch: Batch) -> StepResult:
        parameters = self._gradients.parameters
        self._gradients.clear()
        terms, skipped, guess = self._accumulate(batch)
        own = *self._gradients.measure(terms), skipped, self.strategy.unused(), self.clock()
        parts, norms, skips, unused, clocks = zip(*self.mesh.ranks.gather(own), strict=True)
        for index in set(unused[0]).intersection(*unused[1:]):
            parameters[index].grad = None
        sums = parts[0] if len(parts) == 1 else add_sums({}, parts)
        count = sums["loss"][1] if "loss" in sums else 0.0
        factor = guess / (count * self.scale.value) if count > 0 else 1.0
        norm = self.mesh.total_norm(norms) * factor
        fault = None
        if any(skips):
            fault = "a task that returned None"
        elif not count > 0:
            fault = "a loss with a count of 0"
        elif not math.isfinite(norm):
            fault = NON_FINITE
        elif all(parameter.grad is None for parameter in parameters):
            raise RunError(
                f"The loss of update {self.counters.step + 1} has no gradient, though the model has trainable "
                "parameters. Look for detach(), item() or no_grad() in the task, or a loss that uses only frozen parts."
            )
        self._gradients.multiply(factor)
        return StepResult(sums, count, norm, clocks[0], fault)

    def _accumulate(self, batch: Batch) -> tuple[list[Term], bool, float]:
        """This rank's terms, whether its task returned None, and the count that the loss was divided by.

        The true count is known only once every rank is through. So the loss is divided by a guess, which
        keeps fp16 in range, and the gradients are put right afterwards if the guess was wrong.
        """
        counters = self.counters
        guess = batch.samples * counters.tokens / counters.samples if counters.samples else 0.0
        terms = []
        skipped = False
        self.freezing.before_task()
        for index, micro in enumerate(batch.micros):
            before = [] if micro.real else self._snapshot()
            with self.strategy.accumulating(index == len(batch.micros) - 1):
                output, loss = self._forward(micro)
                guess = guess or self._first_guess(batch, micro, output)
                size = 1 if isinstance(output, Loss) else micro.size
                # DDP and FSDP average over the ranks, where a sum is wanted.
                self._backward(
                    output, loss, micro.real * size * self.mesh.data_size * self.scale.value / guess
                )
            roll_back(*before)
            if micro.real:
                skipped = skipped or output is None
                terms += [] if output is None else terms_of(output, micro.size)
        if (unfrozen := self.freezing.after_task()) and self.mesh.data_size > 1:
            raise RunError(
                f"The task unfroze {unfrozen[0]}, too late for the ranks to exchange its gradient. "
                "Build it trainable, or unfreeze it in a hook's before_step."
            )
        return terms, skipped, guess

    def _forward(self, micro: MicroBatch) -> tuple[TaskOutput, torch.Tensor | None]:
        start = time.perf_counter()
        data = self.device.put(micro.data)
        self.transfer_seconds += time.perf_counter() - start
        self.device.seed(micro.seed)
        return self.strategy(data)

    def _first_guess(self, batch: Batch, micro: MicroBatch, output: TaskOutput) -> float:
        count = 0.0
        if output is not None:
            sums, _ = sum_terms(self.device, terms_of(output, micro.size))
            _, count = sums["loss"]
        return self.mesh.ranks.gather(batch.samples * count / micro.size if count > 0 else batch.samples)[0]

    def _backward(self, output: TaskOutput, loss: torch.Tensor | None, weight: float) -> None:
        has_gradient = loss is not None and loss.requires_grad
        if self.strategy.may_differentiate(has_gradient, output is None) and loss is not None:
            self.device.make_attention_deterministic(loss)
            # In half precision, the product with the scale would overflow.
            wide = loss.float() if loss.element_size() < 4 else loss
            (wide if weight == 1 else wide * weight).backward()

    def _clip(self, norm: float) -> None:
        if self.settings.clip_norm is not None:
            self._gradients.multiply(min(1.0, self.settings.clip_norm / (norm + 1e-6)))
        if self.settings.clip_value is not None:
            self._gradients.clamp(self.settings.clip_value)

    def _closure(self, batch: Batch) -> float:
        """For an optimizer, such as L-BFGS, that asks for the loss at other points."""
        before = self._snapshot()
        result = self._differentiate(batch)
        roll_back(*before)
        self._clip(result.grad_norm)
        return means(result.sums, "")["/loss"]
