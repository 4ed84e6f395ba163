"""Questions and orders to SLURM's controller. None of them needs accounting."""

import logging
import os
import re
import subprocess
import time

from onward import signals

log = logging.getLogger("onward.launchers")

_TRIES = 3


def _call(*command: str) -> str | None:
    """The command's output, or None if it failed."""
    # These variables filter what scancel acts on.
    variables = {name: value for name, value in os.environ.items() if not name.startswith("SCANCEL_")}
    for _ in range(_TRIES):
        # A job that is being ended gets SIGTERM in every process, this helper included.
        with signals.blocked():
            answer = subprocess.run(command, capture_output=True, text=True, errors="replace", env=variables)
        if answer.returncode == 0:
            return answer.stdout
        if not re.search("timed out|Unable to contact|temporarily", answer.stderr):
            break
        time.sleep(1)
    if "Invalid job id" not in answer.stderr:  # SLURM forgets a job minutes after its end
        log.warning(f"`{' '.join(command)}` failed: {answer.stderr.strip()}")
    return None


def show(job: str) -> dict[str, str]:
    """The job's fields, such as JobState, Reason, Restarts and ExitCode. Empty if SLURM does not know it."""
    pairs = re.findall(r"(?:^|\s)(\w+)=(\S*)", _call("scontrol", "show", "job", job) or "")
    return dict(reversed(pairs))  # free text, such as a comment, comes after the fields that it could mimic


def first_node(nodes: str) -> str:
    return (_call("scontrol", "show", "hostnames", nodes) or nodes).split()[0]


def requeue(job: str, *, even_if_ended: bool = False) -> bool:
    """Without `Incomplete`, a requeue would bring back a job that a person has just cancelled."""
    return _call("scontrol", "requeue", *([] if even_if_ended else ["Incomplete"]), job) is not None


def cancel(jobs: list[str], *, only_pending: bool = False) -> None:
    _call("scancel", "--quiet", *(["--state=PENDING"] if only_pending else []), *jobs)
