"""A queue's side of warm starts: it keeps a process that has imported torch, and has it fork each run's job."""

import atexit
import json
import os
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import IO

from onward import signals
from onward.launch import forking
from onward.launch.supervisor import Job, python

_MOST = 4  # a long search may see many versions of the code
_POLL_MILLISECONDS = 50


class _WarmProcess:
    """Owns a process of `forking.serve`, which ends when its connection does. Its forks outlive it."""

    def __init__(self, job: Job, variables: Mapping[str, str]) -> None:
        self._connection, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs, open(os.memfd_create("imports"), "r+b") as output, signals.blocked():
            self.process = subprocess.Popen(
                python(forking.serve, job.code, json.dumps(job.code), forking.ROOM_FOR_COMMAND),
                cwd=job.workdir,
                env=variables,
                stdin=theirs.fileno(),
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self._is_ready = False
        self._answers = select.poll()
        self._answers.register(self._connection, select.POLLIN)

    def fork(self, job: Job, variables: Mapping[str, str], output: IO[bytes]) -> forking.Fork | None:
        """None if the process has ended, or a pause has come while it was importing."""
        if self.process.poll() is not None:
            return None
        while not self._is_ready and not self._answers.poll(_POLL_MILLISECONDS):
            if signals.pending():
                return None
        self._is_ready = True
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs, suppress(ConnectionError):  # which `ours` then tells
            request = json.dumps([job.command, forking.split(variables)[1]])
            socket.send_fds(self._connection, [request.encode()], [theirs.fileno(), output.fileno()])
        if pid := ours.recv(32):
            return forking.Fork(int(pid), lambda: _exit_code(ours))
        ours.close()
        self.close()
        return None

    def close(self) -> None:
        self._connection.close()
        self.process.kill()
        self.process.wait()


def _exit_code(report: socket.socket) -> int | None:
    """A job tells it itself, and so does not depend on the life of its parent. One that is silent was killed."""
    try:
        code = report.recv(32, socket.MSG_DONTWAIT)
    except BlockingIOError:
        return None
    report.close()
    return int(code or -signal.SIGKILL)


# By all that the imports depend on. They outlast a queue, since each rung has one of its own.
_processes: dict[str, _WarmProcess] = {}


def start(job: Job, variables: Mapping[str, str], output: IO[bytes] | None) -> forking.Process:
    """In a session of its own, so that it hears of a Ctrl-C once. Its signals are blocked until it can pass them on."""
    if output and not job.program and sys.platform == "linux" and job.workdir.is_dir():
        for _ in range(2):  # the first may turn out to have been killed
            if fork := _process_for(job, variables).fork(job, variables, output):
                return fork
    with signals.blocked():
        return subprocess.Popen(
            job.command,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )


def _process_for(job: Job, variables: Mapping[str, str]) -> _WarmProcess:
    """One that has ended by itself cannot serve such jobs, and is kept to say so."""
    key = repr((job.code, job.workdir, sorted(forking.split(variables)[0].items())))
    found = _processes.pop(key, None)
    if found and (found.process.poll() or 0) < 0:
        found.close()
        found = None
    _processes[key] = found or _WarmProcess(job, variables)
    _close(keeping=_MOST)
    return _processes[key]


@atexit.register
def _close(keeping: int = 0) -> None:
    while len(_processes) > keeping:
        _processes.pop(next(iter(_processes))).close()
