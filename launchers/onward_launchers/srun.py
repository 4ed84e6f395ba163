"""The job step that holds a run's ranks: srun's options, and the command that starts Python on each node."""

import json
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from onward import signals
from onward.config.launcher import LauncherSettings
from onward.errors import InputError
from onward.launch import outcomes, ranks, supervisor
from onward.launch.supervisor import Job
from onward_launchers import scontrol, slurm_task

# The options on which the ranks' meeting, saving and logs rest, each with what to use instead.
_RESERVED = {
    ("--nodes", "-N"): "launcher.nodes",
    ("--ntasks", "--ntasks-per-node", "-n"): "launcher.ranks",
    ("--time", "-t"): "launcher.time",
    ("--kill-on-bad-exit", "-K", "--wait", "-W"): "launcher.retries",
    ("--output", "-o", "--error", "-e", "--pty"): "`onward logs`",
    ("--multi-prog",): "launcher.python",
}
# SLURM signals every process of a task. A wrapper that died of it would end the step before the save.
# A container also starts in a folder of its own.
_SHELL = (
    f'trap "" {" ".join(number.name[3:] for number in signals.PAUSING)}; cd "$1" || exit 2; shift; exec "$@"'
)


def options(settings: LauncherSettings) -> list[str]:
    """`launcher.srun` as words. It is a mapping of long options, a list of words, or a line of them."""
    if isinstance(settings.srun, dict):
        words = as_words(dict(long_option(str(key), value, "srun") for key, value in settings.srun.items()))
    else:
        words = _words(settings.srun, "launcher.srun")
    if words and (not words[0].startswith("-") or {":", "--"} & set(words)):
        raise InputError(
            f"launcher.srun={settings.srun} must hold only srun's options, as in --container-image=a.sqsh. "
            "A command goes in launcher.python."
        )
    names = [word.partition("=")[0] if word.startswith("--") else word[:2] for word in words]
    for reserved, instead in _RESERVED.items():
        if taken := set(reserved) & set(names):
            raise InputError(f"{min(taken)} in launcher.srun is Onward's to set. Use {instead}.")
    unbound = "--gpus-per-task" in names and "--gpu-bind" not in names
    return [*words, "--gpu-bind=none"] if unbound else words


def long_option(key: str, value: Any, command: str) -> tuple[str, Any]:
    """An entry of `launcher.srun` or `launcher.sbatch`, as its `command` takes it."""
    name = key.lstrip("-").replace("_", "-")
    if not re.fullmatch(r"[a-z][a-z0-9-]+", name) or isinstance(value, dict):
        raise InputError(f"launcher.{command}.{key} must be one of {command}'s long options, with one value.")
    return name, ",".join(map(str, value)) if isinstance(value, list) else value


def as_words(given: Mapping[str, Any]) -> list[str]:
    kept = {
        name.replace("_", "-"): value
        for name, value in given.items()
        if value is not None and value is not False
    }
    return [f"--{name}" if value is True else f"--{name}={value}" for name, value in kept.items()]


def python(settings: LauncherSettings) -> list[str]:
    """`launcher.python` as words."""
    given = settings.python
    if isinstance(given, str) and os.path.isfile(os.path.expanduser(given)):  # its path may have spaces
        given = [given]
    words = _words(given, "launcher.python")
    return [os.path.expanduser(word) if word.startswith("~/") else word for word in words] or [sys.executable]


def _words(given: Any, key: str) -> list[str]:
    """A list is taken as it is. A line is split as a shell would split it, but nothing is expanded."""
    if given is None:
        return []
    if isinstance(given, list) and all(isinstance(word, str | int | float) for word in given):
        return [str(word) for word in given]
    if not isinstance(given, str):
        raise InputError(f"{key}={given} must be a line of words, or a list of them.")
    try:
        return shlex.split(given)
    except ValueError as error:
        raise InputError(f"{key}={given} cannot be split into words: {error}. Write it as a list.") from None


def start(job: Job, command: list[str], port: int) -> "subprocess.Popen[bytes]":
    """Start the ranks, from inside their job. They meet at `port` on the first node."""
    settings = job.settings
    program = "" if command[0] == sys.executable else command[0]  # a container has its own Python
    run = "" if job.program else str(job.directory)
    # As one word, since srun takes a lone colon for its own wherever it stands.
    task = supervisor.python(slurm_task.enter_slurm_task, job.code, run, json.dumps([program, *command[1:]]))
    nodes = int(os.environ["SLURM_JOB_NUM_NODES"])
    cpus = os.environ.get("SLURM_CPUS_PER_TASK")
    threads = cpus or max(1, int(os.environ.get("SLURM_CPUS_ON_NODE", 1)) // settings.tasks_per_node)
    leader = scontrol.hostnames(os.environ["SLURM_JOB_NODELIST"])[0] if nodes > 1 else "127.0.0.1"
    leader = os.environ.get("MASTER_ADDR") or leader  # from launcher.setup: sbatch is not given the shell's
    inherited = {**os.environ, "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or str(threads)}
    if settings.fewest_nodes < settings.most_nodes:  # sbatch was told of no tasks
        inherited["SLURM_NTASKS_PER_NODE"] = str(settings.tasks_per_node)
        inherited |= dict.fromkeys(("SLURM_NTASKS", "SLURM_NPROCS"), str(nodes * settings.tasks_per_node))
    variables = ranks.for_ranks(inherited, nodes, settings.tasks_per_node, leader, port)
    if job.in_pipeline and job.program and nodes * settings.tasks_per_node == 1:
        variables = inherited  # a user's program would take itself for a rank
    if variables.get("SLURM_GPU_BIND") == "none":
        # An unbound step is not told its GPUs at all. One that asks for none by the task gets the job's.
        for name in ("GPU_BIND", "GPUS_PER_TASK", "TRES_BIND", "TRES_PER_TASK"):
            variables.pop(f"SLURM_{name}", None)
    own = ["--kill-on-bad-exit=1", "--wait=0", "--export=ALL"]
    if cpus:  # some releases do not pass the job's --cpus-per-task on to its steps
        own.append(f"--cpus-per-task={cpus}")
    if settings.python or settings.srun:
        task = ["/bin/sh", "-c", _SHELL, "launcher.python", os.getcwd(), *python(settings), *task[1:]]
    words = ["srun", *own, *options(settings), *task]
    # In a session of its own, srun is spared what `scancel --full` sends to the script's group.
    return subprocess.Popen(words, env=variables, stdin=subprocess.DEVNULL, start_new_session=True)


def refusal(code: int, output: Path) -> str | None:
    """Why a step that never reached its run would fare no better the next time. None if it might."""
    line = outcomes.last_line(output)
    if "srun --help" in line:
        said = re.findall(r"srun: (?:error: )?(.*option.*)", output.read_text(errors="replace"))
        return f"srun refuses launcher.srun: {said[-1] if said else line}"
    if code == 1 and "No module named 'onward" in line:
        return f"{line}. Install Onward for launcher.python, and let it see the run's folder."
    if code == 1 and line.startswith("KeyError: 'SLURM_"):
        return "launcher.python has cleared the environment, which tells a rank its place. Let it pass."
    return line if code in (2, 126, 127) else None  # bad input, and a shell's two codes for a bad command
