"""From configs to running jobs: check all, make or reopen their directories, freeze the code, start."""

import logging
import signal
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from onward import signals
from onward.config import trees
from onward.config.composing import Composed
from onward.config.direction import describe_doubtful_mode
from onward.config.launcher import LauncherSettings
from onward.config.schema import Settings, check_shard_ranks
from onward.errors import InputError, abridge
from onward.job import execution
from onward.launch import checks, frozen_code
from onward.run import changes, creation, disk, files, lifecycle, placement, status, upgrade
from onward.run.directory import Run, find_runs
from onward.run.record import Record
from onward.search import rungs
from onward.search.sweep import Sweep
from onward.tracking import stores
from onward_launchers import launch

log = logging.getLogger(__name__)


@dataclass
class Job:
    """A checked config, and its run once a directory is claimed."""

    composed: Composed
    settings: Settings
    run: Run | None = None
    data: checks.DataFacts | None = None


def check(configs: Sequence[Composed], runs: Sequence[Run | None], *, sweep: bool) -> list[Job]:
    jobs = [Job(each, checks.settings_of(each.config), run) for each, run in zip(configs, runs, strict=True)]
    for job in jobs:
        changes.check_secrets(job.composed.config, job.run.path if job.run else job.settings.run.dir)
    if placement.own().size > 1:
        if sweep:
            raise InputError(
                "Under torchrun or srun, all processes train one run. Start a sweep without them."
            )
    else:
        for launcher, device in {
            repr(job.settings.launcher): (job.settings.launcher, job.settings.device) for job in jobs
        }.values():
            launch.check(launcher, device)
            if launcher.dry_run and launcher.kind == "local" and not sweep:
                raise InputError(
                    "launcher.dry_run shows a sweep or a batch script. Add -m, or launcher=slurm."
                )
            if in_foreground(launcher, device, sweep):
                launch.try_for_gpu(launcher, device)
        for settings in (job.settings for job in jobs):
            if settings.strategy == "hsdp" and settings.memory.shard_ranks:
                check_shard_ranks(
                    settings.memory.shard_ranks, launch.world_size(settings.launcher, settings.device)
                )
    # A run says this too, but these say it where nobody is looking.
    unattended = [job for job in jobs if sweep or job.settings.launcher.kind != "local"]
    for doubt in filter(
        None, {describe_doubtful_mode(job.settings.eval.metric, job.settings.eval.mode) for job in unattended}
    ):
        log.warning(doubt)
    execution.load_torch(optimizers=False)
    checker = checks.Checker()
    for job in jobs:
        launcher = job.settings.launcher
        build = not in_foreground(launcher, job.settings.device, sweep) and launcher.check_data
        job.data = checker.check(job.composed.config, job.settings, job.run, build=build)
    return jobs


def in_foreground(launcher: LauncherSettings, device: str, sweep: bool) -> bool:
    if placement.own().size > 1:
        return True
    return launcher.kind == "local" and not sweep and launch.world_size(launcher, device) == 1


def print_scripts(jobs: Sequence[Job]) -> bool:
    """True if this is a dry run, which ends here."""
    if not any(job.settings.launcher.dry_run for job in jobs):
        return False
    for group in _by_launcher([job for job in jobs if job.settings.launcher.kind == "slurm"]):
        print(trees.redact(launch.script(group[0].settings.launcher, len(group)), group[0].composed.config))
    return True


def _by_launcher(jobs: Sequence[Job]) -> list[list[Job]]:
    groups: dict[str, list[Job]] = {}
    for job in jobs:
        launcher = job.settings.launcher
        groups.setdefault("local" if launcher.kind == "local" else repr(launcher), []).append(job)
    return list(groups.values())


class LaunchTransaction:
    """Owns the list of directories that a launch has made or changed, so that a refusal can leave all as it was."""

    def __init__(self) -> None:
        self._made: list[Path] = []
        self._changed: list[tuple[Run, Record, str]] = []
        self._files: dict[Path, str] = {}
        self._queue = status.Queue()

    def remember(self, file: Path) -> None:
        self._files.setdefault(file, disk.read_bytes(file).decode())

    def made(self, path: Path) -> None:
        self._made.append(path)

    def open(self, job: Job, path: Path, **details: object) -> bool:
        """Make `path` this job's run, or reopen the run that is there. False if that is not to be launched."""
        config, references = job.composed
        if run := creation.create_run(path, config, references=references, **details):
            job.run = run
            self.made(path)
            return True
        run = Run.open(path)
        job.run = run
        stored = execution.stored_config(run)
        config = {**upgrade.as_of(stored, config), "run": stored["run"]}
        differences = trees.diff(stored, config)
        refused = trees.keys_affecting_training(differences)
        if refused and not run.read().failed_before_saving():
            changes.show(differences)
            raise InputError(
                f"{run} was started with another {abridge(refused)}. To change the run, use "
                f"`onward resume {run} {refused[0]}=...`; for a new one, name another run.dir."
            )
        record = run.read()
        if record.status == "finished":
            log.info(f"{run} has already finished.")
            return False
        sweep = Sweep(run.path.parent)
        if record.trial and (record.waits_at_rung() or rungs.is_given_up(sweep, run.path.name, record)):
            log.info(f"{run} has stopped at a rung of its search.")
            return False
        self.reopen(run, Composed(config, references))
        return True

    def reopen(self, run: Run, composed: Composed) -> Run:
        before = run.read()
        with creation.writing(run.path):
            status.enqueue(run, self._queue)
        return self.change(run, composed, before)

    def change(self, run: Run, composed: Composed, before: Record | None = None) -> Run:
        """Give a run that is not training another config. `before` is its record from before this launch."""
        self._changed.append((run, before or run.read(), disk.read_bytes(run.path / "config.yaml").decode()))
        if trees.diff(execution.stored_config(run), composed.config):
            changes.show(run.change_config(upgrade.keeping_split(composed.config, run)))
        with run.editing() as record:
            record.references = composed.references
        return run

    def undo_if_refused(self, work: Callable[[], int]) -> int:
        """A refusal is raised in this process, or comes from a job's as exit code 2."""
        try:
            code = work()
        except InputError:
            self.undo()
            raise
        if code == 2:
            self.undo()
        return code

    def undo(self) -> None:
        """Only what has not trained is touched."""
        if not any(_is_under_way(run) for path in self._made for run in find_runs(path)):
            for file, text in self._files.items():
                files.write_atomically(file, text)
        for path in reversed(self._made):
            if not any(map(_is_under_way, find_runs(path))):
                creation.discard(path)
        for run, before, config in self._changed:
            if not run.exists():
                continue
            with run.editing() as record:
                later = record.attempts[len(before.attempts) :]
                if lifecycle.allows(record, "undo") and not any("starting" in each.seconds for each in later):
                    files.write_atomically(run.path / "config.yaml", config)
                    lifecycle.undo(record, before)


def _is_under_way(run: Run) -> bool:
    record = run.read()
    ticket = record.ticket
    submitted = record.status == "queued" and bool(ticket and (ticket.slurm_job or ticket.backlog))
    advanced = any(each.step > each.start_step for each in record.attempts)
    return submitted or advanced or record.status == "running"


def start(jobs: Sequence[Job], home: Path, *, sweep: bool, wait: bool = False) -> int:
    runs = [job.run for job in jobs if job.run is not None]
    if not runs:
        return 0
    foreground = in_foreground(jobs[0].settings.launcher, jobs[0].settings.device, sweep)
    if placement.own().rank == 0:
        modules = trees.target_modules([job.composed.config for job in jobs])
        frozen_code.freeze(runs, home, modules, required=not foreground)
        stores.announce(runs[0])
    if foreground:
        settings = jobs[0].settings
        if placement.own().size == 1 and not launch.wait_for_gpu(runs[0], settings.launcher, settings.device):
            return 128 + (signals.pending() or signal.SIGTERM)
        return execution.execute(runs[0])
    codes = [
        launch.launch([job.run for job in group if job.run], group[0].settings.launcher, wait=wait)
        for group in _by_launcher(jobs)
    ]
    return max(codes)


def train(composed: Composed) -> int:
    """Start one new run, or carry on the one that `run.dir` names."""

    def claim(job: Job, claims: LaunchTransaction) -> Run | None:
        return job.run if claims.open(job, creation.claim(job.settings.run)) else None

    return launch_one(composed, None, claim)


def launch_one(
    composed: Composed, source: Run | None, claim: Callable[[Job, LaunchTransaction], Run | None]
) -> int:
    """Check a config, and start the run that `claim` gives for it. `source` is the run that it comes from."""
    (job,) = check([composed], [source], sweep=False)
    if print_scripts([job]):
        return 0
    claims = LaunchTransaction()

    def work() -> int:
        job.run = _on_first_rank(lambda: claim(job, claims), job.settings)
        return start([job], job.run.path, sweep=False) if job.run else 0

    return claims.undo_if_refused(work)


def _on_first_rank(work: Callable[[], Run | None], settings: Settings) -> Run | None:
    """Under torchrun or srun every rank runs the command, and rank 0 alone claims the directory."""
    if placement.own().size == 1:
        return work()
    from onward.parallel import ranks

    return ranks.join(ranks.patience(settings.watchdog)).on_first(work)
