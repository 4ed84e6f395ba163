"""How an unfinished run gets its next start: its job is requeued or replaced, away from nodes that failed it."""

import logging
import os
from collections.abc import Mapping
from contextlib import nullcontext

from onward.config.launcher import LauncherSettings
from onward.errors import InputError
from onward.retrying import backoff, tries
from onward.run.backlog import Contents
from onward.run.directory import Run
from onward_launchers import outcomes, sbatch, scontrol
from onward_launchers.handover import SweepScheduler
from onward_launchers.submitter import Submitter

log = logging.getLogger("onward.launchers")

_RESUBMIT_SECONDS = 600


class Requeuer:
    """Owns what SLURM has been asked for on a run's behalf, in one start of its job."""

    def __init__(
        self,
        run: Run,
        job: str,
        settings: LauncherSettings,
        variables: Mapping[str, str],
        handover: SweepScheduler | None,
    ) -> None:
        self._run = run
        self._id = job
        self._settings = settings
        self._variables = variables
        self._handover = handover
        self._restarts = int(os.environ.get("SLURM_RESTART_COUNT", 0))
        self._may_requeue = True
        self._excluded: list[str] | None = None  # None: as the job has it
        # The job in which the run goes on: this one again, or a new one.
        self.job: str | None = None
        self.left_to_others = False

    def _show(self) -> dict[str, str]:
        return scontrol.show(self._id, patience=scontrol.JOB_PATIENCE)

    def _restarted(self, job: dict[str, str]) -> bool:
        return int(job.get("Restarts", 0)) > self._restarts

    def _evicted(self, job: dict[str, str]) -> bool:
        """Whether SLURM is ending the job for good: at its time limit, or by a preemption that cancels."""
        preempted_at = job.get("PreemptTime", "None")
        preempted = preempted_at[0].isdigit() and preempted_at >= job.get("StartTime", "")
        ending = job.get("Reason") == "TimeLimit" or (preempted and job.get("JobState") == "COMPLETING")
        return ending and not self._restarted(job)

    def _cancelled(self, job: dict[str, str]) -> bool:
        return job.get("JobState") == "COMPLETING" and not self._restarted(job) and not self._evicted(job)

    def is_cancelled(self) -> bool:
        return self.job is None and self._cancelled(self._show())

    def avoid(self, node: str) -> None:
        """Exclude `node`. The oldest exclusions give way to the cap, and to the job's need for nodes."""
        job = self._show()
        ticket = self._run.read().ticket
        ours = ticket.excluded if ticket else []
        given = [name for name in scontrol.hostnames(job.get("ExcNodeList", "")) if name not in ours]
        wanted = [*(name for name in ours if name != node), node][-outcomes.MOST_EXCLUDED :]
        usable = scontrol.nodes_of(job.get("Partition", "")) - set(given)
        while wanted and (
            len(usable - set(wanted)) < self._settings.nodes
            or not sbatch.could_run(self._settings, self._variables, [*given, *wanted])
        ):
            del wanted[0]
        if not wanted:
            log.warning(f"The job cannot do without node {node}, so it is not excluded.")
            return
        log.info(f"The failure is that of node {node}, which the job avoids from now on.")
        self._excluded = [*given, *wanted]
        with self._run.editing() as record:
            if record.ticket and outcomes.holds_ticket(record, self._id):
                record.ticket.excluded = wanted

    def if_evicted(self) -> None:
        """SIGKILL may come before the save ends. The next start waits for either."""
        if self.job is None and self._evicted(self._show()) and not self.requeue():
            self._resubmit()

    def requeue(self) -> bool:
        """Requeue the job, unless SLURM has done so, a person has cancelled it, or the site forbids it."""
        if self.job is None:
            job = self._show()
            if self._may_requeue and not self._restarted(job) and not self._cancelled(job):
                self._may_requeue = scontrol.requeue(self._id, even_if_ended=self._evicted(job))
                job = self._show()
            if self._restarted(job):
                self.job = self._id
                if self._excluded is not None:
                    scontrol.exclude(self._id, self._excluded)
        return self.job is not None

    def arrange(self) -> bool:
        """Once the ranks have ended, try every way. False if the run is to stay paused."""
        for _ in tries(backoff(_RESUBMIT_SECONDS)):
            if self.requeue():
                return True
            stopped = self._run.stop_request.exists() or not outcomes.holds_ticket(self._run.read(), self._id)
            if stopped or self.is_cancelled():
                return False
            # A new job would run beside the array's next task, and so past `max_parallel`.
            if self._settings.max_parallel and self._put_back(if_array_waits=True):
                return True
            if self._resubmit() or self._put_back():
                return True
        log.warning(f"SLURM takes the run neither back nor anew. `onward resume {self._run}` carries on.")
        return False

    def _put_back(self, *, if_array_waits: bool = False) -> bool:
        if self._handover:
            self.left_to_others = self._handover.put_back(self._run, if_array_waits=if_array_waits)
        return self.left_to_others

    def _resubmit(self) -> bool:
        job = self._show()
        nodes = self._excluded or scontrol.hostnames(job.get("ExcNodeList", ""))
        options = {"exclude": ",".join(nodes) or None, "dependency": f"afterany:{self._id}" if job else None}
        submitter = Submitter(self._settings, self._run, self._variables, in_job=True)
        try:
            with self._handover.backlog.editing() if self._handover else nullcontext(Contents()) as contents:
                (self.job,) = submitter.submit([self._run], contents, replacing=self._id, **options)
                contents.jobs.pop(self._id, None)
        except InputError as error:
            log.warning(error)
        return self.job is not None
