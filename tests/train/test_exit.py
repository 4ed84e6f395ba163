"""How ranks leave. These are whole interpreters, since a forked process skips Python's shutdown."""

import os
import subprocess
import sys

import pytest

from onward.launch.ranks import for_ranks, reserved_port

SCRIPT = """
import atexit, os, pathlib, sys, time, torch.distributed as dist
from onward.parallel import ranks

rank = int(sys.argv[1])

def workers():
    return {task for task in pathlib.Path("/proc/self/task").iterdir() if "runloop" in (task / "comm").read_text()}

def count():
    deadline = time.monotonic() + 5  # the system lists a thread for a moment after it was joined
    while (left := sum(task.exists() for task in ours)) and time.monotonic() < deadline:
        time.sleep(0.01)
    print("at exit:", left)

dist.init_process_group("gloo", "file://" + os.path.abspath("store"), rank=rank, world_size=2)
atexit.register(count)  # the first registered is the last to run
earlier = set(pathlib.Path("/proc/self/task").iterdir())
ranks.join().gather(0)
ranks.join().gather(0, background=True)
ours = (workers() or set(pathlib.Path("/proc/self/task").iterdir())) - earlier  # torch 2.8 names none
assert ours
if rank == 0:
    dist.destroy_process_group()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the threads from /proc")
def test_no_thread_of_our_groups_outlives_python_whether_or_not_the_script_destroys_them():
    variables = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    options = {"env": variables, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    ranks = [subprocess.Popen([sys.executable, "-c", SCRIPT, rank], **options) for rank in "01"]
    try:
        outputs = [rank.communicate(timeout=120)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0], outputs
    assert all("at exit: 0" in output and "Traceback" not in output for output in outputs), outputs


OWN_OR_NOT = """
import atexit, sys, torch.distributed as dist
from onward.parallel import ranks

atexit.register(lambda: print("left open:", dist.is_initialized()))
if sys.argv[1] == "own":
    dist.init_process_group("gloo")
assert ranks.join().gather(dist.get_rank()) == [0, 1]
"""


@pytest.mark.slow
@pytest.mark.parametrize("group", ["onwards", "own"])
def test_the_default_group_is_destroyed_unless_the_script_made_it(group):
    with reserved_port() as port:
        variables = for_ranks({**os.environ, "GLOO_SOCKET_IFNAME": "lo"}, 1, 2, "127.0.0.1", port)
        command = [sys.executable, "-c", OWN_OR_NOT, group]
        ranks = [
            subprocess.Popen(command, env={**variables, "RANK": n}, stdout=subprocess.PIPE) for n in "01"
        ]
        outputs = [rank.communicate(timeout=200)[0].decode() for rank in ranks]
    assert [rank.returncode for rank in ranks] == [0, 0]
    assert outputs == [f"left open: {group == 'own'}\n"] * 2
