from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from onward_launchers import devices
from onward_launchers.devices import Need, Pool


@pytest.fixture(autouse=True)
def threads_are_ours_to_divide(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)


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
