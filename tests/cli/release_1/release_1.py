"""The code of the runs beside it. It draws no random numbers, so it gives the same on any machine."""

import torch
from torch import nn

from onward import Data, Hook


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(3, 3), nn.Tanh()) for _ in range(2))
        self.norm = nn.BatchNorm1d(3)
        self.head = nn.Linear(3, 1)
        nn.utils.vector_to_parameters((torch.arange(34) * 7 % 17 - 8) / 16, self.parameters())

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x)
        return self.head(self.norm(x))


def data():
    rows = (torch.arange(120) * 11 % 37).reshape(40, 3).double() / 32
    return Data(rows[:32], rows[32:])


class Task(Hook):
    updates = 0

    def __call__(self, model, rows):
        return (model(rows)[:, 0] - rows.prod(1) - self.updates / 16).square().mean()

    def after_step(self, trainer):
        self.updates += 1

    def state_dict(self):
        return {"updates": self.updates}

    def load_state_dict(self, state):
        self.updates = state["updates"]
