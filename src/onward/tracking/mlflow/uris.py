"""Which MLflow store a run belongs to, and whether to fill it live. Imports no mlflow."""

import logging
import os
import re
from collections.abc import Mapping
from difflib import get_close_matches
from functools import cache
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import psutil

from onward.config import resolvers, secrets
from onward.errors import InputError
from onward.run.directory import Run
from onward.tracking.tracker import conceal

log = logging.getLogger(__name__)

DATABASES = ("sqlite", "postgresql", "mysql", "mssql")

_BUILT_IN = ("http", "https", "databricks", *DATABASES)
# Where MLflow keeps artifacts or models, and never runs.
_NOT_FOR_TRACKING = ("s3", "gs", "r2", "wasbs", "abfss", "hdfs", "viewfs", "ftp", "sftp", "dbfs", "uc")
_PLUGINS = {"arn": "sagemaker-mlflow", "azureml": "azureml-mlflow"}
_SQLITE = re.compile(r"(sqlite(?:\+\w+)?:///)([^?]*)(.*)", re.DOTALL)
_NETWORK_DISK = re.compile(
    r"(fuse\.)?(nfs\d?|lustre|gpfs|beegfs|ceph(fs|-fuse)?|glusterfs|panfs|wekafs|afs|cifs|smb\w*|sshfs"
    r"|virtiofs|9p|daos|dfuse|juicefs|pvfs2|quobyte|dvs|s3fs|gcsfuse|rclone)"
)


def setting(config: dict[str, Any], name: str) -> Any:
    """`mlflow.<name>`, resolved alone: a variable that another key needs may not be set in this shell."""
    return resolvers.resolve({**config, "_": (config.get("mlflow") or {}).get(name)}, "_")


def tracking_uri(run: Run) -> str:
    """The run's own store. It may hold a password, so show it through `conceal`."""
    record = run.read()
    uri = setting(run.config(), "uri")
    if uri is None:
        store = Path(record.launch_dir) / "mlflow.db"
        if record.mlflow_uri in (None, f"sqlite:///{store}"):
            if not store.parent.is_dir():
                nearby = (folder / store.name for folder in run.path.parents)
                store = next(filter(Path.is_file, nearby), Path.cwd() / store.name)
                _log_move_once(record.launch_dir, store)
            return f"sqlite:///{_quoted(store)}"
        uri = resolvers.resolve({"The MLflow store": record.mlflow_uri}, "The MLflow store")
    return absolute(str(uri), run.launch_dir())


@cache
def _log_move_once(old: str, store: Path) -> None:
    log.info(f"The launch directory {old} is gone, so the MLflow store is {store}.")


def absolute(uri: str, start: Path) -> str:
    """`uri`, with a relative SQLite path taken from `start`."""
    if match := _SQLITE.fullmatch(uri):
        file = os.path.normpath(start / os.path.expanduser(unquote(match[2])))
        return f"{match[1]}{_quoted(file)}{match[3]}"
    return uri


def sqlite_file(uri: str) -> Path | None:
    match = _SQLITE.fullmatch(uri)
    return Path(unquote(match[2])) if match else None


def _quoted(file: Path | str) -> str:
    return str(file).replace("%", "%25").replace("?", "%3F")


def scheme(uri: str) -> str:
    """The kind of store, without a database's driver."""
    return uri.partition(":")[0].partition("+")[0]


def check_config(config: Mapping[str, Any]) -> None:
    """Refuse the store that a job names, or that the environment gives it."""
    if secrets.find(str(config["mlflow"]["uri"])):
        raise InputError(
            "mlflow.uri holds a password, which would be written to the run's files. Use MLFLOW_TRACKING_USERNAME "
            "and MLFLOW_TRACKING_PASSWORD, or write ${oc.env:NAME} in its place."
        )
    if uri := resolvers.resolve(config, "mlflow")["uri"] or os.environ.get("MLFLOW_TRACKING_URI"):
        check_uri(uri)


def check_uri(uri: str) -> None:
    """Refuse a URI that MLflow cannot track to. An unknown scheme may be a plugin's, and is passed on."""
    kind = scheme(uri)
    rest = uri.partition("://")[2]
    if kind == "sqlite":
        match = _SQLITE.fullmatch(uri)
        if not match or match[2] in ("", ":memory:") or os.path.isdir(os.path.expanduser(match[2])):
            problem = "names no database file"
        else:
            return
    elif uri in ("databricks", "databricks://") or (rest and kind in _BUILT_IN):
        if re.fullmatch(r"([^/]*@)?(\[.*\]|[^/:?]*)(:\d+)?([/?].*)?", rest) and not (
            kind.startswith("http") and rest[0] in "/:"
        ):
            return
        problem = "has no valid host and port"
    elif _has_plugin(uri) or uri.startswith("arn:"):
        return
    elif not rest or kind == "file":
        problem = "names a folder, and MLflow no longer tracks to plain files"
    elif meant := get_close_matches(kind.lower(), _BUILT_IN, n=1, cutoff=0.8):
        problem = f"has a scheme that MLflow does not track to (did you mean {meant[0]}?)"
    elif kind in _NOT_FOR_TRACKING or not re.fullmatch(r"[a-zA-Z][\w.-]*", kind):
        problem = "has a scheme that MLflow does not track to"
    else:
        return
    raise InputError(
        f"The MLflow URI {conceal(uri, {})} {problem}. "
        "Set mlflow.uri or MLFLOW_TRACKING_URI to one like sqlite:///mlflow.db or http://host:5000."
    )


def _has_plugin(uri: str) -> bool:
    return ":" in uri and scheme(uri).lower() in entry_points(group="mlflow.tracking_store").names


def describe_missing_plugin(uri: str) -> str:
    kind = scheme(uri)
    cure = f"Run `pip install {_PLUGINS[kind]}`" if kind in _PLUGINS else "Install one, or correct the URI"
    return f"MLflow has no plugin for URIs that start with {kind}:. {cure}."


def describe_missing_library(uri: str) -> str | None:
    if find_spec("mlflow") is None:
        return "MLflow is not installed. Run `pip install mlflow`."
    if scheme(uri) in DATABASES and not (find_spec("sqlalchemy") and find_spec("alembic")):
        kind = "SQLite" if sqlite_file(uri) else "database"
        return (
            f"A {kind} store needs more than mlflow-skinny. "
            "Run `pip install mlflow`, or set mlflow.uri to a tracking server."
        )
    return None


def describe_bad_experiment(uri: str, config: dict[str, Any]) -> str | None:
    if scheme(uri) != "databricks" or str(setting(config, "experiment") or "").strip().startswith("/"):
        return None
    return "Databricks needs an absolute experiment path. Set mlflow.experiment=/Users/you@example.com/name."


def describe_obstacle(uri: str, config: dict[str, Any]) -> str | None:
    """Why no mirror in this environment could fill the store, as far as that shows without asking it."""
    if scheme(uri) not in _BUILT_IN and not _has_plugin(uri):
        return describe_missing_plugin(uri)
    return describe_missing_library(uri) or describe_bad_experiment(uri, config)


def is_live(run: Run) -> bool:
    """Whether attempts mirror as they train."""
    if (live := setting(run.config(), "live")) is not None:
        return str(live).lower() not in ("false", "no", "off", "0")  # from the environment it is text
    return not is_kept_off_network_disk(run)


def is_kept_off_network_disk(run: Run) -> bool:
    """Whether `mlflow.live` is left open, and the store is SQLite, whose locks cannot be trusted between hosts."""
    if setting(run.config(), "live") is not None or (file := sqlite_file(tracking_uri(run))) is None:
        return False
    kinds = {Path(disk.mountpoint): disk.fstype for disk in psutil.disk_partitions(all=True)}
    kind = next((kinds[folder] for folder in file.resolve().parents if folder in kinds), "")
    return _NETWORK_DISK.fullmatch(kind) is not None
