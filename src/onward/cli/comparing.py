"""The commands that compare runs: `onward diff` and `onward reproduce`."""

import logging
import traceback
from argparse import Namespace
from typing import Any

from onward.cli.arguments import CANNOT_COMPARE
from onward.config import trees
from onward.errors import InputError, RunError, abridge
from onward.run import changes, files
from onward.run.directory import Run

log = logging.getLogger(__name__)


def diff(arguments: Namespace) -> int:
    """No error may exit with 1 or 2, which `git bisect run` would take for a bad commit."""
    try:
        return _diff(arguments)
    except (InputError, RunError, OSError) as error:
        log.error(error)
    except Exception:
        traceback.print_exc()
    return CANNOT_COMPARE


def _diff(arguments: Namespace) -> int:
    from onward.checkpoint.result import run_of
    from onward.diagnose import comparing, diffing

    runs = run_of(arguments.a), run_of(arguments.b)
    report: dict[str, Any] = {
        "config": comparing.in_config(*runs),
        "code": comparing.in_code(*runs),
        "data": comparing.in_data(*runs),
        "environment": comparing.in_environment(*runs),
    }
    if not arguments.json:  # now, since the replays may take long
        changes.show(report["config"], f"The config differs (- {runs[0]}, + {runs[1]}):")
        for name in ("code", "data", "environment"):
            if report[name]:
                log.info("\n  ".join([f"The {name} differs:", *report[name]]))
    parting = diffing.first_parting(*runs)
    step, cause, what, doubt = parting or (None,) * 4
    if doubt:
        log.warning(f"It may be another update, since no replay confirms it. {doubt}")
    if arguments.json:
        print(files.to_json({**report, "first_step": step, "cause": cause, "exact": not doubt}), end="")
    elif parting:
        log.info(f"The runs first differ {'by' if doubt else 'at'} update {step}, in {what}.")
    else:
        log.info("Every update is the same, bit for bit.")
    return int(parting is not None)


def reproduce(arguments: Namespace) -> int:
    from onward.checkpoint.result import run_of
    from onward.diagnose import comparing, retraining

    run = run_of(arguments.run)
    if not (run.checkpoints.all() or comparing.logged(run)):
        raise InputError(f"{run} has no checkpoint and no curve, so there is nothing to compare. Resume it.")
    last = run.read().checkpoint_step or retraining.last_step(run)  # what follows it, a resume would do again
    copy = retraining.retrain(
        run, Run(arguments.dir).path, last=last, launcher=_launcher(run, arguments.overrides)
    )
    reached = retraining.last_step(copy)
    if difference := comparing.in_results(run, copy, last, whole=True):
        log.info(comparing.explain(run, copy, *difference))
        return 1
    if reached < last or (run.read().status, copy.read().status) == ("finished", "failed"):
        raise RunError(f"{copy} has ended at step {reached:,} of {last:,}. {copy.read().cause()}")
    saved = comparing.in_checkpoints(run, copy, last, whole=False)
    weights = (
        f"the weights at step {abridge(saved)}"
        if saved
        else "no weights, since none are saved at the same step"
    )
    log.info(f"{copy} has the same bits as {run}. Compared: the curves up to step {last}, and {weights}.")
    return 0


def _launcher(run: Run, overrides: list[str]) -> dict[str, Any] | None:
    """As for `onward predict`, the work is done here unless an override names the launcher."""
    for word in overrides:
        key = word.lstrip("+~").partition("=")[0]
        if trees.section(key) != "launcher" or key in (
            "launcher.ranks",
            "launcher.nodes",
            "launcher.dry_run",
        ):
            raise InputError(
                f"{key} cannot be set: a run is reproduced as it was trained. Set only where, as with launcher=slurm."
            )
    return changes.apply_resume_overrides(run, overrides).config["launcher"] if overrides else None
