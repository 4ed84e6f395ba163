"""Runs `onward` in real processes, forked from a server that has already spent the seconds to import torch."""

import contextlib
import functools
import itertools
import multiprocessing
import os
import signal
import sys
from dataclasses import dataclass
from multiprocessing import forkserver
from pathlib import Path

from onward.launch.ranks import reserved_port
from support import ROOT, disk_faults, forking

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch", "torch._dynamo", "torch.distributed.fsdp", "hydra", "psutil"])


def fork_with_transformers(monkeypatch):
    """This test's commands come from a second server, which has imported Hugging Face's libraries too."""
    with monkeypatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=os.pathsep)
        server = _second_server()
    monkeypatch.setattr(forkserver, "connect_to_new_process", server.connect_to_new_process)


@functools.cache
def _second_server():
    server = forkserver.ForkServer()
    server.set_forkserver_preload(["support.preloaded"])
    server.ensure_running()
    return server


def _main(folder, words, environment, logs):
    os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, path in zip((1, 2), logs, strict=True):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    multiprocessing.set_start_method("fork", force=True)
    sys.path[:] = [path for path in sys.path if not path.endswith("project")]
    sys.orig_argv = ["onward", *words]
    import torch

    from onward.cli import main
    from support import simulated

    torch.set_num_threads(int(environment["OMP_NUM_THREADS"]))
    disk_faults.install()
    forking.install()
    if "SIMULATED_DEVICE" in environment:
        simulated.install()
    main(words)


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def text(self):
        return self.out + self.err


class Started:
    def __init__(self, process, logs):
        self.process, self.pid, self._logs = process, process.pid, logs

    def wait(self, code=0, seconds=200):
        self.process.join(seconds)
        result = Result(self.process.exitcode, *(path.read_text() for path in self._logs))
        assert code is None or result.code == code, f"exit code {result.code}\n{result.text}"
        return result


class Project:
    """A folder to run commands in. `train` and `ranks` start the tiny experiment in the run directory named."""

    def __init__(self, folder, scratch):
        self.path, self._scratch = Path(folder), Path(scratch)
        self._started, self._numbers = [], itertools.count()
        self._ports = contextlib.ExitStack()

    def __truediv__(self, name):
        return self.path / name

    def start(self, *words, env=None):
        number = next(self._numbers)
        logs = [self._scratch / f"{number}.{kind}" for kind in ("out", "err")]
        for path in logs:
            path.touch()
        arguments = self.path, [str(word) for word in words], {**os.environ, **(env or {})}, logs
        process = _context.Process(target=_main, args=arguments)
        process.start()
        self._started.append(process)
        return Started(process, logs)

    def onward(self, *words, code=0, env=None):
        return self.start(*words, env=env).wait(code)

    def train(self, run, *words, code=0, env=None):
        return self.onward("train", "experiment=tiny", f"run.dir={run}", *words, code=code, env=env)

    def start_ranks(self, count, *words, env=None, env_of=lambda rank: {}):
        """As torchrun would."""
        port = self._ports.enter_context(reserved_port())
        shared = {"WORLD_SIZE": str(count), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
        shared.update(env or {})
        return [
            self.start(*words, env={**shared, **env_of(r), "RANK": str(r), "LOCAL_RANK": str(r)})
            for r in range(count)
        ]

    def ranks(self, count, run, *words, code=0):
        started = self.start_ranks(count, "train", "experiment=tiny", f"run.dir={run}", *words)
        results = [each.wait(None) for each in started]
        assert code is None or {each.code for each in results} == {code}, "\n".join(r.text for r in results)
        return results

    def close(self):
        for process in self._started:
            if process.is_alive():
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.join()
        self._ports.close()
