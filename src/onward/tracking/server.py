"""MLflow's UI, served on loopback for as long as a `with` block lasts."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from pathlib import Path

import psutil

from onward import signals
from onward.errors import InputError, RunError
from onward.tracking import shadows_mlflow, stores

HOST = "127.0.0.1"
_USUAL_PORT = 5000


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


@dataclass
class Server:
    """The UI's process, and the file that its output goes to."""

    process: "subprocess.Popen[bytes]"
    output: Path

    def check(self) -> None:
        if self.process.poll() is not None:
            lines = self.output.read_text(errors="replace").strip().splitlines()
            raise RunError(f"The MLflow UI has stopped: {stores.conceal(' '.join(lines[-3:]), {})}")


@contextmanager
def serving(uri: str, port: int) -> Iterator[Server]:
    """Entered once the server answers."""
    file = stores.sqlite_file(uri)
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
        process = None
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
            server = Server(process, Path(output.name))
            while not _answers(port):
                server.check()
                time.sleep(0.2)
            yield server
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
