import os
import socket
import time

import pytest

from onward.errors import InputError
from onward.run import status, writer
from onward.run.record import Attempt, LaunchOwner, Shrink, Trial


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
        ("queued", 0, "FAILED", "lost"),
        ("queued", 0, "CANCELLED", "paused"),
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


@pytest.mark.parametrize(
    ("has_log", "requeued", "expected"),
    [(False, False, "paused"), (True, True, "paused"), (True, False, "lost")],
)
def test_once_slurm_has_forgotten_a_job_the_run_tells_whether_it_was_waiting(
    run, squeue, has_log, requeued, expected
):
    squeue("true")
    put(run, "queued", job="7")
    with run.editing() as record:
        record.ticket.requeued = requeued
    if has_log:
        run.logs.mkdir(exist_ok=True)
        (run.logs / "slurm_7.out").touch()
    assert status.read(run) == expected


def test_squeue_is_asked_for_one_users_jobs_on_the_runs_cluster(run, squeue):
    squeue(f'case "$*" in *"--user={os.getuid()} "*--clusters=gpu) echo CLUSTER: gpu; echo 7 PENDING;; esac')
    put(run, "queued", job="7")
    with run.editing() as record:
        record.ticket.cluster = "gpu"
    assert status.read(run) == "queued"


def test_a_follower_asks_ever_less_often(run, squeue, tmp_path, monkeypatch):
    squeue("echo 7 PENDING")
    now = 0
    monkeypatch.setattr(time, "time", lambda: now)
    queue = status.Queue()
    asked = []
    for now in range(130):
        asked += [now] * queue.refresh()
        assert queue.state_of(run, LaunchOwner(0, "", 0, 0, "7")) == "queued"
    assert asked == [1, 3, 7, 15, 31, 63, 95, 127]
    assert len((tmp_path / "calls").read_text()) == 9


def test_a_job_that_is_newer_than_the_answer_is_not_taken_for_gone(run, squeue):
    squeue("true")
    queue = status.Queue()
    put(run, "queued", job="7")
    assert status.has_ended(queue.state_of(run, LaunchOwner(0, "", 0, 0, "6")))
    with run.editing() as record:
        record.ticket.time = time.time()
    assert status.read(run, queue=queue) == "queued"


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
    code = "from onward.run import directory, status; status.enqueue(directory.Run('run')); print('queued')"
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


def fail_in_passing(run, **ticket):
    with run.editing() as record:
        vars(record.ticket).update(ticket)
    writer.record_failure(run, "It hung.", transient=True)


@pytest.mark.parametrize(
    ("in_slurm", "expected"), [("RUNNING", "queued"), ("PENDING", "queued"), ("CANCELLED", "failed")]
)
def test_a_failure_that_the_job_will_retry_is_not_shown_as_final(run, squeue, in_slurm, expected):
    squeue(f"echo 7 {in_slurm}")
    fail_in_passing(run, slurm_job="7")
    assert status.read(run) == expected
    run.stop_request.touch()
    assert status.read(run) == "failed"


@pytest.mark.parametrize("reason", ["shrunk", "trial", None])
def test_a_failure_that_a_local_launcher_will_retry_is_not_shown_as_final(run, reason):
    fail_in_passing(run, shrinks=0)
    with run.editing() as record:
        record.shrinks = [Shrink("training", 0, [0, 0], 2)] * (reason == "shrunk")
        record.trial = Trial("a", []) if reason == "trial" else None
    assert status.read(run) == ("queued" if reason else "failed")
    with run.editing() as record:
        record.ticket.pid_started = 0  # the launcher has died
    assert status.read(run) == "failed"
