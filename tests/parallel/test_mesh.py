from types import SimpleNamespace

import pytest

from onward import InputError
from onward.config import fields
from onward.config.schema import Settings
from onward.parallel.mesh import Mesh
from onward.parallel.strategy import choose


def on_nodes_of_four(rank, size):
    every_local = [each % 4 for each in range(size)]
    return SimpleNamespace(rank=rank, size=size, local=rank % 4, gather=lambda _: every_local)


def mesh_of(ranks, strategy, shard_ranks=None):
    settings = fields.fill(Settings, {"strategy": strategy, "memory": {"shard_ranks": shard_ranks}})
    return Mesh(ranks, choose(settings, ranks).shards)


@pytest.mark.parametrize(
    ("strategy", "size", "replicas", "shards", "writers", "norm"),
    [
        ("ddp", 1, 1, 1, [0], 3),
        ("fsdp", 1, 1, 1, [0], 3),
        ("ddp", 4, 4, 1, [0], 3),
        ("fsdp", 4, 1, 4, [0, 1, 2, 3], 6),
        ("hsdp", 1, 1, 1, [0], 3),
        ("hsdp", 8, 2, 4, [0, 1, 2, 3], 6),
    ],
)
def test_each_rank_has_its_own_data_and_one_replica_is_counted(
    strategy, size, replicas, shards, writers, norm
):
    meshes = [mesh_of(on_nodes_of_four(rank, size), strategy) for rank in range(size)]
    assert [(mesh.data_rank, mesh.data_size) for mesh in meshes] == [(rank, size) for rank in range(size)]
    assert {(mesh.replicas, mesh.shards) for mesh in meshes} == {(replicas, shards)}
    assert [rank for rank, mesh in enumerate(meshes) if mesh.in_first_replica] == writers
    assert {mesh.total_norm([3.0] * size) for mesh in meshes} == {norm}


@pytest.mark.parametrize("shard_ranks", [None, 4, 12])
def test_groups_must_divide_the_ranks(shard_ranks):
    with pytest.raises(InputError, match="shard_ranks to 1, 2, 3 or 6"):
        mesh_of(on_nodes_of_four(0, 6), "hsdp", shard_ranks)
