"""What a launcher is, which one a config chooses, and the one way in which runs are handed to it."""

import signal
from collections.abc import Sequence

from onward import signals
from onward.config import fields, resolvers
from onward.config.launcher import LauncherSettings
from onward.config.schema import Settings
from onward.errors import InputError
from onward.job import execution
from onward.run import placement
from onward.run.directory import Run
from onward.run.record import Record
from onward.search.sweep import Sweep
from onward_launchers import launch


def world_size(settings: Settings) -> int:
    """The ranks of a run that is launched from here, over all its nodes."""
    return launch.world_size(settings.launcher, settings.device)


def is_detached(settings: Settings) -> bool:
    """Whether the jobs outlive this process, so that nobody sees what they print."""
    return settings.launcher.kind != "local"


def in_foreground(settings: Settings, *, sweep: bool) -> bool:
    """Whether this very process will train the run."""
    if placement.own().size > 1:
        return True
    return not (sweep or is_detached(settings)) and world_size(settings) == 1


def check(runs: Sequence[Settings], *, sweep: bool) -> None:
    """Refuse what cannot be launched, before any directory is made and before torch looks for a GPU."""
    if placement.own().size > 1:
        if sweep:
            raise InputError(
                "Under torchrun or srun, all processes train one run. Start a sweep without them."
            )
        return
    for settings in {repr(each.launcher): each for each in runs}.values():
        launch.check(settings.launcher, settings.device)
        if settings.launcher.dry_run and not (sweep or is_detached(settings)):
            raise InputError("launcher.dry_run shows a sweep or a batch script. Add -m, or launcher=slurm.")
        if in_foreground(settings, sweep=sweep):
            launch.try_for_gpu(settings.launcher, settings.device)


def scripts(runs: Sequence[Settings]) -> dict[int, str]:
    """For a dry run: each batch script, by the index of its first run. They may hold secrets."""
    groups: dict[str, list[int]] = {}
    for index, settings in enumerate(runs):
        if is_detached(settings):
            groups.setdefault(repr(settings.launcher), []).append(index)
    return {group[0]: launch.script(runs[group[0]].launcher, len(group)) for group in groups.values()}


def is_submitted(record: Record) -> bool:
    """Whether a queued run is in the hands of a job that outlives this process."""
    ticket = record.ticket
    return record.status == "queued" and bool(ticket and (ticket.slurm_job or ticket.backlog))


def submit(runs: Sequence[Run], *, sweep: bool, wait: bool = False) -> int:
    """Launch runs that this process has queued and frozen, each as its stored config says.

    Call it inside `signals.caught()`. It sees a search through its rungs. Returns the exit code, which is 2 if
    the only run was refused. Detached jobs are waited for under `wait` or `launcher.wait`.
    """
    from onward.launch import rounds

    if not runs:
        return 0
    chosen = [_settings_of(run) for run in runs]
    if in_foreground(chosen[0], sweep=sweep):
        if placement.own().size == 1 and not launch.wait_for_gpu(
            runs[0], chosen[0].launcher, chosen[0].device
        ):
            return 128 + (signals.pending() or signal.SIGTERM)
        return execution.execute(runs[0])
    groups: dict[str, tuple[LauncherSettings, list[Run]]] = {}
    for run, settings in zip(runs, chosen, strict=True):
        key = repr(settings.launcher) if is_detached(settings) else ""
        groups.setdefault(key, (settings.launcher, []))[1].append(run)
    code = max(launch.launch(group, settings, wait=wait) for settings, group in groups.values())
    search = Sweep(runs[0].path.parent)
    if sweep and code != 2 and groups.keys() == {""} and search.spec().rungs:
        return rounds._Rounds(search).finish(list(runs))
    return code


def _settings_of(run: Run) -> Settings:
    config = execution.stored_config(run)
    return fields.fill(Settings, {key: resolvers.resolve(config, key) for key in ("launcher", "device")})
