"""Stores that MLflow reaches through a plugin, and Databricks. Stand-ins answer for all of them."""

import os
import subprocess
import sys
from importlib.metadata import entry_points

import pytest

from onward.run.directory import Run
from onward.tracking import destinations, mirror
from onward.tracking.mlflow import uris

SAGEMAKER = "arn:aws:sagemaker:eu-west-1:123456789012:mlflow-tracking-server/ours"
AZURE = "azureml://region.invalid/mlflow/v1.0/subscriptions/0/resourceGroups/g/workspaces/w"

PLUGIN = """
from pathlib import Path

def open_store(store_uri, artifact_uri):
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    project = Path(__file__).parents[1]
    with (project / "opened").open("a") as file:
        print(store_uri, file=file)
    return SqlAlchemyStore(f"sqlite:///{project}/mlflow.db", str(project / "mlruns"))
"""


@pytest.fixture
def plugin(project, store, monkeypatch):
    """Installs a plugin that takes over some schemes, and keeps their runs in `store`."""
    (metadata := project / "site/stand_in-1.dist-info").mkdir(parents=True)
    (metadata / "METADATA").write_text("Name: stand-in\nVersion: 1\n")
    schemes = [f"{name} = stand_in:open_store" for name in ("arn", "azureml", "databricks", "httpx")]
    (metadata / "entry_points.txt").write_text("\n".join(["[mlflow.tracking_store]", *schemes]))
    (project / "site/stand_in.py").write_text(PLUGIN)
    monkeypatch.syspath_prepend(project / "site")
    monkeypatch.setenv("PYTHONPATH", str(project / "site"), prepend=os.pathsep)


@pytest.mark.slow
def test_a_plugins_uri_reaches_it_as_typed(plugin, trainee, store, project, said):
    settings = [{"uri": SAGEMAKER}, {"uri": AZURE}, {"uri": "httpx://near.invalid"}]
    settings.append({"uri": "databricks", "experiment": "/Users/me@example.com/toy"})
    jobs = [trainee(f"run_{n}", {"mlflow": each}).start().train(1, 2) for n, each in enumerate(settings)]
    for job in jobs:
        uris.check_uri(uris.tracking_uri(job.run))
        destinations.announce(job.run)
        live = mirror.Mirror(job.run)
        job.end()
        live.finish()
        assert said == []
        assert store.curve(job.run) == [(1, 1.0), (2, 2.0)]
        assert store.artifacts(job.run) == ["config.yaml"]
    assert set((project / "opened").read_text().split()) == {each["uri"] for each in settings}
    assert store.client.get_experiment_by_name("/Users/me@example.com/toy")


@pytest.mark.slow
def test_a_run_that_trained_without_its_plugin_is_synced_once_that_is_there(training_script, store, request):
    if "arn" in entry_points(group="mlflow.tracking_store").names:
        pytest.skip("the real plugin is installed")
    command = [sys.executable, training_script, "run", f'{{"uri": "{SAGEMAKER}"}}']
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert (done.stdout + done.stderr).count("pip install sagemaker-mlflow") == 1
    request.getfixturevalue("plugin")
    subprocess.run([sys.executable, "-m", "onward", "sync", "run"], check=True)
    assert len(store.curve(Run("run"))) == 12


@pytest.mark.parametrize(
    ("settings", "cure"),
    [
        ({"uri": SAGEMAKER}, "pip install sagemaker-mlflow"),
        ({"uri": AZURE}, "pip install azureml-mlflow"),
        ({"uri": "ours://me:hunter22@team"}, "no plugin for URIs that start with ours:"),
        ({"uri": "databricks"}, "mlflow.experiment=/Users/"),
        ({"uri": "databricks://profile", "experiment": "toy"}, "mlflow.experiment=/Users/"),
        ({"uri": "databricks", "live": False}, "mlflow.experiment=/Users/"),
    ],
)
def test_what_a_store_lacks_is_said_once_at_launch_and_again_by_sync(trainee, said, sync, settings, cure):
    from mlflow.tracking._tracking_service.utils import _tracking_store_registry as registry

    job = trainee(config={"mlflow": settings}).start()
    # So that no fault of Onward's, and no plugin that happens to be installed, could reach a real host.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry, "_registry", {"databricks": lambda **details: object()})
        patch.setattr(uris, "_has_plugin", lambda uri: False)
        patch.setattr(mirror, "_SideProcess", lambda *_: pytest.fail("a mirror was started"))
        destinations.announce(job.run)
        assert len(said) == 1
        mirror.Mirror(job.run).finish()
        mirror.advise([job.run], job.run)
        assert not sync(job.end().run)
    registry._get_store_with_resolved_uri.cache_clear()
    at_launch, by_sync = said
    assert cure in at_launch and cure in by_sync
    assert "hunter22" not in at_launch + by_sync
