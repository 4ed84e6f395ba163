"""The batch script, and the options that it is submitted with."""

import base64
import json
import logging
import math
import os
import re
import shlex
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from onward import signals
from onward.config import fields
from onward.config.launcher import LauncherSettings
from onward.errors import InputError, NoRoomError
from onward.launch.supervisor import Job
from onward.retrying import backoff, tries
from onward_launchers import packing, scontrol, srun

log = logging.getLogger("onward.launchers")

_LONGEST_WARNING = 65535  # sbatch's own limit, in seconds
# The options on which saving and requeueing rest, each with what to set instead.
_RESERVED = {
    "array": "-m and launcher.max_parallel",
    "nodes": "launcher.nodes",
    "ntasks": "launcher.ranks",
    "ntasks-per-node": "launcher.ranks",
    "cpus-per-task": "launcher.cpus",
    "time": "launcher.time",
    "signal": "launcher.warning",
    "requeue": "launcher.retries",
    "no-requeue": "launcher.retries",
    "wait": "launcher.wait",
    "test-only": "launcher.dry_run",
    "wrap": "launcher.setup",
}
_SITE_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_CLUSTERS", "SLURM_TIME_FORMAT")
_GPU_LISTS = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")
_OF_A_JOB = ("SLURM_", "SLURMD_", "SRUN_", "PMI_", "PMIX_", *_GPU_LISTS)
_OF_A_RANK = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_SITE_DEFAULTS = ("account", "partition", "qos", "constraint", "reservation", "wckey", "clusters")
# Before the name of a site's default that a job overrules, and that those which it submits may not.
_OVERRULED = "ONWARD_OVERRULED_"
_LOGIN_PATIENCE = 120  # seconds, for a controller that is away
# These said when the launch may begin, and it has.
SPENT = dict.fromkeys(("hold", "begin", "dependency"))


class RefusedError(InputError):
    """sbatch has answered, and will not take the job."""


class FullError(RefusedError, NoRoomError):
    """It would, if the user had fewer jobs in the queue."""


def check(settings: LauncherSettings) -> None:
    warning = settings.warning_seconds
    minutes = settings.time_minutes
    if minutes is not None and warning >= minutes * 60:
        raise InputError(
            f"launcher.warning={settings.warning} is {warning} seconds, which does not fit in "
            f"launcher.time={settings.time}. Shorten the warning, as in 30s, or raise the limit."
        )
    if warning > _LONGEST_WARNING:
        raise InputError(f"launcher.warning={settings.warning} is over SLURM's limit. Keep it under 18h.")
    ranks = settings.tasks_per_node
    if 0 < _gpu_count(settings) < ranks:
        raise InputError(
            f"launcher.ranks={settings.ranks} needs a GPU for each rank, but launcher.gpus={settings.gpus}. "
            "Make the counts equal."
        )
    _options(settings, "onward")
    if (gpus := settings.gpus_per_node) > ranks and not packing.is_packed(settings):
        log.warning(
            f"Each node has {gpus} GPUs for launcher.ranks={ranks}, so {gpus - ranks} will "
            f"stand idle. Set launcher.ranks={gpus}, ask for fewer GPUs, or pack a sweep with launcher.jobs."
        )
    srun.options(settings)
    srun.python(settings)
    if not settings.dry_run and shutil.which("sbatch") is None:
        raise InputError("launcher=slurm needs sbatch, which is not on the PATH. Launch from a login node.")


def _gpu_count(settings: LauncherSettings) -> int:
    return int((settings.gpus or "0").rpartition(":")[2])


def job_name(name: str) -> str:
    return re.sub(r"[^\w./-]", "_", name, flags=re.ASCII)


def request(settings: LauncherSettings) -> dict[str, Any]:
    """All that a job asks of SLURM, as sbatch's options."""
    time = {"time": settings.time_minutes} if settings.time else {}
    return {**_options(settings, "onward"), "nodes": settings.nodes, **time}


def own_cluster(settings: LauncherSettings, variables: Mapping[str, str]) -> str | None:
    """From inside a job: its cluster, if sbatch was told to choose one."""
    chosen = "clusters" in request(settings) or variables.keys() & {"SBATCH_CLUSTERS", "SLURM_CLUSTERS"}
    return variables.get("SLURM_CLUSTER_NAME") if chosen else None


def handle(number: str, cluster: str | None) -> str:
    return f"{number};{cluster}" if cluster else number


def _options(settings: LauncherSettings, name: str) -> dict[str, Any]:
    options: dict[str, Any] = {
        "job_name": job_name(name),
        "ntasks_per_node": settings.tasks_per_node,
        "cpus_per_task": settings.cpus,
        "gres": f"gpu:{settings.gpus}" if _gpu_count(settings) else None,
        "mem": settings.memory and _memory(settings.memory),
        "partition": settings.partition,
        "account": settings.account,
        "qos": settings.qos,
        "constraint": settings.constraint,
        "mail_user": settings.mail,
        "mail_type": settings.mail and "END,FAIL",
        "requeue": True,
        # The script opens its own log, so that no path has to survive sbatch's quoting and % patterns.
        "output": os.devnull,
    }
    is_range = settings.fewest_nodes < settings.most_nodes
    if is_range:  # sbatch would count the tasks of the fewest nodes, and never give more nodes than that
        options |= {"ntasks_per_node": None, "mincpus": settings.tasks_per_node * (settings.cpus or 1)}
    for key, given in settings.sbatch.items():
        option, value = srun.long_option(key, given, "sbatch")
        if option in _RESERVED:
            raise InputError(f"launcher.sbatch.{key} is Onward's to set. Use {_RESERVED[option]}.")
        if is_range and option in ("gpus", "gpus-per-task") and value:
            raise InputError(
                f"launcher.sbatch.{key} cannot follow launcher.nodes={settings.nodes}. Use launcher.gpus."
            )
        options[option.replace("-", "_")] = value
    if options.get("gpus_per_task"):  # NCCL fails where cgroups hide the other ranks' GPUs
        options.setdefault("gpu_bind", "none")
    for key, value in options.items():
        if not str(value).isprintable() or "\\" in str(value):
            raise InputError(
                f"The sbatch option {key}={value!r} has a line break, a backslash or a control character. "
                "Remove it from the launcher's settings."
            )
    return {key: value for key, value in options.items() if value is not None and value is not False}


def _memory(size: str) -> str:
    """sbatch takes whole numbers only."""
    number, unit = re.findall(r"([\d.]+)\s*([KMGT]?)", size.upper())[0]
    if float(number).is_integer():
        return f"{float(number):.0f}{unit}"
    return f"{max(1, round(float(number) * 1024 ** ('KMGT'.index(unit) - 1)))}M"


def megabytes(size: str) -> int:
    unit = size[-1].upper() if size[-1].isalpha() else "M"
    return math.ceil(int(size.rstrip("KMGTkmgt")) * 1024.0 ** ("KMGT".index(unit) - 1))


def moves_folder(job: Job) -> Path:
    """Has a script for each job of the pipeline, or else of the sweep's launch, that has gone on as another."""
    if job.in_pipeline:
        return job.directory.parents[1 if job.in_sweep else 0] / ".backlog"
    return backlog_folder(job) or job.directory


def backlog_folder(job: Job) -> Path | None:
    name = f"{job.owner.pid}_{job.owner.pid_started:.0f}"
    return job.directory.parent / ".backlog" / name if job.in_sweep else None


def _parameters(jobs: Sequence[Job], changes: Mapping[str, Any]) -> dict[str, Any]:
    """submitit's. `changes` are sbatch's options, of which None removes one, and an array's `throttle`."""
    settings = jobs[0].settings
    options = {**_options(settings, jobs[0].name), "nodes": settings.nodes, **changes}
    if jobs[0].program:  # it cannot save, and would die of the warning
        options["signal"] = f"B:USR2@{settings.warning_seconds}"
    return {
        "time": settings.time_minutes,
        "signal_delay_s": settings.warning_seconds,
        "map_count": len(jobs) if len(jobs) > 1 else None,
        "array_parallelism": options.pop("throttle", settings.max_parallel or len(jobs)),
        "additional_parameters": {key: value for key, value in options.items() if value is not None},
    }


def body(jobs: Sequence[Job], *, moved: bool = False) -> str:
    """Of one job, or of an array of jobs that differ only in their directories."""
    job = jobs[0]
    defaults = fields.defaults(LauncherSettings)
    chosen = {key: value for key in defaults if (value := getattr(job.settings, key)) != defaults[key]}
    lines = [
        "onward_runs=(",
        *(f"  {shlex.quote(str(each.directory))}" for each in jobs),
        ")",
        "onward_run=${onward_runs[0]}" if moved else "onward_run=${onward_runs[${SLURM_ARRAY_TASK_ID:-0}]}",
        "onward_job=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}",
    ]
    if (job.in_sweep or job.in_pipeline) and not moved:  # a requeued job may have gone on as another
        lines.append(f'onward_moved={shlex.quote(str(moves_folder(job)))}"/job_$onward_job"')
        lines.append(
            '[[ -n ${SLURM_RESTART_COUNT:-} && -f $onward_moved ]] && exec /bin/bash "$onward_moved"'
        )
    start = f'exec <<<"$onward_input $onward_environment" {shlex.join(job.command)} "$onward_run"'
    lines += [
        'exec >>"$onward_run/logs/slurm_$onward_job.out" 2>&1 || exit 1',
        f"cd {shlex.quote(str(job.workdir))} || exit 1",
        "onward_environment=$(env -0 | base64)",  # for the jobs that this one submits
        # As arguments, the settings would show in `ps`, with any secret that they hold.
        f"onward_input={shlex.quote(json.dumps([chosen, job.describe()], ensure_ascii=False))}",
    ]
    for n, line in enumerate(job.settings.setup, 1):
        error = f'"Error: line {n} of launcher.setup failed."'
        # Other stages may wait for this job's place in the queue, and a packed job's runs must hear of it.
        failure = f"{start} {error}" if job.in_pipeline or job.slots else f"{{ echo {error}; exit 1; }}"
        lines.append(f"eval {shlex.quote(line)} || {failure}")
    lines.append(start)
    return "\n".join(lines)


def read_input(directory: str, given: bytes) -> tuple[Job, dict[str, str]]:
    """What the batch script passes on: the job, and its environment from before `launcher.setup`."""
    text = os.fsdecode(given)
    (chosen, description), end = json.JSONDecoder().raw_decode(text)
    settings = LauncherSettings(**{**fields.defaults(LauncherSettings), **chosen})
    entries = os.fsdecode(base64.b64decode(text[end:])).split("\0")
    pairs = (entry.removeprefix(_OVERRULED).partition("=") for entry in entries)
    variables = {name: value for name, _, value in pairs if name}
    return Job.from_description(directory, settings, description), variables


def script(jobs: Sequence[Job]) -> str:
    from onward_launchers import submitit_adapter

    return submitit_adapter.batch_script(body(jobs), _parameters(jobs, {}))


def submit(
    jobs: Sequence[Job], changes: Mapping[str, Any], variables: Mapping[str, str], *, in_job: bool
) -> tuple[list[str], str | None]:
    """Queue one job, or an array of them. Returns their ids, and their cluster.

    A try that timed out may have queued a job too. Only one of the two will hold the run's ticket.
    """
    from onward_launchers import submitit_adapter

    exported = _variables(jobs[0].settings, variables)
    changes = {**SPENT, **changes} if in_job else changes
    for _ in tries(backoff(scontrol.JOB_PATIENCE if in_job else _LOGIN_PATIENCE)):
        try:
            parameters = _parameters(jobs, changes)
            with environment(exported):  # submitit takes none
                number, cluster = submitit_adapter.sbatch(body(jobs), parameters, jobs[0].workdir)
            return [number] if len(jobs) == 1 else [f"{number}_{n}" for n in range(len(jobs))], cluster
        except submitit_adapter.RefusedError as error:
            reason = _reason(str(error))
        if "requeu" in reason.lower() and "requeue" not in changes:
            changes = {**changes, "requeue": None}
        elif is_full(reason) and not scontrol.is_away(reason):
            raise FullError(
                f"sbatch refused the job: {reason}. Launch again when one of your jobs has ended."
            )
        elif not scontrol.is_away(reason):
            cure = "Correct the launcher's settings; launcher.dry_run=true shows the script."
            raise RefusedError(f"sbatch refused the job: {reason}. {cure}")
        elif signals.pending() and not in_job:
            break
        else:
            log.warning("SLURM's controller does not answer. Trying again.")
    raise InputError(f"sbatch could not submit the job: {reason}. Try again when `scontrol ping` succeeds.")


def is_full(reason: str) -> bool:
    """Whether sbatch refused a job for the number of jobs in the queue, and not for what it asks for."""
    if named := re.findall(r"\b(?:QOS|Assoc)(?:Max|Min|Grp)\w+", reason):  # the text after it is vague
        return any("Submit" in name for name in named)
    return bool(re.search(r"(?i)submit ?(job|limit)|too many|temporarily|job ?count", reason))


def objection(settings: LauncherSettings, variables: Mapping[str, str], excluded: Sequence[str] = ()) -> str:
    """Why the cluster cannot give the job what it asks for, outside the `excluded` nodes. Empty if it can."""
    options = {**request(settings), **SPENT, "requeue": None}
    if excluded:
        options["exclude"] = ",".join(excluded)
    command = "sbatch", "--test-only", *srun.as_words(options), "--wrap=true"
    answer = scontrol.ask(*command, variables=_variables(settings, variables))
    return "" if answer.returncode == 0 or is_full(answer.stderr) else _reason(answer.stderr) or "no reason"


def _reason(said: str) -> str:
    lines = [re.sub(r"^(sbatch: )?(error: )?", "", line) for line in said.splitlines()]
    return "; ".join(dict.fromkeys(filter(None, lines))).rstrip(".")


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    """This process has exactly these variables inside."""
    before = dict(os.environ)
    try:
        os.environ.clear()
        os.environ.update(variables)
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def _variables(settings: LauncherSettings, variables: Mapping[str, str]) -> dict[str, str]:
    """The launching environment, less what describes a job that we are in or would overrule the script."""
    options = _options(settings, "onward")
    kept = {name: name for name in _SITE_VARIABLES}
    for key in _SITE_DEFAULTS:
        name = f"SBATCH_{key.upper()}"
        kept[name] = _OVERRULED + name if key in options else name
    dropped = ("SBATCH_", "SUBMITIT_", "TORCHELASTIC_", *(_OF_A_JOB if "SLURM_JOB_ID" in variables else ()))
    return {
        kept.get(name, name): value
        for name, value in variables.items()
        if name in kept or not (name.startswith(dropped) or name in _OF_A_RANK)
    }
