"""A batch: how it is collated, cut into micro-batches and dealt out, and what came of training on it."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch.utils.data import default_collate

from onward.config.schema import Settings
from onward.errors import Objections, abridge
from onward.loss import Feed, Sums
from onward.parallel.mesh import Mesh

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
    in_shares: bool = False  # as its split is

    def describe(self) -> str:
        return self.origin if isinstance(self.origin, str) else f"samples {abridge(self.origin, 64)}"


class Place(NamedTuple):
    """`trainer.place`: where the micro-batch lies that the task has, or had last."""

    split: str  # `train`, or a held-out set, such as `val` or `test/hard`
    number: int  # among this rank's micro-batches of the epoch or the set, from 0
    size: int  # 0 if it counts for nothing, and only keeps this rank in step
    start: int  # of its samples among the batch's
    samples: int  # of the batch, over all ranks
    last: bool  # the batch is, of its epoch or set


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


class Batching:
    """Owns the micro-batch size, on which random draws depend. Training and evaluation share one."""

    def __init__(self, settings: Settings, mesh: Mesh, *, pin: bool) -> None:
        self.seed = settings.seed
        self.batch_size = settings.batch_size
        self.workers = settings.workers
        self.pin = pin
        self.objections = Objections()
        self.data_rank = mesh.data_rank
        self.data_size = mesh.data_size
        given = settings.micro_batch_size
        self._derived = not isinstance(given, int)
        self._even = math.ceil(self.batch_size / self.data_size)
        self.micro_batch_size = given if isinstance(given, int) else self._even

    def describe_uneven(self, sizes: Sequence[int], cure: str) -> str | None:
        """For `MicroBatch.uneven`, given the size of each rank's micro-batch. `cure` avoids a short batch."""
        if len(set(sizes)) == 1:
            return None
        if self.batch_size % (self.micro_batch_size * self.data_size):
            cure = f"Make batch_size a multiple of micro_batch_size times the {self.data_size} ranks"
        return f"they have {abridge(sizes)} samples here. {cure}, or pad the tensors to one size."

    def start(self, index: int, rank: int, samples: int, in_shares: bool) -> int:
        """Where a rank's micro-batch at `index` begins, in a batch of `samples`. Past its end for a stand-in."""
        each = math.ceil(samples / (self.micro_batch_size * self.data_size))
        return (rank * each + index if in_shares else index * self.data_size + rank) * self.micro_batch_size

    def place(self, split: str, done: int, batch: Batch, index: int) -> Place:
        """Of the micro-batch at `index`, after `done` batches."""
        micro = batch.micros[index]
        number = done * math.ceil(self.batch_size / (self.micro_batch_size * self.data_size)) + index
        start = self.start(index, self.data_rank, batch.samples, batch.in_shares)
        return Place(split, number, micro.size * micro.real, start, batch.samples, batch.last)

    def state_dict(self) -> dict[str, Any]:
        return {
            "micro_batch_size": self.micro_batch_size if self._derived else None,
            "batch_size": self.batch_size,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        kept = state["micro_batch_size"]
        if not self._derived or not kept or state["batch_size"] != self.batch_size:
            return
        if math.ceil(self.batch_size / kept) < self.data_size and self._even < kept:
            log.warning(
                f"Micro-batches of {kept} would leave some of the {self.data_size} ranks idle, so the batch is split "
                f"again, into {self._even}. Random draws now differ; set micro_batch_size={kept} to keep them.",
                extra={"kept": True},
            )
        else:
            self.micro_batch_size = kept
