"""A real `mlflow server`, which stops, fails, hangs and loses replies."""

import itertools
import json
import socket
import subprocess
import sys
import time

import pytest

from onward.run.directory import Run
from onward.tracking import mirror
from support import curves

pytestmark = pytest.mark.xdist_group("server")  # so that the server is started once


def line(last):
    return [(step, float(step)) for step in range(1, last + 1)]


@pytest.fixture
def remote(real_server, reader):
    return reader(real_server.uri)


@pytest.mark.slow
def test_a_server_stopped_and_restarted_mid_run_gets_every_point_once(
    trainee, real_server, remote, eventually, said
):
    job = trainee(config={"mlflow": {"uri": real_server.uri}}).start().train(1, 5).save(5)
    live = mirror.Mirror(job.run)
    try:
        eventually(lambda: remote.copies(job.run) and len(remote.artifacts(job.run)) == 3)
        assert remote.curve(job.run) == line(5)
        real_server.stop()
        try:
            job.train(6, 10)
            eventually(lambda: "cannot be reached" in (job.run.logs / "mirror.log").read_text())
        finally:
            real_server.start()
        eventually(lambda: remote.curve(job.run) == line(10))
    finally:
        job.train(11, 15).save(15).end()
        live.finish()
    assert said == []
    assert remote.curve(job.run) == line(15)
    assert remote.of(job.run).info.status == "FINISHED"
    assert remote.artifacts(job.run, "checkpoints") == [
        f"checkpoints/step_00000015/{name}" for name in ("config.yaml", "model.safetensors")
    ]


@pytest.mark.slow
def test_a_trained_runs_points_and_weights_all_go_through_the_server(training_script, proxy, remote, project):
    settings = json.dumps({"uri": proxy.uri, "checkpoints": "full"})
    done = subprocess.run([sys.executable, training_script, "run", settings], capture_output=True, text=True)
    assert done.returncode == 0 and "onward sync" not in done.stdout + done.stderr
    run = Run("run")
    assert remote.of(run).info.status == "FINISHED"
    assert remote.of(run).info.artifact_uri.startswith("mlflow-artifacts:/")
    for name, curve in curves(run.path).items():
        assert dict(remote.curve(run, name)) == curve
    uploaded = {path.partition("/artifacts/checkpoints/")[2] for path, _ in proxy.requests}
    for file in (run.path / "checkpoints/step_00000012").iterdir():
        assert f"step_00000012/{file.name}" in uploaded
        assert remote.artifact(run, f"checkpoints/step_00000012/{file.name}") == file.read_bytes()
    assert {path.name for path in project.iterdir()} == {"job.py", "run"}


def test_errors_and_lost_replies_make_no_duplicates(trainee, proxy, remote, sync):
    faults = {}
    proxy.fault = lambda path: next(faults.setdefault(path, itertools.cycle(["lose", "error", None, None])))
    settings = {"uri": proxy.uri, "experiment": "unreliable"}
    job = trainee(config={"mlflow": settings}).start().train(1, 1100).end()
    assert any(sync(job.run) for _ in range(10))
    assert len(remote.copies(job.run)) == 1
    assert remote.curve(job.run) == line(1100)
    assert remote.of(job.run).info.status == "FINISHED"


def test_points_travel_in_full_batches_and_a_second_sync_writes_nothing(trainee, proxy, remote, sync):
    job = trainee(config={"mlflow": {"uri": proxy.uri}, "wide": {f"k{i}": "损" * 2500 for i in range(120)}})
    job.start().train(1, 2000).log(2001, {f"layer_{i}": i for i in range(1100)}).end()
    assert sync(job.run)
    bodies = [json.loads(body) for path, body in proxy.requests if path.endswith("log-batch")]
    sizes = [len(body["metrics"]) for body in bodies if "metrics" in body]
    assert sizes == [998, 998, 998, 998, 8, 999, 101]  # a line's `train/loss` and `loss/train` go together
    assert len(remote.of(job.run).data.params) == 123
    proxy.requests.clear()
    proxy.fault = lambda request: None if request.startswith("GET") else "forbid"
    assert sync(job.run)
    asked = {path.partition("?")[0].rpartition("/")[2] for path, _ in proxy.requests}
    assert asked == {"get", "artifacts"}  # the listing shows whether files were deleted


def test_a_store_that_forbids_deleting_keeps_old_checkpoints(trainee, proxy, remote, sync):
    proxy.fault = lambda path: "forbid" if path.startswith("DELETE") else None
    job = trainee(config={"mlflow": {"uri": proxy.uri}}).start()
    assert sync(job.save(1).run)
    assert sync(job.save(2).end().run)
    assert len(remote.artifacts(job.run, "checkpoints")) == 4


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts the bytes that a process reads")
def test_the_end_waits_for_a_slow_upload_that_is_moving(trainee, proxy, remote, said, monkeypatch):
    monkeypatch.setattr(mirror, "PATIENCE_SECONDS", 5)
    proxy.bytes_per_second = 6e6
    job = trainee(config={"mlflow": {"uri": proxy.uri}}).start().save(1, weights=bytes(42_000_000))
    live = mirror.Mirror(job.run)
    job.end()
    live.finish()
    assert said == []
    assert len(remote.artifact(job.run, "checkpoints/step_00000001/model.safetensors")) == 42_000_000


def test_an_upload_that_hangs_holds_back_no_point_and_delays_exit_ten_seconds_at_most(
    trainee, proxy, remote, eventually, said, monkeypatch
):
    monkeypatch.setattr(mirror, "PATIENCE_SECONDS", mirror.PATIENCE_SECONDS / 3)
    proxy.fault = lambda path: "hang" if path.startswith("PUT") else None
    job = trainee(config={"mlflow": {"uri": proxy.uri}}).start()
    live = mirror.Mirror(job.run)
    try:
        eventually(lambda: any("mlflow-artifacts" in path for path, _ in proxy.requests))
        job.train(1, 3)
        eventually(lambda: remote.curve(job.run) == line(3), seconds=20)
    finally:
        job.end()
        started = time.monotonic()
        live.finish()
    assert time.monotonic() - started < 10
    assert "onward sync" in said[-1]


@pytest.mark.slow
@pytest.mark.parametrize("listening", [False, True], ids=["dead", "hanging"])
def test_a_server_that_never_answers_delays_exit_ten_seconds_at_most(trainee, said, monkeypatch, listening):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        if listening:
            silent.listen()
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:hunter22@127.0.0.1:{silent.getsockname()[1]}")
        job = trainee().start()
        started = time.monotonic()
        live = mirror.Mirror(job.run)
        job.train(1, 3).end()
        live.finish()
        assert time.monotonic() - started < 10
    (advice,) = said
    assert "`onward sync runs/run_0`" in advice
    written = [path.read_text() for path in job.run.path.rglob("*") if path.is_file()]
    assert "hunter22" not in "".join([advice, *written])
