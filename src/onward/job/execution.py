"""Runs one rank of a job. Every start, retry and requeue comes this way, with only a path."""

import logging
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from onward import signals
from onward.backend import load_torch
from onward.config import fields, resolvers
from onward.config.schema import Settings
from onward.errors import InputError, RunError
from onward.run import leftovers, lifecycle, logs, placement
from onward.run.directory import Run
from onward.tracking import PACKAGER, mirror

log = logging.getLogger(__name__)


def execute(run: Run) -> int:
    """Train until the run finishes, pauses or fails, and return the exit code."""
    if (status := run.read().status) in ("finished", "pruned"):
        log.info(f"{run} has already finished." if status == "finished" else f"{run} has been pruned.")
        return 0
    load_torch(optimizers=True)
    from onward.backend.device import DETERMINISTIC_VARIABLES, default_variables
    from onward.metrics import console
    from onward.parallel import ranks
    from onward.train import attempt, failures, from_config, trainer, watchdog

    rank = placement.own().rank
    with logs.logging_to(run, rank):
        try:
            with failures.recorded(run, rank):
                config = resolvers.resolve(run.config())
                timeout = fields.fill(Settings, {"watchdog": config["watchdog"]}).watchdog
                peers = ranks.join(ranks.patience(timeout))
                # NCCL reads its variables at the first collective, which a user's builder may call.
                variables = DETERMINISTIC_VARIABLES if config["deterministic"] else {}
                with watchdog.watching(run, timeout) as watch, default_variables(variables):
                    attempt.reuse_threads(run, peers.size)  # building the data may round differently too
                    with _pausable(run, watch.progressed, queued=status == "queued"):
                        built = from_config.build_trainer(config, run)
                    if (ticket := run.read().ticket) and ticket.probe:
                        built.hooks |= from_config.build_hooks({"hooks": {"_probe": ticket.probe}}, 0)
                    number = trainer.fit_run(built, run, PACKAGER)
        except _Paused as pause:
            log.info(f"Paused while preparing the data. Carry on with: onward resume {run}")
            return 128 + pause.number
        except Exception as error:
            if sys.gettrace() is not None and not isinstance(error, InputError | RunError):
                raise  # a debugger wants it
            if failures.came_first(error):
                log.error(failures.describe(error), extra={"screen_only": True})
            return 2 if isinstance(error, InputError) else 1
        if best := run.read().best:
            log.info(f"Best {best['metric']}: {console.number(float(best['value']))} at step {best['step']}.")
        log.info(
            f"Carry on with: onward resume {run}" if number else f"Weights, metrics and logs are in {run}"
        )
        log.info(f"See the curves with: {mirror.hint(run)}")
    return 128 + number if number else 0


class _Paused(BaseException):
    """The signal `number` came while a recipe prepared the data, which may take hours before any loop can pause."""

    def __init__(self, number: int) -> None:
        self.number = number


@contextmanager
def _pausable(run: Run, progressed: Callable[[], None], *, queued: bool) -> Iterator[None]:
    """Inside, a recipe's signs of life reach the watchdog, and raise `_Paused` when it is time to stop.

    If the run was `queued` as the ranks met, they learn from its status that one of them has had a signal.
    """
    from onward.recipes.lm.cache import keep_alive

    def report() -> None:
        progressed()
        stopped = run.stop_request.exists() or (queued and run.read().status == "paused")
        if signals.pending() or stopped:
            with run.editing() as record:
                if lifecycle.allows(record, "withdraw"):
                    lifecycle.apply(record, "withdraw")
            raise _Paused(signals.pending() or signal.SIGTERM)

    token = keep_alive.set(report)
    try:
        yield
    finally:
        keep_alive.reset(token)


def finish_process(code: int) -> int:
    """The exit code of a process that has trained. A rank that failed exits here and now."""
    if code in (1, 2) and placement.own().size > 1:
        # Tearing down a process group can wait for a rank that will never answer.
        leftovers.end()
        logging.shutdown()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(code)
    leftovers.limit_exit(code)
    return code
