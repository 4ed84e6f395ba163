"""A prediction, from its overrides to its file: in this process, on local ranks, or as a SLURM job."""

import os
import sys
from pathlib import Path
from typing import NamedTuple, NoReturn

from onward import signals, terminal
from onward.errors import InputError
from onward.job import checks, execution
from onward.job.trained import Trained
from onward.runs import placement, predictions
from onward.settings import trees
from onward_launchers import launch, one_off, snapshot


class Request(NamedTuple):
    """What `onward predict` was given."""

    typed_in: str
    run: str
    out: str
    split: str  # empty for the default, as is the next
    checkpoint: str
    overrides: list[str]


def predict(request: Request, *, launched: bool = False) -> int:
    """Like `onward eval`, it runs in this process unless an override names the launcher."""
    out = Path(request.out).expanduser().absolute()
    predictions.check(out)
    trained = Trained.open(request.run, request.checkpoint or None, "best")
    config = trained.changed_config(request.overrides)
    settings = checks.settings_of(config)
    launcher = settings.launcher
    keys = [word.lstrip("+").partition("=")[0] for word in request.overrides]
    if not launched and placement.own().size == 1 and "launcher" in map(trees.section, keys):
        launch.check(launcher, settings.device)
        if launcher.dry_run and launcher.kind != "slurm":
            raise InputError("launcher.dry_run shows a batch script. Add launcher=slurm.")
        if launcher.kind == "slurm" or launch.world_size(launcher, settings.device) > 1:
            checks.Checker().check(config, settings, trained.run, build=False)
            folder = out.with_name(f"{out.name}.job")
            code = []
            if launcher.kind == "slurm" and not launcher.dry_run:
                code = snapshot.copy(Path.cwd(), folder, checks.target_modules([config]))
            call = "from onward.job.predicting import main; main()"
            job = one_off.Job(call, [*request[:-1], *request.overrides], code, folder, "predict")
            if launcher.dry_run:
                print(trees.redact(one_off.preview(job, launcher), config))
                return 0
            return one_off.launch(job, launcher, settings.device)
    with trained.results(config, as_trained=True) as results, signals.caught():
        results.predict(request.split or None, out)
        if number := signals.pending():
            terminal.log.error(f"The prediction was interrupted, so {out} was not written. Start it again.")
    return 128 + number if number else 0


def main() -> NoReturn:
    """A rank that `one_off` has started."""
    typed_in, run, out, split, checkpoint, *overrides = sys.argv[1:]
    os.chdir(typed_in)
    sys.path.append("")  # behind the frozen code, which the launch directory would else precede
    request = Request(typed_in, run, out, split, checkpoint, overrides)
    with terminal.showing_user_logging():
        sys.exit(execution.concluded(terminal.exit_code(lambda: predict(request, launched=True))))
