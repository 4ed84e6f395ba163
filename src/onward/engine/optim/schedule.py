"""A component's learning rate: a built-in schedule or any torch scheduler, with warm-up and a floor."""

import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from onward import schedules
from onward.engine.core.progress import Progress
from onward.errors import InputError
from onward.settings import fields, options
from onward.settings.choices import Choice
from onward.settings.spans import Span, parse_span

# A component that follows the run's scheduler steps it while still frozen.
warnings.filterwarnings("ignore", message=r"Detected call of `lr_scheduler\.step\(\)` before")


@dataclass(frozen=True)
class _Common:
    """The settings that Onward applies on top of any scheduler."""

    warmup: Span | None = fields.setting(None, "The rate rises linearly over this span.")
    floor: float = fields.setting(0, "The least rate after warm-up, as a fraction of the peak.", least=0)


def check(choice: Choice) -> tuple[_Common, dict[str, Any]]:
    """The settings that Onward applies to the scheduler, and its own arguments."""
    target = choice.target
    key = choice.key
    takes = options.parameters(target)
    ours = [name for name in ("warmup", "floor") if name not in takes]
    common = fields.fill(
        _Common, {name: choice.given[name] for name in ours if name in choice.given}, f"{key}."
    )
    if common.floor > 1:
        raise InputError(
            f"{key}.floor={common.floor} is a fraction of the peak rate. Give it a value up to 1."
        )
    arguments = {name: value for name, value in choice.given.items() if name not in ours}
    if _is_built_in(target):
        for name, value in arguments.items():
            if name not in takes:
                fields.fill(_Common, {name: value}, f"{key}.")
            parse_span(value, f"{key}.{name}")
    options.check_arguments(target, arguments, key, supplied=[*list(takes)[:1], "total_steps", "max_lr"])
    return common, arguments


def _is_built_in(target: Callable[..., Any]) -> bool:
    return getattr(target, "__module__", None) == schedules.__name__


class Schedule:
    """Owns the count of a component's updates and torch's schedulers, and gives each update's rates."""

    def __init__(
        self,
        choice: Choice,
        optimizers: list[Optimizer],
        progress: Progress,
        *,
        lr: float,
        total: int | None,
        mode: str,
    ) -> None:
        """`total` is the exact number of updates, if that is known."""
        self._common, self._arguments = check(choice)
        self._progress = progress
        self._lr = lr
        self._shape = choice.target if _is_built_in(choice.target) else None
        self.done = 0
        self._scores: list[float] = []  # that a plateau scheduler has seen
        self.total_steps: int | None = None
        self._schedulers = (
            [] if self._shape else [self._build(choice, each, total, mode) for each in optimizers]
        )

    def _build(self, choice: Choice, optimizer: Optimizer, total: int | None, mode: str) -> Any:
        key = choice.key
        takes = options.parameters(choice.target)
        arguments = choice.arguments(*(choice.given.keys() - self._arguments.keys()))
        if "total_steps" in takes and arguments.get("total_steps") is None and "epochs" not in arguments:
            if total is None:
                raise InputError(
                    f"{key} needs total_steps, unknown for this duration. Set {key}.total_steps."
                )
            arguments["total_steps"] = total
        self.total_steps = arguments.get("total_steps")
        if "max_lr" in takes:
            arguments.setdefault("max_lr", self._lr)
        if choice.target is ReduceLROnPlateau:
            arguments.setdefault("mode", mode)
        try:
            return choice.target(optimizer, **arguments)
        except (ValueError, TypeError) as error:
            raise InputError(
                f"{key} refuses its settings: {error}. Correct the values under {key}."
            ) from None

    def _updates(self, span: object) -> float:
        count = self._progress.updates(parse_span(span))
        return 0 if math.isinf(count) else count

    def for_update(self, scheduled: list[float], end: Span) -> list[float]:
        """The rates for the coming update, from those in the groups. The schedule runs until `end`."""
        warmup = self._updates(self._common.warmup) if self._common.warmup else 0
        if self.done < warmup:
            return [rate * (self.done + 1) / warmup for rate in scheduled]
        factor = 1.0
        if self._shape is not None:
            total = self._progress.updates(end) - (self._progress.state.step - self.done)
            clock = schedules.Clock(self.done, warmup, total, self._common.floor, self._updates)
            factor = self._shape(clock, **self._arguments)
        return [max(rate * factor, self._common.floor * self._lr) for rate in scheduled]

    def step(self) -> None:
        self.done += 1
        for scheduler in self._schedulers:
            if not isinstance(scheduler, ReduceLROnPlateau) and self.done < (self.total_steps or math.inf):
                scheduler.step()

    def observe(self, score: float) -> None:
        if self._schedulers and isinstance(self._schedulers[0], ReduceLROnPlateau):
            self._scores.append(score)
            for scheduler in self._schedulers:
                scheduler.step(score)

    def state_dict(self) -> dict[str, Any]:
        return {
            "done": self.done,
            "scores": self._scores,
            "schedulers": [scheduler.state_dict() for scheduler in self._schedulers],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.done = state["done"]
        self._scores = state["scores"]
        for scheduler, saved in zip(self._schedulers, state["schedulers"], strict=True):
            scheduler.load_state_dict(saved)

    def seek(self, done: int, scores: list[float]) -> None:
        """Bring a new schedule to where the run stands."""
        while self._schedulers and self.done < done:
            self.step()
        self.done = done
        for score in scores:
            self.observe(score)
