"""The warm process, which imports torch once. A job's supervisor is forked from it, and the ranks from that."""

import atexit
import ctypes
import gc
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import IO, NamedTuple, NoReturn

from onward.backend import load_torch
from onward.config import targets
from onward.job import __main__ as rank
from onward.launch.supervisor import python

# A fork writes its command over this argument of the warm process, so that `ps` tells the runs apart.
ROOM_FOR_COMMAND = " " * 4096
# What most runs import besides. Not transformers, which reads variables that the user's code may yet set.
_MODULES = (
    *("onward.launch.handover", "onward.job.execution", "onward.train.from_config", "onward.parallel.ddp"),
    *("onward.recipes.gpt", "onward.recipes.next_token", "onward.recipes.text"),
)
# The variables that no import reads, and in which a fork may therefore differ. So may it in Onward's and submitit's.
_READ_LATER = {
    *("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "MASTER_ADDR", "MASTER_PORT"),
    *("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
}
# Several ranks and loader workers leave these, whose finalizers write nothing.
_FREED_BY_KERNEL = ("socket", "StorageWeakRef")
_POLL_SECONDS = 0.01


class Fork:
    """Stands for a `Popen`. `ask` gives the exit code, or None while the process lives."""

    def __init__(self, pid: int, ask: Callable[[], int | None]) -> None:
        self.pid = pid
        self.returncode: int | None = None
        self._ask = ask

    def poll(self) -> int | None:
        if self.returncode is None:
            self.returncode = self._ask()
        return self.returncode

    def wait(self, timeout: float | None = None) -> int:
        began = time.monotonic()
        while (code := self.poll()) is None:
            if timeout is not None and time.monotonic() - began > timeout:
                raise subprocess.TimeoutExpired(str(self.pid), timeout)
            time.sleep(_POLL_SECONDS)
        return code

    def send_signal(self, number: int) -> None:
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)


Process = subprocess.Popen[bytes] | Fork


class _Imports(NamedTuple):
    """What the imports of the warm process have left."""

    code: list[str]
    descriptors: set[int]
    libraries: set[bytes]
    cpus: set[int]  # OMP_PROC_BIND narrows them as torch loads
    output: bytes


_imports: _Imports | None = None  # in the warm process and its forks


def split(variables: Mapping[str, str]) -> tuple[dict[str, str], dict[str, str]]:
    """Those that a fork must share with its warm process, and the others."""
    own = {
        name: value
        for name, value in variables.items()
        if name in _READ_LATER or name.startswith(("ONWARD_", "SUBMITIT_"))
    }
    return {name: value for name, value in variables.items() if name not in own}, own


def serve() -> NoReturn:
    """Fork a job for each request on the socket that is the input. Ends at once if a fork would be unsafe."""
    global _imports
    code = json.loads(sys.argv[1])
    cpus = os.sched_getaffinity(0)
    load_torch(optimizers=True)
    atexit.unregister(gc.unfreeze)
    for name in _MODULES:
        import_module(name)
    targets.instantiate({"_target_": "builtins.dict"}, "", {})  # the first call imports much
    gc.freeze()  # or each collection in a fork would copy all these pages
    descriptors = _open_files()
    if _has_opened_device(descriptors) or _has_users_code(code) or threading.active_count() > 1:
        os._exit(0)
    _imports = _Imports(
        code, set(descriptors), _libraries(), os.sched_getaffinity(0), os.pread(1, 1 << 16, 0)
    )
    os.sched_setaffinity(0, cpus)
    signal.signal(signal.SIGCHLD, _reap)
    queue = socket.socket(fileno=0)
    with suppress(ConnectionError):  # the queue has gone
        queue.send(b".")
        while (request := socket.recv_fds(queue, 1 << 20, 2))[0]:
            if not os.fork():
                _supervise(*json.loads(request[0]), *request[1])
            for descriptor in request[1]:
                os.close(descriptor)
    os._exit(0)


def _open_files() -> dict[int, str]:
    return {
        int(each.name): os.readlink(each) for each in Path("/proc/self/fd").iterdir() if each.is_symlink()
    }


def _libraries() -> set[bytes]:
    return set(re.findall(rb" r-xp [^/\n]*(/.*)", Path("/proc/self/maps").read_bytes()))


def _has_opened_device(files: dict[int, str]) -> bool:
    """A GPU's driver does not survive a fork, and has read which GPUs may be seen."""
    harmless = ("/dev/null", "/dev/random", "/dev/urandom", "/dev/shm/")
    return any(path.startswith("/dev/") and not path.startswith(harmless) for path in files.values())


def _has_users_code(code: list[str]) -> bool:
    """As when one of the project's modules has the name of one that torch imports."""
    folders = tuple(folder + os.sep for folder in code)
    others = (each for name, each in list(sys.modules.items()) if name.partition(".")[0] != "onward")
    return any(str(getattr(each, "__dict__", {}).get("__file__")).startswith(folders) for each in others)


def _reap(*_: object) -> None:
    """Ignoring the signal would do, but then `time` would not count the runs' CPU seconds."""
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _supervise(command: list[str], variables: dict[str, str], report: int, output: int) -> NoReturn:
    """Writes its process id to `report`, and later its exit code."""
    code = 1
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        _become(command, variables, output)
        os.close(output)
        os.write(report, str(os.getpid()).encode())
        code = _run(command)
    except BaseException:
        traceback.print_exc()
    finally:
        with suppress(OSError):  # the queue has gone
            os.write(report, str(code).encode())
        os._exit(code)


def start_rank(command: list[str], variables: Mapping[str, str], output: IO[bytes] | None) -> Fork | None:
    """In a session of its own. None unless this process has made the very imports that `command` would."""
    shared, own = split(variables)
    if not (_imports and output and shared == split(os.environ)[0]):
        return None
    if command[:4] != python(rank.main, _imports.code):
        return None
    started, starting = os.pipe()
    if not (pid := os.fork()):
        try:
            _become(command, own, output.fileno())
            for descriptor in _open_files().keys() - _imports.descriptors:
                os.close(descriptor)
            gc.freeze()
            os.sched_setaffinity(0, _imports.cpus)
            os.write(2, _imports.output)
            from onward.backend import seeds

            seeds.apply(int.from_bytes(os.urandom(8), "little"))
            _exit(_run(command))
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    os.close(starting)
    os.read(started, 1)  # from here on its group can be signalled
    os.close(started)
    return Fork(pid, lambda: _exit_code(pid))


def _exit_code(child: int) -> int | None:
    ended, status = os.waitpid(child, os.WNOHANG)
    return os.waitstatus_to_exitcode(status) if ended else None


def _become(command: list[str], variables: dict[str, str], output: int) -> None:
    """Be the process that `command`, which `python` has made, would have started."""
    assert _imports
    os.setsid()
    with open(os.devnull, "r+b") as nothing:
        for source, target in ((nothing.fileno(), 0), (output, 1), (output, 2)):
            os.dup2(source, target)
    for name in split(os.environ)[1]:
        del os.environ[name]
    os.environ.update(variables)
    del sys.path[: len(_imports.code)]  # the command puts them there
    sys.argv = ["-c", *command[4:]]
    sys.orig_argv = command
    start, end = map(int, Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[45:47])
    title = b"\0".join(map(os.fsencode, command))[: max(0, end - start - 1)]
    ctypes.memmove(start, title.ljust(end - start, b"\0"), end - start)


def _run(command: list[str]) -> int:
    """The exit code that Python would give it."""
    try:
        exec(command[3], vars(sys.modules["__main__"]))
    except SystemExit as end:
        if isinstance(end.code, int | None):
            return (end.code or 0) & 0xFF
        print(end.code, file=sys.stderr)
    except BaseException as error:
        sys.excepthook(type(error), error, error.__traceback__)
    else:
        return 0
    return 1


def _exit(code: int) -> None:
    """As Python does, but without unwinding the supervisor's stack.

    Taking torch apart costs more than a short run, so it is done only if something may have work left for then.
    """
    assert _imports
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    gc.collect()
    kinds = set(map(type, gc.get_objects()))
    if any(hasattr(kind, "__del__") and kind.__name__ not in _FREED_BY_KERNEL for kind in kinds):
        gc.unfreeze()  # one of torch's objects may hold it
    elif _open_files().keys() <= _imports.descriptors and _libraries() <= _imports.libraries:
        for stream in (sys.stdout, sys.stderr):
            if stream and not getattr(stream, "closed", False):
                stream.flush()
        os._exit(code)
    elif "triton" in sys.modules:  # whose C code would report all that is frozen as leaked
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    ctypes.pythonapi.Py_Exit(code)
