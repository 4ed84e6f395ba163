import os
import sys
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from onward.launch import devices
from onward.launch.devices import Need, Pool
from onward.run import neighbours


@pytest.fixture(autouse=True)
def threads_are_ours_to_divide(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)


@pytest.fixture(autouse=True)
def gpus_are_ours_alone(monkeypatch, tmp_path):
    monkeypatch.setenv("SLURM_JOB_ID", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    for kind in ("CUDA", "HIP", "ROCR"):
        monkeypatch.setenv(f"{kind}_VISIBLE_DEVICES", "")  # so that it is put back, whoever sets it
        monkeypatch.delenv(f"{kind}_VISIBLE_DEVICES")
    for name in (neighbours.SHARED, neighbours.LEASED):
        monkeypatch.setenv(name, "")
    monkeypatch.setattr(devices, "_foreground", [])
    devices._installed.cache_clear()
    yield
    devices._installed.cache_clear()


@pytest.mark.parametrize(
    ("visible", "expected"),
    [
        ("4,5", ["4", "5"]),
        ("", []),
        ("-1", []),
        ("2, 0,-1,1", ["2", "0"]),
        ("GPU-ab,MIG-cd", ["GPU-ab", "MIG-cd"]),
    ],
)
def test_the_parents_visible_devices_are_respected(monkeypatch, visible, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert devices.gpus() == expected


@given(st.lists(st.integers(1, 3), min_size=1, max_size=12), st.integers(1, 2), st.randoms())
def test_no_gpu_is_shared_beyond_the_limit_and_none_idles_while_a_run_fits(sizes, sharing, random):
    gpus, waiting, running = ["4", "5", "7"], [Need(size, size) for size in sizes], []
    pool = Pool(waiting, gpus, 8, sharing, None)
    while waiting or running:
        for need in list(waiting):
            if (leased := pool.lease(need)) is not None:
                assert len(set(leased)) == need.gpus
                waiting.remove(need)
                running.append((need, leased))
        users = Counter(gpu for _, leased in running for gpu in leased)
        assert set(users) <= set(gpus) and max(users.values()) <= sharing
        assert all(need.gpus > sum(users[gpu] < sharing for gpu in gpus) for need in waiting)
        pool.release(*running.pop(random.randrange(len(running))))


def test_shared_gpus_fill_evenly():
    pool = Pool([Need(1, 1)] * 5, ["4", "5"], 8, 2, None)
    assert [pool.lease(Need(1, 1)) for _ in range(5)] == [["4"], ["5"], ["4"], ["5"], None]


@pytest.mark.parametrize(
    ("needs", "gpus", "max_parallel", "at_once", "threads"),
    [
        ([Need(1, 0)] * 20, [], None, 8, 1),
        ([Need(1, 0)] * 2, [], None, 2, 4),
        ([Need(1, 0)] * 20, [], 2, 2, 4),
        ([Need(1, 0)] * 20, [], 12, 12, 1),
        ([Need(2, 0)] * 20, [], None, 4, 1),
        ([Need(4, 0)], [], None, 1, 2),
        ([Need(16, 0)] * 2, [], None, 1, 1),
        ([Need(1, 1)] * 6, ["0", "1"], None, 2, 4),
        ([Need(1, 1)] * 6, ["0", "1"], 1, 1, 8),
    ],
)
def test_eight_cpus_are_divided_among_the_ranks_that_run_at_once(needs, gpus, max_parallel, at_once, threads):
    pool = Pool(needs, gpus, 8, 1, max_parallel)
    assert sum(pool.lease(need) is not None for need in needs) == at_once
    assert pool.threads == threads


def test_a_chosen_thread_count_lowers_the_runs_at_once(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "4")
    pool = Pool([Need(1, 0)] * 5, [], 8, 1, None)
    assert sum(pool.lease(Need(1, 0)) is not None for _ in range(5)) == 2


@pytest.mark.parametrize(
    ("tool", "output"),
    [
        ("nvidia-smi", "GPU 0: A100 (UUID: GPU-a)\n  MIG 1g.5gb Device 0\nGPU 1: A100 (UUID: GPU-b)"),
        ("amd-smi", "GPU: 0\n    BDF: 0000:0c:00.0\n\nGPU: 1\n    BDF: 0000:22:00.0"),
        (
            "rocm-smi",
            "=== ID ===\nGPU[0]\t: Device Name: a\nGPU[0]\t: Device ID: 1\nGPU[1]\t: Device Name: a",
        ),
    ],
)
def test_gpus_are_counted_by_their_makers_tool(tmp_path, tool, output):
    (tmp_path / tool).write_text(f"#!/bin/sh\necho '{output}'\n")
    (tmp_path / tool).chmod(0o755)
    assert devices.gpus() == ["0", "1"]


def test_amds_variables_are_read_and_narrowed(monkeypatch):
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "4,6,7")
    assert devices.gpus() == ["0", "1", "2"]
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "1,2")
    assert devices.gpus() == ["1", "2"]
    assert devices.showing(["2"]) == {"HIP_VISIBLE_DEVICES": "2", "CUDA_VISIBLE_DEVICES": "2"}


def test_separate_launches_share_no_gpu_and_hold_none_while_they_wait():
    one, two = Need(1, 1), Need(2, 2)
    first, second = Pool([one], ["4", "5"], 8, 1, None), Pool([two, one], ["4", "5"], 8, 1, None)
    assert first.lease(one) == ["4"]
    assert second.lease(two) is None
    assert second.lease(one) == ["5"]
    second.release(one, ["5"])
    first.release(one, ["4"])
    assert second.lease(two) == ["4", "5"]


def test_a_run_in_the_foreground_takes_a_gpu_that_is_free(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5")
    other = Pool([Need(1, 1)] * 2, ["4", "5"], 8, 1, None)
    assert [other.lease(Need(1, 1)) for _ in range(2)] == [["4"], ["5"]]
    assert devices.lease_for_this_process("cpu", 1) and not devices.lease_for_this_process("auto", 1)
    other.release(Need(1, 1), ["5"])
    assert devices.lease_for_this_process("auto", 1)
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "5,4"
    assert other.lease(Need(1, 1)) is None


def test_runs_that_have_their_threads_never_take_more_cpus_than_there_are():
    needs = [Need(1, 0, threads=4)] * 5
    pool = Pool(needs, [], 8, 1, None)
    assert sum(pool.lease(need) is not None for need in needs) == 2


def test_a_run_that_needs_its_gpu_alone_waits_for_an_empty_one_and_lets_no_launch_join():
    usual, alone = Need(1, 1), Need(1, 1, alone="gpu")
    ours, theirs = Pool([usual] * 4, ["4"], 8, 2, None), Pool([usual] * 4, ["4"], 8, 3, None)
    assert ours.lease(usual) == theirs.lease(usual) == ["4"]
    assert ours.lease(alone) is None
    ours.release(usual, ["4"])
    assert ours.lease(alone) is None
    theirs.release(usual, ["4"])
    assert ours.lease(alone) == ["4"]
    assert ours.lease(usual) is None and theirs.lease(usual) is None
    ours.release(alone, ["4"])
    assert theirs.lease(usual) == ours.lease(usual) == ["4"]


def test_a_run_that_needs_the_host_alone_has_no_neighbour_on_another_gpu():
    usual, alone = Need(1, 1), Need(1, 1, alone="host")
    pool = Pool([usual] * 4, ["4", "5"], 8, 1, None)
    assert pool.lease(usual) == ["4"] and pool.lease(alone) is None
    pool.release(usual, ["4"])
    assert pool.lease(alone) == ["4"] and pool.lease(usual) is None


def test_a_run_in_the_foreground_knows_when_another_launch_has_joined_it(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4")
    assert devices.lease_for_this_process("auto", 1) and not neighbours.shares("gpu")
    other = Pool([Need(1, 1)], ["4"], 8, 2, None)
    assert other.lease(Need(1, 1)) == ["4"] and neighbours.shares("gpu")
    other.release(Need(1, 1), ["4"])
    assert not neighbours.shares("gpu")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has abstract sockets")
def test_jobs_of_one_number_in_two_clusters_have_their_own_gpus(monkeypatch, tmp_path):
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "a.conf"))
    with neighbours.claim("0", 0):
        assert neighbours.is_held("0", 0)
        monkeypatch.setenv("SLURM_CONF", str(tmp_path / "b.conf"))
        assert not neighbours.is_held("0", 0)
