"""The batch script, and the options that it is submitted with."""

import json
import logging
import os
import re
import shlex
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

from onward.errors import InputError
from onward.settings import fields
from onward.settings.launcher import LauncherSettings
from onward_launchers import executors, rank, srun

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
    "clusters": "the SLURM_CLUSTERS variable",
}
_SITE_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_CLUSTERS", "SLURM_TIME_FORMAT")
_OF_A_JOB = ("SLURM_", "SLURMD_", "SRUN_", "PMI_", "PMIX_", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_SITE_DEFAULTS = ("account", "partition", "qos", "constraint", "reservation", "wckey")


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
    if 0 < _gpu_count(settings) < settings.ranks:
        raise InputError(
            f"launcher.ranks={settings.ranks} needs a GPU for each rank, but launcher.gpus={settings.gpus}. "
            "Make the counts equal."
        )
    if (gpus := _gpus_per_node(_options(settings, "onward"), settings)) > settings.ranks:
        log.warning(
            f"Each node has {gpus} GPUs for launcher.ranks={settings.ranks}, so {gpus - settings.ranks} will "
            f"stand idle. Set launcher.ranks={gpus}, or ask for fewer GPUs."
        )
    srun.options(settings)
    srun.python(settings)
    if not settings.dry_run and shutil.which("sbatch") is None:
        raise InputError("launcher=slurm needs sbatch, which is not on the PATH. Launch from a login node.")


def _gpu_count(settings: LauncherSettings) -> int:
    return int((settings.gpus or "0").rpartition(":")[2])


def _gpus_per_node(options: dict[str, Any], settings: LauncherSettings) -> int:
    """However they were asked for."""
    counts = [int(count) for count in re.findall(r"gpu(?::[^,:]+)?:(\d+)\b", str(options.get("gres")))]
    for key, share in (("gpus_per_node", 1), ("gpus_per_task", settings.ranks), ("gpus", 1 / settings.nodes)):
        if count := re.search(r"(?:^|:)(\d+)$", str(options.get(key))):
            counts.append(round(int(count[1]) * share))
    return max(counts, default=0)


def _options(settings: LauncherSettings, name: str) -> dict[str, Any]:
    options: dict[str, Any] = {
        "job_name": re.sub(r"[^\w./-]", "_", name, flags=re.ASCII),
        "ntasks_per_node": settings.ranks,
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
    for key, value in settings.sbatch.items():
        option = key.lstrip("-").replace("_", "-")
        if option in _RESERVED:
            raise InputError(f"launcher.sbatch.{key} is Onward's to set. Use {_RESERVED[option]}.")
        if not re.fullmatch(r"[a-z][a-z-]+", option) or isinstance(value, dict):
            raise InputError(f"launcher.sbatch.{key} must be one of sbatch's long options, with one value.")
        options[option.replace("-", "_")] = ",".join(map(str, value)) if isinstance(value, list) else value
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


def _parameters(settings: LauncherSettings, name: str, count: int) -> dict[str, Any]:
    return {
        "nodes": settings.nodes,
        "time": settings.time_minutes,
        "signal_delay_s": settings.warning_seconds,
        "map_count": count if count > 1 else None,
        "array_parallelism": settings.max_parallel or count,
        "additional_parameters": _options(settings, name),
    }


def _command(settings: LauncherSettings, runs: list[str], launch_dir: str, python_path: list[str]) -> str:
    supervisor = rank.python("from onward_launchers.slurm_job import main; main()", python_path)
    arguments = f'"$onward_run" {settings.ranks} {settings.retries} {os.getpid()}'
    setup = [
        f'eval {shlex.quote(line)} || {{ echo "Error: line {n} of launcher.setup failed."; exit 1; }}'
        for n, line in enumerate(settings.setup, 1)
    ]
    defaults = fields.defaults(LauncherSettings)
    chosen = {key: value for key, value in asdict(settings).items() if value != defaults[key]}
    lines = [
        "onward_runs=(",
        *(f"  {shlex.quote(run)}" for run in runs),
        ")",
        "onward_run=${onward_runs[${SLURM_ARRAY_TASK_ID:-0}]}",
        "onward_job=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}",
        'exec >>"$onward_run/logs/slurm_$onward_job.out" 2>&1 || exit 1',
        f"cd {shlex.quote(launch_dir)} || exit 1",
        "onward_environment=$(env -0 | base64)",  # for the jobs that this one submits
        *setup,
        # As arguments, the settings would show in `ps`, with any secret that they hold.
        f"onward_settings={shlex.quote(json.dumps(chosen, ensure_ascii=False))}",
        f'exec {shlex.join(supervisor)} {arguments} <<<"$onward_settings $onward_environment"',
    ]
    return "\n".join(lines)


def preview(settings: LauncherSettings, count: int) -> str:
    runs = [f"SWEEP_DIR/run_{index}" for index in range(count)] if count > 1 else ["RUN_DIR"]
    command = _command(settings, runs, os.getcwd(), ["FROZEN_CODE"])
    return executors.batch_script(command, _parameters(settings, "RUN_NAME", count))


def submit(
    settings: LauncherSettings, name: str, runs: list[str], launch_dir: Path, python_path: list[str]
) -> list[str]:
    """Queue one job, or an array of them. Returns each run's job id."""
    command = _command(settings, runs, str(launch_dir), python_path)
    try:
        job = executors.sbatch(
            command, _parameters(settings, name, len(runs)), _variables(settings), launch_dir
        )
    except executors.RefusedError as error:
        lines = [re.sub(r"^(sbatch: )?(error: )?", "", line) for line in str(error).splitlines()]
        reason = "; ".join(filter(None, lines)).rstrip(".")
        raise InputError(
            f"sbatch refused the job: {reason}. "
            "Correct the launcher's settings; launcher.dry_run=true shows the script."
        ) from None
    return [job] if len(runs) == 1 else [f"{job}_{index}" for index in range(len(runs))]


def _variables(settings: LauncherSettings) -> dict[str, str]:
    """The launching environment, less what describes a job that we are in or would overrule the script."""
    options = _options(settings, "onward")
    kept = {*_SITE_VARIABLES, *(f"SBATCH_{key.upper()}" for key in _SITE_DEFAULTS if key not in options)}
    dropped = ("SBATCH_", "SUBMITIT_", "TORCHELASTIC_", *(_OF_A_JOB if "SLURM_JOB_ID" in os.environ else ()))
    return {
        name: value
        for name, value in os.environ.items()
        if name in kept or not (name.startswith(dropped) or name in rank.VARIABLES)
    }
