"""The roles of the ranks, and the rows of a sharded tensor that each one holds."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from onward.backend import compat
from onward.backend.tensors import copy_into
from onward.parallel.ranks import Ranks


class Mesh:
    """Owns the ranks' roles: they form `replicas` copies of the model, each split over `shards` ranks in a row."""

    def __init__(self, ranks: Ranks, shards: int = 1, *, elastic: bool = False) -> None:
        self.ranks = ranks
        self.shards = shards
        self.elastic = elastic
        self.replicas = ranks.size // self.shards
        self.sharded = self.shards > 1
        # Every rank trains on samples of its own, whether it holds a replica or a shard.
        self.data_rank = ranks.rank
        self.data_size = ranks.size
        self.in_first_replica = ranks.rank < self.shards

    def total_norm(self, norms: Sequence[float]) -> float:
        """The norm of a tensor from that of each rank's part. Replicas are equal, so one counts."""
        return math.hypot(*norms[: self.shards])


def is_shard(tensor: object) -> bool:
    # Not `isinstance`: importing DTensor takes a while, and most runs never meet one.
    return hasattr(tensor, "device_mesh")


def local(tensor: Any) -> torch.Tensor:
    """The part of a tensor that this rank holds, sharing its memory."""
    return compat.local_tensor(tensor).detach()


def is_split_by_rows(shard: Any) -> bool:
    """As a parameter is. What is computed from one may be laid out in any other way."""
    *across, within = shard.placements
    return within.is_shard(0) and all(each.is_replicate() for each in across)


def own_rows(like: Any) -> tuple[int, int]:
    """The rows of a sharded tensor that this rank holds."""
    each = math.ceil(like.shape[0] / like.device_mesh.shape[-1])
    start = min(like.shape[0], each * like.device_mesh.get_coordinate()[-1])
    return start, min(like.shape[0], start + each)


def as_shard(rows: torch.Tensor, like: Any) -> torch.Tensor:
    """This rank's `rows` as a tensor that is sharded as `like` is. On the same device they are not copied."""
    layout = {"shape": like.shape, "stride": like.stride()}
    shard: torch.Tensor = type(like).from_local(
        rows.to(like.device), like.device_mesh, like.placements, **layout
    )
    return shard


@torch.no_grad()
def assign(target: torch.Tensor, value: torch.Tensor) -> None:
    """Copy a whole tensor, or a shard laid out like `target`, into `target`."""
    if target.layout is not torch.strided:
        _assign_sparse(target, value)
        return
    if value.layout is not torch.strided:
        value = value.to_dense()
    if is_shard(target):
        local(target).copy_(local(value) if is_shard(value) else value.detach()[slice(*own_rows(target))])
    else:
        copy_into(target, local(value) if is_shard(value) else value)


def _assign_sparse(target: torch.Tensor, value: torch.Tensor) -> None:
    """Into `target` itself: a detached sparse tensor would take the new entries, and leave it the old ones."""
    value = value.to(target.device, target.dtype)
    if value.layout is not target.layout:
        blocked = target.layout in (torch.sparse_bsr, torch.sparse_bsc)
        blocksize = target.values().shape[1:3] if blocked else None
        value = value.to_sparse(layout=target.layout, blocksize=blocksize, dense_dim=target.dense_dim())
    if not target.is_sparse:
        target.resize_as_sparse_(value)
    target.copy_(value)
