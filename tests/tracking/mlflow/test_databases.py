"""A real PostgreSQL, in a temporary folder and on a socket there."""

import itertools
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import pytest

from onward.run import creation
from onward.run.directory import Run
from onward.tracking import mirror
from support import curves

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("postgres")]

PASSWORD = "hunter22-of-the-database"


class Postgres:
    """Owns a cluster. PostgreSQL refuses to run as root, so root runs it as nobody."""

    def __init__(self, programs, home):
        self._programs, self.home, self._numbers = programs, home, itertools.count()
        self._user = "nobody" if os.getuid() == 0 else None
        (home / "password").write_text(PASSWORD)
        if self._user:
            for path in (home, home / "password"):
                shutil.chown(path, self._user)
        self._call(
            "initdb", "-Ddata", "-Uonward", "--pwfile=password", "--auth=scram-sha-256", "-EUTF8", "-N"
        )

    def _call(self, program, *words):
        environment = {"PGPASSWORD": PASSWORD, "LC_ALL": "C"}
        command = [self._programs / program, *words]
        subprocess.run(command, cwd=self.home, user=self._user, env=environment, check=True)

    def start(self):
        self._call("pg_ctl", "-Ddata", "-llog", f"-o-F -h '' -k {self.home}", "start")

    def stop(self):
        self._call("pg_ctl", "-Ddata", "-mfast", "stop")

    def database(self):
        """The URI of a new and empty one."""
        name = f"mlflow_{next(self._numbers)}"
        self._call("createdb", "-h", self.home, "-Uonward", name)
        return f"postgresql+psycopg://onward:{PASSWORD}@/{name}?host={self.home}"


@pytest.fixture(scope="module")
def postgres():
    found = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    if not (found and find_spec("psycopg")):
        give_up = pytest.fail if os.environ.get("ONWARD_REQUIRE_CLUSTER") == "1" else pytest.skip
        give_up("PostgreSQL is missing: install postgresql, and psycopg with pip")
    # Not under pytest's folder, which only its owner may enter, and whose path is too long for a socket.
    with tempfile.TemporaryDirectory(dir="/tmp") as home:
        cluster = Postgres(Path(found).resolve().parent, Path(home))
        cluster.start()
        yield cluster
        cluster.stop()


@pytest.fixture
def uri(postgres, project, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", postgres.database())
    return os.environ["MLFLOW_TRACKING_URI"]


def line(last):
    return [(step, float(step)) for step in range(1, last + 1)]


def test_eight_runs_race_to_make_the_tables_and_all_arrive(uri, trainee, project, reader, said, monkeypatch):
    (project / "runs").mkdir()
    sweep = creation.open_sweep(project / "runs", "toy")
    jobs = [trainee(f"run_{n}", sweep=sweep).start().train(1, n + 1) for n in range(8)]
    mirrors = []
    for number, job in enumerate(jobs):
        (project / f"host_{number}").mkdir()  # as on eight hosts, where a file lock would be of no use
        monkeypatch.setenv("TMPDIR", str(project / f"host_{number}"))
        mirrors.append(mirror.Mirror(job.run))
    for job in jobs:
        job.end()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(mirror.Mirror.finish, mirrors))
    assert said == []
    assert [(job.run.logs / "mirror.log").read_text() for job in jobs] == [""] * 8
    store = reader(uri)
    assert [store.curve(job.run) for job in jobs] == [line(n + 1) for n in range(8)]
    assert sorted(each.name for each in store.client.search_experiments()) == ["Default", "toy"]
    assert [each.info.status for each in store.runs()] == ["FINISHED"] * 9


def test_a_run_trains_into_it_and_keeps_the_password_to_itself(uri, training_script, reader):
    done = subprocess.run([sys.executable, training_script, "run", "{}"], capture_output=True, check=True)
    run = Run("run")
    store = reader(uri)
    assert store.of(run).info.status == "FINISHED"
    for name, curve in curves(run.path).items():
        assert dict(store.curve(run, name)) == curve
    weights = "checkpoints/step_00000012/model.safetensors"
    assert store.artifact(run, weights) == (run.path / weights).read_bytes()
    written = [path.read_bytes() for path in run.path.rglob("*") if path.is_file()]
    assert PASSWORD.encode() not in b"".join(
        [done.stdout, done.stderr, repr(store.of(run)).encode(), *written]
    )


def test_a_mirror_killed_while_it_makes_the_tables_and_a_restart_lose_no_point(
    uri, postgres, trainee, reader, eventually, said
):
    import psycopg

    job = trainee().start().train(1, 5)
    live = mirror.Mirror(job.run)
    try:
        with psycopg.connect(uri.replace("+psycopg", ""), autocommit=True) as database:
            eventually(lambda: database.execute("SELECT to_regclass('metrics')").fetchone()[0])
            (feed,) = live._feeds.values()
            feed.side.process.kill()
        eventually(lambda: live.revive() or job.run.read().mlflow_run_id)
        postgres.stop()
        try:
            job.train(6, 10)
            eventually(lambda: "Error" in (job.run.logs / "mirror.log").read_text())
        finally:
            postgres.start()
    finally:
        job.train(11, 15).end()
        live.finish()
    assert said == ["The MLflow mirror was killed by signal 9. Starting another."]
    assert reader(uri).curve(job.run) == line(15)


def test_a_wrong_password_and_a_missing_driver_each_get_a_line(uri, trainee, sync, said, monkeypatch):
    run = trainee().run
    assert not sync(run, uri=uri.replace(PASSWORD, "mistaken"))
    assert "password authentication failed" in said[-1] and "mistaken" not in said[-1]
    monkeypatch.setitem(sys.modules, "pg8000", None)
    assert not sync(run, uri=uri.replace("psycopg", "pg8000"))
    assert "driver pg8000 is not installed" in said[-1]


@pytest.mark.usefixtures("postgres")
def test_a_database_that_never_answers_is_given_up(trainee, said, monkeypatch):
    monkeypatch.setattr(mirror, "PATIENCE_SECONDS", 4)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        settings = {"uri": f"postgresql+psycopg://127.0.0.1:{silent.getsockname()[1]}/mlflow"}
        job = trainee(config={"mlflow": settings}).start()
        live = mirror.Mirror(job.run)
        with silent.accept()[0]:
            job.end()
            started = time.monotonic()
            live.finish()
            assert time.monotonic() - started < 6
    assert "onward sync" in said[-1]
