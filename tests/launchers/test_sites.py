"""What real sites do to a job: bad nodes, limits, no requeueing, and a controller that goes away."""

import json
import os
import signal
import time

import psutil
import pytest

SUBMIT = ("train", "experiment=gated", "launcher=slurm", "launcher.check_data=false", "run.dir=out")
pytestmark = [pytest.mark.slow, pytest.mark.slurm, pytest.mark.xdist_group("slurm"), pytest.mark.timeout(900)]

ECC = "CUDA error: uncorrectable ECC error encountered"
BUSY = "CUDA error: CUDA-capable device(s) is/are busy or unavailable"
NCCL = "NCCL error in: NCCLUtils.cpp:77, unhandled system error\nncclSystemError: System call failed."
NODES = ("127.0.0.1", "127.0.0.2")

# The real limit needs an accounting database. This counts as it does, and refuses in its words.
SUBMIT_LIMIT = """
last=$(grep -oP '(?<=--array=0-)[0-9]+' "${@: -1}")
if (( $(squeue --noheader --array | wc -l) + last + 1 > LIMIT )); then
  echo "sbatch: error: QOSMaxSubmitJobPerUserLimit" >&2
  echo "sbatch: error: Batch job submission failed: Job violates accounting/QOS policy" >&2
  exit 1
fi
"""
# As a submit plugin would. The controller then really refuses to requeue the job.
NO_REQUEUE = """
grep -qs -- '^#SBATCH --requeue' "${@: -1}" && { echo "sbatch: error: --requeue is not allowed" >&2; exit 1; }
set -- --no-requeue "$@"
"""


def site(gated, *rules, limit=0):
    gated.wrap("sbatch", "".join([f"LIMIT={limit}", *rules, 'exec "$real" "$@"']))


def job_of(gated, name="out"):
    return gated.run(name).read().ticket.slurm_job


def starts(gated, name="out"):
    return [attempt.start_step for attempt in gated.run(name).read().attempts]


def fail_at_step_5(gated, message):
    """Make the node on which the run stands at gate 3 a bad one, and return it."""
    node = gated.at_gate(3)["env"]["SLURMD_NODENAME"]
    (gated.path / f"gates/fault_{node}").write_text(message)
    gated.open_gate(3)
    return node


@pytest.mark.parametrize("message", [ECC, BUSY, NCCL], ids=["ecc", "busy", "nccl"])
def test_a_job_leaves_a_bad_node_and_ends_with_the_same_bits(gated, slurm, unbroken, message):
    gated.onward(*SUBMIT, "hooks.gate.steps=[3]", "checkpoint.every=2")
    node = fail_at_step_5(gated, message)
    job = job_of(gated)
    assert slurm.ends(job) == "COMPLETED"
    assert (slurm.field(job, "ExcNodeList"), slurm.field(job, "Restarts")) == (node, "1")
    (row,) = json.loads(gated.onward("status", "out", "--json"))
    assert (row["retries"], row["excluded_nodes"]) == (1, [node])
    assert gated.result("out") == unbroken()


def test_where_every_node_is_bad_the_run_fails_and_does_not_wait_for_ever(gated, slurm):
    for node in NODES:
        (gated.path / f"gates/fault_{node}").write_text(ECC)
    gated.onward(*SUBMIT, "launcher.retries=2", "checkpoint.every=20", "launcher.wait=true", code=1)
    first, second, third = (attempt.bad_host for attempt in gated.run("out").read().attempts)
    assert first == third != second
    shown = gated.onward("status", "out")
    assert "uncorrectable ECC" in shown
    assert f"retries: 2 (at most 2 in a row without progress); excluded nodes: {second} (at most 8)" in shown


def test_a_device_assert_is_the_users_bug_and_is_not_retried(gated, slurm):
    for node in NODES:
        (gated.path / f"gates/fault_{node}").write_text("CUDA error: device-side assert triggered")
    gated.onward(*SUBMIT, "launcher.wait=true", code=1)
    assert [slurm.field(job_of(gated), name) for name in ("Restarts", "ExcNodeList")] == ["0", "(null)"]


# While the file `outage` exists, no Python can open a file of the run, other than its frozen code.
OUTAGE = """
import errno, os, sys

def strike(event, arguments):
    if event == "open" and "/out/" in (path := str(arguments[0])) and "/code/" not in path:
        if os.path.exists(os.environ["GATED_PROJECT"] + "/gates/outage"):
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE), path)

sys.addaudithook(strike)
"""


def test_a_job_outlasts_a_disk_that_is_away_for_longer_than_its_ranks_wait(gated, slurm, unbroken, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(OUTAGE)
    path = os.pathsep.join(filter(None, [str(tmp_path / "site"), gated.env.get("PYTHONPATH")]))
    gated.onward(*SUBMIT, "hooks.gate.steps=[3]", "checkpoint.every=2", PYTHONPATH=path)
    pid = gated.at_gate(3)["pid"]
    (gated.path / "gates/outage").touch()
    gated.open_gate(3)
    gated.until(lambda: not psutil.pid_exists(pid))
    time.sleep(8)  # longer than a file is tried
    (gated.path / "gates/outage").unlink()
    assert slurm.ends(job_of(gated)) == "COMPLETED"
    assert gated.result("out") == unbroken()


def test_a_sweep_larger_than_an_array_runs_whole(gated, slurm, unbroken):
    with slurm.configured("MaxArraySize=3"):
        gated.onward(*SUBMIT, "-m", "seed=4,3,2,1,0", "launcher.wait=true")
    jobs = [job_of(gated, f"out/run_{index}").split("_") for index in range(5)]
    assert [task for _, task in jobs] == list("01201") and len({array for array, _ in jobs}) == 2
    assert gated.result("out/run_4") == unbroken()


def test_max_parallel_holds_over_several_arrays(gated, slurm):
    with slurm.configured("MaxArraySize=2"):
        gated.onward(*SUBMIT, "-m", "seed=0,1,2", "launcher.max_parallel=1", "launcher.wait=true")
    attempts = [gated.run(f"out/run_{index}").read().attempts[0] for index in range(3)]
    assert attempts[0].heartbeat < attempts[1].started < attempts[1].heartbeat < attempts[2].started


def test_a_sweep_over_the_limit_on_jobs_is_launched_as_its_runs_end(gated, slurm, unbroken):
    site(gated, SUBMIT_LIMIT, limit=1)
    for seed in (2, 3):
        (gated.path / f"gates/{seed}_3_0.json").touch()
    output = gated.onward(*SUBMIT, "-m", "seed=1,2,0", "hooks.gate.steps=[3]", "hooks.gate.failing=[1,0]")
    assert "2 more do not fit" in output
    job = job_of(gated, "out/run_0")
    gated.at_gate(3, seed=1)
    assert gated.statuses("out") == {"run_0": "running", "run_1": "queued", "run_2": "queued"}
    gated.onward("stop", "out/run_1")
    gated.open_gate(3, seed=1)
    gated.at_gate(3, seed=0)
    slurm.call("scancel", "--signal=USR2", job)  # the requeued job must find the run that it moved on to
    assert slurm.ends(job) == "COMPLETED"
    assert gated.statuses("out") == {"run_0": "failed", "run_1": "paused", "run_2": "finished"}
    assert (starts(gated, "out/run_0"), starts(gated, "out/run_2")) == ([0], [0, 3])
    assert gated.result("out/run_2") == unbroken()


def test_a_cancelled_sweep_launches_nothing_more_and_is_paused(gated, slurm):
    site(gated, SUBMIT_LIMIT, limit=2)
    gated.onward(*SUBMIT, "-m", "seed=0,1,2", "+launcher.sbatch.hold=true")
    slurm.call("scancel", job_of(gated, "out/run_1"))
    assert gated.statuses("out") == {"run_0": "queued", "run_1": "paused", "run_2": "queued"}
    slurm.clear()
    assert set(gated.statuses("out").values()) == {"paused"}


def test_a_site_that_forbids_requeueing_gets_a_new_job_each_time(gated, slurm, unbroken):
    site(gated, NO_REQUEUE)
    gates = ("hooks.gate.steps=[3,7,9]", "checkpoint.every=2", "launcher.setup=['export SETUPS=x$SETUPS']")
    waiting = gated.start(*SUBMIT, *gates, "launcher.wait=true")
    bad = fail_at_step_5(gated, ECC)
    node = gated.at_gate(7)["env"]["SLURMD_NODENAME"]
    slurm.call("scancel", "--signal=USR2", job_of(gated))
    last = gated.at_gate(9)["env"]
    assert (last["SLURMD_NODENAME"], last["SETUPS"]) == (node, "x") and node != bad
    slurm.preempt(node)  # which cancels a job that it may not requeue
    gated.finish(waiting)
    assert starts(gated)[2:] == [7, 9]
    assert len({attempt.slurm_job for attempt in gated.run("out").read().attempts}) == 4
    assert gated.result("out") == unbroken()


def test_retries_are_capped_across_new_jobs(gated, slurm):
    site(gated, NO_REQUEUE)
    waiting = gated.start(*SUBMIT, "launcher.retries=1", "hooks.gate.steps=[1,2]", "launcher.wait=true")
    for step in (1, 2):
        os.kill(gated.at_gate(step)["pid"], signal.SIGKILL)
    assert "2 attempts in a row saved no progress" in gated.finish(waiting, 1)


def test_a_full_queue_at_a_site_without_requeueing_still_runs_the_whole_sweep(gated, slurm, unbroken):
    site(gated, NO_REQUEUE, SUBMIT_LIMIT, limit=2)
    waiting = gated.start(*SUBMIT, "-m", "seed=0,1", "hooks.gate.steps=[3]", "launcher.wait=true")
    for seed in (0, 1):
        gated.at_gate(3, seed=seed)
    for index in (0, 1):
        slurm.call("scancel", "--signal=USR2", job_of(gated, f"out/run_{index}"))
    gated.finish(waiting)
    assert starts(gated, "out/run_0") == starts(gated, "out/run_1") == [0, 3]
    assert gated.result("out/run_0") == unbroken()


def test_a_run_that_pauses_while_the_controller_is_away_comes_back_with_it(gated, slurm, unbroken):
    waiting = gated.start(*SUBMIT, "hooks.gate.steps=[3]", "launcher.wait=true")
    rank = gated.at_gate(3)["pid"]
    output = gated.path / f"out/logs/slurm_{job_of(gated)}.out"
    slurm.controller("away")
    try:
        os.kill(rank, signal.SIGUSR2)
        gated.until(lambda: "controller does not answer" in output.read_text())
    finally:
        slurm.controller("back")
    gated.finish(waiting)
    assert starts(gated) == [0, 3]
    assert gated.result("out") == unbroken()
