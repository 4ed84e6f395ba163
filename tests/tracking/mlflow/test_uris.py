"""Which store a run belongs to, and whether it is mirrored live."""

import shutil
import sqlite3
from contextlib import closing
from types import SimpleNamespace

import psutil
import pytest
import sqlalchemy

from onward.errors import InputError
from onward.tracking import destinations, mirror
from onward.tracking.mlflow import uris


@pytest.mark.parametrize(
    "uri",
    [
        *("mlruns", "./mlruns", "/data/mlflow.db", "file:///data/mlruns", "file:mlruns", "localhost:5000"),
        *(
            "s3://bucket/x",
            "http://",
            "http://host:port",
            "sqlite://x.db",
            "sqlite:///",
            "sqlite:///:memory:",
        ),
        *("sqlite:///.", "htp://me:password@host", "postgres://host/db", "databricks-uc", "/data/a://b"),
    ],
)
def test_a_uri_that_cannot_work_is_refused_with_one_that_can(uri):
    with pytest.raises(InputError, match=r"sqlite:///mlflow\.db") as refusal:
        uris.check_uri(uri)
    assert "password" not in str(refusal.value)


def test_the_uris_that_mlflow_takes_are_accepted():
    accepted = ["sqlite:///a b.db", "https://u:p@host/mlflow", "http://[::1]:5000", "databricks"]
    accepted += ["databricks://profile", "postgresql+psycopg://u@host:5432/db", "postgresql:///db"]
    accepted += ["arn:aws:sagemaker:eu-west-1:123456789012:mlflow-tracking-server/ours", "ours://team"]
    accepted += ["azureml://region.invalid/mlflow/v1.0/subscriptions/0/resourceGroups/g/workspaces/w"]
    assert [uris.check_uri(uri) for uri in accepted] == [None] * len(accepted)


def test_the_store_is_the_setting_else_the_launchs_default(trainee, project, monkeypatch):
    runs = [trainee("default").run]
    runs += [
        trainee(n, {"mlflow": {"uri": f"sqlite:///{p}/x.db"}}).run for n, p in (("a", "sub"), ("b", "~"))
    ]
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "http://me:first@host")
    runs.append(trainee("environment").run)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "http://me:second@host")
    monkeypatch.setenv("HOME", "/home/me")
    monkeypatch.chdir(project / "runs")
    assert [uris.tracking_uri(run) for run in runs] == [
        f"sqlite:///{project}/mlflow.db",
        f"sqlite:///{project}/sub/x.db",
        "sqlite:////home/me/x.db",
        "http://me:second@host",
    ]
    assert mirror.hint(runs[-1]) == "onward ui environment"
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    with pytest.raises(InputError, match="MLFLOW_TRACKING_URI"):
        uris.tracking_uri(runs[-1])


@pytest.mark.parametrize(
    ("kind", "settings", "live", "announced"),
    [
        ("ext4", {}, True, False),
        *((kind, {}, False, True) for kind in ("nfs4", "virtiofs", "9p", "fuse.daos", "fuse.juicefs")),
        ("lustre", {"live": True}, True, False),
        ("nfs4", {"uri": "http://host"}, True, False),
        ("ext4", {"live": False}, False, False),
    ],
)
def test_sqlite_on_a_network_disk_is_not_live(
    trainee, project, monkeypatch, said, kind, settings, live, announced
):
    disks = [SimpleNamespace(mountpoint=m, fstype=k) for m, k in ((str(project), kind), ("/", "nfs"))]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: disks)
    run = trainee(config={"mlflow": settings}).run
    destinations.announce(run)
    assert (uris.is_live(run), any("network" in line for line in said)) == (live, announced)
    if not live:
        mirror.Mirror(run).finish()
        assert not run.logs.exists() and not (project / "mlflow.db").exists()


@pytest.mark.parametrize("name", ["100%41 é", "why?"])
def test_the_default_store_is_in_the_launch_directory_whatever_its_name(
    trainee, project, empty_store, sync, monkeypatch, said, name
):
    (folder := project / name).mkdir()
    shutil.copy(empty_store, folder)
    monkeypatch.chdir(folder)
    synced = sync(trainee().start().train(1, 2).end().run)
    if "?" in name and sqlalchemy.__version__.startswith("2.0."):
        assert not synced and "question mark" in said[-1] and not (project / "why").exists()
        return
    assert synced
    with closing(sqlite3.connect(folder / "mlflow.db")) as database:
        steps = database.execute("SELECT step FROM metrics WHERE key = 'train/loss' ORDER BY step")
        assert steps.fetchall() == [(1,), (2,)]
    assert len(list(folder.glob("mlruns/onward/*/artifacts/config.yaml"))) == 1
    assert set(project.iterdir()) == {project / "runs", folder}
