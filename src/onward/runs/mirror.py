"""Which MLflow store a run belongs to, and the side process that fills it. Imports no mlflow."""

import logging
import os
import re
import select
import shlex
import subprocess
import sys
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import IO, Any
from urllib.parse import unquote

import psutil

from onward import signals
from onward.errors import InputError
from onward.runs.directory import Run
from onward.settings import resolvers, trees

log = logging.getLogger(__name__)

# Short of the ten seconds that are promised, to leave time for ending the process.
PATIENCE_SECONDS = 9.0
# A mirror that is killed again and again, perhaps for its memory, must not cost the run a start each time.
RESTARTS = 5
DATABASES = ("sqlite", "postgresql", "mysql", "mssql")

_SQLITE = re.compile(r"(sqlite(?:\+\w+)?:///)([^?]*)(.*)", re.DOTALL)
_NETWORK_DISK = re.compile(
    r"(fuse\.)?(nfs\d?|lustre|gpfs|beegfs|ceph(fs|-fuse)?|glusterfs|panfs|wekafs|afs|cifs|smb\w*|sshfs)"
)
_CREDENTIALS = ["${oc.env:MLFLOW_TRACKING_TOKEN}", "${oc.env:MLFLOW_TRACKING_PASSWORD}"]


class Mirror:
    """The side process of one attempt. Whatever becomes of it, training goes on."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._log = run.logs / "mirror.log"
        self._process: subprocess.Popen[bytes] | None = None
        self._restarts = 0
        self._start()

    def _start(self) -> None:
        try:
            self._process = self._spawn() if is_live(self._run) else None
        except (InputError, OSError) as error:
            self._process = None
            self._advise(str(error))

    def _spawn(self) -> "subprocess.Popen[bytes]":
        self._run.logs.mkdir(exist_ok=True)
        arguments = [str(self._run.path), str(os.getpid()), os.getcwd()]
        with self._log.open("ab") as errors, signals.blocked():
            self._log_start = errors.tell()
            return subprocess.Popen(
                [sys.executable, "-m", "onward.tracking", *arguments],
                # `-m` searches its working directory first: make that this Onward's home, not the user's.
                cwd=Path(__file__).parents[2],
                env={name: value for name, value in os.environ.items() if name != "PYTHONSAFEPATH"},
                stdin=subprocess.PIPE,  # a byte says that the attempt is over
                stdout=subprocess.PIPE,  # a byte for each bit of progress
                stderr=errors,
                bufsize=0,
            )

    def revive(self) -> None:
        """Start another mirror if this one was killed. It carries on from what the store has."""
        if self._process is None or (self._process.poll() or 0) >= 0 or self._restarts == RESTARTS:
            return
        with self._process as dead:
            log.warning(f"The MLflow mirror was killed by signal {-dead.returncode}. Starting another.")
        self._restarts += 1
        self._start()

    def finish(self) -> None:
        """Wait while the mirror makes progress. Call it once the attempt's last status is written."""
        self.revive()
        process, self._process = self._process, None
        if process is None:
            return
        assert process.stdin and process.stdout
        cause = "The mirror made no progress."
        with process:
            try:
                with suppress(BrokenPipeError):  # it has died, which its exit code tells
                    process.stdin.write(b".")
                if _ends_in_time(process.stdout):
                    cause = "The mirror ended early."
                    with suppress(subprocess.TimeoutExpired):
                        process.wait(0.5)
            finally:
                process.kill()
        with suppress(FileNotFoundError), self._log.open(errors="replace") as file:
            file.seek(self._log_start)
            for level, text in re.findall(r"^\S+ (Warning|Error): (.*)", file.read(), re.MULTILINE):
                if level == "Warning":
                    log.warning(text)
                else:
                    cause = text
        if process.returncode:
            self._advise(cause)

    def _advise(self, cause: str) -> None:
        command = f"onward sync {shlex.quote(str(self._run))}"
        log.warning(f"MLflow is behind this run. Nothing is lost: run `{command}` later. {cause}")


def _ends_in_time(pulses: IO[bytes]) -> bool:
    poll = select.poll()
    poll.register(pulses, select.POLLIN)
    deadline = time.monotonic() + PATIENCE_SECONDS
    while poll.poll(max(0.0, deadline - time.monotonic()) * 1000):
        if not pulses.read(1 << 16):
            return True
        deadline = time.monotonic() + PATIENCE_SECONDS
    return False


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
                _tell_of_move(record.launch_dir, store)
            return f"sqlite:///{_quoted(store)}"
        uri = resolvers.resolve({"The MLflow store": record.mlflow_uri}, "The MLflow store")
    return absolute(str(uri), run.launch_dir())


@cache
def _tell_of_move(old: str, store: Path) -> None:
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


def hint(run: Run) -> str:
    """The command that shows this run in MLflow."""
    return f"onward ui {shlex.quote(str(run))}"
