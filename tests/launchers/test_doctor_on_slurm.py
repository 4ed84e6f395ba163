import re
import signal

import pytest

DOCTOR = ("doctor", "launcher=slurm", "device=cpu")
pytestmark = [pytest.mark.slurm, pytest.mark.slow, pytest.mark.xdist_group("slurm"), pytest.mark.timeout(600)]


def lines(output):
    assert "Traceback" not in output
    found = re.findall(r"^(ok|warning|FAILED) +([\w. ]+): (.*)", output, re.MULTILINE)
    return {name: (word, text) for word, name, text in found}


@pytest.fixture(autouse=True)
def _leaves_nothing(gated, slurm):
    before = set(gated.path.rglob("*"))
    yield
    assert not slurm.call("squeue", "--noheader") and set(gated.path.rglob("*")) == before


def test_a_job_on_two_nodes_meets_saves_is_requeued_and_resumes(gated, slurm):
    process = gated.start(*DOCTOR, "launcher.nodes=2", "launcher.python=env python")
    gated.until(lambda: process.poll() is not None, seconds=580)
    output = gated.finish(process)
    print(output)
    found = lines(output)
    job = re.search(r"SLURM job (\d+)", output)[1]
    assert (slurm.field(job, "JobState"), slurm.field(job, "Restarts")) == ("COMPLETED", "1")
    assert found["job"] == ("ok", "2 rank(s) met, saved at step 2, were requeued and resumed.")
    assert "127.0.0.1, 127.0.0.2" in found["shared"][1] and "cpu on" in found["devices"][1]
    assert found["KillWait"][0] == "warning" and found["KillWait"][1].startswith("10s")
    assert "MaxArraySize=" in found["arrays"][1] and "JobRequeue=1" in found["requeue"][1]


def test_a_limit_that_is_too_low_and_a_job_that_cannot_start_both_fail(gated, slurm):
    slurm.call("scontrol", "update", "PartitionName=grace", "MaxTime=10")
    try:
        words = ("launcher.partition=grace", "launcher.time=2h", "launcher.setup=[no_such_module]")
        found = lines(gated.onward(*DOCTOR, *words, code=1))
    finally:
        slurm.call("scontrol", "update", "PartitionName=grace", "MaxTime=UNLIMITED")
    assert found["time"][0] == "FAILED" and "launcher.time=00:10:00" in found["time"][1]
    assert found["job"][0] == "FAILED" and "launcher.setup failed" in found["job"][1]


def test_a_job_that_would_wait_for_ever_is_not_waited_for(gated, slurm):
    slurm.call("scontrol", "update", "PartitionName=grace", "MaxNodes=1")
    try:
        found = lines(gated.onward(*DOCTOR, "launcher.partition=grace", "launcher.nodes=2", code=1))
    finally:
        slurm.call("scontrol", "update", "PartitionName=grace", "MaxNodes=UNLIMITED")
    assert found["job"][0] == "FAILED" and "will not start: Partition" in found["job"][1]


def test_a_site_that_forbids_requeueing_is_a_warning(gated, slurm):
    gated.wrap("sbatch", 'exec "$real" --no-requeue "$@"')
    word, text = lines(gated.onward(*DOCTOR))["job"]
    assert word == "warning" and "and resumed. The site refused to requeue it" in text


def test_ctrl_c_twice_cancels_the_job_and_leaves_nothing(gated, slurm):
    process = gated.start(*DOCTOR)
    gated.until(lambda: list(gated.path.glob("runs/.doctor-*/run/.starts.json")))
    process.send_signal(signal.SIGINT)
    gated.until(lambda: list(gated.path.glob("runs/.doctor-*/run/.stop")))
    process.send_signal(signal.SIGINT)
    assert "Nothing is left behind" in gated.finish(process, 128 + signal.SIGINT)
