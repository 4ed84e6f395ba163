"""A prediction, from its overrides to its file: in this process, or as a job."""

import os
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NoReturn

from onward import signals, terminal
from onward.config import trees, yaml_files
from onward.errors import InputError
from onward.job import execution
from onward.launch import checks, frozen_code, launcher, supervisor
from onward.results.checkpoint_source import CheckpointSource, keys_of
from onward.run import disk, placement, predictions


def predict(run: str, file: str, split: str, checkpoint: str | None, code: str, overrides: list[str]) -> int:
    """Like `onward eval`, it runs in this process unless an override names the launcher. `split` may be empty."""
    typed_in = os.getcwd()
    out = Path(file).expanduser().absolute()
    predictions.check(out)
    trained = CheckpointSource.open(run, checkpoint, current_code=code == "current")
    config = trained.changed_config(overrides)
    settings = checks.settings_of(config)
    keys = keys_of(overrides)
    named = placement.own().size == 1 and "launcher" in map(trees.section, keys)
    if named and settings.launcher.dry_run and not launcher.scripts([settings]):
        raise InputError("launcher.dry_run shows a batch script. Add launcher=slurm.")
    if not named or (launcher.in_foreground(settings, sweep=False) and settings.launcher.nodes == 1):
        return _write(trained, config, keys, split, out)
    launcher.check([settings], sweep=False)
    with trained.importing(config, keys) as resolved:
        checks.Checker().check_targets(resolved, settings)
    # The checkpoint itself, since a sweep or run may have another result by the time the job starts.
    arguments = [typed_in, str(trained.checkpoint.path), str(out), split, code, *keys]
    with ExitStack() as stack:
        folder = out.with_name(f"{out.name}.job")
        frozen = []
        if not launcher.is_detached(settings):
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="onward-")))
        elif not settings.launcher.dry_run:
            frozen = frozen_code.copy(Path.cwd(), folder, trees.target_modules([config]))
        stored = "CONFIG" if settings.launcher.dry_run else _store(config, folder)
        program = supervisor.python(main, frozen, stored, *arguments)
        job = launcher.new_job(folder, settings, "predict", frozen, program=program)
        return launcher.submit_program(job, config)


def _store(config: dict[str, Any], folder: Path) -> str:
    """In a file, since conf/ may change while a job waits, and that only its owner reads: it may hold a secret."""
    descriptor, path = tempfile.mkstemp(".yaml", "config_", folder)
    with open(descriptor, "w", encoding="utf-8") as file:
        file.write(yaml_files.dump(config))
    return path


def _write(trained: CheckpointSource, config: dict[str, Any], keys: list[str], split: str, out: Path) -> int:
    if placement.own().rank == 0:
        terminal.log.info(f"Predicting with step {trained.checkpoint.step} of {trained}.")
    with trained.results(config, keys) as results, signals.caught():
        widen = {"batch_size", "micro_batch_size"}.isdisjoint(keys)
        results.predict(split or None, out, trained.checkpoint.path, widen=widen)
        if number := signals.pending():
            terminal.log.error(f"The prediction was interrupted, so {out} was not written. Start it again.")
    return 128 + number if number else 0


def main() -> NoReturn:
    """One rank of a job."""
    config, typed_in, checkpoint, out, split, code, *keys = sys.argv[1:]
    os.chdir(typed_in)
    sys.path.append("")  # behind the frozen code, which the launch directory would else precede

    def write() -> int:
        trained = CheckpointSource.open(checkpoint, None, current_code=code == "current")
        trained.enter()
        exit_code = _write(trained, disk.read_yaml(Path(config)), keys, split, Path(out))
        if exit_code == 0:  # all ranks have read it, and no requeue is to come
            Path(config).unlink(missing_ok=True)
        return exit_code

    with terminal.showing_user_logging():
        sys.exit(execution.finish_process(terminal.exit_code(write)))
