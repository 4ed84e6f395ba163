from types import SimpleNamespace

import pytest

from onward.engine.core.mesh import Mesh


@pytest.mark.parametrize(
    ("strategy", "size", "replicas", "shards", "writers", "norm"),
    [
        ("ddp", 1, 1, 1, [0], 3),
        ("fsdp", 1, 1, 1, [0], 3),
        ("ddp", 4, 4, 1, [0], 3),
        ("fsdp", 4, 1, 4, [0, 1, 2, 3], 6),
    ],
)
def test_each_rank_has_its_own_data_and_one_replica_is_counted(
    strategy, size, replicas, shards, writers, norm
):
    meshes = [Mesh(SimpleNamespace(rank=rank, size=size), strategy) for rank in range(size)]
    assert [(mesh.data_rank, mesh.data_size) for mesh in meshes] == [(rank, size) for rank in range(size)]
    assert {(mesh.replicas, mesh.shards) for mesh in meshes} == {(replicas, shards)}
    assert [rank for rank, mesh in enumerate(meshes) if mesh.in_first_replica] == writers
    assert {mesh.total_norm([3.0] * size) for mesh in meshes} == {norm}
