"""Makes a damaged file of frozen weights again, since every checkpoint that shares it would be lost."""

import json
import logging
import math
from collections import ChainMap
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from onward.checkpoint import init_weights, layout, tensor_files
from onward.config.schema import InitSettings
from onward.errors import InputError
from onward.model import structure
from onward.parallel.mesh import is_shard
from onward.run import disk, files
from onward.run.checkpoints import Checkpoint, Checkpoints, DamagedError, frozen_origin
from onward.run.directory import Run

log = logging.getLogger(__name__)


def mend(checkpoint: Checkpoint, model: nn.Module, init: InitSettings) -> bool:
    """From the weights that a run starts with, if they give the very file that was lost. True if any did."""
    # Earlier releases started from the trained weights of the latest checkpoint.
    of_a_run = init.path is not None and Run(init.path).exists()
    tries = [(init.checkpoint, True), *[("latest", False)] * of_a_run]
    return any(_mend(checkpoint, model, init.path, which, scored) for which, scored in tries)


def _mend(
    checkpoint: Checkpoint, model: nn.Module, init_path: str | None, which: str | int | None, scored: bool
) -> bool:
    tables = [layout.model_file(rank, True) for rank in range(checkpoint.ranks)]
    tables = [name for name in (layout.model_file(0, False), *tables) if name in checkpoint.files]
    damaged = [
        name for name in checkpoint.files if frozen_origin(name) in tables and not _sound(checkpoint, name)
    ]
    mended = False
    with ExitStack() as stack:
        weights: ChainMap[str, Any] = ChainMap(structure.weights(model))
        if damaged and init_path is not None:
            try:
                given: Any = stack.enter_context(
                    init_weights.open_source(init_path, which, scored=scored)
                ).weights
                weights = weights.new_child(given)
            except InputError as error:
                log.warning(f"The starting weights cannot help to mend {checkpoint.path}: {error}")
        for name in damaged:
            table = frozen_origin(name) or ""
            if not _sound(checkpoint, index := layout.index_file(table)):
                continue
            holds = json.loads(disk.read_bytes(checkpoint.path / index))["frozen"][name]
            tensors = _rebuilt(holds, weights, tables.index(table), len(tables))
            if tensors and _replace(checkpoint, name, tensors):
                log.warning(f"{checkpoint.path / name} was damaged, and is mended from the starting weights.")
                Checkpoints(checkpoint.path.parent).share(checkpoint, [name])
                mended = True
    return mended


def _sound(checkpoint: Checkpoint, name: str) -> bool:
    try:
        checkpoint.verify([name])
    except DamagedError:
        return False
    return True


def _rebuilt(
    holds: Mapping[str, Any], weights: Mapping[str, Any], rank: int, shards: int
) -> dict[str, torch.Tensor] | None:
    tensors = {}
    for key, (dtype, shape) in holds.items():
        weight = weights.get(key)
        if not isinstance(weight, torch.Tensor) or weight.is_meta or is_shard(weight):
            return None
        weight = torch.view_as_real(weight.detach()) if weight.is_complex() else weight.detach()
        if shape and weight.dim() and shape[0] != len(weight):
            start = rank * math.ceil(len(weight) / shards)
            weight = weight[start : start + shape[0]]
        tensors[key] = weight.to("cpu", getattr(torch, dtype))
    return tensors


def _replace(checkpoint: Checkpoint, name: str, tensors: Mapping[str, torch.Tensor]) -> bool:
    temporary = checkpoint.path.with_name(".mending")

    def write() -> None:
        tensor_files.write(temporary, tensors)
        files.sync(temporary)

    try:
        disk.writing(temporary, write)
        if files.sha256(temporary) != checkpoint.files[name]["sha256"]:
            return False
        disk.rename(temporary, checkpoint.path / name)
        return True
    finally:
        temporary.unlink(missing_ok=True)
