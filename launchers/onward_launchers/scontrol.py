"""Questions and orders to SLURM's controller. None of them needs accounting."""

import logging
import os
import re
import subprocess
from collections.abc import Mapping

from onward import signals
from onward.retrying import backoff, tries

log = logging.getLogger("onward.launchers")

# How long to wait for a controller that is away. Meanwhile it gives a job's nodes to nobody else.
JOB_PATIENCE = 6 * 3600
_BRIEF_PATIENCE = 3
_DEFAULT_ARRAY_SIZE = 1001


def is_away(message: str) -> bool:
    """Whether a command failed for want of a controller to answer it."""
    phrases = "timed out|Unable to contact|Zero Bytes|standby mode|Connection re(fused|set)|Communication \\w+ failure"
    return bool(re.search(phrases, message))


def ask(
    *command: str, patience: float = _BRIEF_PATIENCE, variables: Mapping[str, str] = os.environ
) -> "subprocess.CompletedProcess[str]":
    # These variables filter what a command acts on, or change the form of its answer.
    hidden = ("SCANCEL_", "SINFO_", "SLURM_TIME_FORMAT")
    kept = {name: value for name, value in variables.items() if not name.startswith(hidden)}
    for failed, _ in enumerate(tries(backoff(patience))):
        if failed == 1 and patience > _BRIEF_PATIENCE:
            log.warning("SLURM's controller does not answer. Waiting for it.")
        # A job that is being ended gets SIGTERM in every process, this helper included.
        with signals.blocked():
            answer = subprocess.run(command, capture_output=True, text=True, errors="replace", env=kept)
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


def show(job: str, *, patience: float = _BRIEF_PATIENCE, cluster: str | None = None) -> dict[str, str]:
    """The job's fields, such as JobState, Reason, Restarts and ExitCode. Empty if SLURM does not know it."""
    text = _call("scontrol", "show", "job", job, patience=patience, cluster=cluster)
    pairs = re.findall(r"(?:^|\s)(\w+)=(\S*)", text or "")
    return dict(reversed(pairs))  # free text, such as a comment, comes after the fields that it could mimic


def state(job: str, cluster: str | None) -> str | None:
    """The job's JobState, `FORGOTTEN` some time after its end, or None while the controller does not say."""
    variables = {**os.environ, "SLURM_CLUSTERS": cluster} if cluster else os.environ
    answer = ask("scontrol", "show", "job", job, patience=0, variables=variables)
    found = re.search(r"^\s*JobState=(\w+)", answer.stdout, re.MULTILINE)
    return found[1] if found else "FORGOTTEN" if "Invalid job id" in answer.stderr else None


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


def requeue(job: str, *, even_if_ended: bool = False) -> bool:
    """Without `Incomplete`, a requeue would bring back a job that a person has just cancelled."""
    words = [job] if even_if_ended else ["Incomplete", job]
    return _call("scontrol", "requeue", *words, patience=JOB_PATIENCE) is not None


def exclude(job: str, nodes: list[str]) -> None:
    """For a job that has been requeued. It cannot start again before this script ends, so it needs no hold."""
    _call("scontrol", "update", f"JobId={job}", f"ExcNodeList={','.join(nodes)}", patience=JOB_PATIENCE)


def cancel(jobs: list[str], *, only_pending: bool = False, cluster: str | None = None) -> None:
    _call("scancel", "--quiet", *(["--state=PENDING"] if only_pending else []), *jobs, cluster=cluster)
