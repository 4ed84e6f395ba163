"""A tiny job, through the ordinary launcher: its ranks meet, save, are requeued and resume."""

import json
import logging
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from onward import signals, terminal
from onward.config import fields, trees
from onward.config.composing import Composed
from onward.config.schema import Settings
from onward.diagnose.doctor import Finding
from onward.errors import RunError, abridge
from onward.launch import launching, waiting, wanted
from onward.run import disk, status
from onward.run.directory import Run
from onward.run.record import LaunchOwner
from onward_launchers import scontrol

log = logging.getLogger(__name__)

_PAUSE_AT = 2
_UPDATES = 4
_MINUTES = 15
_LONGEST_POLL_SECONDS = 30
_CANCEL_SECONDS = 120
# Reasons for which a job waits until a person changes something.
_HOPELESS = re.compile(
    r"Partition(\w+Limit|Config|Down|Inactive)|BadConstraints|Invalid\w+|\w+NotAllowed|JobHeldAdmin|JobHoldMaxRequeue"
    r"|(QOS|Assoc)(Max\w+Per(Job|Node)\w*|Min\w+)|launch"
)


class Trial:
    """Owns the run in `scratch`, and its SLURM job until that has left the queue."""

    def __init__(
        self, scratch: Path, config: dict[str, Any], settings: Settings, most_minutes: float
    ) -> None:
        self._run = Run(scratch / "run")
        self._ranks = settings.launcher.most_nodes * settings.launcher.tasks_per_node
        self._wants_gpus = settings.device != "cpu" and settings.launcher.gpus not in (None, "0")
        minutes = int(min(_MINUTES, most_minutes))  # a short job starts sooner
        own = {"time": str(minutes), "warning": "10s", "retries": 1, "mail": None, "check_data": False}
        tiny = "onward.diagnose.doctor.tiny"
        self._config = trees.merge(
            fields.defaults(Settings),
            {
                **{key: config[key] for key in ("device", "precision", "strategy")},
                "launcher": {**config["launcher"], **own, "wait": False, "dry_run": False},
                "run": {"name": "onward-doctor", "dir": str(self._run.path)},
                "model": {"_target_": f"{tiny}.model"},
                "data": {"_target_": f"{tiny}.data", "size": 8 * self._ranks},
                "task": {"_target_": f"{tiny}.task"},
                "hooks": {"witness": {"_target_": f"{tiny}.Witness", "pause_at": _PAUSE_AT}},
                "optimizer": {"_target_": "torch.optim.AdamW"},
                "scheduler": {"_target_": "torch.optim.lr_scheduler.ConstantLR"},
                "duration": _UPDATES,
                "batch_size": 2 * self._ranks,
                "micro_batch_size": 2,
                "watchdog": "5min",
                "mlflow": {"live": False, "uri": "sqlite:///unused.db"},
                "mirrors": [],
            },
        )

    def findings(self) -> Iterator[Finding]:
        try:
            self._quietly(lambda: launching.launch(wanted.train(Composed(self._config, {}))))
            if not signals.pending():
                log.info(f"Waiting for SLURM job {self._job()}. Ctrl-C cancels it.")
                self._wait()
            found = [] if signals.pending() else [*self._from_nodes(), self._outcome()]
        finally:
            self._cancel()
        yield from found

    @staticmethod
    def _quietly(work: Callable[[], object]) -> None:
        """The launcher's advice is about a run that will be gone."""
        level = terminal.log.level
        terminal.log.setLevel(logging.CRITICAL)
        try:
            work()
        finally:
            terminal.log.setLevel(level)

    def _job(self) -> str | None:
        ticket = self._run.read().ticket
        return ticket.slurm_job if ticket else None

    def _in_queue(self) -> LaunchOwner | None:
        """The run's ticket while its job lasts. A job that cannot be requeued submits another before it ends."""
        ticket = self._run.read().ticket if self._run.exists() else None
        if ticket is None or ticket.slurm_job is None:
            return None
        if not status.has_ended(status.Queue().state_of(self._run, ticket)):
            return ticket
        return None if self._job() == ticket.slurm_job else self._in_queue()

    def _wait(self) -> None:
        began = time.monotonic()
        while ticket := self._in_queue():
            job = str(ticket.slurm_job)
            about = scontrol.show(job, cluster=ticket.cluster)
            if about.get("JobState") == "PENDING" and _HOPELESS.fullmatch(about.get("Reason", "")):
                raise RunError(
                    f"Job {job} will not start: {about['Reason']}. Ask for another partition or fewer resources."
                )
            # The controller serves a whole site, so it is asked less often the longer the wait.
            until = time.monotonic() + min(_LONGEST_POLL_SECONDS, 1 + (time.monotonic() - began) / 20)
            while time.monotonic() < until:
                if signals.pending():
                    return
                time.sleep(0.1)
        self._quietly(lambda: waiting.record_silent_end(self._run, status.Queue()))

    def _from_nodes(self) -> Iterator[Finding]:
        notes = [json.loads(disk.read_bytes(path)) for path in sorted(self._run.path.glob("witness_*.json"))]
        if not notes:
            return

        def listed(key: str, among: list[dict[str, Any]] = notes) -> str:
            return abridge(sorted({note[key] for note in among}))

        yield Finding("ok", "shared", f"run.root is read and written by {listed('host')}.")
        if blind := [note for note in notes if not note["sees_lock"]]:
            cure = "Mount run.root with locks between hosts (NFS without `local_lock`, Lustre with `flock`)."
            yield Finding(
                "FAILED", "node locks", f"{listed('host', blind)} cannot see another node's lock. {cure}"
            )
        text = f"{listed('device')} on {listed('host')}, with torch {listed('torch')}."
        if self._wants_gpus and any(note["device"] == "cpu" for note in notes):
            cure = "GPUs were asked for: install a build of torch that fits the nodes' driver."
            yield Finding("FAILED", "devices", f"{text} {cure}")
        elif len({(note["device"], note["torch"]) for note in notes}) > 1:
            cure = "A run that moves between them may round differently: set launcher.constraint."
            yield Finding("warning", "devices", f"{text} {cure}")
        else:
            yield Finding("ok", "devices", text)

    def _outcome(self) -> Finding:
        record = self._run.read()
        trained = [attempt for attempt in record.attempts if "starting" in attempt.seconds]
        if record.status != "finished":
            stage = (
                "did not come back after its save" if record.checkpoint_step else "did not get to its save"
            )
            cause = record.cause() or (
                "It was cancelled, or may neither be requeued nor submit a job. "
                "If the site allows neither, carry runs on with `onward resume`."
            )
            return Finding("FAILED", "job", f"Job {self._job()} {stage}. {cause}")
        done = f"{self._ranks} rank(s) met, saved at step {trained[-1].start_step}"
        if len({attempt.slurm_job for attempt in trained}) > 1:
            cure = "The site refused to requeue it, so each attempt waits in the queue as a new job."
            return Finding("warning", "job", f"{done}, and resumed. {cure}")
        return Finding("ok", "job", f"{done}, were requeued and resumed.")

    def _cancel(self) -> None:
        """A job that is still ending would write to the folder again."""
        deadline = time.monotonic() + _CANCEL_SECONDS
        while ticket := self._in_queue():
            job = str(ticket.slurm_job)
            disk.writing(self._run.path, self._run.stop_request.touch)
            scontrol.cancel([job], cluster=ticket.cluster)
            if time.monotonic() > deadline:
                log.warning(f"SLURM job {job} has not ended. If it stays in the queue, run `scancel {job}`.")
                return
            time.sleep(1)
