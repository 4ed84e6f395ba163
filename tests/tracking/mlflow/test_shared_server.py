"""A real `mlflow server` with several users, and one behind a slow proxy."""

import shutil
import time

import pytest

from onward.launch.ranks import reserved_port
from onward.tracking import mirror
from onward.tracking.mlflow import ui

pytestmark = pytest.mark.xdist_group("server")

PASSWORD = "a password for tests"
WEIGHTS = "checkpoints/step_00000001/model.safetensors"


@pytest.fixture(params=["READ", pytest.param("NO_PERMISSIONS", marks=pytest.mark.exhaustive)])
def guarded(request, tmp_path_factory, empty_store, monkeypatch):
    """The address of a server under basic authentication, which knows ann and bob."""
    pytest.importorskip("flask_wtf")
    from mlflow.server.auth.client import AuthServiceClient

    home = tmp_path_factory.mktemp("guarded")
    (home / "auth.ini").write_text(
        f"[mlflow]\ndefault_permission = {request.param}\ndatabase_uri = sqlite:///{home}/users.db\n"
        f"admin_username = admin\nadmin_password = {PASSWORD}\nauth_cache_ttl_seconds = 600\n"
    )
    monkeypatch.setenv("MLFLOW_AUTH_CONFIG_PATH", str(home / "auth.ini"))
    monkeypatch.setenv("MLFLOW_FLASK_SERVER_SECRET_KEY", PASSWORD)
    monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", "admin")
    monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", PASSWORD)
    popen = ui.subprocess.Popen
    with monkeypatch.context() as starting, reserved_port() as port:
        starting.setattr(
            ui.subprocess, "Popen", lambda words, **rest: popen([*words, "--app-name=basic-auth"], **rest)
        )
        with ui.serving(f"sqlite:///{shutil.copy(empty_store, home)}", port):
            starting.undo()
            for user in ("ann", "bob"):
                AuthServiceClient(f"http://127.0.0.1:{port}").create_user(user, PASSWORD)
            yield f"http://127.0.0.1:{port}"


@pytest.mark.slow
def test_every_user_can_train_with_the_default_experiment(guarded, trainee, reader, sync, said, monkeypatch):
    def sync_as(user, job):
        monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", user)
        return sync(job.run)

    config = {"mlflow": {"uri": guarded}}
    anns = trainee("a", config).start().train(1, 2).end()
    bobs = trainee("b", config).start().train(1, 2).save(1)
    assert sync_as("ann", anns) and sync_as("bob", bobs)
    with bobs.run.editing() as record:
        record.mlflow_run_id = None  # as after a reply that was lost
    assert sync_as("bob", bobs.train(3, 3).end()) and sync_as("ann", anns)

    named = trainee("c", {"mlflow": {"uri": guarded, "experiment": "toy"}}).start().end()
    assert not sync_as("bob", named)
    assert "set another mlflow.experiment" in said[-1]

    monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", "admin")
    server = reader(guarded)
    homes = [server.client.get_experiment(server.of(job.run).info.experiment_id) for job in (anns, bobs)]
    assert [each.name for each in homes] == ["toy", "toy (bob)"]
    assert server.curve(bobs.run) == [(1, 1), (2, 2), (3, 3)]
    assert server.artifact(bobs.run, WEIGHTS) == b"weights"


def hold_weights(proxy, seconds, *faults):
    """The proxy takes the weights at once, and passes each try on after `seconds`, or else fails it."""
    faults = iter(faults)

    def fault(request):
        if request.startswith("PUT") and request.endswith(WEIGHTS):
            time.sleep(seconds)
            return next(faults, None)

    proxy.fault = fault


@pytest.mark.slow
def test_an_upload_has_its_own_timeout_and_is_tried_again(
    trainee, proxy, real_server, reader, sync, monkeypatch
):
    job = trainee(config={"mlflow": {"uri": proxy.uri}}).start()
    assert sync(job.run)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "4")
    hold_weights(proxy, 4.5, "error")
    assert sync(job.save(1).run)
    assert reader(real_server.uri).artifact(job.run, WEIGHTS) == b"weights"


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_end_waits_while_a_proxy_passes_on_a_large_file(
    trainee, proxy, real_server, reader, said, monkeypatch
):
    monkeypatch.setattr(mirror, "PATIENCE_SECONDS", 5)
    hold_weights(proxy, 7)
    job = trainee(config={"mlflow": {"uri": proxy.uri}}).start().save(1, weights=bytes(30_000_000))
    live = mirror.Mirror(job.run)
    job.end()
    live.finish()
    assert said == []
    assert len(reader(real_server.uri).artifact(job.run, WEIGHTS)) == 30_000_000
