"""Run directories written by hand, MLflow stores to mirror them to, and a proxy that misbehaves."""

import http.client
import json
import logging
import os
import shutil
import socket
import sys
import tempfile
import threading
import time
import uuid
from contextlib import ExitStack
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest

from onward.launch.ranks import reserved_port
from onward.run import creation, files, journal, status
from onward.run.checkpoints import Checkpoint
from onward.run.record import Attempt
from onward.tracking import PACKAGER, destinations
from onward.tracking.copier import Activity
from onward.tracking.mlflow import ui
from onward.tracking.mlflow.destination import open_store
from onward.tracking.syncing import Sync
from support import toy_tracker, wait_for

_MLFLOW_STATUSES = {
    "running": "RUNNING",
    "finished": "FINISHED",
    "failed": "FAILED",
    "lost": "KILLED",
    "paused": "KILLED",
}

_SCRIPT = """
import json, sys
import torch
from onward import Data, Trainer

torch.manual_seed(0)
Trainer(
    torch.nn.Linear(1, 1),
    Data(torch.linspace(0, 1, 64).view(-1, 1)),
    lambda model, batch: (model(batch) - batch).square().mean(),
    duration=12,
    batch_size=2,
    log={"every": 1},
    run={"dir": sys.argv[1]},
    mlflow=json.loads(sys.argv[2]),
).fit()
"""


class Trainee:
    """Writes a run directory as the engine does, without torch."""

    def __init__(self, path, config=None, **details):
        self.run = creation.create_run(path, {"lr": 0.1, "run": {"name": "toy"}, **(config or {})}, **details)
        self._lock = self.run.writer_lock
        self._sizes = {0: 0}
        self._journal = None

    def start(self, step=0, rewrite=False):
        assert self._lock.acquire()
        journal.cut(self.run.journal, self._sizes[step], step)
        with self.run.editing() as record:
            now = time.time()
            attempt = Attempt(uuid.uuid4().hex, socket.gethostname(), os.getpid(), now, now, start_step=step)
            record.status, record.ticket = "running", status.this_owner()
            record.attempts.append(attempt)
            record.rewrites += [step] if rewrite else []
        self._journal = journal.Journal(self.run.journal)
        return self

    def log(self, step, metrics):
        self._journal.append({"step": step, "time": time.time(), "metrics": metrics})
        self._sizes[step] = self._journal.size
        return self

    def train(self, first, last, scale=1.0):
        for step in range(first, last + 1):
            self.log(step, {"train/loss": scale * step})
        return self

    def save(self, step, score=None, weights=b"weights"):
        folder = self.run.checkpoints.staging(step, "test")
        folder.mkdir(parents=True)
        contents = {"model.safetensors": weights, "optimizer.safetensors": b"moments", "config.yaml": b"{}"}
        for name, content in contents.items():
            (folder / name).write_bytes(content)
        listed = {n: {"bytes": len(c), "sha256": files.sha256(folder / n)} for n, c in contents.items()}
        self.run.checkpoints.commit(Checkpoint(folder, step, 1, 0, "val/loss", "min", score, False, listed))
        self.run.checkpoints.prune(keep_last=2, keep_best=1)
        return self

    def end(self, how="finished"):
        if how != "lost":
            with self.run.editing() as record:
                record.status = record.attempts[-1].status = how
                record.attempts[-1].heartbeat = time.time()
        self._journal.close()
        self._lock.release()
        return self


class Reader:
    """A store, seen through MLflow's own client."""

    def __init__(self, uri):
        from mlflow import MlflowClient

        self.uri, self.client = uri, MlflowClient(uri)

    def runs(self, query=""):
        experiments = [each.experiment_id for each in self.client.search_experiments()]
        return self.client.search_runs(experiments, query, order_by=["attributes.start_time ASC"])

    def copies(self, run):
        return self.runs(f"tags.`onward.id` = '{run.read().id}'")

    def of(self, run):
        (found,) = [each for each in self.copies(run) if "onward.superseded" not in each.data.tags]
        return found

    def curve(self, run, key="train/loss"):
        run_id = run if isinstance(run, str) else self.of(run).info.run_id
        return sorted((point.step, point.value) for point in self.client.get_metric_history(run_id, key))

    def artifacts(self, run, folder=None):
        found = self.client.list_artifacts(self.of(run).info.run_id, folder)
        return sorted(p for f in found for p in (self.artifacts(run, f.path) if f.is_dir else [f.path]))

    def artifact(self, run, name):
        with tempfile.TemporaryDirectory() as folder:
            return Path(self.client.download_artifacts(self.of(run).info.run_id, name, folder)).read_bytes()


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("MLFLOW_TRACKING_URI", "ONWARD_RUNS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(destinations, "warned_obstacles", set())
    return tmp_path


@pytest.fixture
def trainee(project):
    return lambda name="run_0", config=None, **details: Trainee(project / "runs" / name, config, **details)


@pytest.fixture(scope="session")
def empty_store(tmp_path_factory):
    """Making a store takes seconds, so tests copy this one."""
    file = tmp_path_factory.mktemp("empty") / "mlflow.db"
    open_store(f"sqlite:///{file}", Activity())
    return file


@pytest.fixture
def reader():
    return Reader


@pytest.fixture
def store(project, empty_store):
    """The project's default store."""
    return Reader(f"sqlite:///{shutil.copy(empty_store, project)}")


@pytest.fixture(params=["mlflow", "toy"])
def tracked(request, project, trainee, sync):
    """Each tracker in turn, behind what the tests need of it. Its `trainee`s name it in their config."""
    if request.param == "mlflow":
        store = request.getfixturevalue("store")
        name, config = "mlflow", {}

        def shown(run):
            found = store.of(run)
            assert found.info.run_id == run.read().mlflow_run_id
            assert found.info.status == _MLFLOW_STATUSES[found.data.tags["onward.status"]]
            parent = found.data.tags.get("mlflow.parentRunId")
            return {
                "status": found.data.tags["onward.status"],
                "lr": float(found.data.tags.get("lr", found.data.params["lr"])),
                "sweep": parent and store.client.get_run(parent).info.run_name,
            }

        curve, files, count = store.curve, store.artifacts, lambda run: len(store.runs())
    else:
        name, config = "toy.Folder", {"mlflow": {"live": False}, "mirrors": [request.getfixturevalue("toy")]}
        curve, shown, files, count = (
            partial(each, project / "toy")
            for each in (toy_tracker.curve, toy_tracker.shown, toy_tracker.files, toy_tracker.count)
        )
    return SimpleNamespace(
        name=name,
        config=config,
        trainee=lambda place="run_0", **details: trainee(place, config, **details),
        sync=partial(sync, to=name),
        curve=curve,
        shown=shown,
        files=files,
        count=count,
    )


@pytest.fixture
def toy(project, monkeypatch):
    """Puts the toy tracker's module in the project, as a user's own would lie."""
    shutil.copy(toy_tracker.__file__, project / "toy.py")
    monkeypatch.syspath_prepend(project)
    sys.modules.pop("toy", None)  # the toy launcher's module has that name too
    yield {"_target_": "toy.Folder", "folder": str(project / "toy")}
    sys.modules.pop("toy", None)


@pytest.fixture
def sync():
    def sync(*runs, uri=None, to="mlflow"):
        syncing = Sync(destinations.named(to, uri=uri, packager=PACKAGER, syncing=True))
        syncing.update(runs)
        return not syncing.failed

    return sync


@pytest.fixture
def said():
    """The lines that Onward logs."""
    lines, handler, log = [], logging.Handler(), logging.getLogger("onward")
    handler.emit = lambda record: lines.append(record.getMessage())
    level = log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    yield lines
    log.removeHandler(handler)
    log.setLevel(level)


@pytest.fixture
def training_script(project):
    """Trains for twelve updates in the run directory, and with the `mlflow` settings in JSON, that it is given."""
    (project / "job.py").write_text(_SCRIPT)
    return project / "job.py"


@pytest.fixture
def eventually():
    return wait_for


class RealServer:
    def __init__(self, file, port):
        self.port = port
        self.uri, self._file, self._stack = f"http://127.0.0.1:{self.port}", file, ExitStack()

    def start(self):
        self._stack.enter_context(ui.serving(f"sqlite:///{self._file}", self.port))

    def stop(self):
        self._stack.close()


@pytest.fixture(scope="session")
def real_server(tmp_path_factory, empty_store):
    """`mlflow server`, on loopback."""
    with reserved_port() as port:
        running = RealServer(shutil.copy(empty_store, tmp_path_factory.mktemp("server")), port)
        running.start()
        yield running
        running.stop()


@pytest.fixture
def proxy(real_server):
    """Stands before the real server. Its `fault(path)` gives `error`, `lose`, `hang`, `forbid` or None."""
    closing = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            size, body = int(self.headers.get("Content-Length", 0)), bytearray()
            while piece := self.rfile.read(min(size - len(body), 1 << 18)):
                body += piece
                time.sleep(len(piece) / front.bytes_per_second)
            front.requests.append((self.path, body))
            fault = front.fault(f"{self.command} {self.path}")
            if fault == "hang":
                closing.wait()
                return
            if fault in ("error", "forbid"):
                code, content = 503 if fault == "error" else 403, json.dumps({"message": fault}).encode()
            else:
                behind = http.client.HTTPConnection("127.0.0.1", real_server.port)
                behind.request(self.command, self.path, body, dict(self.headers))
                reply = behind.getresponse()
                code, content = reply.status, reply.read()
                behind.close()
            if fault != "lose":
                self.send_response(code)
                self.send_header("Content-Length", str(len(content)))
                self.end_headers()
                self.wfile.write(content)

        do_GET = do_POST = do_PUT = do_DELETE = answer

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as front:
        front.uri, front.requests = f"http://127.0.0.1:{front.server_port}", []
        front.fault, front.bytes_per_second = lambda path: None, float("inf")
        threading.Thread(target=front.serve_forever, args=[0.02], daemon=True).start()
        yield front
        closing.set()
        front.shutdown()
