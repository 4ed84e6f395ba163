"""What follows the loop's last save: the test scores, a rung's score, and the last words."""

import logging
import math
import signal

from onward.checkpoint import result
from onward.data.dataset import test_sets
from onward.run import events
from onward.run.checkpoints import DamagedError
from onward.train.coordinator import Outcome
from onward.train.loop import Loop
from onward.train.wiring import Engine

log = logging.getLogger(__name__)


def end(engine: Engine, loop: Loop, outcome: Outcome) -> int:
    """Leave the run with its status. Returns the signal that paused it, or 0."""
    logged = None
    if outcome == "at_rung":
        logged = _score_at_rung(engine, loop)
    elif outcome == "finished":
        engine.components.averaging.finish()
        if test_sets(engine.data):
            _test(engine, loop)
    engine.console.close()
    step = engine.progress.state.step
    attempt = loop.attempt
    if number := loop.coordinator.signal:  # it may have come while scoring
        engine.hooks.call_and_record("on_pause", number)
        cause = "onward stop" if attempt.run.stop_request.exists() else signal.Signals(number).name
        log.info(f"Paused at step {step} by {cause}.")
        attempt.end("paused", number)
    elif logged is not None:
        engine.hooks.call_and_record("on_pause", 0)
        log.info(f"Paused at step {step}, to be compared with the other runs of the search.")
        attempt.end_at_rung(engine.best.at(step), logged, engine.best.best())
    else:
        engine.hooks.call_and_record("after_fit")
        attempt.warning = _describe_finish(engine, str(attempt.run))
        attempt.end("finished")
    return number


def _score_at_rung(engine: Engine, loop: Loop) -> dict[str, float]:
    """Returns what it has logged. The checkpoint is older, so hooks, task and schedule will not remember it."""
    step = engine.progress.state.step
    before = engine.recorder.current()
    if loop.validator.is_behind():
        scores = loop.validator.score()
        engine.loop_state.stop_reason = None
        if scores is None:
            loop.coordinator.agree()
        else:
            engine.best.add(step, scores[engine.settings.eval.metric])
    return {name: value for name, value in engine.recorder.current().items() if name not in before}


def _test(engine: Engine, loop: Loop) -> None:
    """After the last checkpoint, so that a resume cuts these scores from the journal and makes them again."""
    run = loop.attempt.run
    on_first = engine.mesh.ranks.on_first
    on_batch = loop.validator.on_batch
    try:
        best, last = on_first(lambda: (result.checkpoint_of(run), run.checkpoints.all()[-1]))
    except DamagedError as error:
        log.warning(
            f"{error}, so there are no test scores. `onward eval --split test` takes a --checkpoint.",
            extra={"kept": True},
        )
        return
    with loop.attempt.stopwatch.setting_aside("evaluating"), engine.results.at(best, last):
        record = on_first(run.read)
        edited = record.code_of(best.step) is not record.code
        if edited and engine.results.scores_otherwise(best, on_batch):
            log.warning(
                f"The code has changed since step {best.step}, the best, and scores it otherwise, so there are "
                f"no test scores. `onward eval {run} --split test` uses that step's own code.",
                extra={"kept": True},
            )
            return
        metrics = engine.results.evaluate("test", on_batch)
    if metrics is None:
        return loop.coordinator.agree()
    if all(map(math.isnan, metrics.values())):
        log.warning(
            "The test scores are not numbers. If that set has no labels, it is for `onward predict`.",
            extra={"kept": True},
        )
    engine.console.tested(best.step, metrics)
    loop.attempt.tested = metrics
    engine.recorder.add(metrics)
    engine.recorder.flush()


def _describe_finish(engine: Engine, run: str) -> str | None:
    """Returns the warning, if there is one."""
    progress = engine.progress
    reason = engine.loop_state.stop_reason
    if reason is None and not progress.reached(progress.duration):
        reason = "every component has reached its limit"
    log.info(f"Finished at step {progress.state.step}" + (f": {reason}." if reason else "."))
    if summary := events.summarise(engine.events.counts):
        log.info(f"On the way: {summary}. `onward status {run}` lists them.")
    # The last evaluation alone sees what the last few updates, or a rollback after them, did to the weights.
    warning = engine.spikes.describe_ending()
    if not warning and engine.best.outdated:
        warning = (
            "The last evaluation was of weights that were then rolled back. "
            f"`onward eval {run}` scores the final ones."
        )
    loss = engine.recorder.current().get("val/loss")
    if warning := warning or engine.spikes.describe_last_loss(loss, engine.best.best()):
        log.warning(warning)
    return warning
