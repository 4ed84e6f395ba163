"""A run's best checkpoint as a logged model. Each step can be repeated, so a kill leaves no second one."""

import atexit
import json
import logging
import os
import re
import subprocess
import tempfile
import warnings
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from mlflow.entities import LoggedModel, LoggedModelOutput, Metric
from mlflow.entities import Run as MlflowRun
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from onward.checkpoint import result
from onward.run.checkpoints import Checkpoint, DamagedError
from onward.run.directory import Run
from onward.tracking import HOME
from onward.tracking.bookkeeping import digest
from onward.tracking.mlflow import description, names, uris
from onward.tracking.mlflow.artifacts import WEIGHTS_LIMIT_BYTES
from onward.tracking.mlflow.store import Store
from onward.tracking.tracker import TrackedRun

log = logging.getLogger(__name__)

TAG = "onward.model"  # of the run: the model's URI, or why there is none
_WEIGHTS = names.hidden("weights")  # of the run and of the model: which checkpoint


def update(
    run: TrackedRun, store: Store, target: MlflowRun, packager: Sequence[str], *, insist: bool
) -> None:
    """With `insist`, a model that could not be packaged, or whose files are gone, is tried again."""
    if "model" in run.config and not packager:
        return
    mode = uris.setting(run.config, "checkpoints") or "weights"
    checkpoints = run.directory.checkpoints
    best = next(iter(checkpoints.ranked() or checkpoints.all()[::-1]), None)
    if best is None or mode == "none" or (mode != "full" and best.weight_bytes() > WEIGHTS_LIMIT_BYTES):
        return
    run_id = target.info.run_id
    stamp = digest(repr([best.step, [best.files[name]["sha256"] for name in best.weight_files()]]))
    tags = (store.get(run_id) or target).data.tags
    done = tags.get(_WEIGHTS) == stamp
    if done and not insist:
        return
    if "model" not in run.config:
        return store.set_tags(run_id, {_WEIGHTS: stamp, TAG: "none: only its script can build the model"})
    try:
        query = f"source_run_id = '{run_id}'"
        found = store.read(store.client.search_logged_models, [target.info.experiment_id], query)
    except MlflowException as error:
        if error.error_code not in ("ENDPOINT_NOT_FOUND", "NOT_IMPLEMENTED", "FEATURE_DISABLED"):
            raise
        return store.set_tags(run_id, {_WEIGHTS: stamp, TAG: "none: this store has no logged models"})
    model = next((each for each in found if each.tags.get(_WEIGHTS) == stamp), None)
    if done and model is None and tags.get(TAG, "").startswith("models:"):
        return  # someone has deleted it
    if model is None or model.status != "READY" or not _has_files(store, model):
        with tempfile.TemporaryDirectory() as scratch:
            with store.activity.working():
                answer = _package(tuple(packager), run.directory, Path(scratch))
            if "error" in answer:
                cause = " ".join(run.conceal(answer["error"]).split())[:400]
                if not done:
                    log.warning(
                        f"{run.directory} has no logged model in MLflow, since that cannot be packaged. {cause}"
                    )
                return store.set_tags(run_id, {_WEIGHTS: stamp, TAG: names.value(f"none: {cause}")})
            for warning in answer["warnings"]:
                log.warning(warning)
            name = re.sub(r"[^\w-]", "-", f"{run.name[-200:]}-step_{best.step}")
            own = {_WEIGHTS: stamp, "mlflow.user": description.owner(run.path), "onward.step": str(best.step)}
            create = store.client.create_logged_model  # tried once, since after a failure the model may exist
            model = model or create(target.info.experiment_id, name, run_id, own, description.params(run))
            _upload(store, model, Path(scratch), answer, best.path)
    elif done:
        return
    _link(store, run_id, model, best)
    for older in found:
        if older.model_id != model.model_id and _WEIGHTS in older.tags and not _is_registered(store, older):
            store.write(store.client.delete_logged_model, older.model_id)
    store.set_tags(run_id, {_WEIGHTS: stamp, TAG: f"models:/{model.model_id}"})


def _has_files(store: Store, model: LoggedModel) -> bool:
    repository = get_artifact_repository(model.artifact_location, tracking_uri=store.uri)
    return "MLmodel" in [each.path for each in store.read(repository.list_artifacts)]


def _is_registered(store: Store, model: LoggedModel) -> bool:
    """True also if the registry cannot be asked."""
    if "mlflow.modelVersions" in model.tags:
        return True
    queries = f"source_path LIKE '%{model.model_id}%'", f"run_id = '{model.source_run_id}'"
    try:
        versions = [
            each for query in queries for each in store.read(store.client.search_model_versions, query)
        ]
    except MlflowException:
        return True
    sources = [f"{each.source} {each.model_id}" for each in versions]
    return any(model.model_id in source or "runs:/" in source for source in sources)


@cache
def _worker(command: tuple[str, ...]) -> "subprocess.Popen[str]":
    """Packaging takes torch and the user's code. One process does it for every run, and ends with this one."""
    variables = {
        name: value for name, value in os.environ.items() if name not in ("WORLD_SIZE", "SLURM_PROCID")
    }
    if path := variables.get("PYTHONPATH"):  # the worker starts in another folder
        variables["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, path.split(os.pathsep)))
    worker = subprocess.Popen(
        command,
        cwd=HOME,
        env=variables,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
    )
    atexit.register(worker.kill)
    return worker


def _package(command: tuple[str, ...], run: Run, scratch: Path) -> dict[str, Any]:
    """The packager's answer, or else an `error`. Only now is the result verified, which reads all of it."""
    try:
        checkpoint = result.checkpoint_of(run)
    except DamagedError as error:
        return {"error": str(error)}
    if _worker(command).poll() is not None:
        _worker.cache_clear()
    worker = _worker(command)
    assert worker.stdin and worker.stdout
    print(json.dumps([str(run.path), str(checkpoint.path), str(scratch)]), file=worker.stdin, flush=True)
    line = worker.stdout.readline()
    return dict(json.loads(line)) if line else {"error": "The process that loads torch has ended early."}


def _upload(store: Store, model: LoggedModel, scratch: Path, answer: dict[str, Any], source: Path) -> None:
    import mlflow.pyfunc  # takes seconds, which a mirror's start should not
    from mlflow.models import Model, ModelSignature
    from mlflow.types import ParamSchema, ParamSpec

    writing = ParamSchema(
        [
            ParamSpec("tokens", "long", answer["tokens"] or 0),
            ParamSpec("temperature", "double", 0.0),
            ParamSpec("finish_reason", "boolean", False),
        ]
    )
    folder = scratch / "model"
    with store.activity.working(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*input example")  # which would upload a sample of the data
        mlflow.pyfunc.save_model(
            str(folder),
            loader_module="onward_model",
            data_path=str(scratch / "checkpoint"),
            code_paths=[str(each) for each in (scratch / "code").iterdir()],
            pip_requirements=answer["requirements"],
            signature=ModelSignature(params=writing) if answer["tokens"] else None,
            mlflow_model=Model(model.artifact_location, model.source_run_id, model_id=model.model_id),
        )
    # The file that makes it a model goes last.
    for path in sorted(filter(Path.is_file, folder.rglob("*")), key=lambda each: each.name == "MLmodel"):
        store.upload(model.artifact_location, path, "/".join(path.parent.relative_to(folder).parts), source)
    store.write(store.client.finalize_logged_model, model.model_id, "READY")


def _link(store: Store, run_id: str, model: LoggedModel, best: Checkpoint) -> None:
    """The points are the run's own, to the millisecond, so its curves gain none."""
    stored = store.get(run_id)
    assert stored is not None
    outputs = stored.outputs.model_outputs if stored.outputs else []
    if model.model_id not in [each.model_id for each in outputs]:
        store.write(store.client.log_outputs, run_id, [LoggedModelOutput(model.model_id, best.step)])
    points = []
    for key in stored.data.metrics:
        if key.startswith(("val/", "test/")) or key == names.key(best.metric):
            history = sorted(store.write(store.client.get_metric_history, run_id, key), key=lambda p: p.step)
            points += history[-1:] if key.startswith("test/") else [p for p in history if p.step == best.step]
    linked = [Metric(p.key, p.value, p.timestamp, p.step, model_id=model.model_id) for p in points]
    if linked:
        store.write(store.client.log_batch, run_id, linked, synchronous=True)
