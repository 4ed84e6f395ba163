"""A component's learning rate: a built-in schedule or any torch scheduler, with warm-up and a floor."""

import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from onward import schedules
from onward.engine.progress import Progress
from onward.errors import InputError
from onward.settings import fields, options
from onward.settings.spans import Span, parse_span

# A component that follows the run's scheduler steps it while still frozen.
warnings.filterwarnings("ignore", message=r"Detected call of `lr_scheduler\.step\(\)` before")


@dataclass(frozen=True)
class _Common:
    warmup: Span | None = fields.setting(None, "The rate rises linearly over this span.")
    floor: float = fields.setting(0, "The least rate after warm-up, as a fraction of the peak.", least=0)


def check(spec: Mapping[str, Any], key: str) -> tuple[Callable[..., Any], _Common, dict[str, Any]]:
    """The scheduler, the settings that Onward applies to it, and its own arguments."""
    target = options.locate(spec["_target_"], key)
    takes = options.parameters(target)
    ours = [name for name in ("warmup", "floor") if name not in takes]
    common = fields.fill(_Common, {name: spec[name] for name in ours if name in spec}, f"{key}.")
    if common.floor > 1:
        raise InputError(
            f"{key}.floor={common.floor} is a fraction of the peak rate. Give it a value up to 1."
        )
    arguments = {name: value for name, value in spec.items() if name not in ("_target_", *ours)}
    if _is_built_in(target):
        for name, value in arguments.items():
            if name not in takes:
                fields.fill(_Common, {name: value}, f"{key}.")
            parse_span(value, f"{key}.{name}")
    options.check_arguments(target, arguments, key, supplied=[*list(takes)[:1], "total_steps", "max_lr"])
    return target, common, arguments


def _is_built_in(target: Callable[..., Any]) -> bool:
    return getattr(target, "__module__", None) == schedules.__name__


class Rate:
    """Scales the rates in the optimizers' groups for each update. `total` is the exact count, if known."""

    def __init__(
        self,
        spec: Mapping[str, Any],
        key: str,
        optimizers: list[Optimizer],
        progress: Progress,
        *,
        lr: float,
        total: int | None,
        mode: str,
    ) -> None:
        target, self._common, self._arguments = check(spec, key)
        self._progress, self._lr = progress, lr
        self._shape = target if _is_built_in(target) else None
        self.done = 0
        self._scores: list[float] = []  # that a plateau scheduler has seen
        self._schedulers: list[Any] = []
        self.total_steps: int | None = None
        if self._shape is None:
            takes, arguments = options.parameters(target), options.build(self._arguments, key)
            if "total_steps" in takes and arguments.get("total_steps") is None and "epochs" not in arguments:
                if total is None:
                    raise InputError(
                        f"{key} needs total_steps, unknown for this duration. Set {key}.total_steps."
                    )
                arguments["total_steps"] = total
            self.total_steps = arguments.get("total_steps")
            if "max_lr" in takes:
                arguments.setdefault("max_lr", lr)
            if target is ReduceLROnPlateau:
                arguments.setdefault("mode", mode)
            try:
                self._schedulers = [target(optimizer, **arguments) for optimizer in optimizers]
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
        self.done, self._scores = state["done"], state["scores"]
        for scheduler, saved in zip(self._schedulers, state["schedulers"], strict=True):
            scheduler.load_state_dict(saved)

    def seek(self, done: int, scores: list[float]) -> None:
        """Bring a new schedule to where the run stands."""
        while self._schedulers and self.done < done:
            self.step()
        self.done = done
        for score in scores:
            self.observe(score)
