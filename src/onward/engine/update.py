"""One update: gradients summed over micro-batches and ranks, divided once, checked, clipped and applied."""

import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from onward.engine import buffers, modules, seeds, sums
from onward.engine.api import Loss
from onward.engine.batches import Batch, MicroBatch
from onward.engine.components import Components
from onward.engine.devices import Device
from onward.engine.parallel import Parallel, Result
from onward.engine.progress import Progress
from onward.engine.ranks import Ranks
from onward.errors import RunError
from onward.settings.schema import Settings


class Outcome(NamedTuple):
    sums: sums.Sums
    items: float  # the loss's count, over all ranks
    grad_norm: float
    seconds: float  # by rank 0's clock
    fault: str | None  # why the batch was dropped


class LossScale:
    """fp16's loss scale, with the rule and constants of `torch.amp.GradScaler`.

    That class would check and unscale the gradients in passes of its own, with a synchronisation each.
    """

    def __init__(self, enabled: bool) -> None:
        self._enabled, self.value, self._good = enabled, 65536.0 if enabled else 1.0, 0

    def succeed(self) -> None:
        self._good += self._enabled
        if self._good == 2000:
            self.value, self._good = min(self.value * 2, 2.0**40), 0

    def back_off(self) -> bool:
        """Halve the scale. False if it is at its floor, so that it cannot be to blame."""
        above = self.value > 1
        self.value, self._good = max(1.0, self.value / 2), 0
        return above

    def state_dict(self) -> dict[str, Any] | None:
        return {"value": self.value, "good": self._good} if self._enabled else None

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        if state and self._enabled:
            self.value, self._good = state["value"], state["good"]


NON_FINITE = "a non-finite gradient"


class Update:
    def __init__(
        self,
        parallel: Parallel,
        components: Components,
        progress: Progress,
        settings: Settings,
        device: Device,
        ranks: Ranks,
    ) -> None:
        self._parallel, self._components, self._progress = parallel, components, progress
        self._settings, self._device, self._ranks = settings, device, ranks
        self.scale = LossScale(device.precision == "fp16")
        self.transfer_seconds = 0.0
        # An optimizer of the user's may draw random numbers, which must be the same on every rank.
        kinds = [type(optimizer) for component in components.all for optimizer in component.optimizers]
        self._seeded = any(not kind.__module__.startswith("torch.") for kind in kinds)

    def __call__(
        self, batch: Batch, elapsed: Callable[[], float], before_update: Callable[[], None] | None
    ) -> Outcome:
        """Train on `batch`, or else leave the model as it was and say why."""
        before, self.transfer_seconds = self._parallel.snapshot(), 0.0
        outcome = self._differentiate(batch, elapsed)
        if outcome.fault is None:
            self._progress.announce(batch, outcome.items, outcome.seconds)
            if before_update is not None:
                before_update()
                outcome = self._measured_again(outcome)
        if outcome.fault is not None:
            buffers.roll_back(*before)
            return outcome
        self._clip(outcome.grad_norm)
        if self._seeded:
            self._device.seed(
                seeds.derive(self._settings.seed, "optimizer", position=self._progress.state.step)
            )
        self._components.step(lambda: self._reevaluate(batch))
        self.scale.succeed()
        self._progress.advance(batch, outcome.items)
        return outcome

    def _measured_again(self, outcome: Outcome) -> Outcome:
        """A hook may have changed the gradients. One that only looked must not even change the rounding."""
        norm = self._combine(self._ranks.gather(self._settle([])[1]))
        if math.isclose(norm, outcome.grad_norm, rel_tol=1e-13 if self._device.precision == "fp64" else 1e-5):
            return outcome
        return outcome._replace(grad_norm=norm, fault=None if math.isfinite(norm) else NON_FINITE)

    def _differentiate(self, batch: Batch, elapsed: Callable[[], float]) -> Outcome:
        """Fill the gradients with those of the batch's mean loss."""
        parallel, state = self._parallel, self._progress.state
        for parameter in parallel.parameters:
            parameter.grad = None
        # The count is known only once every rank is through. So the loss is divided by a guess, which
        # keeps fp16 in range, and the gradients are put right afterwards if the guess was wrong.
        guess = batch.samples * state.tokens / state.samples if state.samples else None
        terms, refused = [], False
        self._components.freezing.before_task()
        for index, micro in enumerate(batch.micros):
            before = [] if micro.real else parallel.snapshot()
            with parallel.exchanging(index == len(batch.micros) - 1):
                result, loss = self._forward(micro)
                guess = guess or self._first_guess(batch, micro, result)
                size = 1 if isinstance(result, Loss) else micro.size
                # DDP and FSDP average over the ranks, where a sum is wanted.
                self._backward(result, loss, micro.real * size * self._ranks.size * self.scale.value / guess)
            buffers.roll_back(*before)
            if micro.real:
                refused = refused or result is None
                terms += [] if result is None else sums.terms(result, micro.size)
        if (thawed := self._components.freezing.after_task()) and self._ranks.size > 1:
            raise RunError(
                f"The task unfroze {thawed[0]}, too late for the ranks to exchange its gradient. "
                "Build it trainable, or unfreeze it in a hook's before_step."
            )
        reports = self._ranks.gather((*self._settle(terms), refused, parallel.unused(), elapsed()))
        parts, norms, refusals, unused, clocks = zip(*reports, strict=True)
        for index in set(unused[0]).intersection(*unused[1:]):
            parallel.parameters[index].grad = None
        summed = parts[0] if len(parts) == 1 else sums.add({}, parts)
        count = summed["loss"][1] if "loss" in summed else 0.0
        factor = (guess or 1) / (count * self.scale.value) if count > 0 else 1.0
        norm = self._combine(norms) * factor
        fault: str | None
        if any(refusals) or not count > 0:
            fault = "a task that returned None" if any(refusals) else "a loss with a count of 0"
        else:
            fault = None if math.isfinite(norm) else NON_FINITE
        if fault is None and all(parameter.grad is None for parameter in parallel.parameters):
            raise RunError(
                f"The loss of update {state.step + 1} has no gradient, though the model has trainable parameters. "
                "Look for detach(), item() or no_grad() in the task, or a loss that uses only frozen parts."
            )
        self._multiply(factor)
        return Outcome(summed, count, norm, clocks[0], fault)

    def _forward(self, micro: MicroBatch) -> tuple[Result, torch.Tensor | None]:
        start = time.perf_counter()
        data = self._device.put(micro.data)
        self.transfer_seconds += time.perf_counter() - start
        self._device.seed(micro.seed)
        return self._parallel(data)

    def _first_guess(self, batch: Batch, micro: MicroBatch, result: Result) -> float:
        count = 0.0
        if result is not None:
            summed, _ = sums.settle(self._device, sums.terms(result, micro.size))
            _, count = summed["loss"]
        return self._ranks.gather(batch.samples * count / micro.size if count > 0 else batch.samples)[0]

    def _backward(self, result: Result, loss: torch.Tensor | None, weight: float) -> None:
        able = loss is not None and loss.requires_grad
        if self._parallel.sharded:  # its backward pass is a collective, so all make it or none does
            votes = self._ranks.gather((able, result is None))
            if not all(can for can, _ in votes):
                if any(can for can, _ in votes) and not any(refused for _, refused in votes):
                    raise RunError(
                        "Under FSDP, every rank's loss needs a gradient. For an empty one, sum no items."
                    )
                self._parallel.abandon()
                return
        if loss is not None and able:
            self._device.pin_down_attention(loss)
            # In half precision, the product with the scale would overflow.
            wide = loss.float() if loss.element_size() < 4 else loss
            (wide if weight == 1 else wide * weight).backward()

    def _gradients(self) -> list[torch.Tensor]:
        """This rank's gradients, as tensors that can be changed in place."""
        found = [parameter.grad for parameter in self._parallel.parameters if parameter.grad is not None]
        return [modules.local(each) for each in found] if self._parallel.sharded else found

    def _settle(self, terms: list[sums.Term]) -> tuple[sums.Sums, float]:
        """This rank's sums and the norm of its gradients: the update's one wait for the device."""
        gradients = [each.coalesce().values() if each.is_sparse else each for each in self._gradients()]
        summed, (norm,) = sums.settle(self._device, terms, self._device.norm(gradients))
        if math.isinf(norm):  # perhaps only the squares overflowed
            peaks = [(each, float(each.abs().max())) for each in gradients if each.numel()]
            norm = math.hypot(*(peak * float((each / peak).float().norm()) for each, peak in peaks if peak))
        return summed, norm

    def _combine(self, norms: Any) -> float:
        return math.hypot(*norms) if self._parallel.sharded else float(norms[0])

    def _multiply(self, factor: float) -> None:
        if factor != 1:
            for gradient in self._gradients():
                gradient.mul_(factor)

    def _clip(self, norm: float) -> None:
        most, largest = self._settings.clip_norm, self._settings.clip_value
        self._multiply(1.0 if most is None else min(1.0, most / (norm + 1e-6)))
        if largest is not None:
            for parameter in self._parallel.parameters:
                if parameter.grad is not None and parameter.grad.is_sparse:
                    parameter.grad = parameter.grad.coalesce()
            for gradient in self._gradients():
                (gradient.values() if gradient.is_sparse else gradient).clamp_(-largest, largest)

    def _reevaluate(self, batch: Batch) -> float:
        """The closure of an optimizer, such as L-BFGS, that asks for the loss at other points."""
        before = self._parallel.snapshot()
        outcome = self._differentiate(batch, float)
        buffers.roll_back(*before)
        self._clip(outcome.grad_norm)
        return sums.means(outcome.sums, "")["/loss"]
