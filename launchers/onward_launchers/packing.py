"""How many jobs a packed sweep takes, what each asks of SLURM, and how many runs it trains at a time."""

import math
import os
from collections.abc import Sequence
from dataclasses import replace

from onward.config.launcher import LauncherSettings
from onward.errors import InputError
from onward.launch.supervisor import Job
from onward.search.sweep import Sweep
from onward_launchers import resources


def is_packed(settings: LauncherSettings) -> bool:
    """Of the runs of a sweep. Any other run has a job of its own."""
    return bool(settings.jobs or (settings.runs_per_gpu > 1 and settings.gpus_per_node))


def check(settings: LauncherSettings) -> None:
    if not is_packed(settings):
        return
    if settings.most_nodes > 1:
        key, usual = ("jobs", "null") if settings.jobs else ("runs_per_gpu", 1)
        raise InputError(
            f"launcher.{key}={getattr(settings, key)} packs runs into jobs of one node, but each needs "
            f"launcher.nodes={settings.nodes}. Set launcher.{key}={usual}."
        )
    tasks = settings.tasks_per_node * settings.runs_per_gpu
    if replace(settings, ranks=tasks).gpus_per_node > settings.gpus_per_node:
        raise InputError(
            f"Under launcher.runs_per_gpu={settings.runs_per_gpu} tasks share GPUs, which sbatch's "
            "gpus-per-task does not allow. Ask for them with launcher.gpus."
        )


def plan(job: Job, runs: int) -> tuple[Job, int]:
    """The packed job for so many `runs` like `job`, and how many of it to submit."""
    settings = job.settings
    limit = settings.max_parallel
    slots = min(runs, settings.gpus_per_node * settings.runs_per_gpu // job.ranks or limit or 1)
    if settings.jobs:
        count = min(settings.jobs, runs, limit or runs)
    else:
        count = min(math.ceil(runs / slots), max(1, limit // slots) if limit else runs)
    slots = min(slots, limit // count) if limit else slots
    tasks = slots * job.ranks  # as which it asks for their CPUs
    if settings.gpus_per_node and not settings.cpus and (node := resources.Site(settings).node()):
        tasks = min(tasks, node[0])  # nobody has asked for a CPU each
    asked = replace(settings, ranks=tasks)
    return replace(job, directory=Sweep(job.directory.parent).jobs, settings=asked, slots=slots), count


def preview(jobs: Sequence[Job]) -> list[Job]:
    """What SLURM is asked for, to train these runs."""
    if jobs[0].in_sweep and is_packed(jobs[0].settings):
        packed, count = plan(jobs[0], len(jobs))
        return [packed] * count
    return list(jobs)


def slots(job: Job) -> int:
    """From inside the job. One without GPUs fills the CPUs that it was given, which may be a whole node's."""
    settings = job.settings
    if settings.gpus_per_node or settings.max_parallel:
        return job.slots
    return max(job.slots, int(os.environ.get("SLURM_CPUS_ON_NODE", 0)) // (job.ranks * (settings.cpus or 1)))


def step_variables(job: Job) -> dict[str, str]:
    """Under which srun starts one task with all of the job's CPUs, and a rank has the threads that it asked for."""
    by_task = ("SLURM_CPUS_PER_TASK", "SRUN_CPUS_PER_TASK", "SLURM_TRES_PER_TASK")
    variables = {name: value for name, value in os.environ.items() if name not in by_task}
    variables |= dict.fromkeys(("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_NTASKS_PER_NODE"), "1")
    threads = os.environ.get("OMP_NUM_THREADS") or str(job.settings.cpus or 1)
    return {**variables, "OMP_NUM_THREADS": threads}
