"""Brings a newly built engine to where its run stands, and refuses what can be refused before the run is touched."""

import logging
import shlex
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

from onward import tokenizer_json
from onward.backend.stateful import is_stateful
from onward.checkpoint import init_weights
from onward.checkpoint.model_state import check_filled, checksums
from onward.config import secrets, trees
from onward.config.schema import NO_VALIDATION
from onward.data import hf_streams
from onward.data.dataset import is_stream, test_sets
from onward.data.splits import choose_splits
from onward.errors import InputError
from onward.metrics import console
from onward.run import history, upgrade
from onward.run.directory import Run
from onward.run.record import Record
from onward.train import summary
from onward.train.attempt import Attempt
from onward.train.loop import Loop
from onward.train.scoring import changes_in
from onward.train.steps.evaluate import look_for_repeats
from onward.train.wiring import Engine, build_loop

log = logging.getLogger(__name__)


def start(engine: Engine, attempt: Attempt, given: Mapping[str, Any]) -> Loop:
    """`given` are the settings as the user wrote them."""
    settings = engine.settings
    progress = engine.progress
    run = attempt.run
    model = engine.runner.model
    tokenizer = tokenizer_json.dumps(engine.data.info.get("tokenizer"))
    engine.info.leave_out_secrets(secrets.redactor(run.config()))
    engine.recorder.media = run.media if engine.mesh.ranks.rank == 0 else None
    summary.describe_model(model, run, engine.device, engine.mesh.ranks.size, type(engine.strategy).__name__)
    summary.describe_length(progress, engine.loader.epoch_length, settings, given)
    summary.describe_repeats(engine.data.train, progress, engine.loader.epoch_length, settings)
    origin = None
    if engine.checkpoint is None:
        origin = _initialise(engine, tokenizer, run)
    else:
        _resume(engine)
        if (scores := attempt.inherited_scores()) is not None:
            engine.best.inherit(scores)
    engine.checkpointer.save_to(attempt, settings, model, tokenizer)
    summary.describe_rates(engine.components, engine.changes, progress.state.step)
    _check(engine, attempt)
    loop = build_loop(engine, attempt)

    note_progress = partial(_note_progress, engine, origin)
    collect_save = engine.checkpointer.collect_after_failure
    attempt.begin(progress.state, note_progress, collect_save, engine.strategy.rounds_weights)
    engine.recorder.journal = attempt.journal
    engine.recorder.skip_repeated_opening()
    engine.sizes.attach(run)
    if "model" in run.config():  # a script's run cannot be replayed
        engine.spikes.replay = shlex.join(["onward", "replay", str(run), "--step"])
    if attempt.journal:
        engine.events.open(run.events)
        history.note(run, loop.coordinator.position(), attempt.config_text)
    if logged := attempt.logged_at_rung():
        engine.recorder.restate(logged)
    engine.checkpointer.prepare()
    return loop


def restore_for_evaluation(engine: Engine) -> None:
    """Model, task and hooks as the checkpoint has them, with no training to follow."""
    engine.components.averaging.finish()
    if engine.checkpointer.start.checkpoint.has_only_weights:
        engine.eval_step.eval_weights = dict  # a hook that has no state has no average either
    engine.checkpointer.load_result(partial(_set_up_again, engine), partial(_set_up_new, engine))


def require_same_data(engine: Engine) -> None:
    start = engine.checkpointer.start
    differences = (changes_in(engine.data, split, start) for split in ("train", "val"))
    if upgrade.read_language_otherwise(start.checkpoint) and any(differences):
        log.warning(upgrade.READ_ANEW, extra={"kept": True})
        engine.changes.append("data")
    else:
        engine.checkpointer.require_same_data()


def _note_progress(engine: Engine, origin: dict[str, Any] | None, record: Record) -> None:
    if engine.checkpoint is None:
        record.started_from = origin
    total = engine.progress.updates(engine.progress.duration)
    record.total_steps = int(total) if total < float("inf") else None
    record.best = engine.best.best()
    record.last = engine.best.last()
    record.stop_reason = engine.loop_state.stop_reason
    record.events = dict(engine.events.counts)


def _initialise(engine: Engine, tokenizer: str | None, run: Run) -> dict[str, Any] | None:
    origin = _base_run(engine.runner.model, run) if engine.settings.init.path is None else None
    if getattr(engine.runner.model, "awaits_checkpoint", False):
        raise InputError(
            f"{run} has no sound checkpoint to take its weights from. Start it in a new run.dir."
        )
    if engine.settings.init.path is not None:
        origin = init_weights.initialise(engine.runner.model, engine.settings.init, tokenizer)
    if engine.runner.placed.was_meta:
        check_filled(engine.runner.model)
    _before_fit(engine, skip=())
    return origin


def _base_run(model: Any, run: Run) -> dict[str, Any] | None:
    """The result that `model.name` led to. A run that died before its first save must find the same again."""
    now = getattr(model, "started_from", None) or None
    before = now and run.read().started_from
    if now and before and (now["id"], now["step"]) != (before["id"], before["step"]):
        raise InputError(
            f"{run} began from step {before['step']} of {before['dir']}, and model.name now gives another result. "
            "Name that checkpoint's folder as model.name, or start in a new run.dir."
        )
    return now


def _resume(engine: Engine) -> None:
    if not engine.changed("data"):
        require_same_data(engine)
    start = engine.checkpointer.start
    other_set = "eval.batches" in engine.changes or (
        engine.changed("data") and bool(changes_in(engine.data, "val", start))
    )
    rule = (engine.settings.eval.metric, engine.settings.eval.mode)
    rescored = other_set or (start.checkpoint.metric, start.checkpoint.mode) != rule
    for component in engine.components if rescored else ():
        component.schedule.expect_other_scores()
    seconds = engine.checkpointer.resume(partial(_set_up_again, engine), partial(_set_up_new, engine))
    pending = engine.loop_state.pending_actions
    if engine.progress.epoch_over and "epoch" not in pending:
        pending.append("epoch")  # the data now ends before the run's place in it
    if other_set:
        engine.best.begin_era()
        log.info("The validation set has changed, so only its scores choose the run's result.")
    for hook in engine.hooks.named.values() if rescored else ():
        getattr(hook, "forget_scores", lambda: None)()
    engine.logger.timings["speed/load_time"] = seconds
    step = engine.progress.state.step
    log.info(f"Resuming from step {step}: loaded its checkpoint in {console.seconds(seconds)}.")


def _set_up_again(engine: Engine) -> bool:
    """Once the model is restored: `before_fit` of the unchanged. Returns whether it may have touched the model."""
    if trees.keys_affecting_training(engine.changes):
        engine.loop_state.stop_reason = None
    if engine.runner.placed.was_meta:
        check_filled(engine.runner.model)
    if not engine.hooks.wanted("before_fit"):
        return False
    self_contained = "before_fit" not in engine.hooks.users_events()
    before = _model_checksums(engine) if self_contained else None
    media = engine.recorder.media
    engine.recorder.media = None  # the first start has written them
    _before_fit(engine, skip=set(filter(engine.changed, engine.hooks.hooks_and_task)))
    engine.recorder.media = media
    if not (self_contained and engine.hook_called_model):
        return not self_contained
    # A forward pass may change weights too, as that of an embedding with `max_norm` does.
    return any(engine.mesh.ranks.gather(_model_checksums(engine) != before))


def _model_checksums(engine: Engine) -> list[Any]:
    return [*checksums(engine.runner.model, engine.runner.model_buffers), engine.freezing.state_dict()]


def _set_up_new(engine: Engine) -> None:
    if engine.hooks.wanted("before_fit"):
        _before_fit(engine, skip=[name for name in engine.hooks.hooks_and_task if not engine.changed(name)])


def _before_fit(engine: Engine, skip: Collection[str]) -> None:
    with engine.runner.model_buffers.building(), engine.runner.task_buffers.building():
        engine.hooks.call("before_fit", skip=skip)


def _check(engine: Engine, attempt: Attempt) -> None:
    data = engine.data
    settings = engine.settings
    validation = engine.eval_step.splits
    summary.check_settings(
        engine.progress,
        engine.components,
        engine.hooks.named,
        settings,
        engine.objections,
        validated=bool(validation),
    )
    hf_streams.check_seed(data.train, "train", engine.objections)
    if leak := getattr(data.test, "leak", None):
        engine.objections.refuse(leak, "data")
    if engine.checkpoint is None and settings.eval.check:
        tests = choose_splits(data, "test", engine.mesh) if test_sets(data) else []
        look_for_repeats([*validation, *tests], engine.batching, engine.mesh.ranks)
    engine.strays.watch()
    if attempt.next_rung() and not validation:
        raise InputError(NO_VALIDATION)
    if unregistered := engine.components.describe_unregistered_parameters():
        raise InputError(unregistered)
    engine.checkpointer.check()
    if is_stream(data.train) and is_stateful(data.train):
        engine.checkpointer.check({"loader": data.train})
