"""Trains a stored run again in another folder, stretch by stretch, as its history tells. The run is only read."""

import logging
import os
import shutil
import sys
import time
from contextlib import AbstractContextManager, redirect_stdout
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from onward import signals
from onward.config import fields, options, pipeline_file, trees
from onward.config.launcher import LauncherSettings
from onward.errors import InputError, RunError
from onward.launch import checks, devices
from onward.launch import launcher as launchers
from onward.run import creation, events, files, history, journal, lifecycle, status
from onward.run.checkpoints import Checkpoint, DamagedError
from onward.run.directory import Run
from onward.run.history import Stretch
from onward.run.pipeline import Pipeline
from onward.run.record import read_if_sound

log = logging.getLogger(__name__)

_PROGRESS_SECONDS = 5


def check(run: Run) -> None:
    """Refuse a run that cannot be trained again."""
    record = run.read()
    if "model" not in run.config():
        raise InputError(
            f"{run} cannot be replayed: it was made by a script, which alone can build its model."
        )
    if not record.attempts and not record.step:
        raise InputError(f"{run} has not trained yet, so there is nothing to replay.")
    for stretch in history.read(run):
        if key := _timed_key(stretch.config):
            raise InputError(
                f"{run} cannot be replayed: its {key} is a time, so its updates depend on the clock. "
                "A run whose spans are in updates, epochs, samples or tokens can be."
            )
    for code in (record.code, *record.code.get("earlier", [])) if record.code else ():
        if not (run.path / code["path"]).is_dir():
            raise InputError(
                f"{run} cannot be replayed: its frozen code, {code['path']}, is gone. "
                "Put it back. The runs of a sweep or a pipeline share one, so move the whole folder."
            )


def _timed_key(config: dict[str, Any]) -> str | None:
    steering = {key: config[key] for key in ("duration", "scheduler", "components")}
    if "plateau" in str(steering).lower():
        steering["eval.every"] = config["eval"]["every"]
    return next((f"{key}={trees.flatten(steering, lists=True)[key]}" for key in trees.timed(steering)), None)


def last_step(run: Run) -> int:
    """The last update that the run is known to have made. The record of one that was killed lags behind."""
    return max(run.read().step, int(journal.last(run.journal)["step"]))


def retrain(
    run: Run,
    folder: Path,
    *,
    first: int | None = None,
    last: int | None = None,
    probe: dict[str, Any] | None = None,
    launcher: dict[str, Any] | None = None,
) -> Run:
    """Make `folder` a run that repeats `run`, or go on with the one that it is. Progress goes to stderr.

    It starts from the newest checkpoint before update `first`, or else from the start, and pauses after update
    `last`. Every rank builds the hook `probe`. `launcher` is a whole section, less the count of ranks.
    A failure is left in the copy's record, since the run may have failed there too.
    """
    check(run)
    last = last_step(run) if last is None else last
    stored = history.read(run)
    stored = [stored[0], *(each for each in stored[1:] if each.start[0] < last)]
    stretches = [each._replace(config=_in_moved_pipeline(run, each.config)) for each in stored]
    if any(old.config["data"] != new.config["data"] for old, new in zip(stored, stretches, strict=True)):
        first = None  # to a checkpoint, another path is other data
    copy = Run(folder)
    retraining = _Retraining(run, copy, last, probe, launcher or fields.defaults(LauncherSettings))
    with signals.caught(), redirect_stdout(sys.stderr):
        if not copy.exists():
            retraining.make_copy(stretches, _starting_point(run, stretches[0], first, last))
        elif copy.read().repeats != run.read().id:
            raise InputError(f"{copy} is another run. Name a new or empty folder.")
        step = copy.read().checkpoint_step or 0
        origin = f"the checkpoint of step {step:,}" if step else "the start"
        log.info(f"Training {run} again, from {origin} to step {last:,}.")
        begun = (copy.path / history.FILE).exists()
        ahead = _from(stretches, history.read(copy)[-1].start if begun else [step, sys.maxsize])
        for stretch, until in zip(ahead, [*(each.start for each in ahead[1:]), [last, 0, 0, 0]], strict=True):
            retraining.train(stretch, until)
            if copy.read().step < until[0]:
                break
    return copy


def _in_moved_pipeline(run: Run, config: dict[str, Any]) -> dict[str, Any]:
    """A stage names those before it by absolute paths."""
    staged = Pipeline.around(run.path)
    if not staged or not (gone := [each for each in staged[0].read().places if not os.path.exists(each)]):
        return config
    fill = partial(pipeline_file.with_folders, pipeline=Path(trees.escape(str(staged[0].path))))
    return dict(pipeline_file.with_references(config, gone, fill))


def _from(stretches: list[Stretch], position: list[int]) -> list[Stretch]:
    return stretches[max(0, sum(each.start[:3] <= position[:3] for each in stretches) - 1) :]


def _starting_point(run: Run, earliest: Stretch, first: int | None, last: int) -> list[Checkpoint]:
    """The newest checkpoint that will do, and those that it may need. Empty for the run's start."""
    saved = [each for each in run.checkpoints.all() if first and each.step < first and not each.is_stripped]
    returns = [each["step"] for each in events.read(run.events) if each["kind"] in ("rollback", "limit")]
    for checkpoint in reversed(saved):
        step = checkpoint.step
        try:
            checkpoint.verify()
        except DamagedError as error:
            log.warning(f"{error}. Trying the checkpoint before it.")
            continue
        loop = checkpoint.tree()["loop"]
        anchors = set(loop.get("anchors", {}).values()) - {None}
        lacks_anchor = anchors - {each.step for each in saved} and any(step <= at < last for at in returns)
        is_past_drops = step + 1 == first and loop.get("spike_policy", {}).get("dropped_at") == step
        if step >= earliest.start[0] and not (lacks_anchor or is_past_drops):
            return [each for each in saved if each.step <= step]
    if since := earliest.start[0]:
        raise InputError(
            f"{run} cannot be replayed from there: its {history.FILE} does not tell how it was trained before "
            f"step {since}. Only the updates that follow a checkpoint of that step, or a later one, can be."
        )
    return []


@dataclass
class _Retraining(AbstractContextManager["_Retraining"]):
    """Owns the copy's folder and its launches, during which it says now and then how far the copy has come."""

    run: Run
    copy: Run
    last: int
    probe: dict[str, Any] | None
    launcher: dict[str, Any]

    def make_copy(self, stretches: list[Stretch], saved: list[Checkpoint]) -> None:
        run = self.run
        copy = self.copy
        if copy.path.resolve().is_relative_to(run.path.resolve()):
            raise InputError(f"{copy} is inside the run that it would repeat. Name a folder outside it.")
        step = saved[-1].step if saved else 0
        configs = [self._config(each) for each in _from(stretches, [step, sys.maxsize])]
        launchers.check([checks.settings_of(each) for each in configs], sweep=True)
        record = run.read()
        kept = {name: getattr(record, name) for name in ("data_seed", "mlflow_uri", "references", "shrinks")}
        creation.create_run(copy.path, configs[0], repeats=record.id, step=step, **kept)
        files.keep_private(run.path, copy.path)
        for checkpoint in saved:
            (target := copy.checkpoints.path / checkpoint.path.name).mkdir(parents=True)
            for name in ("manifest.json", *checkpoint.files):
                (target / name).symlink_to(checkpoint.file(name))
        for source in filter(Path.exists, (run.journal, run.events) if saved else ()):
            shutil.copyfile(source, copy.path / source.name)
        journal.cut(copy.journal, saved[-1].journal_bytes if saved else 0, step)
        with copy.editing() as own:
            own.checkpoint_step = step if saved else None
            own.started_from = stretches[0].started_from
            lifecycle.apply(own, "withdraw")

    def _config(self, stretch: Stretch) -> dict[str, Any]:
        """The stretch's, on as many ranks, and with no tracker."""
        config = trees.relocated(stretch.config, str(self.copy.path))
        is_local = self.launcher["kind"] == "local"
        nodes = config["launcher"]["nodes"]
        nodes = nodes if isinstance(nodes, int) and not is_local and stretch.ranks % nodes == 0 else 1
        ranks = stretch.ranks // nodes
        if is_local and "elastic" in str(config["strategy"]):  # whose bits any count gives
            ranks = min(ranks, len(devices.gpus()) or 1)
        changes: dict[str, Any] = {"mlflow": {"live": False}, "mirrors": []}
        if (origin := stretch.started_from) and config["init"]["path"]:
            source = read_if_sound(Path(origin["dir"], "run.json"))
            result = source and (source.best or {"step": source.step})["step"]
            if result != origin["step"] or config["init"]["checkpoint"] == "latest":
                changes["init"] = {"checkpoint": str(origin["step"])}  # that run may have gone on since
        return {**trees.merge(config, changes), "launcher": {**self.launcher, "nodes": nodes, "ranks": ranks}}

    def _code(self, step: int) -> dict[str, Any] | None:
        """For the copy's record: a copy of the frozen code that trained on from `step`."""
        original = self.run.read()
        if original.code is None:
            return None
        code = creation.copy_code(original.code, self.run, self.copy)
        code = {**code, **(original.code_of(step + 1) or {})}
        for folder in (self.copy.path / code["path"] / each for each in code["python_path"]):
            # An earlier Onward cannot pause at a step, so today's stands in.
            if not (folder / "onward/run/history.py").exists():
                for package in filter(Path.is_dir, (folder / "onward", folder / "onward_launchers")):
                    shutil.rmtree(package)
        return {**code, "earlier": [each for each in code.get("earlier", []) if each["until"] <= step]}

    def _workdir(self, config: dict[str, Any], code: dict[str, Any] | None) -> Path:
        """The launch directory, unless it has lost a file that the config names and the frozen code holds."""
        usual = self.run.launch_dir()
        frozen = self.copy.path / code["path"] / "project" if code else usual
        named = trees.flatten([config.get(key) for key in ("data", "model", "task", "init")], lists=True)
        paths = [each for each in named.values() if isinstance(each, str) and os.path.exists(frozen / each)]
        return usual if all(os.path.exists(usual / each) for each in paths) else frozen

    def train(self, stretch: Stretch, until: list[int]) -> None:
        copy = self.copy
        status.enqueue(copy)
        config = self._config(stretch)
        copy.change_config({**config, "watchdog": None} if self.probe else config)  # it may wait for a person
        with copy.editing() as record:
            assert record.ticket
            record.ticket.until = until
            record.ticket.probe = self.probe
            record.threads = stretch.threads
            record.code = self._code(stretch.start[0])
            record.launch_dir = str(self._workdir(config, record.code))
        settings = launchers.settings_of(copy)
        job = launchers.job_of(copy, settings, copy.frozen_path(), sweep=False)
        code = launchers.launch(options.build_launcher(settings.launcher), [job], wait=True, view=self)
        record = copy.read()
        if signals.pending():
            raise SystemExit(128 + signals.pending())
        if code == 2:
            raise InputError(f"{self.run} cannot be replayed: {record.cause()}")
        if record.status not in ("finished", "failed") and record.step < until[0]:
            raise RunError(f"{copy} has stopped at step {record.step}, before step {until[0]}.")

    def __enter__(self) -> "_Retraining":
        self._looked = time.monotonic()
        self._step = last_step(self.copy)
        return self

    def update(self, places: dict[Run, str]) -> None:
        if time.monotonic() - self._looked > _PROGRESS_SECONDS:
            before = self._step
            self._looked = time.monotonic()
            self._step = last_step(self.copy)
            if self._step > before:
                log.info(f"At step {self._step:,} of {self.last:,}.")

    def __exit__(self, *exception: object) -> None:
        return
