"""The hooks that `onward drill` adds to a job, to hash its state, interrupt it, and make it use its recoveries."""

import hashlib
import json
import os
import signal
from pathlib import Path
from typing import Any

import torch

from onward.backend.tensors import tensors_in
from onward.checkpoint.codec import Encoder
from onward.model import structure
from onward.run.directory import Run
from onward.train.trainer import Hook, Trainer, engine_of


def hash_of(value: Any) -> str:
    encoder = Encoder(share=False, sort_keys=True)  # a dict that is filled from a set has that set's order
    digest = hashlib.sha256(json.dumps(encoder.encode(value, "state")).encode())
    for tensor in encoder.tensors.values():
        digest.update(f"{tensor.dtype} {tensor.shape}".encode())
        digest.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


class Probe(Hook):
    """Owns this rank's file of hashes, and the cues to interrupt on."""

    self_contained = True

    def __init__(self, pause_at: int | None = None, kill_at: int | None = None) -> None:
        self._cues = {pause_at: signal.SIGTERM, kill_at: signal.SIGKILL}
        self._batch = ""  # the last that was fetched: one before it was dropped, or did not fit

    def before_fit(self, trainer: Trainer) -> None:
        self._file = trainer.run_dir / f"probe_{trainer.rank}.jsonl"
        source = engine_of(trainer).loader
        fetch = source.next

        def noting(*position: Any) -> Any:
            batch = fetch(*position)
            self._batch = hash_of(tensors_in([micro.data for micro in batch.micros]))
            return batch

        source.next = noting  # type: ignore[assignment, method-assign]
        if trainer.state.step == 0:
            self._note(trainer, {"the starting weights": hash_of(structure.weights(trainer.model))})

    def after_step(self, trainer: Trainer) -> None:
        """Causes come before their effects, so that the first difference points to the first cause."""
        engine = engine_of(trainer)
        step = trainer.state.step
        pieces = {"the batch": self._batch, "the learning rate": hash_of(engine.components.rates())}
        states = {name: hash_of(hook.state_dict()) for name, hook in engine.hooks.stateful().items()}
        if "task" in states:
            pieces["the state of the task"] = states.pop("task")
        pieces["the gradients"] = hash_of([each.grad for each in engine.runner.placed.parameters])
        pieces["the optimizer's state"] = hash_of(engine.components.state_dict())
        for key, value in structure.weights(trainer.model).items():
            pieces[f"the weight {key}"] = hash_of(value)
        pieces.update({f"the state of {name}": digest for name, digest in states.items()})
        self._note(trainer, pieces)
        cued = Path(trainer.run_dir, f".cued_{step}")
        if step in self._cues and trainer.rank == 0 and not cued.exists():
            cued.touch()
            os.kill(os.getpid(), self._cues[step])

    def _note(self, trainer: Trainer, pieces: dict[str, str]) -> None:
        with self._file.open("a") as file:
            file.write(json.dumps({"step": trainer.state.step, "pieces": pieces}) + "\n")


class Trouble(Hook):
    """After `step` updates, batches count as spikes until the job has recovered, and rank 0 runs out of memory."""

    self_contained = True

    def __init__(self, step: int, action: str) -> None:
        self._step = step
        self._action = action

    def before_fit(self, trainer: Trainer) -> None:
        engine = engine_of(trainer)
        spikes = engine.spikes
        judge = spikes.detector.judge
        backward = engine.strategy.backward

        def judging(loss: float, norm: float) -> str | None:
            recovered = spikes.just_rolled_back() if spikes.rolls_back else bool(spikes.counts())
            is_due = trainer.state.step == self._step and not recovered
            return "the drill's sake" if is_due else judge(loss, norm)

        def failing(*arguments: Any, **named: Any) -> None:
            backward(*arguments, **named)
            is_due = trainer.state.step == self._step and engine.batching.micro_batch_size > 1
            if is_due and not Run(trainer.run_dir).read().shrinks:
                raise torch.OutOfMemoryError("Out of memory, for the drill's sake.")

        if self._action != "warn":
            spikes.detector.judge = judging  # type: ignore[method-assign]
        if engine.sizes.auto and trainer.rank == 0:
            engine.strategy.backward = failing  # type: ignore[method-assign]
