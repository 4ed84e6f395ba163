"""The code of the run beside it. It draws no random numbers, so it gives the same on any machine."""

import torch

from onward import Data, Hook


def model():
    layers = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Tanh(), torch.nn.Linear(3, 1))
    torch.nn.utils.vector_to_parameters(torch.arange(-6, 7) / 8, layers.parameters())
    return layers


def data():
    rows = torch.arange(40).reshape(20, 2) / 32
    return Data(rows[:14], rows[14:])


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
