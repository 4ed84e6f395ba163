"""The queue of runs on this machine. Each run is a job of submitit's local executor."""

import logging
import math
import os
import tempfile
import time
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from onward import signals
from onward.config import fields, resolvers
from onward.config.launcher import LauncherSettings
from onward.errors import InputError
from onward.run import disk, files
from onward.run.directory import Run
from onward_launchers import devices, executors, local_job, outcomes
from onward_launchers.logs import Echo
from onward_launchers.progress import Board

log = logging.getLogger("onward.launchers")

_POLL_SECONDS = 0.05
_RETRY_SECONDS = 1  # another launch may have let go of a GPU


@dataclass
class _Started:
    """A running job, and the devices that it has leased."""

    need: devices.Need
    gpus: list[str]
    job: executors.LocalJob


def launch(runs: list[Run], settings: LauncherSettings) -> int:
    alone = len(runs) == 1 and runs[0].read().sweep is None
    try:
        # submitit's pickles and logs say nothing that the run directory does not.
        with tempfile.TemporaryDirectory(prefix="onward-") as folder:
            queue = _Queue(runs, settings, Path(folder))
            with closing(queue.pool), Echo(runs[0]) if alone else Board(runs) as view:
                while queue.advance():
                    view.update(queue.places())
                    time.sleep(_POLL_SECONDS)
    finally:
        outcomes.withdraw(runs)
    code = outcomes.exit_code([run.read() for run in runs], signals.pending())
    return 2 if alone and queue.codes == [2] else code


def _need(run: Run, settings: LauncherSettings) -> devices.Need:
    config = run.config()
    asked = (resolvers.resolve(config, "launcher") or {}).get("ranks", settings.ranks)
    device = resolvers.resolve(config, "device") or "auto"
    ranks = devices.ranks(fields.fill(LauncherSettings, {"ranks": asked}), device)
    available = len(devices.gpus()) if devices.wants_gpus(device) else 0
    if 0 < available < ranks:
        raise InputError(f"{run} has {ranks} ranks, and {available} GPUs can be seen. Lower launcher.ranks.")
    return devices.Need(ranks, ranks if available else 0)


class _Queue:
    """The waiting and started runs of one launch, and the pool of devices that they share."""

    def __init__(self, runs: list[Run], settings: LauncherSettings, folder: Path) -> None:
        self._folder = folder
        self._pause = folder / "pause"
        self._waiting = {run: _need(run, settings) for run in runs}
        self._started: dict[Run, _Started] = {}
        self.pool = devices.Pool(
            list(self._waiting.values()),
            devices.gpus(),
            resolvers.cpu_count(),
            settings.runs_per_gpu,
            settings.max_parallel,
        )
        self.codes: list[int] = []
        self._tried = -math.inf
        self._said_waiting = False

    def advance(self) -> bool:
        """Collect what has ended and start what fits. False once nothing is left to wait for."""
        ended = [run for run, started in self._started.items() if started.job.done()]
        for run in ended:
            self._collect(run, self._started.pop(run))
        if signals.pending():
            if not self._pause.exists():
                files.write_atomically(self._pause, str(signals.pending()), durable=False)
                log.info("Saving and pausing. A second Ctrl-C quits at once.")
            return bool(self._started)
        if ended or time.monotonic() - self._tried > _RETRY_SECONDS:
            self._start_what_fits()
        return bool(self._started or self._waiting)

    def places(self) -> dict[Run, str]:
        return {run: f"GPU {','.join(job.gpus)}" if job.gpus else "" for run, job in self._started.items()}

    def _start_what_fits(self) -> None:
        self._tried = time.monotonic()
        unmet = set()
        for run, need in list(self._waiting.items()):
            if need in unmet or (gpus := self.pool.lease(need)) is None:
                unmet.add(need)
                continue
            del self._waiting[run]
            # While it waited, someone may have stopped it, and even resumed it elsewhere.
            if run.stop_request.exists() or not outcomes.holds_ticket(run.read()):
                self.pool.release(need, gpus)
            else:
                self._started[run] = _Started(need, gpus, self._submit(run, need.ranks, gpus))
        if self._waiting and not self._started:
            self._waiting = {
                run: need for run, need in self._waiting.items() if not run.stop_request.exists()
            }
            if not self._said_waiting:
                self._said_waiting = True
                log.info(devices.ALL_TAKEN)

    def _submit(self, run: Run, ranks: int, gpus: list[str]) -> executors.LocalJob:
        disk.make_folder(run.logs)
        variables = {
            # These two are changed on the way to the supervisor: below, and by the executor.
            "PYTHONPATH": os.environ.get("PYTHONPATH"),
            "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES"),
            **devices.showing(gpus),
            "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or str(self.pool.threads),
        }
        path = [*run.frozen_path(), *filter(None, [os.environ.get("PYTHONPATH")])]
        supervise = partial(local_job.supervise, run, ranks, variables, os.getpid(), self._pause)
        return executors.LocalJob(
            supervise, {**os.environ, "PYTHONPATH": os.pathsep.join(path)}, self._folder
        )

    def _collect(self, run: Run, started: _Started) -> None:
        self.pool.release(started.need, started.gpus)
        if (code := started.job.result()) is not None:
            self.codes.append(code)
            return
        with disk.writing(run.logs, lambda: local_job.output_file(run, 0).open("ab")) as output:
            output.write(started.job.output().encode())
        error = "The process that watched over the ranks died, and they with it."
        outcomes.record_crash(run, error, ranks=started.need.ranks, transient=True)
