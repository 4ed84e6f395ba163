"""What a run says of itself as it starts."""

import logging
import math
import sys
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from torch import nn

from onward.backend.device import Device
from onward.config import trees
from onward.config.schema import Settings
from onward.errors import Objections, abridge
from onward.metrics.progress import Progress
from onward.optim.components import Component, Components
from onward.run.directory import Run

log = logging.getLogger(__name__)


def describe_model(model: nn.Module, run: Run, device: Device, ranks: int, strategy: str) -> None:
    total = sum(each.numel() for each in model.parameters())
    trainable = sum(each.numel() for each in model.parameters() if each.requires_grad)
    layout = f", {ranks} ranks under {strategy}" if ranks > 1 else ""
    log.info(f"Run {run}")
    log.info(
        f"{total:,} parameters ({trainable:,} trainable), device {device.name}, {device.precision}{layout}"
    )


def describe_length(
    progress: Progress, length: int | None, settings: Settings, given: Mapping[str, Any]
) -> None:
    """`length` is that of an epoch, in samples. `given` are the settings as the user wrote them."""
    steps = progress.exact_updates(settings.duration)
    epoch = f"{math.ceil(length / settings.batch_size)} steps per epoch" if length else "a stream"
    log.info(
        f"Batch size {settings.batch_size}, {epoch}, "
        + (f"{steps} total steps" if steps else f"for {settings.duration}")
    )
    if length is None and not progress.state.epoch and (keys := _need_a_length(given)):
        log.warning(
            f"A stream's length is unknown until its first epoch ends, so until then no part of an epoch is counted "
            f"for {abridge(keys)}: the rate neither warms up nor decays by it. Give updates, samples or tokens.",
            extra={"kept": True},
        )


def describe_repeats(dataset: Any, progress: Progress, length: int | None, settings: Settings) -> None:
    """What a dataset, such as a mixture, has to say of a run of this length."""
    if not length or not hasattr(type(dataset), "describe_repeats"):
        return
    span = settings.duration
    samples = span.amount if span.unit == "samples" else None
    if steps := progress.exact_updates(span):
        epochs, rest = divmod(steps, math.ceil(length / settings.batch_size))
        samples = epochs * length + rest * settings.batch_size
    for line in dataset.describe_repeats(samples, span.amount if span.unit == "tokens" else None):
        log.info(line)


def check_settings(
    progress: Progress,
    components: Components,
    hooks: Mapping[str, Any],
    settings: Settings,
    objections: Objections,
    *,
    validated: bool,
) -> None:
    """For a patience that the run is too short to use up, and the like. `validated`: it has a validation set."""
    evaluations = _evaluations_before_the_end(progress, settings) if validated else 0
    # Components that follow the run's scheduler would each say the same.
    for schedule in {each.schedule.key: each.schedule for each in components}.values():
        schedule.check_settings(evaluations, objections)
    for name, hook in hooks.items():
        needed = getattr(hook, "evaluations_needed", 0)
        if evaluations is not None and validated and evaluations < needed:
            log.warning(
                f"hooks.{name} can never stop the run: that takes {needed} evaluations, and the run has "
                f"{evaluations} before its end. Shorten eval.every, or lower the patience.",
                extra={"kept": True},
            )


def _evaluations_before_the_end(progress: Progress, settings: Settings) -> int | None:
    if settings.eval.every is None:
        return int(settings.eval.at_start)
    duration = settings.duration
    every = settings.eval.every.of(duration)
    total = progress.exact_updates(duration)
    if every.unit == duration.unit:
        intervals = duration.amount / every.amount
    elif total and (updates := progress.exact_updates(every)):
        intervals = total / updates
    else:
        return None
    return min(math.ceil(round(intervals, 9)), total or sys.maxsize) - 1 + settings.eval.at_start


def may_move_rates(changes: Collection[str]) -> bool:
    return bool(
        {"duration", "lr", "scheduler", "components", "batch_size"} & set(map(trees.section, changes))
    )


def describe_rates(components: Iterable[Component], changes: Collection[str], step: int) -> None:
    """A changed schedule holds as if from the run's start, so the rate may jump."""
    if not may_move_rates(changes):
        return
    for each in components:
        if step and (rate := each.next_rate()) + each.lr_used:
            left = each.schedule.warmup() - each.schedule.done
            note = f" It is in warm-up until update {step + left:.0f}." if left > 0 else ""
            log.info(
                f"The rate lr/{each.name} was {each.lr_used:.3g} before the change, at update {step}, "
                f"and is {rate:.3g} after it.{note}"
            )


def _need_a_length(given: Mapping[str, Any]) -> list[str]:
    return [
        key
        for key, span in trees.spans(given).items()
        if span.unit == "epochs" and (span.amount % 1 or key == "duration" or key.endswith("warmup"))
    ]
