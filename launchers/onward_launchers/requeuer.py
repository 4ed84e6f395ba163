"""Tells a job why SLURM is ending it, and puts it back in the queue."""

import logging
import os
from collections.abc import Iterator
from typing import Any

from onward.config.launcher import LauncherSettings
from onward.launch import outcomes
from onward.launch.supervisor import Job
from onward.retrying import backoff, tries
from onward.run.record import read_if_sound
from onward.search.sweep import Sweep
from onward_launchers import sbatch, scontrol
from onward_launchers.ending_job import EndingJob

log = logging.getLogger("onward.launchers")

_RESUBMIT_SECONDS = 600


def patiently() -> Iterator[object]:
    """The tries of a job that SLURM takes neither back nor anew."""
    return iter(tries(backoff(_RESUBMIT_SECONDS)))


def count_kill(job: Job, number: str) -> bool:
    """Note that the job has ended by no fault of a run's. False once that has used up its retries.

    As with a run, only the starts in a row that saved no progress count.
    """
    runs = Sweep(job.directory.parent).runs() if job.slots else []
    records = filter(None, (read_if_sound(run.path / "run.json") for run in runs))
    own = (each for each in records if any(attempt.slurm_job == number for attempt in each.attempts))
    saved = str(sum(each.checkpoint_step or 0 for each in own))
    path = job.run.logs / f".kills_{number}"
    with path.open("a") as kills:
        print(saved, file=kills)
    return path.read_text().split().count(saved) <= job.settings.retries


class Requeuer:
    """One start of this process's SLURM job."""

    def __init__(self, number: str, ending: EndingJob) -> None:
        self._id = number
        self._ending = ending
        self._may_requeue = True
        self._excluded: list[str] | None = None  # None: as the job has it
        self.restarts = int(os.environ.get("SLURM_RESTART_COUNT", 0))
        self.successor: str | None = None  # the job in which the work goes on: this one again, or a new one

    def show(self) -> dict[str, str]:
        return scontrol.show(self._id, patience=scontrol.JOB_PATIENCE)

    def restarted(self, job: dict[str, str]) -> bool:
        return int(job.get("Restarts", 0)) > self.restarts

    def preempted(self, job: dict[str, str]) -> bool:
        preempted_at = job.get("PreemptTime", "None")
        return preempted_at[0].isdigit() and preempted_at >= job.get("StartTime", "")

    def evicted(self, job: dict[str, str]) -> bool:
        """Whether SLURM is ending the job for good: at its time limit, or by a preemption that cancels."""
        preempted = self.preempted(job) and job.get("JobState") == "COMPLETING"
        ending = job.get("Reason") == "TimeLimit" or preempted
        return ending and not self.restarted(job)

    def _cancelled(self, job: dict[str, str]) -> bool:
        return job.get("JobState") == "COMPLETING" and not self.restarted(job) and not self.evicted(job)

    def is_cancelled(self) -> bool:
        return self.successor is None and not self._ending.is_vacated and self._cancelled(self.show())

    def is_evicted(self) -> bool:
        """And has nowhere to go on yet. SIGKILL may then come before the save ends."""
        return self.successor is None and self.evicted(self.show())

    def requeue(self) -> bool:
        """Requeue the job, unless SLURM has done so, a person has cancelled it, or the site forbids it."""
        if self.successor is None:
            job = self.show()
            if self._may_requeue and not self.restarted(job) and not self._cancelled(job):
                self._may_requeue = scontrol.requeue(self._id, even_if_ended=self.evicted(job))
                job = self.show()
            if self.restarted(job):
                self.successor = self._id
                if self._excluded is not None:
                    scontrol.update(self._id, {"ExcNodeList": ",".join(self._excluded)})
        return self.successor is not None

    def successor_options(self) -> dict[str, Any]:
        """sbatch's, for a new job that takes this one's place."""
        job = self.show()
        nodes = self._excluded or scontrol.hostnames(job.get("ExcNodeList", ""))
        return {"exclude": ",".join(nodes) or None, "dependency": f"afterany:{self._id}" if job else None}

    def avoid(self, node: str, settings: LauncherSettings, ours: list[str]) -> list[str]:
        """Exclude `node`, beside the nodes that are `ours` to take back. Returns those from now on, or none.

        The oldest give way to the cap, and to the job's need for nodes.
        """
        job = self.show()
        given = [name for name in scontrol.hostnames(job.get("ExcNodeList", "")) if name not in ours]
        wanted = [*(name for name in ours if name != node), node][-outcomes.MOST_EXCLUDED :]
        usable = scontrol.nodes_of(job.get("Partition", "")) - set(given)
        while wanted and (
            len(usable - set(wanted)) < settings.fewest_nodes
            or sbatch.objection(settings, self._ending.variables, [*given, *wanted])
        ):
            del wanted[0]
        if wanted:
            log.info(f"The failure is that of node {node}, which the job avoids from now on.")
            self._excluded = [*given, *wanted]
        else:
            log.warning(f"The job cannot do without node {node}, so it is not excluded.")
        return wanted
