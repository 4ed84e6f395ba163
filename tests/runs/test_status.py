import socket
import time

import pytest

from onward.errors import InputError
from onward.runs import status
from onward.runs.record import Attempt


def put(run, stored, *, host="elsewhere", silence=0, job=None):
    with run.editing() as record:
        record.status = stored
        record.ticket.slurm_job = job
        record.attempts = [Attempt("a", host, 1, 0, time.time() - silence, job)]


@pytest.fixture
def squeue(tmp_path):
    """Puts a stand-in for squeue on the PATH. It notes each call in the file `calls`."""

    def install(command):
        path = tmp_path / "bin/squeue"
        path.parent.mkdir()
        path.write_text(f"#!/bin/sh\necho >> calls\n{command}\n")
        path.chmod(0o755)

    return install


@pytest.mark.parametrize(
    ("stored", "silence", "in_slurm", "expected"),
    [
        ("finished", 0, "RUNNING", "finished"),
        ("failed", 0, "PENDING", "failed"),
        ("paused", 0, "PENDING", "queued"),
        ("paused", 0, None, "paused"),
        ("queued", 0, "PENDING", "queued"),
        ("queued", 0, None, "lost"),
        ("running", 0, "RUNNING", "running"),
        ("running", 0, "PENDING", "queued"),
        ("running", 0, None, "lost"),
        ("running", 100, "RUNNING", "queued"),
    ],
)
def test_the_queue_corrects_the_stored_status(run, squeue, stored, silence, in_slurm, expected):
    squeue(f"echo 7_1 {in_slurm}" if in_slurm else "echo 7_10 RUNNING")
    put(run, stored, silence=silence, job="7_1")
    assert status.read(run) == expected


def test_a_queue_that_does_not_answer_is_asked_once_and_loses_no_run(run, squeue, tmp_path, logged_warnings):
    squeue("exit 1")
    put(run, "queued", job="7")
    queue = status.Queue()
    assert [status.read(run, queue=queue) for _ in range(3)] == ["queued"] * 3
    assert (tmp_path / "calls").read_text() == "\n" and len(logged_warnings) == 1


@pytest.mark.parametrize(("silence", "expected"), [(30, "running"), (90, "lost")])
def test_on_another_host_the_heartbeat_decides(run, silence, expected):
    put(run, "running", silence=silence)
    assert status.read(run) == expected


def test_on_this_host_the_lock_decides(run):
    put(run, "running", host=socket.gethostname())
    lock = run.writer_lock
    assert lock.acquire() and status.read(run) == "running"
    lock.release()
    assert status.read(run) == "lost"


def test_a_queued_run_is_its_launchers_until_that_dies(run, python):
    put(run, "paused")
    run.stop_request.touch()
    code = "from onward.runs import directory, status; status.enqueue(directory.Run('run')); print('queued')"
    launcher = python(code)
    assert launcher.stdout.readline() == "queued\n"
    assert (status.read(run), run.stop_request.exists()) == ("queued", False)
    with pytest.raises(InputError, match="already queued"):
        status.enqueue(run)
    launcher.kill()
    launcher.wait()
    assert status.read(run) == "lost"
    status.enqueue(run)
    assert status.read(run) == "queued"


def test_a_requeued_script_need_not_wait_for_its_old_heartbeat_to_age(run, monkeypatch):
    put(run, "running", job="7")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    monkeypatch.setenv("SLURM_JOB_ID", "8")
    with pytest.raises(InputError, match="already running"):
        status.enqueue(run)
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    status.enqueue(run)
    assert run.read().status == "queued"
