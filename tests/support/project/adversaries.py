"""Two networks that take turns. The noise comes with the batch, so that a plain loop can use the same."""

import torch
from torch import nn
from torch.nn.functional import softplus
from torch.utils.data import TensorDataset

from onward import Data


def networks(norm=False):
    torch.manual_seed(0)

    def network(inputs, outputs):
        middle = nn.BatchNorm1d(5) if norm else nn.Identity()
        return nn.Sequential(nn.Linear(inputs, 5, bias=not norm), middle, nn.Tanh(), nn.Linear(5, outputs))

    return nn.ModuleDict({"generator": network(1, 4), "discriminator": network(4, 1)}).double()


def data():
    """An epoch's last batch is too short for the second of two ranks to get as many micro-batches."""
    points = TensorDataset(torch.randn(22, 4).double(), torch.randn(22, 1).double())
    return Data(points, points)


def task(model, batch):
    real, noise = batch
    on_real = softplus(-model.discriminator(real)).mean()
    fake = model.generator(noise)
    yield "discriminator", on_real + softplus(model.discriminator(fake.detach())).mean()
    yield "generator", softplus(-model.discriminator(fake)).mean()
