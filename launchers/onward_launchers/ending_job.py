"""Lets a job that has done its work give its place in a full queue to the next one."""

import logging
import math
import os
import shlex
import signal
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NoReturn

from onward import signals
from onward.errors import NoRoomError
from onward.launch.supervisor import Job
from onward.run import disk, files
from onward_launchers import billing, sbatch, scontrol

log = logging.getLogger("onward.launchers")

# What `scontrol update` calls the options that it lets a user change.
_FIELDS = {
    "job_name": "JobName",
    "time": "TimeLimit",
    "partition": "Partition",
    "account": "Account",
    "qos": "QOS",
    "constraint": "Features",
    "gres": "Gres",
}
_SIZES = ("nodes", "ntasks_per_node", "cpus_per_task", "mincpus", "mem")
# srun and the ranks' threads follow these, which SLURM leaves as they were when the job was submitted.
_LAYOUT = ("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_NTASKS_PER_NODE", "SLURM_CPUS_PER_TASK")


class EndingJob:
    """This process's SLURM job, which counts against the site's limit for as long as it runs."""

    # While it hands over, so that `Slurm.submit` goes through it.
    current: ClassVar["EndingJob | None"] = None

    def __init__(self, job: Job, number: str, variables: Mapping[str, str]) -> None:
        self._job = job
        self._id = number
        self.variables = variables  # from before `launcher.setup`
        self.cluster = sbatch.own_cluster(job.settings, variables)
        self.is_offered = True
        self.is_vacated = False
        self._is_given = False
        self.heir: Job | None = None  # what this very job goes on as

    def submit(self, jobs: Sequence[Job], options: Mapping[str, Any]) -> tuple[list[str], str | None]:
        """As `sbatch.submit`. The id is this job's own if that has become the new one."""
        ours = sbatch.request(self._job.settings)
        theirs = sbatch.request(jobs[0].settings)
        changed = {key for key in {*ours, *theirs} if ours.get(key) != theirs.get(key)}
        options = {**{key: theirs.get(key) for key in changed & sbatch.SPENT.keys()}, **options}

        def submit() -> tuple[list[str], str | None]:
            try:
                return sbatch.submit(jobs, options, self.variables, in_job=True)
            except sbatch.RefusedError as error:
                # SLURM took this job's own request, so it refuses that for a limit, in whatever words.
                is_full = isinstance(error, NoRoomError)
                if is_full or (changed and not sbatch.objection(self._job.settings, self.variables)):
                    raise
                raise sbatch.FullError(str(error)) from None

        try:
            return submit()
        except NoRoomError:
            if len(jobs) > 1 or self._is_given or not self.is_offered:
                raise
        (job,) = jobs
        # A program cannot carry on where the time limit ends it, so it needs the whole of that.
        if not (changed or self.is_vacated or signals.pending() or (job.program and job.settings.time)):
            self._become(job, [self.variables.get(name) for name in _LAYOUT])
            return [self._id], self.cluster
        self.vacate()
        try:
            submitted = submit()
        except NoRoomError:
            if not (changed <= {*_FIELDS, *_SIZES} and self._requeue_as(job)):
                raise
            return [self._id], self.cluster
        self._is_given = True  # a requeue on top of that would take the user past the limit
        return submitted

    def vacate(self) -> None:
        """SLURM stops counting a job when it is cancelled, and lets it live for `KillWait` more."""
        if not self.is_vacated:
            log.info(f"Job {self._id} cancels itself, to make room in the queue for the next.")
            self.is_vacated = True
            scontrol.cancel([self._id])

    def _requeue_as(self, job: Job) -> bool:
        """Where the site counts a cancelled job too, or another of the user's has been quicker."""
        if not scontrol.requeue(self._id, even_if_ended=True):
            return False
        settings = job.settings
        asked = sbatch.request(settings) | {"job_name": sbatch.job_name(job.name)}
        asked = _defaults(asked.get("partition") or self.variables.get("SBATCH_PARTITION")) | asked
        fields: dict[str, Any] = {name: asked[key] for key, name in _FIELDS.items() if key in asked}
        if "gres" not in asked:
            fields["TresPerNode"] = ""  # with Gres=gpu:0 the job would keep its GPUs
        if "mem" in asked:
            fields["MinMemoryNode"] = sbatch.megabytes(asked["mem"])
        # Only an operator may change the tasks of a node, so the job asks for their CPUs.
        fixed = int(scontrol.show(self._id).get("NtasksPerN:B:S:C", "1").partition(":")[0]) or 1
        ranks = settings.tasks_per_node
        each = math.ceil(ranks * (settings.cpus or 1) / fixed)
        nodes = settings.fewest_nodes  # its count of tasks cannot be left open
        fields |= {
            "NumNodes": f"{nodes}-{nodes}",
            "NumTasks": nodes * fixed,
            "CPUsPerTask": each,
        }
        fields |= {"MinCPUsNode": fixed * each, "NumCPUs": nodes * fixed * each}
        if not scontrol.update(self._id, fields):
            scontrol.cancel([self._id])  # half changed, it might wait for ever
            return False
        self._become(
            job, [nodes * ranks, nodes * ranks, ranks, settings.cpus or (None if fixed == ranks else 1)]
        )
        return True

    def _become(self, job: Job, layout: Sequence[object]) -> None:
        """From here on each start of this job runs the other's batch script."""
        lines = [
            f"unset {name}" if value is None else f"export {name}={shlex.quote(str(value))}"
            for name, value in zip(_LAYOUT, layout, strict=True)
        ]

        def write(draft: Path) -> None:
            draft.touch(0o600)  # `launcher.setup` may hold a secret
            draft.write_bytes(os.fsencode("\n".join([*lines, sbatch.body([job], moved=True)])))

        disk.make_folder(self._script.parent)
        files.replace(self._script, write)
        self.heir = job
        self._is_given = True
        log.info(f"Job {self._id} goes on with {job.run}.")

    @property
    def _script(self) -> Path:
        return sbatch.moves_folder(self._job) / f"job_{self._id}"

    def leave(self) -> None:
        if not self.heir:
            self._script.unlink(missing_ok=True)

    def start_over(self) -> NoReturn:
        """Run the heir's batch script in place of this process."""
        with signals.blocked():  # until the next supervisor can take them
            if signals.pending():
                signal.raise_signal(signals.pending())
            os.execve("/bin/bash", ["bash", str(self._script)], {**self.variables, **billing.carried_on()})


def _defaults(partition: str | None) -> dict[str, str]:
    """What a new job gets in the partition, or in the default one, where it asks for nothing."""
    for line in scontrol.ask("sinfo", "--noheader", "--all", "--format=%P %L %l").stdout.splitlines():
        name, usual, longest = line.split()
        if name.rstrip("*") == partition or (not partition and name.endswith("*")):
            time = longest if usual == "n/a" else usual
            return {"constraint": "", "partition": name.rstrip("*"), "time": time}
    return {"constraint": ""}
