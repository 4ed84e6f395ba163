"""What a run says of itself as it starts."""

import logging
import math
from collections.abc import Mapping
from typing import Any

from torch import nn

from onward.engine.core.device import Device
from onward.engine.core.progress import Progress
from onward.errors import abridge
from onward.runs.directory import Run
from onward.settings import trees
from onward.settings.schema import Settings

log = logging.getLogger(__name__)


def describe_model(model: nn.Module, run: Run, device: Device, ranks: int, strategy: str) -> None:
    total = sum(each.numel() for each in model.parameters())
    trainable = sum(each.numel() for each in model.parameters() if each.requires_grad)
    layout = f", {ranks} ranks under {strategy.upper()}" if ranks > 1 else ""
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
            f"for {abridge(keys)}: the rate neither warms up nor decays by it. Give updates, samples or tokens instead."
        )


def _need_a_length(given: Mapping[str, Any]) -> list[str]:
    return [
        key
        for key, span in trees.spans(given).items()
        if span.unit == "epochs" and (span.amount % 1 or key == "duration" or key.endswith("warmup"))
    ]
