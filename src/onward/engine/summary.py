"""What a run says of itself as it starts."""

import logging
from collections.abc import Mapping
from typing import Any

from onward.engine.parts import Parts
from onward.errors import abridge
from onward.runs.directory import Run
from onward.settings import trees
from onward.settings.schema import Settings

log = logging.getLogger(__name__)


def summarise(parts: Parts, settings: Settings, given: Mapping[str, Any], run: Run) -> None:
    sizes = [(each.numel(), each.requires_grad) for each in parts.parallel.parameters]
    total, trainable = sum(size for size, _ in sizes), sum(size for size, flag in sizes if flag)
    layout = f", {parts.ranks.size} ranks under {settings.strategy.upper()}" if parts.ranks.size > 1 else ""
    length, steps = parts.batches.epoch_length, parts.progress.exact_updates(settings.duration)
    epoch = f"{-(-length // settings.batch_size)} steps per epoch" if length else "a stream"
    log.info(f"Run {run}")
    log.info(
        f"{total:,} parameters ({trainable:,} trainable), device {parts.device.name}, {parts.device.precision}{layout}"
    )
    log.info(
        f"Batch size {settings.batch_size}, {epoch}, "
        + (f"{steps} total steps" if steps else f"for {settings.duration}")
    )
    if length is None and not parts.progress.state.epoch and (keys := _need_a_length(given)):
        log.warning(
            f"A stream's length is unknown until its first epoch ends, so until then no part of an epoch is counted "
            f"for {abridge(keys)}: the rate neither warms up nor decays by it. Give updates, samples or tokens instead."
        )


def _need_a_length(given: Mapping[str, Any]) -> list[str]:
    return [
        key
        for key, span in trees.spans(given).items()
        if span.unit == "epochs" and (span.amount % 1 or key == "duration" or key.endswith("warmup"))
    ]
