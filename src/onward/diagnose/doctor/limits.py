"""The limits of a SLURM site, and what each means for a long run."""

import os
import re
import shutil
from collections.abc import Iterator

from onward.config.launcher import LauncherSettings
from onward.diagnose.doctor import Finding
from onward.errors import RunError
from onward_launchers import scontrol

_CONFIGS = ("/etc/slurm/slurm.conf", "/etc/slurm-llnl/slurm.conf", "/run/slurm/conf/slurm.conf")
_ANSWER_SECONDS = 60
_USUAL_KILL_WAIT = 30


def has_slurm() -> bool:
    """Its commands may be installed on a machine that belongs to no cluster."""
    configured = "SLURM_CONF" in os.environ or any(map(os.path.exists, _CONFIGS))
    return configured and shutil.which("scontrol") is not None


def _show(*words: str) -> str:
    try:
        answer = scontrol.ask("scontrol", "show", *words, patience=0, timeout=_ANSWER_SECONDS)
        if answer.returncode == 0:
            return answer.stdout
        cause = (answer.stderr or answer.stdout).strip().rpartition("\n")[2]
    except OSError as error:
        cause = str(error)
    raise RunError(f"SLURM does not answer ({cause}). Launch from a login node, or wait for the controller.")


class Site:
    """Owns what the controller says of its settings, and of the partitions that the launcher would use."""

    def __init__(self, launcher: LauncherSettings) -> None:
        self._launcher = launcher
        self._config = dict(re.findall(r"^(\w+) += (.*)", _show("config"), re.MULTILINE))
        lines = _show("partition", "--oneliner", "--all").splitlines()
        listed = [
            dict(re.findall(r"(\w+)=(\S*)", line)) for line in lines if line.startswith("PartitionName")
        ]
        known = {each["PartitionName"]: each for each in listed}
        named = launcher.sbatch.get("partition") or launcher.partition or os.environ.get("SBATCH_PARTITION")
        names = named if isinstance(named, list) else str(named).split(",")
        if not named:
            names = [name for name, each in known.items() if each.get("Default") == "YES"]
        if not names or not known.keys() >= set(names):
            lack = f"There is no partition {named}" if named else "No partition is the default"
            raise RunError(f"{lack}. Set launcher.partition to one of {', '.join(known)}.")
        # A job that names several partitions needs to fit only one.
        self._partition = max((known[name] for name in names), key=lambda each: _minutes(each["MaxTime"]))
        self.most_minutes = _minutes(self._partition["MaxTime"])

    def findings(self) -> Iterator[Finding]:
        yield Finding("ok", "slurm", f"Version {self._config.get('SLURM_VERSION')} answers.")
        yield self._requeue()
        yield self._arrays()
        yield self._time()
        yield self._kill_wait()

    def _requeue(self) -> Finding:
        mode = self._partition.get("PreemptMode", "OFF")
        text = f"JobRequeue={self._config.get('JobRequeue')}, PreemptMode={mode}."
        if "CANCEL" in mode:
            cure = "A preempted job is cancelled: carry on with `onward resume`, or set another launcher.partition."
            return Finding("warning", "requeue", f"{text} {cure}")
        return Finding("ok", "requeue", f"{text} Onward's jobs ask to be requeued, whatever the default.")

    def _arrays(self) -> Finding:
        size = int(self._config.get("MaxArraySize", 0))
        text = f"MaxArraySize={size}, MaxJobCount={self._config.get('MaxJobCount')}."
        rule = (
            "A larger sweep goes in several arrays."
            if size > 1
            else "Each run of a sweep is a job of its own."
        )
        return Finding("ok", "arrays", f"{text} {rule}")

    def _time(self) -> Finding:
        most = self._partition["MaxTime"]
        text = f"Partition {self._partition['PartitionName']} has MaxTime={most}."
        asked = self._launcher.time_minutes
        if asked is not None and asked > self.most_minutes:
            cure = f"launcher.time={self._launcher.time} is over that. Set launcher.time={most} or less."
            return Finding("FAILED", "time", f"{text} {cure}")
        default = self._partition.get("DefaultTime", "NONE")
        minutes = asked or (self.most_minutes if default == "NONE" else _minutes(default))
        warning = self._launcher.warning_seconds
        if warning >= minutes * 60:
            cure = (
                f"A job gets {minutes:.0f}min, and would stop {warning}s before its end. Set launcher.time."
            )
            return Finding("FAILED", "time", f"{text} {cure}")
        return Finding("ok", "time", f"{text} A run saves {warning}s before its limit, and is requeued.")

    def _kill_wait(self) -> Finding:
        seconds = int(self._config.get("KillWait", "0").split()[0])
        grace = int(self._partition.get("GraceTime", 0))
        text = f"{seconds}s, after GraceTime={grace}s: a preempted run has {seconds + grace}s for an update and a save."
        if seconds + grace < _USUAL_KILL_WAIT:
            return Finding("warning", "KillWait", f"{text} If they take longer, lower checkpoint.every.")
        return Finding("ok", "KillWait", text)


def _minutes(limit: str) -> float:
    """Of a time as scontrol shows it, which may be UNLIMITED."""
    if clock := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d+):\d+", limit):
        return int(clock[1] or 0) * 1440 + int(clock[2]) * 60 + int(clock[3])
    return float("inf")
