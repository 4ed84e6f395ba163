"""MLflow's UI: serves it on loopback, and prepares its first page."""

import json
import logging
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

from onward import signals
from onward.errors import InputError, RunError
from onward.run.directory import Run, find_runs
from onward.tracking.copier import Activity, explain, read_run
from onward.tracking.mlflow import description, names, shadows_mlflow, uris
from onward.tracking.mlflow.destination import open_store
from onward.tracking.tracker import TrackedRun, conceal

if TYPE_CHECKING:
    from mlflow.entities import Run as MlflowRun

log = logging.getLogger(__name__)

HOST = "127.0.0.1"
_USUAL_PORT = 5000
_VIEW = "onward"
_MOST_IMAGES = 8


def free_port(wanted: int | None) -> int:
    """`wanted` if it is free. Without a wish, the usual port, or any if that is taken."""
    if wanted is not None and not 0 <= wanted < 1 << 16:
        raise InputError(f"--port {wanted} is not a port. Choose one from 1024 to 65535.")
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((HOST, _USUAL_PORT if wanted is None else wanted))
        except OSError as error:
            if wanted is not None:
                raise InputError(
                    f"Port {wanted} cannot be used: {error.strerror}. Choose another, or leave out --port."
                ) from None
            probe.bind((HOST, 0))
        return int(probe.getsockname()[1])


@contextmanager
def serving(uri: str, port: int) -> Iterator[Callable[[], None]]:
    """Entered once the server answers. Gives a function that raises if it has stopped."""
    file = uris.sqlite_file(uri)
    artifacts = (file.parent if file else Path.cwd()) / "mlartifacts"
    command = [sys.executable, "-m", "mlflow", "server", "--host", HOST, "--port", str(port)]
    command += ["--workers", "1", "--artifacts-destination", str(artifacts)]
    search = map(os.path.abspath, filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)))
    environment = {
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",  # half a dozen processes, for LLM judges
        **os.environ,
        "MLFLOW_BACKEND_STORE_URI": uri,  # not an argument, where `ps` would show its password
        "PYTHONPATH": os.pathsep.join(folder for folder in search if not shadows_mlflow(folder)),
    }
    # An empty working directory, so that no file of the user's is imported in place of a library.
    with tempfile.TemporaryDirectory() as folder, Path(folder, "output").open("wb") as output:
        process: subprocess.Popen[bytes] | None = None

        def check() -> None:
            if process is not None and process.poll() is not None:
                lines = Path(output.name).read_text(errors="replace").strip().splitlines()
                raise RunError(f"The MLflow UI has stopped: {conceal(' '.join(lines[-3:]), {})}")

        try:
            # Deaf to Ctrl-C, or its first process would die and leave the others without a trail to them.
            with signals.blocked():
                process = subprocess.Popen(
                    command,
                    cwd=folder,
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                )
            while not _answers(port):
                check()
                time.sleep(0.2)
            yield check
        finally:
            if process is not None and process.poll() is None:
                with signals.blocked():
                    _kill_tree(psutil.Process(process.pid))
                    process.wait()


def _answers(port: int) -> bool:
    with closing(HTTPConnection(HOST, port, timeout=2)) as connection, suppress(OSError, HTTPException):
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


def _kill_tree(process: psutil.Process) -> None:
    with suppress(psutil.NoSuchProcess):
        process.suspend()  # so that it starts no child after they have been listed
        for child in process.children():
            _kill_tree(child)
        process.kill()
        while process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.01)


def first_page(run: Run, uri: str) -> str:
    """The end of the UI's address for the list that `run` is in, if it has reached the store yet."""
    store = open_store(uri, Activity())
    from mlflow.exceptions import MlflowException

    from onward.tracking.mlflow.tracker import find

    tracked = read_run(run, run.read().status)
    if (found := find(store, tracked)) is None:
        return ""
    experiment = found.info.experiment_id
    page = f"#/experiments/{experiment}/runs?workflowType=machine_learning"
    view = json.dumps(_view(tracked, found))
    try:
        store.write(store.client.set_experiment_tag, experiment, f"mlflow.sharedViewState.{_VIEW}", view)
    except MlflowException as error:
        log.info(f"The store does not take a view of the charts: {explain(error, tracked.config)}")
        return page
    return f"{page}&compareRunsMode=CHART&viewStateShareKey={_VIEW}"


def _view(run: TrackedRun, newest: "MlflowRun") -> dict[str, Any]:
    """The runs ranked, with their losses on top. In any order but by date, the UI lists a sweep's runs unfolded."""
    metric, mode = description.rule(run.config)
    validated = any(name.startswith("val") for name in newest.data.metrics) or not newest.data.metrics
    shown = dict.fromkeys([names.key(metric), "val/loss", "train/loss"] if validated else ["train/loss"])
    order = names.best_key(metric) if validated else "train/loss"
    chart = {"type": "LINE", "metricSectionId": _VIEW, "isGenerated": False, "deleted": False}
    chart |= {"xAxisKey": "step", "scaleType": "linear", "lineSmoothness": 0, "range": {}}
    section = {"display": True, "isReordered": True, "columns": 1, "cardHeight": 300}
    charts = [{**chart, "uuid": key, "metricKey": key, "displayName": key} for key in shown]
    sections = [{"uuid": _VIEW, "name": "Losses", **section}]
    is_swept = run.sweep is not None and validated
    if images := _images(find_runs(run.path.parent) if is_swept else [run.directory]):
        # MLflow's own card hides the picture behind every param, and opens at step 0, where there is none.
        card = {"type": "IMAGE", "metricSectionId": "images", "isGenerated": False, "showRunParams": False}
        charts += [{**card, "uuid": f"image {key}", "imageKeys": [key], "step": step} for key, step in images]
        sections.append({"uuid": "images", "name": "Images", **section, "cardHeight": 400})
    columns = [f"metrics.`{order}`", "attributes.`Models`"]
    view = {
        "orderByKey": f"tags.`{names.RANK}`" if is_swept else columns[0],
        "orderByAsc": is_swept or mode == "min" or not validated,
        "selectedColumns": [f"tags.`{names.MEAN}`", *columns] if is_swept else columns,
        "isAccordionReordered": True,
        "compareRunSections": sections,
        "compareRunCharts": charts,
    }
    if pipeline := newest.data.tags.get(names.PIPELINE):
        only = f"tags.`{names.PIPELINE}` = '{pipeline}'"
        view |= {"searchFilter": only, "orderByKey": f"tags.`{names.ORDER}`", "orderByAsc": True}
    return view


def _images(runs: list[Run]) -> list[tuple[str, int]]:
    """Each one's key in MLflow, and the newest step that all runs with it have reached."""
    shared: dict[str, int] = {}
    for run in runs:
        paths = [path for path in run.media.glob("*/**/step_*.png") if path.stem[5:].isdecimal()]
        newest = {path.parent.relative_to(run.media).as_posix(): int(path.stem[5:]) for path in sorted(paths)}
        shared |= {name: min(step, shared.get(name, step)) for name, step in newest.items()}
    return [(names.key(name, 150), step) for name, step in shared.items()][:_MOST_IMAGES]
