"""Checks a checkpoint against its manifest, with each rank reading an even share of it."""

import errno
import heapq
import os
from collections.abc import Callable
from typing import TypeVar

from torch import nn

from onward.checkpoint import mending
from onward.config.schema import InitSettings
from onward.parallel.ranks import Ranks
from onward.run import disk
from onward.run.checkpoints import Checkpoint, DamagedError, Part, Verifier

T = TypeVar("T")


def together(ranks: Ranks, choose: Callable[[Verifier], T], model: nn.Module, init: InitSettings) -> T:
    """Call `choose` on rank 0, while the others help with each checkpoint that it verifies. All get its result.

    A damaged file of frozen weights is made again from `model` and `init`, if they still give its bytes.
    """

    def lead() -> T:
        try:
            return choose(verify_or_mend)
        finally:
            ranks.gather(None)

    def verify_or_mend(checkpoint: Checkpoint) -> None:
        try:
            verify(checkpoint)
        except DamagedError:
            if not mending.mend(checkpoint, model, init):
                raise
            verify(checkpoint)

    def verify(checkpoint: Checkpoint) -> None:
        if ranks.size == 1:
            return checkpoint.verify()
        ranks.gather(checkpoint)
        for rank, part in enumerate(ranks.gather(_first_fault(checkpoint, ranks))):
            if part is not None:
                # A node's own view of the disk must not cost a sound checkpoint.
                checkpoint.verify_part(part)
                raise disk.DiskError(
                    errno.ESTALE,
                    f"Rank {rank} could not read {checkpoint.path / part.name}, though rank 0 can "
                    f"({os.strerror(errno.ESTALE)}). Check that its node has that disk mounted, then resume.",
                )

    while ranks.rank and (checkpoint := ranks.gather(None)[0]):
        ranks.gather(_first_fault(checkpoint, ranks))
    return ranks.on_first(lead)


def _first_fault(checkpoint: Checkpoint, ranks: Ranks) -> Part | None:
    for part in _share(checkpoint.parts(), ranks):
        try:
            checkpoint.verify_part(part)
        except (DamagedError, OSError):  # rank 0 reads it again, and says what is wrong
            return part
    return None


def _share(parts: list[Part], ranks: Ranks) -> list[Part]:
    """The largest first, each to the rank that has the least so far."""
    loads = [(0, rank) for rank in range(ranks.size)]
    own = []
    for part in sorted(parts, key=lambda part: -part.size):
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + part.size, rank))
        if rank == ranks.rank:
            own.append(part)
    return own
