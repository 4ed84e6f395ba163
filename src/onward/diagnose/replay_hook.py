"""The hook that `onward replay` adds to a job, to look into each batch of one update."""

import json
import math
import pdb
import socket
import traceback
from bdb import BdbQuit
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from copy import deepcopy
from functools import cached_property, partial
from itertools import count
from typing import Any

import numpy as np
import torch

from onward.backend import compat
from onward.backend.stateful import is_stateful
from onward.backend.tensors import map_tensors, plain_key, tensors_in
from onward.data.batch import NON_FINITE, Batch, MicroBatch, StepResult, collated
from onward.hooks.grad_norms import layer_norms, values
from onward.loss import sum_terms, terms_of
from onward.model import structure
from onward.model.buffers import Snapshot, roll_back
from onward.train.steps.memory import copy_state
from onward.train.trainer import Hook, Trainer, engine_of
from onward.train.wiring import Engine

_State = tuple[list[Snapshot], Any]  # the buffers, and the task's state
_UNCUT = "A stream's samples cannot be told apart once they are collated into other shapes than rows."


class Inspector(Hook):
    """Owns `batches.json`, which has an entry for each batch that update `step` has tried."""

    self_contained = True

    def __init__(self, step: int, terminal: str | None = None) -> None:
        """The socket at `terminal` hands out the input and output for a debugger."""
        self._step = step
        self._terminal = terminal
        self._batches: list[dict[str, Any]] = []

    def before_step(self, trainer: Trainer) -> None:
        engine = engine_of(trainer)
        if trainer.state.step + 1 != self._step or "begin" in vars(engine.backward):
            return
        path = trainer.run_dir / "batches.json"
        if trainer.rank == 0 and path.exists():  # a stretch has ended between two drops
            self._batches = json.loads(path.read_text())
        begin = engine.backward.begin
        note_drop = engine.spikes.note_drop
        add = engine.logger.add

        def dropping(batch: Batch, fault: str, *, counts: bool) -> None:
            self._note(trainer, dropped_for=fault)
            note_drop(batch, fault, counts=counts)

        def adding(result: StepResult) -> None:
            """Later turns have added to the loss by now, and hooks may have changed the gradients."""
            self._note(trainer, trained=True, **_totals(result))
            del engine.backward.begin, engine.spikes.note_drop, engine.logger.add
            add(result)

        vars(engine.backward)["begin"] = partial(self._inspect, trainer, begin)
        vars(engine.spikes)["note_drop"] = dropping
        vars(engine.logger)["add"] = adding

    def _note(self, trainer: Trainer, **found: Any) -> None:
        self._batches[-1].update(found)
        if trainer.rank == 0:
            (trainer.run_dir / "batches.json").write_text(json.dumps(self._batches))

    def _inspect(self, trainer: Trainer, begin: Any, batch: Batch, meanwhile: Any) -> StepResult:
        """The update's own passes come first and are left as they are. Looking takes further ones."""
        engine = engine_of(trainer)
        self._batches.append({})
        self._note(trainer, samples=batch.origin if isinstance(batch.origin, str) else batch.origin.tolist())
        before = _state(engine)
        try:
            result: StepResult = begin(batch, meanwhile)
        except Exception as error:
            if trainer.world_size == 1:  # other ranks would be in the middle of an exchange
                engine.backward.abandon()
                self._note(trainer, **_each_alone(engine, batch, before))
            if self._terminal and trainer.rank == 0:
                self._debugger.reset()
                self._debugger.message(traceback.format_exc())
                self._debugger.interaction(None, error.__traceback__)
            raise
        totals = _totals(result)
        layers = layer_norms(trainer.model)
        self._note(trainer, **totals, layers=layers, **_each_alone(engine, batch, before))
        if result.fault == NON_FINITE or not math.isfinite(totals["loss"]):
            self._note(trainer, **_first_non_finite(engine, batch, before, layers))
        if self._terminal and trainer.rank == 0:
            with suppress(BdbQuit):
                _debug(self._debugger, trainer, batch, self._batches[-1])
        return result

    @cached_property
    def _debugger(self) -> pdb.Pdb:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(str(self._terminal))
            _, (reading, writing), _, _ = socket.recv_fds(connection, 1, 2)
        return pdb.Pdb(stdin=open(reading), stdout=open(writing, "w", buffering=1), nosigint=True)


def _debug(debugger: pdb.Pdb, trainer: Trainer, whole: Batch, found: dict[str, Any]) -> object:
    model = trainer.model
    task = trainer.task
    micro_batches = [engine_of(trainer).device.put(each.data) for each in whole.micros]
    batch = micro_batches[0]
    debugger.message("The gradients are in, and no weight has changed. `c` goes on.")
    debugger.set_trace()
    return model, task, batch, micro_batches, found, trainer  # are yours to look at


def _totals(result: StepResult) -> dict[str, float]:
    total, items = result.sums.get("loss", (0.0, 0.0))
    return {"loss": total / items if items else math.nan, "grad_norm": result.grad_norm}


def _state(engine: Engine) -> _State:
    task = engine.runner.task
    return engine.runner.snapshot(), copy_state(task) if is_stateful(task) else None


@contextmanager
def _back_at(engine: Engine, before: _State) -> Iterator[None]:
    """Inside, forward passes find what the update's found, and they leave no trace."""
    runner = engine.runner

    def load(state: _State) -> None:
        roll_back(*state[0])
        if is_stateful(runner.task):
            runner.task.load_state_dict(deepcopy(state[1]))

    after = _state(engine)
    modes = runner.modes()
    load(before)
    try:
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            yield
    finally:
        engine.strategy.abandon()
        structure.set_modes(modes)
        load(after)


def _loss(engine: Engine, micro: MicroBatch) -> float | str | None:
    """Over all the task's turns, or else the error. A rank that has one must stay in step with the others."""
    try:
        outputs = [output for _, _, output in engine.eval_step.outputs(iter([micro])) if output is not None]
        pairs = [sum_terms(engine.device, terms_of(each, micro.size))[0]["loss"] for each in outputs]
    except Exception as error:
        return traceback.format_exception_only(error)[0].strip()
    means = [total / items for total, items in pairs if items]
    return sum(means) if means else None


def _each_alone(engine: Engine, batch: Batch, before: _State) -> dict[str, Any]:
    """Each sample's loss. The layers are in eval mode, since dropout would blur it and BatchNorm needs a batch."""
    runner = engine.runner
    own = []
    with _back_at(engine, before):
        for child in runner.model.children():  # the task may ask the model itself whether it trains
            child.eval()
        for micro in runner.micros("train", engine.progress.batches_before(batch), batch):
            assert runner.place
            for row in range(max(runner.ranks.gather(micro.size))):
                data = _sample(engine, batch, micro, row % micro.size)
                loss = _loss(engine, micro._replace(data=data, size=1)) if data is not None else _UNCUT
                own += [(runner.place.start + row, loss)] if row < runner.place.size else []
    losses = [loss for _, loss in sorted(each for part in runner.ranks.gather(own) for each in part)]
    return {
        "losses": [None if isinstance(each, str) else each for each in losses],
        "errors": [each if isinstance(each, str) else None for each in losses],
    }


def _sample(engine: Engine, batch: Batch, micro: MicroBatch, row: int) -> Any:
    """A micro-batch of one: its row of each tensor and list, or else, as for a graph, the sample loaded again."""

    def is_column(value: Any) -> bool:
        has_rows = isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)
        return has_rows and len(value) == micro.size and not tensors_in(value)

    lengths = {len(each) for each in tensors_in(micro.data) if each.ndim}
    if micro.size == 1:
        return micro.data
    if lengths == {micro.size}:
        data = compat.map_leaves(
            lambda each: each[row : row + 1] if is_column(each) else each, micro.data, is_leaf=is_column
        )
        return map_tensors(data, lambda each: each[row : row + 1] if each.ndim else each)
    if isinstance(batch.origin, str):
        return None
    assert engine.runner.place
    index = batch.origin[(engine.runner.place.start + row) % batch.samples]
    return collated([engine.data.train[int(index)]], engine.data.collate)


def _first_non_finite(
    engine: Engine, batch: Batch, before: _State, layers: dict[str, float]
) -> dict[str, Any]:
    """The first module with such an output, or else the first with such a gradient on the way back."""
    runner = engine.runner
    calls = count()
    called: dict[str, None] = {}
    found: list[tuple[int, str]] = []

    def watch(name: str, module: Any, inputs: Any, output: Any) -> None:
        called[name] = None
        number = next(calls)
        if not found and not all(values(each).isfinite().all() for each in tensors_in(output)):
            found.append((number, name or "model"))

    with _back_at(engine, before), ExitStack() as watching:
        for name, module in runner.model.named_modules():
            watching.enter_context(module.register_forward_hook(partial(watch, plain_key(name))))
        for micro in runner.micros("train", engine.progress.batches_before(batch), batch):
            _loss(engine, micro)
    if outputs := [each for part in runner.ranks.gather(found) for each in part]:
        return {"non_finite": min(outputs)[1], "non_finite_in": "output"}
    spoilt = [name for name in (*reversed(called), *layers) if not math.isfinite(layers.get(name, 0.0))]
    return {"non_finite": spoilt[0], "non_finite_in": "gradient"} if spoilt else {}
