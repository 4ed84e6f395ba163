"""A batch, and what came of training on it."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.utils.data import default_collate

from onward.errors import abridge
from onward.loss import Feed, Sums

log = logging.getLogger(__name__)

NON_FINITE = "a non-finite gradient"


class MicroBatch(NamedTuple):
    """What one call of the task is given."""

    data: Any
    size: int
    seed: int  # for its forward pass
    real: bool  # False for a stand-in, which keeps this rank in step with the others and counts for nothing
    uneven: str | None = None  # why the other ranks' are of another size, and how to avoid that


def with_first_moved(micros: list[MicroBatch], put: Callable[[Any], Any]) -> list[MicroBatch]:
    """Only the first, since micro-batches are there to save the device's memory."""
    return [micros[0]._replace(data=put(micros[0].data)), *micros[1:]]


class Batch(NamedTuple):
    """This rank's part of one update's samples. Every rank has equally many micro-batches."""

    micros: list[MicroBatch]
    samples: int  # over all ranks
    stride: int  # how far it moves the offset within the epoch
    last: bool  # of its epoch
    origin: Any  # the samples' indices, or a stream's position

    def describe(self) -> str:
        return self.origin if isinstance(self.origin, str) else f"samples {abridge(self.origin, 64)}"


class StepResult(NamedTuple):
    """The forward and backward passes over a batch, as all ranks see them."""

    sums: Sums
    items: float  # the loss's count
    grad_norm: float
    seconds: float  # by rank 0's clock
    fault: str | None  # why the batch must be dropped
    feeds: list[Feed] | None = None  # this rank's, or None if no rank's task returned a metric object


def collated(samples: Any, collate: Callable[[Any], Any] | None) -> Any:
    if collate is not None:
        return collate(samples)
    try:
        return default_collate(samples)
    except (TypeError, RuntimeError) as error:
        add_note(
            error, "Samples that torch cannot stack, such as graphs or ragged ones, need Data(collate=...)."
        )
        raise


def add_note(error: Exception, note: str) -> None:
    """Say more under the traceback, and leave the error what it is."""
    if hasattr(error, "add_note"):
        error.add_note(note)
    else:  # Python 3.10
        log.error(note)
