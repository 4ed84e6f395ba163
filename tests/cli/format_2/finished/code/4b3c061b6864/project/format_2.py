"""The code of the runs beside it. It draws no random numbers, so it gives the same on any machine."""

import os
import signal

import torch
from torch import nn

from onward import Data, Hook


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(3, 8448)  # frozen, and large enough for a file of its own
        self.head = nn.Linear(8, 1)
        count = sum(each.numel() for each in self.parameters())
        nn.utils.vector_to_parameters((torch.arange(count) * 7 % 17 - 8) / 16, self.parameters())
        self.base.requires_grad_(False)

    def forward(self, x):
        return self.head(self.base(x)[:, :8].tanh())


def data():
    rows = (torch.arange(144) * 11 % 37).reshape(48, 3).double() / 32
    return Data(rows[:32], rows[32:40], test=rows[40:])


class Task(Hook):
    def __call__(self, model, rows):
        return (model(rows)[:, 0] - rows.prod(1)).square().mean()

    def after_step(self, trainer):
        if trainer.state.step == int(os.environ.get("PAUSE_AT", 0)):
            signal.raise_signal(signal.SIGTERM)
