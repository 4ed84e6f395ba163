"""An MLflow store, through the few calls that the mirror needs. Each can be repeated without harm."""

import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import ParamSpec, TypeVar
from urllib.parse import unquote, urlsplit

from mlflow import MlflowClient
from mlflow.entities import Experiment, Metric, Param, RunTag, ViewType
from mlflow.entities import Run as MlflowRun
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from mlflow.store.artifact.local_artifact_repo import LocalArtifactRepository
from mlflow.tracking.registry import UnsupportedModelRegistryStoreURIException
from mlflow.utils.credentials import read_mlflow_creds

from onward.errors import InputError
from onward.retrying import retry
from onward.run import files
from onward.tracking.bookkeeping import digest
from onward.tracking.copier import Activity
from onward.tracking.mlflow import names, uris
from onward.tracking.tracker import Point

P = ParamSpec("P")
T = TypeVar("T")

NAME = "mlflow.runName"
NOTE = "mlflow.note.content"
STATUSES = {
    "queued": "SCHEDULED",
    "running": "RUNNING",
    "finished": "FINISHED",
    "waiting": "SCHEDULED",  # at a rung
    "pruned": "FINISHED",
    "failed": "FAILED",
    "paused": "KILLED",
    "lost": "KILLED",
}

_TIMEOUT = "MLFLOW_HTTP_REQUEST_TIMEOUT"
# A proxy may take a whole file at once, and is then silent while it passes that on.
_PROXY_BYTES_PER_SECOND = 1_000_000
_UPLOAD_SECONDS = 120  # MLflow's own timeout

# The UI would open an experiment on its page for LLM traces. Older versions heed the kind; newer ones
# go by a switch that the browser remembers, but show the note.
_EXPERIMENT_TAGS = {
    "mlflow.experimentKind": "custom_model_development",
    NOTE: "Trained with Onward. To see the runs, choose Model training at the top left.",
}


class Store:
    """Owns the client of one store, and reports each call that succeeds as progress."""

    def __init__(self, uri: str, activity: Activity) -> None:
        self.uri = uri
        self.activity = activity
        self._artifact_location: str | None = None
        # The SQL libraries are imported late, since mlflow-skinny comes without them.
        if uris.scheme(uri) in uris.DATABASES:
            from onward.tracking.mlflow import databases

            if file := uris.sqlite_file(uri):
                self.client = databases.open_file(file, "".join(uri.partition("?")[1:]), activity)
                self._artifact_location = databases.artifact_location(file)
            else:
                self.client = databases.open_server(uri, activity)
        else:
            try:
                self.client = MlflowClient(uri)
            except UnsupportedModelRegistryStoreURIException:  # which it raises for tracking too
                raise InputError(uris.describe_missing_plugin(uri)) from None

    def user(self) -> str | None:
        """The name under which a server's basic authentication knows this process."""
        parts = urlsplit(self.uri)
        # A name with no password may be a token.
        return unquote(parts.username) if parts.username and parts.password else read_mlflow_creds().username

    def experiments(self, name: str) -> list[Experiment]:
        """Those made for `name`. A deleted one keeps its name, so `name (2)` follows it, and so on."""
        found: list[Experiment] = []
        while not found or found[-1].lifecycle_stage != "active":
            if (next_one := self.read(self.client.get_experiment_by_name, _nth(name, found))) is None:
                break
            found.append(next_one)
        return found

    def active_experiment(self, name: str) -> str:
        """The id of the experiment that new runs go to, made if need be."""
        found = self.experiments(name)
        if found and found[-1].lifecycle_stage == "active":
            return str(found[-1].experiment_id)
        artifacts = self._artifact_location
        try:
            return self.write(self.client.create_experiment, _nth(name, found), artifacts, _EXPERIMENT_TAGS)
        except MlflowException:
            if len(self.experiments(name)) == len(found):  # else another run has just made it
                raise
            return self.active_experiment(name)

    def get(self, run_id: str) -> MlflowRun | None:
        try:
            return self.read(self.client.get_run, run_id)
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None

    def search(self, experiments: list[str], tag: str, identity: str) -> list[MlflowRun]:
        """The runs whose `tag` is an id, oldest first. Deleted ones are among them."""
        if not experiments:
            return []
        query = f"tags.`{tag}` = '{names.key(identity)}'"  # a key has no quotes
        order = ["attributes.start_time ASC"]
        search = partial(self.client.search_runs, experiments, query, ViewType.ALL, order_by=order)
        pages = [self.read(search)]
        while pages[-1].token:
            pages.append(self.read(search, page_token=pages[-1].token))
        return [run for page in pages for run in page]

    def active(self, experiment: str, tag: str, identity: str) -> MlflowRun | None:
        """The oldest such run that is not deleted."""
        found = self.search([experiment], tag, identity)
        return next((each for each in found if each.info.lifecycle_stage == "active"), None)

    def create(self, experiment: str, name: str, started: float, tags: dict[str, str]) -> MlflowRun:
        """Tried once: after a failure the run may exist, so the caller must search for it again."""
        created = self.client.create_run(experiment, int(started * 1000), tags, names.value(name, 200))
        self.activity.stored()
        return created

    def log(self, run_id: str, points: list[Point], tags: dict[str, str]) -> None:
        """The client splits a batch that is too large, and sends `tags` with its first part."""
        if points or tags:
            metrics = [Metric(name, value, int(when * 1000), step) for name, step, when, value in points]
            run_tags = [RunTag(key, value) for key, value in tags.items()]
            self.write(self.client.log_batch, run_id, metrics, tags=run_tags, synchronous=True)

    def add_params(self, run_id: str, params: dict[str, str]) -> None:
        batch: list[Param] = []
        size = 0
        for number, (key, value) in enumerate(params.items(), 1):
            batch.append(Param(key, value))
            size += len(key) + len(value)
            if size > 50_000 or number == len(params):  # well within a request's 1 MB, in any script
                self.write(self.client.log_batch, run_id, params=batch, synchronous=True)
                batch = []
                size = 0

    def set_tags(self, run_id: str, tags: dict[str, str]) -> None:
        self.log(run_id, [], tags)

    def set_status(self, run_id: str, status: str, when: float) -> None:
        """`status` is MLflow's. `when` is the end time, where it has one."""
        if status in ("RUNNING", "SCHEDULED"):
            self.write(self.client.update_run, run_id, status)
        else:
            self.write(self.client.set_terminated, run_id, status, int(when * 1000))

    def rename(self, run_id: str, name: str) -> None:
        self.write(self.client.update_run, run_id, name=names.value(name, 250))

    def label(self, run_id: str, key: str, text: str, first: str = "") -> None:
        """Set the `NAME` or `NOTE`, unless someone has edited it in the UI. `first` is what the run was made with."""
        if (stored := self.get(run_id)) is None:
            return
        text = names.value(text, 250 if key == NAME else 5000)
        ours = names.hidden(key.rpartition(".")[2])
        now = stored.data.tags.get(key, "")
        if now != text and (now in ("", first) or digest(now) in stored.data.tags.get(ours, "")):
            # Both, so that a kill between the two calls leaves either text recognised.
            self.set_tags(run_id, {ours: f"{digest(now)} {digest(text)}"})
            if key == NAME:
                self.rename(run_id, text)
            else:
                self.set_tags(run_id, {key: text})

    def upload(self, location: str, file: Path, folder: str, source: Path) -> None:
        """Into an artifact `location`. Beside a SQLite file, it is no more readable than its `source`."""
        repository = get_artifact_repository(location, tracking_uri=self.uri)
        silence = file.stat().st_size / _PROXY_BYTES_PER_SECOND
        usual = os.environ[_TIMEOUT]
        timeout = max(int(usual), _UPLOAD_SECONDS + round(4 * silence))

        def send() -> None:
            os.environ[_TIMEOUT] = str(timeout)  # MLflow takes it in no other way
            try:
                with self.activity.awaiting(silence):
                    repository.log_artifact(str(file), folder or None)
            finally:
                os.environ[_TIMEOUT] = usual

        _retry(send, timeout, (0.1, 0.5, 2.0))
        self.activity.stored()
        if self._artifact_location and isinstance(repository, LocalArtifactRepository):
            files.keep_private(source, Path(repository.artifact_dir, folder, file.name))

    def read(self, call: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        result = _retry(partial(call, *args, **kwargs), 2, (0.05, 0.2, 0.5))
        self.activity.prepared()
        return result

    def write(self, call: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        result = self.read(call, *args, **kwargs)
        self.activity.stored()
        return result


def _retry(call: Callable[[], T], seconds: float, pauses: tuple[float, ...]) -> T:
    """Rides out a hiccup. A failure that comes after `seconds`, or a refusal, is not worth another try."""
    started = time.monotonic()

    def may_pass(error: Exception) -> bool:
        if not isinstance(error, MlflowException) or time.monotonic() - started > seconds:
            return False
        status: int = error.get_http_status_code()
        return status >= 500 or status == 429

    return retry(call, may_pass, pauses)


def is_forbidden(error: MlflowException) -> bool:
    return bool(error.error_code == "PERMISSION_DENIED")


def _nth(name: str, earlier: list[Experiment]) -> str:
    return f"{name} ({len(earlier) + 1})" if earlier else name
