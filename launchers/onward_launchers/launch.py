"""What commands call. Each launcher is imported on use, since a run in the foreground needs neither."""

import logging
import time

from onward import signals
from onward.config.launcher import LauncherSettings
from onward.errors import InputError
from onward.run.directory import Run
from onward_launchers import devices, outcomes

log = logging.getLogger("onward.launchers")


def check(settings: LauncherSettings, device: str = "auto") -> None:
    """Refuse settings that cannot work, before any directory is made."""
    if settings.kind == "slurm":
        from onward_launchers import sbatch

        sbatch.check(settings)
        return
    if settings.nodes > 1:
        raise InputError(
            f"launcher.nodes={settings.nodes} needs a cluster. Add launcher=slurm, "
            "or use launcher.ranks for several processes here."
        )
    ranks = devices.ranks(settings, device)
    if ranks > 1 and devices.wants_gpus(device) and 0 < len(devices.gpus()) < ranks:
        raise InputError(
            f"launcher.ranks={settings.ranks} needs a GPU each, and {len(devices.gpus())} can be seen. "
            "Lower it, widen CUDA_VISIBLE_DEVICES, or set device=cpu."
        )


def world_size(settings: LauncherSettings, device: str) -> int:
    """The ranks of a run that is launched from here, over all its nodes."""
    if settings.kind == "slurm":
        return settings.nodes * settings.tasks_per_node
    return devices.ranks(settings, device)


def try_for_gpu(settings: LauncherSettings, device: str) -> bool:
    """Lease a GPU for a run in the foreground. Call it before torch has looked for any."""
    return devices.lease_for_this_process(device, settings.runs_per_gpu)


def wait_for_gpu(run: Run, settings: LauncherSettings, device: str) -> bool:
    """False if the run was stopped while other launches held every GPU."""
    if not try_for_gpu(settings, device):
        log.info(devices.ALL_TAKEN)
    while not try_for_gpu(settings, device):
        if signals.pending() or run.stop_request.exists():
            outcomes.withdraw([run])
            return False
        time.sleep(0.5)
    return True


def script(settings: LauncherSettings, count: int) -> str:
    """The batch script for `count` runs, with stand-ins for the folders that a real launch makes."""
    from onward_launchers import sbatch

    return sbatch.preview(settings, count)


def launch(runs: list[Run], settings: LauncherSettings, *, wait: bool = False) -> int:
    """Run or submit runs that this process has queued, inside `signals.caught()`. Returns the exit code."""
    if not runs:
        return 0
    if settings.kind == "slurm":
        from onward_launchers import slurm

        return slurm.launch(runs, settings, wait=wait or settings.wait)
    from onward_launchers import local

    return local.launch(runs, settings)
