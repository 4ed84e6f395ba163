"""Which MLflow store a run belongs to, and whether to fill it live. Imports no mlflow."""

import logging
import os
import re
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import psutil

from onward.errors import InputError
from onward.runs.directory import Run
from onward.settings import resolvers, trees

log = logging.getLogger(__name__)

DATABASES = ("sqlite", "postgresql", "mysql", "mssql")

_SQLITE = re.compile(r"(sqlite(?:\+\w+)?:///)([^?]*)(.*)", re.DOTALL)
_NETWORK_DISK = re.compile(
    r"(fuse\.)?(nfs\d?|lustre|gpfs|beegfs|ceph(fs|-fuse)?|glusterfs|panfs|wekafs|afs|cifs|smb\w*|sshfs)"
)
_CREDENTIALS = ["${oc.env:MLFLOW_TRACKING_TOKEN}", "${oc.env:MLFLOW_TRACKING_PASSWORD}"]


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


def conceal(text: str, config: dict[str, Any]) -> str:
    """`text` without what `config` takes from the environment, and without MLflow's own credentials."""
    text = trees.redact(text, {"config": config, "credentials": _CREDENTIALS})
    return re.sub(r"(?<=://)[^/\s]+@", "***@", text)


def check_uri(uri: str) -> None:
    """Refuse a URI that MLflow cannot track to."""
    scheme, _, rest = uri.partition("://")
    if scheme.partition("+")[0] == "sqlite":
        match = _SQLITE.fullmatch(uri)
        if not match or match[2] in ("", ":memory:") or os.path.isdir(os.path.expanduser(match[2])):
            problem = "names no database file"
        else:
            return
    elif scheme == "databricks" or (rest and scheme.partition("+")[0] in ("http", "https", *DATABASES)):
        if re.fullmatch(r"([^/]*@)?(\[.*\]|[^/:?]*)(:\d+)?([/?].*)?", rest) and not (
            scheme.startswith("http") and rest[0] in "/:"
        ):
            return
        problem = "has no valid host and port"
    elif rest and scheme != "file":
        problem = "has a scheme that MLflow does not track to"
    else:
        problem = "names a folder, and MLflow no longer tracks to plain files"
    raise InputError(
        f"The MLflow URI {conceal(uri, {})} {problem}. "
        "Set mlflow.uri or MLFLOW_TRACKING_URI to one like sqlite:///mlflow.db or http://host:5000."
    )


def is_live(run: Run) -> bool:
    """Whether attempts mirror as they train. SQLite's locks cannot be trusted between hosts."""
    if (live := setting(run.config(), "live")) is not None:
        return str(live).lower() not in ("false", "no", "off", "0")  # from the environment it is text
    file = sqlite_file(tracking_uri(run))
    return file is None or not _on_network_disk(file)


def _on_network_disk(file: Path) -> bool:
    real = file.resolve()
    kinds = {Path(disk.mountpoint): disk.fstype for disk in psutil.disk_partitions(all=True)}
    kind = next((kinds[folder] for folder in real.parents if folder in kinds), "")
    return _NETWORK_DISK.fullmatch(kind) is not None


def announce(run: Run) -> None:
    """Say so if the run is not mirrored live, although nobody asked for that."""
    if setting(run.config(), "live") is None and not is_live(run):
        log.info(
            "The MLflow store is SQLite on a network file system, so runs do not write to it as they train. "
            "`onward ui` and `onward sync` fill it."
        )
