"""What the doctor's job trains, and the hook that reports from each rank and asks for one requeue."""

import signal
from typing import Any

import torch
from torch import nn

from onward import signals
from onward.data.dataset import Data
from onward.run import files, placement
from onward.run.directory import Run
from onward.train.trainer import Hook, Trainer, engine_of


def data(size: int) -> Data:
    return Data(torch.utils.data.TensorDataset(torch.linspace(-1, 1, size)[:, None]))


def model() -> nn.Module:
    return nn.Linear(1, 1)


def task(model: nn.Module, batch: Any) -> torch.Tensor:
    (x,) = batch
    return nn.functional.mse_loss(model(x), 2 * x)


class Witness(Hook):
    """Owns this rank's note of what it finds on its node."""

    self_contained = True

    def __init__(self, pause_at: int) -> None:
        self._pause_at = pause_at

    def before_fit(self, trainer: Trainer) -> None:
        note = {
            "host": placement.host(),
            "torch": torch.__version__,
            "device": engine_of(trainer).device.name,
            "sees_lock": Run(trainer.run_dir).writer_lock.is_held(),  # rank 0 holds it
        }
        name = f"witness_{trainer.state.step}_{trainer.rank}.json"
        files.write_atomically(trainer.run_dir / name, files.to_json(note))

    def after_step(self, trainer: Trainer) -> None:
        if trainer.state.step == self._pause_at:
            signals.request(signal.SIGUSR2)  # as the warning before a time limit does
