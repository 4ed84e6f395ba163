"""A prediction, from its overrides to its file: in this process, on local ranks, or as a SLURM job."""

import os
import sys
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from onward import signals, terminal
from onward.config import trees, yaml_files
from onward.errors import InputError
from onward.job import execution
from onward.launch import checks, frozen_code
from onward.results.checkpoint_source import CheckpointSource, keys_of
from onward.run import placement, predictions
from onward_launchers import launch, one_off

_CONFIG = "ONWARD_PREDICT_CONFIG"


class Request(NamedTuple):
    """What `onward predict` was given."""

    typed_in: str
    run: str
    out: str
    split: str  # empty for the default, as is the next
    checkpoint: str
    code: str
    overrides: list[str]


def predict(request: Request) -> int:
    """Like `onward eval`, it runs in this process unless an override names the launcher."""
    out = Path(request.out).expanduser().absolute()
    predictions.check(out)
    trained = CheckpointSource.open(
        request.run, request.checkpoint or None, current_code=request.code == "current"
    )
    config = trained.changed_config(request.overrides)
    settings = checks.settings_of(config)
    launcher = settings.launcher
    keys = keys_of(request.overrides)
    if placement.own().size == 1 and "launcher" in map(trees.section, keys):
        launch.check(launcher, settings.device)
        if launcher.dry_run and launcher.kind != "slurm":
            raise InputError("launcher.dry_run shows a batch script. Add launcher=slurm.")
        if launcher.kind == "slurm" or launch.world_size(launcher, settings.device) > 1:
            with trained.importing(config, keys) as resolved:
                checks.Checker().check_targets(resolved, settings)
            folder = out.with_name(f"{out.name}.job")
            code = []
            if launcher.kind == "slurm" and not launcher.dry_run:
                code = frozen_code.copy(Path.cwd(), folder, trees.target_modules([config]))
            call = "from onward.launch.predicting import main; main()"
            # The checkpoint itself, since a sweep or run may have another result by the time the job starts.
            found = str(trained.checkpoint.path)
            arguments = [request.typed_in, found, str(out), request.split, request.code, *keys]
            job = one_off.Job(call, arguments, {_CONFIG: yaml_files.dump(config)}, code, folder, "predict")
            if launcher.dry_run:
                print(trees.redact(one_off.preview(job, launcher), config))
                return 0
            return one_off.launch(job, launcher, settings.device)
    return _write(trained, config, keys, request.split, out)


def _write(trained: CheckpointSource, config: dict[str, Any], keys: list[str], split: str, out: Path) -> int:
    if placement.own().rank == 0:
        terminal.log.info(f"Predicting with step {trained.checkpoint.step} of {trained}.")
    with trained.results(config, keys) as results, signals.caught():
        results.predict(split or None, out, trained.checkpoint.path)
        if number := signals.pending():
            terminal.log.error(f"The prediction was interrupted, so {out} was not written. Start it again.")
    return 128 + number if number else 0


def main() -> NoReturn:
    """A rank that `one_off` has started. It is handed the config, since conf/ may change while a job waits."""
    typed_in, checkpoint, out, split, code, *keys = sys.argv[1:]
    config = os.environ.pop(_CONFIG)
    os.chdir(typed_in)
    sys.path.append("")  # behind the frozen code, which the launch directory would else precede

    def write() -> int:
        trained = CheckpointSource.open(checkpoint, None, current_code=code == "current")
        trained.enter()
        return _write(trained, yaml_files.parse(config, Path(checkpoint)), keys, split, Path(out))

    with terminal.showing_user_logging():
        sys.exit(execution.finish_process(terminal.exit_code(write)))
