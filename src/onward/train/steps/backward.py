"""The first half of an update: the gradients of a batch's mean loss, summed over micro-batches and ranks."""

import copy
import math
import zlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from onward.backend import compat
from onward.backend.stateful import is_stateful
from onward.data.batch import NON_FINITE, Batch, MicroBatch, StepResult
from onward.errors import InputError, RunError, suggest
from onward.loss import Feed, Loss, TaskOutput, Term, feeds_of, sum_terms, terms_of
from onward.metrics.progress import State
from onward.model.buffers import roll_back
from onward.model.freezing import Freezing
from onward.optim import optimizers
from onward.optim.components import Components
from onward.parallel.exchange import Exchange, Report
from onward.parallel.mesh import local
from onward.train.steps.elastic import FreshBuffers
from onward.train.steps.task_runner import TaskRunner, Turns


class LossScale:
    """Owns the scale, and the count of good updates since it last changed. It is 1 unless `enabled`.

    The rule and constants are those of `torch.amp.GradScaler`, which would check and unscale the gradients in
    passes of its own, with a synchronisation each.
    """

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self.value = 65536.0 if enabled else 1.0
        self._good = 0

    def succeed(self) -> None:
        self._good += self._enabled
        if self._good == 2000:
            self.value = min(self.value * 2, 2.0**40)
            self._good = 0

    def back_off(self) -> bool:
        """Halve the scale. False if it is at its floor, so that it cannot be to blame."""
        above = self.value > 1
        self.value = max(1.0, self.value / 2)
        self._good = 0
        return above

    def state_dict(self) -> dict[str, Any] | None:
        return {"value": self.value, "good": self._good} if self._enabled else None

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        if state and self._enabled:
            self.value = state["value"]
            self._good = state["good"]


@dataclass(kw_only=True)
class Backward:
    """Owns the passes over the batch in hand, and how to take back what they did to the model. No weight changes."""

    runner: TaskRunner
    components: Components
    freezing: Freezing
    scale: LossScale
    counters: State
    batches_before: Callable[[Batch], int]
    clock: Callable[[], float]  # seconds of training since the last update
    counting_flops: Callable[[Batch], AbstractContextManager[None]]
    needs_sync: Callable[[], bool]  # whether this rank has news for all to agree on

    def __post_init__(self) -> None:
        runner = self.runner
        self._placed = placed = runner.placed
        self.gradients = Gradients(placed.parameters, runner)
        self._exchange = Exchange(
            runner.device,
            runner.ranks,
            len(placed.parameters),
            placed.strategy.carrier,
            elastic=runner.mesh.elastic,
        )
        self._fresh = FreshBuffers(runner) if runner.mesh.elastic else None
        self.news = False  # whether any rank had some, when they last spoke in this update
        self.changed_by_hook = False  # the gradients
        self.turn = 0
        self.component: str | None = None  # whose turn it is
        self._turns: list[Turns] = []  # one for each micro-batch, if the task yields
        self._feeds: list[Feed] = []

    def begin(self, batch: Batch, meanwhile: Callable[[], None] | None) -> StepResult:
        """The first passes over a batch. `meanwhile` is called while the device is still at work."""
        runner = self.runner
        self._buffers_before = runner.snapshot()
        runner.transfer_seconds = 0.0
        self.changed_by_hook = False
        self.turn = 0
        self._turns = []
        modes = self.freezing.modes
        undo = modes.any_untried() and is_stateful(runner.task)
        task_state = copy.deepcopy(runner.task.state_dict()) if undo else None
        result = self.differentiate(batch, meanwhile)
        if result.fault or not modes.follow_gradients(complete=not runner.takes_turns):
            return result
        roll_back(*self._buffers_before)
        if undo:
            runner.task.load_state_dict(task_state)
        return self.differentiate(batch)

    def next_turn(self, batch: Batch) -> StepResult | None:
        """None once the task has returned. A turn with a fault leaves neither buffers changed nor gradients."""
        self.turn += 1
        before = self.runner.snapshot()
        result = self.differentiate(batch)
        if self.component is None:
            self._turns = []
            return None
        if result.fault:
            roll_back(*before)
            self.gradients.clear()
        return result

    def measure_again(self, result: StepResult) -> StepResult:
        """A hook may have changed the gradients. One that only looked must not even change the rounding."""
        for optimizer in self.components.optimizers:
            optimizers.align_gradients(optimizer)
        rows = self._exchange.gather([self.gradients.norm(), self.needs_sync()])
        self.news = any(news for _, news in rows)
        norm = self._total_norm([own for own, _ in rows])
        if math.isclose(
            norm, result.grad_norm, rel_tol=1e-13 if self.runner.device.precision == "fp64" else 1e-5
        ):
            return result
        self.changed_by_hook = True
        return result._replace(grad_norm=norm, fault=None if math.isfinite(norm) else NON_FINITE)

    def discard(self, result: StepResult) -> bool:
        """Leave the model as it was before the batch. True if fp16's scale may be to blame, and was lowered."""
        roll_back(*self._buffers_before)
        return result.fault == NON_FINITE and self.scale.back_off()

    def abandon(self) -> None:
        """After `begin` has raised: leave the model as it was, and let go of the memory."""
        self._placed.strategy.abandon()
        self.freezing.abandon_task()
        self.gradients.clear()
        self._turns = []
        self._feeds = []
        roll_back(*self._buffers_before)

    def differentiate(self, batch: Batch, meanwhile: Callable[[], None] | None = None) -> StepResult:
        """Fill the gradients anew, at the weights as they are. All ranks get the same result."""
        gradients = self.gradients
        takes_turns = self.runner.takes_turns
        gradients.clear()
        with self.counting_flops(batch):
            terms, skipped, guess = self._accumulate(batch)
        idle = self._placed.strategy.exchange(gradients.parameters)
        if takes_turns:
            self._keep_own_gradients()
        own_norm = gradients.norm()
        if meanwhile is not None:
            meanwhile()
        reports, sums, unused = self._exchange(
            self._report(own_norm, skipped), terms, idle, none_is_zero=gradients.none_is_zero
        )
        norms, clocks, skips, fed, all_news = zip(*reports, strict=True)
        self.news = any(all_news)
        for index in unused:
            gradients.parameters[index].grad = None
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
            all(each.grad is None for each in gradients.parameters)
            and self.component not in self.freezing.held
        ):
            raise RunError(
                f"The loss of update {self.counters.step + 1} has no gradient, though the model has trainable "
                "parameters. Look for detach(), item() or no_grad() in the task, or a loss that uses only frozen parts."
            )
        gradients.multiply(factor)
        if self.component is not None and "loss" in sums:
            sums[f"{self.component}_loss"] = list(sums["loss"])
        return StepResult(
            sums, count, norm, clocks[0], fault, self._feeds if any(fed) or takes_turns else None
        )

    def _accumulate(self, batch: Batch) -> tuple[list[Term], bool, float]:
        """This rank's terms, whether its task returned None, and the count that the loss was divided by.

        The true count is known only once every rank is through. So the loss is divided by a guess, which
        keeps fp16 in range, and the gradients are put right afterwards if the guess was wrong.
        """
        runner = self.runner
        counters = self.counters
        guess = batch.samples * counters.tokens / counters.samples if counters.samples else 0.0
        terms = []
        self._feeds = []
        skipped = False
        self.freezing.before_task()
        self._placed.strategy.begin(runner.count_micro_batches(batch))
        if self._fresh:
            self._fresh.begin()
        for index, micro in enumerate(runner.micros("train", self.batches_before(batch), batch)):
            before = [] if micro.real else runner.snapshot()
            last = index == len(batch.micros) - 1
            if runner.takes_turns:
                output, loss = self._call_for_turn(index, micro, last)
            else:
                output, loss = runner.call(micro, last=last)
            guess = guess or self._first_guess(batch, micro, output)
            if micro.real:
                skipped = skipped or output is None
                terms += [] if output is None else terms_of(output, micro.size)
                self._feeds += feeds_of(output)
            if last and self._exchange.early:
                self._exchange.send_early(self._report(0.0, skipped), terms)
            size = 1 if isinstance(output, Loss) else micro.size
            weight = micro.real * size * self._placed.divisor * self.scale.value / guess
            self._placed.backward(loss, weight, last=last)
            roll_back(*before)
            if self._fresh:
                self._fresh.after_micro_batch()
        if self._fresh:
            self._fresh.end()
        if (unfrozen := self.freezing.after_task()) and (runner.mesh.data_size > 1 or runner.mesh.elastic):
            raise RunError(
                f"The task unfroze {unfrozen[0]}, too late for the ranks to exchange its gradient. "
                "Build it trainable, or unfreeze it in a hook's before_step."
            )
        return terms, skipped, guess

    def _first_guess(self, batch: Batch, micro: MicroBatch, output: TaskOutput) -> float:
        count = 0.0
        if output is not None:
            sums, _ = sum_terms(self.runner.device, terms_of(output, micro.size))
            _, count = sums["loss"]
        own = batch.samples * count / micro.size if count > 0 else batch.samples
        return self.runner.ranks.gather_numbers([own])[0][0]

    def _report(self, norm: Any, skipped: bool) -> Report:
        news = self.runner.ranks.size > 1 and self.needs_sync()
        return Report(norm, self.clock(), skipped, bool(self._feeds), news)

    def _total_norm(self, norms: Sequence[float]) -> float:
        if math.inf in norms:
            norms = [own for (own,) in self.runner.ranks.gather_numbers([self.gradients.careful_norm()])]
        return self.runner.mesh.total_norm(norms)

    def _call_for_turn(
        self, index: int, micro: MicroBatch, last: bool
    ) -> tuple[TaskOutput, torch.Tensor | None]:
        if not self.turn:
            self._turns.append(Turns(self.runner.put(micro), micro.seed))
        turns = self._turns[index]
        made = self.runner.call(micro, turns, last=last)
        self.component = self._turns[0].component
        codes = self.runner.ranks.gather_numbers([_code(turns.component)])
        if any(code != _code(self.component) for (code,) in codes):
            raise InputError(
                "The task yields other components for some micro-batches or ranks than for others. "
                "Let their order depend on the step alone."
            )
        names = [each.name for each in self.components]
        if self.component not in (None, *names):
            raise InputError(
                f"The task yields {self.component}, which is not under components. "
                + suggest(str(self.component), names)
            )
        return made

    def _keep_own_gradients(self) -> None:
        """A turn's loss may pass through other components, which it does not train."""
        for component in self.components:
            for parameter in component.parameters if component.name != self.component else ():
                parameter.grad = None


def _code(name: str | None) -> int:
    return zlib.crc32(repr(name).encode())


class Gradients:
    """Owns the `grad` of each parameter, from the start of an update until its optimizer steps."""

    def __init__(self, parameters: list[nn.Parameter], runner: TaskRunner) -> None:
        mesh = runner.mesh
        self.parameters = parameters
        self._placed = runner.placed
        self._device = runner.device
        self._sharded = mesh.sharded
        # Beside shards, every rank holds the scalars. The norm counts those of rank 0.
        self._counts_scalars = not mesh.sharded or mesh.ranks.rank == 0
        self.none_is_zero = False  # known to be so, at the last `norm`

    def _local(self) -> list[torch.Tensor]:
        """As tensors that can be changed in place."""
        found = [gradient for parameter in self.parameters if (gradient := parameter.grad) is not None]
        return [local(each) for each in found] if self._sharded else found

    def _dense(self) -> list[torch.Tensor]:
        found = [each if each.layout is torch.strided else _values(each) for each in self._local()]
        return found if self._counts_scalars else [each for each in found if each.ndim]

    def clear(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def norm(self) -> torch.Tensor | float:
        """Left on the device."""
        if self._device.kind != "cpu":
            return torch.nn.utils.get_total_norm(self._dense())
        # There is no batched kernel to gain by, and grouping for one takes time.
        norms = [torch.linalg.vector_norm(each).item() for each in self._dense()]
        self.none_is_zero = all(norms)
        return math.hypot(*norms)

    def careful_norm(self) -> float:
        """For where `norm` is infinite, perhaps only because the squares overflowed."""
        peaks = [(each, float(each.abs().max())) for each in self._dense() if each.numel()]
        return math.hypot(*(peak * float((each.abs() / peak).float().norm()) for each, peak in peaks if peak))

    def multiply(self, factor: float) -> None:
        if factor != 1:
            self._placed.separate_gradients()
            if gradients := self._local():
                compat.multiply_each(gradients, factor)

    def clamp(self, largest: float) -> None:
        for parameter in self.parameters:
            if parameter.grad is not None and parameter.grad.is_sparse:
                parameter.grad = parameter.grad.coalesce()
        for gradient in self._local():
            values = gradient if gradient.layout is torch.strided else gradient.values()
            # A complex number counts as two elements, as it does to torch's optimizers.
            for part in (values.real, values.imag) if values.is_complex() else (values,):
                part.clamp_(-largest, largest)


def _values(sparse: torch.Tensor) -> torch.Tensor:
    """With those of repeated indices added up."""
    return (sparse.coalesce() if sparse.is_sparse else sparse).values()
