"""The hook that `onward drill` adds to a job: it notes a hash of each piece of state, and interrupts on cue."""

import hashlib
import json
import os
import signal
from pathlib import Path
from typing import Any

import torch

from onward.engine import modules, tensor_files
from onward.engine.api import Hook
from onward.engine.codec import Encoder
from onward.engine.devices import map_tensors
from onward.engine.trainer import Trainer, parts_of


def _hash(value: Any) -> str:
    encoder = Encoder(share=False)
    digest = hashlib.sha256(json.dumps(encoder.encode(value, "state")).encode())
    for chunk in tensor_files.serialise({key: tensor.cpu() for key, tensor in encoder.tensors.items()}):
        digest.update(chunk)
    return digest.hexdigest()


class Probe(Hook):
    def __init__(self, pause_at: int | None = None, kill_at: int | None = None) -> None:
        self._cues = {pause_at: signal.SIGTERM, kill_at: signal.SIGKILL}
        self._batches: list[str] = []

    def before_fit(self, trainer: Trainer) -> None:
        self._file = trainer.run_dir / f"probe_{trainer.rank}.jsonl"
        source = parts_of(trainer).batches
        fetch = source.next

        def noting(*position: Any) -> Any:
            batch, tensors = fetch(*position), list[torch.Tensor]()
            map_tensors([micro.data for micro in batch.micros], tensors.append)
            self._batches.append(_hash(tensors))
            return batch

        source.next = noting  # type: ignore[assignment, method-assign]
        if trainer.state.step == 0:
            self._note(trainer, {"the starting weights": _hash(modules.weights(trainer.model))})

    def after_step(self, trainer: Trainer) -> None:
        """Causes come before their effects, so that the first difference points to the first cause."""
        parts, step = parts_of(trainer), trainer.state.step
        pieces = {"the batch": _hash(self._batches), "the learning rate": _hash(parts.components.rates())}
        for name, holder in parts.events.stateful().items():
            if name == "task":
                pieces["the state of the task"] = _hash(holder.state_dict())
        pieces["the gradients"] = _hash([each.grad for each in parts.parallel.parameters])
        pieces["the optimizer's state"] = _hash(parts.components.state_dict())
        pieces.update(
            {f"the weight {key}": _hash(value) for key, value in modules.weights(trainer.model).items()}
        )
        for name, holder in parts.events.stateful().items():
            if name != "task":
                pieces[f"the state of {name}"] = _hash(holder.state_dict())
        self._note(trainer, pieces)
        self._batches = []
        cued = Path(trainer.run_dir, f".cued_{step}")
        if step in self._cues and trainer.rank == 0 and not cued.exists():
            cued.touch()
            os.kill(os.getpid(), self._cues[step])

    def _note(self, trainer: Trainer, pieces: dict[str, str]) -> None:
        with self._file.open("a") as file:
            file.write(json.dumps({"step": trainer.state.step, "pieces": pieces}) + "\n")
