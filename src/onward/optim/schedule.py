"""A component's learning rate: a built-in schedule or any torch scheduler, with warm-up and a floor."""

import logging
import math
import re
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from inspect import Parameter
from typing import Any, Literal

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ChainedScheduler, LRScheduler, ReduceLROnPlateau, SequentialLR

from onward import schedules
from onward.backend.stateful import is_stateful
from onward.config import direction, fields, options, targets, trees
from onward.config.options import Choice
from onward.config.schema import EvalSettings
from onward.config.spans import Span, parse_span
from onward.errors import InputError, Objections
from onward.metrics.progress import Progress

log = logging.getLogger(__name__)

# A component that follows the run's scheduler steps it while still frozen.
warnings.filterwarnings("ignore", message=r"Detected call of `lr_scheduler\.step\(\)` before")

Count = Callable[[Span, str], int]  # a span and its key, to the scheduler's own steps

_NOT_A_PLATEAU = "{key}.metric is for a scheduler that watches one. Remove it, or choose {key}=plateau."


@dataclass(frozen=True)
class _Common:
    """The settings that Onward applies on top of any scheduler."""

    warmup: Span | None = fields.setting(None, "The rate rises linearly over this span.")
    floor: float = fields.setting(0, "The least rate after warm-up, as a fraction of the peak.", least=0)
    interval: Literal["update", "step", "epoch"] | None = fields.setting(None, "When a scheduler is stepped.")
    metric: str | None = fields.setting(None, "What a plateau scheduler watches. Null: `eval.metric`.")


def check(choice: Choice) -> tuple[_Common, dict[str, Any]]:
    """The settings that Onward applies to the scheduler, and its own arguments."""
    target = choice.target
    key = choice.key
    takes = targets.parameters(target)
    ours = [name for name in ("warmup", "floor", "interval", "metric") if name not in takes]
    common = fields.fill(
        _Common, {name: choice.given[name] for name in ours if name in choice.given}, f"{key}."
    )
    if common.floor > 1:
        raise InputError(
            f"{key}.floor={common.floor} is a fraction of the peak rate. Give it a value up to 1."
        )
    arguments = {name: value for name, value in choice.given.items() if name not in ours}
    if takes_clock(target):
        if common.metric:
            raise InputError(_NOT_A_PLATEAU.format(key=key))
        if common.interval == "epoch":
            raise InputError(
                f"{key}.interval=epoch is for a torch scheduler. Onward's own move with each update, so remove it."
            )
        for name, value in arguments.items():
            if name not in takes:
                fields.fill(_Common, {name: value}, f"{key}.")
            parse_span(value, f"{key}.{name}")
    supplied = [_optimizer_parameter(target), "total_steps", "max_lr"]
    targets.check_arguments(target, arguments, key, supplied=supplied)
    return common, arguments


def watched(choice: Choice, evaluation: EvalSettings) -> tuple[str, direction.Mode]:
    """The metric for a plateau scheduler, and which way it improves."""
    metric = check(choice)[0].metric or evaluation.metric
    if metric == evaluation.metric:
        return metric, evaluation.mode
    if (given := choice.given.get("mode")) in ("min", "max"):
        return metric, direction.of_name(metric) or given
    return metric, direction.required(metric, choice.key)


def describe_contradiction(choice: Choice, evaluation: EvalSettings, mode: object = None) -> str | None:
    """`mode` is that of the scheduler once it is built. Before, only a plateau scheduler's class can be judged."""
    metric, wanted = watched(choice, evaluation)
    if mode is None and _is_a(choice.target, ReduceLROnPlateau):
        mode = choice.given.get("mode")
    if mode not in ("min", "max") or mode == wanted:
        return None
    return (
        f"{choice.key} has mode={mode}, so it would lower the rate while {metric} improves. "
        f"Set {choice.key}.metric to what it should watch, or remove its mode."
    )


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
        evaluation: EvalSettings,
        from_start: bool,
    ) -> None:
        """`total` is the exact number of updates, if that is known. `from_start`: it counts from the run's."""
        self._common, self._arguments = check(choice)
        metric, self._mode = watched(choice, evaluation)
        self._outdated = False  # the saved scores are of another metric or mode
        self._progress = progress
        self._lr = lr
        self.key = choice.key
        self._shape = choice.target if takes_clock(choice.target) else None
        self._optimizers = optimizers
        self._floors = [self._common.floor * group["lr"] for group in self._groups()]
        self.done = 0
        self._scores: list[float] = []  # that a plateau scheduler has seen
        self._epochs = 0  # that the schedulers have been told of
        self.first_epoch = 0 if from_start else None  # the run's, at this schedule's first update
        self.total_steps: int | None = None
        self.counted: dict[str, list[int]] = {}  # what the spans among the arguments came to
        self._by_epoch = self._common.interval == "epoch"
        own = choice.replace(*(choice.given.keys() - self._arguments.keys()))
        built = [] if self._shape else [self._build(own, each, total) for each in optimizers]
        self._schedulers = [each for each in built if each is not None]
        self._timm = any(map(_is_timm, self._schedulers))
        self._plateau = any(map(_follows_metric, self._schedulers))
        self.metric = metric if self._plateau else None
        built_mode = getattr(self._schedulers[0], "mode", None) if self._plateau else None
        self._contradiction = describe_contradiction(choice, evaluation, built_mode)
        if self._common.metric and not self._plateau:
            raise InputError(_NOT_A_PLATEAU.format(key=self.key))
        if self._plateau and self._by_epoch:
            raise InputError(
                f"{self.key} steps at each evaluation. Remove {self.key}.interval, and set eval.every=1ep."
            )
        self._scaled = not self._timm and any("lr_scale" in group for group in self._groups())

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]

    def _build(self, choice: Choice, optimizer: Optimizer, total: int | None) -> Any:
        key = choice.key
        given = choice.given
        takes = targets.inherited_parameters(choice.target)
        supplied: dict[str, Any] = {}
        for name in {"t_in_epochs", "step_on_epochs"} & takes.keys():  # timm's own words for the interval
            wanted = self._by_epoch if self._common.interval else takes[name].default
            supplied[name] = given.get(name, wanted)
            self._by_epoch = supplied[name] or name == "step_on_epochs"  # its factory always counts epochs
        if "updates_per_epoch" in takes and "updates_per_epoch" not in given:
            supplied["updates_per_epoch"] = self._progress.exact_updates(Span(1, "epochs")) or 0
        if "total_steps" in takes and given.get("total_steps") is None and "epochs" not in given:
            if total is None:
                raise InputError(
                    f"{key} needs total_steps, unknown for this duration. Set {key}.total_steps."
                )
            supplied["total_steps"] = math.ceil(total / self._updates_per_step(key))
        if "max_lr" in takes and "max_lr" not in given:
            peaks = [group["lr"] for group in optimizer.param_groups]
            supplied["max_lr"] = peaks if len(set(peaks)) > 1 else self._lr
        scheduler = _build_scheduler(choice, optimizer, supplied, self._count)
        steps = supplied.get("total_steps", given.get("total_steps"))
        self.total_steps = self._count(parse_span(steps), key) if isinstance(steps, str) else steps
        if "mode" not in given and getattr(scheduler, "mode", None) == "min":  # torch's default
            _turn_towards(scheduler, self._mode)
        return scheduler

    def _updates_per_step(self, key: str) -> int:
        return self._exact_updates(Span(1, "epochs"), key) if self._by_epoch else 1

    def _exact_updates(self, span: Span, key: str) -> int:
        if (count := self._progress.exact_updates(span)) is None:
            raise InputError(
                f"{key} needs {span} as a count of updates, which is unknown before training. Write a plain number."
            )
        return count

    def _count(self, span: Span, key: str) -> int:
        """A span among the arguments, in the scheduler's own steps."""
        whole = span.of(self._progress.duration)
        if self._by_epoch and whole.unit == "epochs":
            count = math.ceil(round(whole.amount, 9))
        else:
            count = math.ceil(self._exact_updates(span, key) / self._updates_per_step(key))
        self.counted.setdefault(key, []).append(count)
        return count

    def check_settings(self, evaluations: int | None, objections: Objections) -> None:
        """`evaluations` are those before the run's end, if they can be counted."""
        key = self.key
        if self._contradiction:
            objections.refuse(self._contradiction, key, "eval.metric", "eval.mode")
        patience = getattr(self._schedulers[0], "patience", 0) if self._plateau else 0
        if self._plateau and evaluations is not None and evaluations < patience + 2:
            log.warning(
                f"{key} can never lower the rate: with patience {patience} that takes {patience + 2} evaluations, "
                f"and the run has {evaluations} before its end. Shorten eval.every, or lower the patience.",
                extra={"kept": True},
            )
        total = self._progress.exact_updates(self._progress.duration)
        per_epoch = self._progress.exact_updates(Span(1, "epochs"))
        if self._common.interval or self._timm or total is None:
            return
        epochs = math.ceil(total / per_epoch) if per_epoch else math.inf
        in_epochs = self._progress.duration.unit == "epochs" and epochs < total
        for name in sorted({"T_max", "step_size", "milestones"} & self._arguments.keys()):
            values = list(trees.flatten(trees.plain(self._arguments[name]), lists=True).values())
            if not all(isinstance(each, int | float) for each in values):
                continue
            doubt = (
                f"{key}.{name}={self._arguments[name]} counts updates, and the run has {total}. If it means "
                f"epochs, set {key}.interval=epoch. If not, set {key}.interval=update."
            )
            like_epochs = in_epochs and max(values) <= epochs
            if like_epochs and total >= 10 * epochs:
                objections.refuse(doubt, key)
            elif like_epochs or (name == "T_max" and max(values) < total / 2):
                log.warning(doubt, extra={"kept": True})

    def _updates(self, span: object) -> float:
        count = self._progress.updates(parse_span(span))
        return 0 if math.isinf(count) else count

    def warmup(self) -> float:
        return self._updates(self._common.warmup) if self._common.warmup else 0

    def follow_epochs(self) -> None:
        """Step for the epochs that have ended. Done before an update, so that no pause can come between."""
        if not (self._by_epoch or self._timm):
            return
        if self.first_epoch is None:
            self.first_epoch = self._progress.state.epoch
        while self._epochs < self._progress.state.epoch - self.first_epoch:
            self._epochs += 1
            for scheduler in self._schedulers:
                if self._timm:
                    scheduler.step(self._epochs)
                elif self._epochs < (self.total_steps or math.inf):
                    scheduler.step()

    def for_update(self, scheduled: list[float], end: Span) -> list[float]:
        """The rates for the coming update, from those in the groups. The schedule runs until `end`."""
        warmup = self.warmup()
        if self.done < warmup:
            rates = [rate * (self.done + 1) / warmup for rate in scheduled]
        else:
            factor = 1.0
            if self._shape is not None:
                total = self._progress.updates(end) - (self._progress.state.step - self.done)
                clock = schedules.Clock(self.done, warmup, total, self._common.floor, self._updates)
                factor = self._shape(clock, **self._arguments)
            rates = [max(rate * factor, floor) for rate, floor in zip(scheduled, self._floors, strict=True)]
        if self._scaled:
            return [
                rate * group.get("lr_scale", 1) for rate, group in zip(rates, self._groups(), strict=True)
            ]
        return rates

    def step(self) -> None:
        self.done += 1
        for scheduler in self._schedulers:
            if self._timm:
                scheduler.step_update(self.done)
            elif not (self._plateau or self._by_epoch) and self.done < (self.total_steps or math.inf):
                scheduler.step()

    def observe(self, score: float) -> None:
        if self._plateau:
            self._scores.append(score)
            for scheduler in self._schedulers:
                scheduler.step(score)

    def expect_other_scores(self) -> None:
        """Before a resume that has changed `eval.metric` or `eval.mode`."""
        self._outdated = self._common.metric is None

    def state_dict(self) -> dict[str, Any]:
        epochs = {"epochs": self._epochs, "first_epoch": self.first_epoch}
        return {
            "done": self.done,
            "scores": self._scores,
            "schedulers": [scheduler.state_dict() for scheduler in self._schedulers],
            **(epochs if self._by_epoch or self._timm else {}),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.done = state["done"]
        self._scores = state["scores"]
        self._epochs = state.get("epochs", 0)
        self.first_epoch = state.get("first_epoch", self.first_epoch)
        for scheduler, saved in zip(self._schedulers, state["schedulers"], strict=True):
            scheduler.load_state_dict(saved)
            if self._outdated:
                self._scores = []
                _turn_towards(scheduler, self._mode)

    def seek(self, done: int, scores: list[float]) -> None:
        """Bring a new schedule to where the run stands."""
        while self._schedulers and self.done < done:
            self.step()
        self.done = done
        for score in [] if self._outdated else scores:
            self.observe(score)


def takes_clock(target: Callable[..., Any]) -> bool:
    """Whether it is a function of the run's progress, as those in `onward.schedules` are, and no scheduler."""
    return next(iter(targets.parameters(target)), "") == "clock"


def _is_a(target: object, *classes: type) -> bool:
    return isinstance(target, type) and issubclass(target, classes)


def _optimizer_parameter(target: Callable[..., Any]) -> str:
    takes = targets.parameters(target)
    return "optimizer" if "optimizer" in takes else next(iter(takes), "")


def _follows_metric(scheduler: object) -> bool:
    if isinstance(scheduler, ReduceLROnPlateau):
        return True
    takes = targets.parameters(type(scheduler).step)  # type: ignore[attr-defined]
    return not _is_timm(scheduler) and any(
        name.startswith("metric") and each.default is each.empty for name, each in takes.items()
    )


def _is_timm(scheduler: object) -> bool:
    """Those are told the count of updates and of epochs, and apply each group's `lr_scale` themselves."""
    return hasattr(scheduler, "step_update")


def _build_scheduler(choice: Choice, optimizer: Optimizer, supplied: Mapping[str, Any], count: Count) -> Any:
    """`supplied` are further arguments. None if a factory chose to make no scheduler."""
    target = choice.target
    key = choice.key
    takes = targets.inherited_parameters(target)
    resolved = {}
    inner = {}
    for name, value in choice.given.items():
        if name == "schedulers" and _is_a(target, SequentialLR, ChainedScheduler):
            items = enumerate(value if isinstance(value, list | tuple) else [value])
            inner[name] = [_build_inner(item, f"{key}.{name}[{i}]", optimizer, count) for i, item in items]
        elif _is_unbound_scheduler(value, f"{key}.{name}"):
            inner[name] = _build_inner(value, f"{key}.{name}", optimizer, count)
        elif name == "lr_lambda" and isinstance(value, str):
            resolved[name] = targets.locate(value, f"{key}.{name}")
        elif not _takes_text(takes.get(name)):
            resolved[name] = _with_spans_counted(value, f"{key}.{name}", count)
    arguments = {**choice.replace(**resolved).arguments(*inner), **inner, **supplied}
    try:
        if _is_a(target, ChainedScheduler):
            scheduler = target(optimizer=optimizer, **arguments)
        else:
            scheduler = target(optimizer, **arguments)
    except (ValueError, TypeError) as error:
        raise InputError(f"{key} refuses its settings: {error}. Correct the values under {key}.") from None
    if isinstance(scheduler, tuple):  # timm's factory also returns a count of epochs
        scheduler = scheduler[0]
        if scheduler is None:
            return None
    if not (hasattr(scheduler, "step") and is_stateful(scheduler)):
        raise InputError(
            f"{key}._target_ made a {type(scheduler).__name__}, which lacks step, state_dict or load_state_dict. "
            "Name an LRScheduler, or a function that returns one."
        )
    if _is_timm(scheduler) and isinstance(getattr(scheduler, "lr_scheduler", None), ReduceLROnPlateau):
        raise InputError(f"{key} saves only part of its state, so it cannot resume. Use scheduler=plateau.")
    return scheduler


def _is_unbound_scheduler(value: object, key: str) -> bool:
    if not isinstance(value, Mapping) or "_target_" not in value or value.get("_partial_"):
        return False
    return _is_a(targets.locate(value["_target_"], key), LRScheduler)


def _build_inner(value: object, key: str, optimizer: Optimizer, count: Count) -> Any:
    if isinstance(value, Mapping) and "_target_" not in value:
        raise InputError(f"{key} has no _target_. Name a torch scheduler.")
    choice = Choice(options.expand("scheduler", value, None, key), key)
    if takes_clock(choice.target):
        raise InputError(
            f"{key} is one of Onward's schedules, which cannot be nested. Name a torch scheduler."
        )
    targets.check_arguments(choice.target, choice.given, key, supplied=[_optimizer_parameter(choice.target)])
    return _build_scheduler(choice, optimizer, {}, count)


def _takes_text(parameter: Parameter | None) -> bool:
    if parameter is None:
        return False
    return isinstance(parameter.default, str) or re.search(r"\bstr\b", str(parameter.annotation)) is not None


def _with_spans_counted(value: Any, key: str, count: Count) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_with_spans_counted(item, key, count) for item in value)
    if isinstance(value, Span):
        return count(value, key)
    if not isinstance(value, str) or not re.match(r"\s*\.?\d", value):
        return value
    try:
        number = float(value)
    except ValueError:
        return count(parse_span(value, key), key)
    return int(number) if number.is_integer() else number


def _turn_towards(scheduler: object, mode: direction.Mode) -> None:
    """Have a plateau scheduler look for `mode`, with no score to beat. The rate stays where it is."""
    if isinstance(scheduler, ReduceLROnPlateau):
        scheduler.mode = mode
        scheduler.mode_worse = scheduler.best = math.inf if mode == "min" else -math.inf
        scheduler.num_bad_epochs = 0
