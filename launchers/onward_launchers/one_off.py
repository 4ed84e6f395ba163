"""A job that trains no run, such as a prediction. It keeps no state, so one that is requeued starts again."""

import json
import logging
import os
import shlex
import subprocess
import sys
import time
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple, NoReturn

from onward import signals
from onward.config import resolvers
from onward.config.launcher import LauncherSettings
from onward.run import status
from onward_launchers import devices, environment, executors, outcomes, rank, sbatch, scontrol, srun

log = logging.getLogger("onward.launchers")

_POLL_SECONDS = 0.2
_QUEUE_POLL_SECONDS = 3
_SUCCEEDED = "The job has succeeded."


class Job(NamedTuple):
    """The Python that each rank runs."""

    code: str
    arguments: list[str]
    variables: dict[str, str]  # for what may hold a secret, since arguments show in `ps`
    python_path: list[str]
    folder: Path  # for SLURM's log
    name: str


def launch(job: Job, settings: LauncherSettings, device: str) -> int:
    with signals.caught():
        if settings.kind == "slurm":
            return _submit(job, settings)
        return _run_here(job, devices.ranks(settings, device))


def _run_here(job: Job, ranks: int) -> int:
    command = rank.python(job.code, job.python_path, *job.arguments)
    threads = str(max(1, resolvers.cpu_count() // ranks))
    with environment.reserved_port() as port:
        shared = environment.for_ranks(
            {"OMP_NUM_THREADS": threads, **os.environ, **job.variables}, 1, ranks, "127.0.0.1", port
        )
        processes = [
            subprocess.Popen(
                command,
                env={**shared, "RANK": str(number), "LOCAL_RANK": str(number)},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL if number else None,
            )
            for number in range(ranks)
        ]
        while True:
            codes = [each.poll() for each in processes]
            if None not in codes or any(codes) or signals.pending():
                break
            time.sleep(_POLL_SECONDS)
        for process in processes:
            process.terminate()
        for process in processes:
            try:
                process.wait(rank.FAILURE_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
    code = next(filter(None, codes), 0) or -signals.pending()
    return code if code >= 0 else 128 - code


def _command(job: Job, settings: LauncherSettings) -> str:
    code = f"from onward_launchers import rank; rank.take_slurm_place(); {job.code}"
    task = rank.python(code, job.python_path, *job.arguments)
    given = json.dumps([asdict(settings), task, job.variables])
    supervisor = rank.python("from onward_launchers.one_off import main; main()", job.python_path)
    lines = [
        f'exec >>{shlex.quote(str(job.folder))}"/slurm_$SLURM_JOB_ID.out" 2>&1 || exit 1',
        f"cd {shlex.quote(os.getcwd())} || exit 1",
        *sbatch.setup_lines(settings),
        f"exec {shlex.join(supervisor)} <<<{shlex.quote(given)}",
    ]
    return "\n".join(lines)


def _script(job: Job, settings: LauncherSettings) -> sbatch.Script:
    return sbatch.Script(settings, job.name, Path.cwd(), job.python_path, os.getpid())


def preview(job: Job, settings: LauncherSettings) -> str:
    return executors.batch_script(_command(job, settings), _script(job, settings).parameters(1, {}))


def _submit(job: Job, settings: LauncherSettings) -> int:
    script = _script(job, settings)
    (number,), cluster = script.submit_command(_command(job, settings), 1, {}, os.environ, None)
    output = job.folder / f"slurm_{number}.out"
    log.info(f"Submitted SLURM job {number}. Its log is {output}")
    return _wait(number, cluster, output) if settings.wait else 0


def _wait(number: str, cluster: str | None, output: Path) -> int:
    answered = True
    while (state := scontrol.state(number, cluster)) not in (*status.ENDED, "FORGOTTEN"):
        if signals.pending():
            log.info(f"The job goes on. `scancel {number}` ends it.")
            return 128 + signals.pending()
        if answered and state is None:
            log.warning("SLURM's controller does not answer. Waiting for it.")
        answered = state is not None
        time.sleep(_QUEUE_POLL_SECONDS)
    if state == "COMPLETED" or (output.exists() and outcomes.last_line(output) == _SUCCEEDED):
        return 0
    log.error(f"SLURM job {number} has ended{'' if state == 'FORGOTTEN' else f' as {state}'}. See {output}")
    return 1


def main() -> NoReturn:
    """The batch script's process. Work that cannot be saved has no use for a warning of the time limit."""
    settings, task, variables = json.load(sys.stdin)
    os.environ.update(variables)
    with signals.caught(), environment.reserved_port() as port:
        if not (code := srun.start_task(task, LauncherSettings(**settings), port).wait()):
            print(_SUCCEEDED)  # for one who asks only after SLURM has forgotten the job
        sys.exit(code)
