"""Checks the checkpoint that a run resumes from, with each rank reading an even share, and mends its frozen weights.

Falling back to the checkpoint before is no cure for those: all of a run's checkpoints are links to the one file, so
one flipped bit loses them all. A copy in each would make every LoRA checkpoint of SmolLM2-135M 570 MB, and not 32.
"""

import errno
import heapq
import json
import logging
import math
import os
from collections import ChainMap
from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
from torch import nn

from onward.checkpoint import init_weights, layout, tensor_files
from onward.config.schema import InitSettings
from onward.errors import InputError
from onward.model import structure
from onward.parallel.mesh import is_shard
from onward.parallel.ranks import Ranks
from onward.run import disk, files
from onward.run.checkpoints import Checkpoint, Checkpoints, DamagedError, Part, Verifier, frozen_origin
from onward.run.directory import Run

log = logging.getLogger(__name__)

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
            if not _mend(checkpoint, model, init):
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


def _mend(checkpoint: Checkpoint, model: nn.Module, init: InitSettings) -> bool:
    """From the weights that a run starts with, if they give the very file that was lost. True if any did."""
    tables = [
        layout.model_file(0, False),
        *(layout.model_file(rank, True) for rank in range(checkpoint.ranks)),
    ]
    tables = [name for name in tables if name in checkpoint.files]
    damaged = [
        name for name in checkpoint.files if frozen_origin(name) in tables and not _sound(checkpoint, name)
    ]
    if not damaged:
        return False
    with closing(_starting_weights(model, init)) as candidates:
        for weights in candidates:
            mended = [name for name in damaged if _write_again(checkpoint, name, weights, tables)]
            if mended:
                return True
    return False


def _starting_weights(model: nn.Module, init: InitSettings) -> Generator[Mapping[str, Any], None, None]:
    built = structure.weights(model)
    if init.path is None:
        yield built
        return
    # A run may also have started from the trained weights of the latest checkpoint.
    for which, scored in [(init.checkpoint, True), *[("latest", False)] * Run(init.path).exists()]:
        try:
            with init_weights.open_source(init.path, which, scored=scored) as source:
                yield ChainMap(cast(dict[str, Any], source.weights), built)
        except InputError as error:
            log.warning(f"The starting weights cannot help to mend the checkpoint: {error}")
            yield built


def _write_again(checkpoint: Checkpoint, name: str, weights: Mapping[str, Any], tables: list[str]) -> bool:
    table = frozen_origin(name) or ""

    def write(draft: Path) -> None:
        holds = json.loads(checkpoint.text(layout.index_file(table)) or "")["frozen"][name]
        tensor_files.write(draft, _own_rows(holds, weights, tables.index(table), len(tables)))
        if files.sha256(draft) != checkpoint.files[name]["sha256"]:
            raise DamagedError(f"The starting weights are not those of {name}")

    try:
        files.replace(checkpoint.path / name, write, alone=True)
    except DamagedError as error:  # the caller reports the damage itself
        log.debug(error)
        return False
    log.warning(f"{checkpoint.path / name} was damaged, and is mended from the starting weights.")
    Checkpoints(checkpoint.path.parent).share(checkpoint, [name])
    return True


def _sound(checkpoint: Checkpoint, name: str) -> bool:
    try:
        checkpoint.verify([name])
    except DamagedError:
        return False
    return True


def _own_rows(
    holds: Mapping[str, Any], weights: Mapping[str, Any], rank: int, shards: int
) -> dict[str, torch.Tensor]:
    """What a frozen file of `rank` holds, taken from the whole `weights`."""
    tensors = {}
    for key, (dtype, shape) in holds.items():
        weight = weights.get(key)
        if not isinstance(weight, torch.Tensor) or weight.is_meta or is_shard(weight):
            raise DamagedError(f"The starting weights have no {key}")
        weight = torch.view_as_real(weight.detach()) if weight.is_complex() else weight.detach()
        if shape and weight.dim() and shape[0] != len(weight):
            start = rank * math.ceil(len(weight) / shards)
            weight = weight[start : start + shape[0]]
        tensors[key] = weight.to("cpu", getattr(torch, dtype))
    return tensors
