"""The one client of SLURM's controller. None of its questions and orders needs accounting."""

import logging
import os
import pwd
import re
import shutil
import subprocess
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from onward import signals
from onward.retrying import backoff, tries
from onward.run import oom
from onward.run.status import State

log = logging.getLogger("onward.launchers")

# How long to wait for a controller that is away. Meanwhile it gives a job's nodes to nobody else.
JOB_PATIENCE = 6 * 3600
_BRIEF_PATIENCE = 3
_LISTING_SECONDS = 15
_DEFAULT_ARRAY_SIZE = 1001
_FAILED = ("BOOT_FAIL", "DEADLINE", "FAILED", "NODE_FAIL", "PREEMPTED", "REVOKED", "TIMEOUT")
_STATES: dict[str, State] = {
    **dict.fromkeys(("PENDING", "CONFIGURING", "REQUEUED"), "queued"),
    **dict.fromkeys(_FAILED, 1),
    "OUT_OF_MEMORY": oom.CODE,
    "COMPLETING": "ending",
    "COMPLETED": 0,
    "CANCELLED": "cancelled",
}


def is_away(message: str) -> bool:
    """Whether a command failed for want of a controller to answer it."""
    phrases = "timed out|Unable to contact|Zero Bytes|standby mode|Connection re(fused|set)|Communication \\w+ failure"
    return bool(re.search(phrases, message))


def ask(
    *command: str,
    patience: float = _BRIEF_PATIENCE,
    variables: Mapping[str, str] = os.environ,
    timeout: float | None = None,
) -> "subprocess.CompletedProcess[str]":
    """`timeout` limits one try, and `patience` the tries while the controller is away."""
    # These variables filter what a command acts on, or change the form of its answer.
    hidden = ("SCANCEL_", "SINFO_", "SQUEUE_", "SLURM_TIME_FORMAT")
    kept = {name: value for name, value in variables.items() if not name.startswith(hidden)}
    for failed, _ in enumerate(tries(backoff(patience))):
        if failed == 1 and patience > _BRIEF_PATIENCE:
            log.warning("SLURM's controller does not answer. Waiting for it.")
        try:
            # A job that is being ended gets SIGTERM in every process, this helper included.
            with signals.blocked():
                answer = subprocess.run(
                    command, capture_output=True, text=True, errors="replace", env=kept, timeout=timeout
                )
        except subprocess.TimeoutExpired as error:
            answer = subprocess.CompletedProcess(command, 1, "", str(error))
        if answer.returncode == 0 or not (is_away(answer.stderr) or "temporarily" in answer.stderr):
            break
    return answer


def _call(*command: str, patience: float = _BRIEF_PATIENCE, cluster: str | None = None) -> str | None:
    """The command's output, or None if it failed."""
    variables = {**os.environ, "SLURM_CLUSTERS": cluster} if cluster else os.environ
    answer = ask(*command, patience=patience, variables=variables)
    if answer.returncode == 0:
        return answer.stdout
    if "Invalid job id" not in answer.stderr:  # SLURM forgets a job minutes after its end
        log.warning(f"`{' '.join(command)}` failed: {answer.stderr.strip()}")
    return None


class Listing:
    """SLURM's queue, asked once for each cluster and user, however many jobs are looked up in it."""

    def __init__(self) -> None:
        self._answers: dict[tuple[str | None, int], dict[str, str] | None] = {}
        self._since = time.time()

    def state(
        self, job: str, cluster: str | None, directory: Path | None = None, submitted: float = 0
    ) -> State | None:
        """SLURM lists a job for some minutes after its end. From then on it has merely `ended`."""
        key = cluster, _owner(directory) if directory else os.getuid()
        if key not in self._answers:
            self._answers[key] = _list_jobs(*key)
        if (jobs := self._answers[key]) is None:
            return None
        if job in jobs:
            return _STATES.get(jobs[job], "running")
        return None if submitted > self._since else "ended"


def _owner(directory: Path) -> int:
    """Whoever wrote the run's record last, who may be a colleague."""
    with suppress(KeyError, OSError):
        return pwd.getpwuid((directory / "run.json").stat().st_uid).pw_uid
    return os.getuid()


def _list_jobs(cluster: str | None, owner: int) -> dict[str, str] | None:
    if shutil.which("squeue") is None:
        return None
    users = ",".join(map(str, {os.getuid(), owner}))  # some mounts give every file one owner
    options = ["--noheader", "--array", "--all", "--states=all", f"--user={users}", "--format=%i %T"]
    if cluster:
        options.append(f"--clusters={cluster}")
    answer = ask("squeue", *options, patience=0, timeout=_LISTING_SECONDS)
    if answer.returncode:
        log.warning(
            "squeue did not answer, so what is known of SLURM's jobs comes from their directories alone."
        )
        return None
    return {job: state for job, _, state in (line.partition(" ") for line in answer.stdout.splitlines())}


def show(job: str, *, patience: float = _BRIEF_PATIENCE, cluster: str | None = None) -> dict[str, str]:
    """The job's fields, such as JobState, Reason, Restarts and ExitCode. Empty if SLURM does not know it."""
    text = _call("scontrol", "show", "job", job, patience=patience, cluster=cluster)
    pairs = re.findall(r"(?:^|\s)([\w:]+)=(\S*)", text or "")
    return dict(reversed(pairs))  # free text, such as a comment, comes after the fields that it could mimic


def largest_array() -> int:
    """The most tasks that the site lets an array have."""
    limits = re.findall(
        r"(?:MaxArraySize|max_array_tasks) *= *(\d+)", ask("scontrol", "show", "config").stdout
    )
    return max(1, min(map(int, limits), default=_DEFAULT_ARRAY_SIZE))


def hostnames(nodes: str) -> list[str]:
    """The names in a list such as `node[01-04]`."""
    return [] if nodes in ("", "(null)") else (_call("scontrol", "show", "hostnames", nodes) or nodes).split()


def nodes_of(partitions: str) -> set[str]:
    return set(
        (_call("sinfo", "--noheader", "--Node", f"--partition={partitions}", "--format=%N") or "").split()
    )


def lacks_nodes() -> bool:
    """Whether any are out of service, or have not been heard from, as after the controller's restart."""
    states = "--states=down,drain,fail,unknown,no_respond"
    return bool(ask("sinfo", "--noheader", "--Node", states, "--format=%N").stdout)


def requeue(job: str, *, even_if_ended: bool = False) -> bool:
    """Without `Incomplete`, a requeue would bring back a job that a person has just cancelled."""
    words = [job] if even_if_ended else ["Incomplete", job]
    return _call("scontrol", "requeue", *words, patience=JOB_PATIENCE) is not None


def update(job: str, fields: Mapping[str, object]) -> bool:
    """For a job that has been requeued. It cannot start again before this script ends, so it needs no hold."""
    words = (f"{name}={value}" for name, value in fields.items())
    return _call("scontrol", "update", f"JobId={job}", *words, patience=JOB_PATIENCE) is not None


def cancel(jobs: list[str], *, only_pending: bool = False, cluster: str | None = None) -> None:
    _call("scancel", "--quiet", *(["--state=PENDING"] if only_pending else []), *jobs, cluster=cluster)
