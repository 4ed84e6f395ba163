"""A small regression in float64, and the loop that a user would write for it."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

from onward import Data
from support import weights
from support.training import fit

# Onward adds nothing of its own under these. Nine updates are three epochs.
AS_GIVEN = {"precision": "fp64", "scheduler": "constant", "clip_norm": None, "duration": 9}


def network(seed=0, norm=False):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5) if norm else nn.Tanh(), nn.Linear(5, 1)).double()


def data():
    x = torch.randn(12, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    points = TensorDataset(x, x.sum(1, keepdim=True).sin())
    return Data(points, points, order=lambda epoch, generator: range(12))


def batches(steps):
    points = data().train
    return [points[step % 3 * 4 : step % 3 * 4 + 4] for step in range(steps)]


def loss(model, batch):
    return nn.functional.mse_loss(model(batch[0]), batch[1])


def plain_loop(model, optimizer, after_update=None, after_epoch=None, *, task=loss, closure=False, steps=9):
    """`closure`: True to step with one, and `second` to make a backward pass before that, as SAM wants."""
    for step, batch in enumerate(batches(steps), 1):

        def backward(batch=batch):
            model.zero_grad()
            value = task(model, batch)
            value.backward()
            return value

        if closure is not True:
            backward()
        optimizer.step(*[backward] if closure else [])
        if after_update:
            after_update()
        if after_epoch and step % 3 == 0:
            after_epoch()


def assert_trains_as(reference, model=None, task=loss, hooks=(), tolerance=1e-10, **settings):
    fit("run", network() if model is None else model, data(), task, hooks, **{**AS_GIVEN, **settings})
    torch.testing.assert_close(weights("run"), dict(reference.state_dict()), rtol=0, atol=tolerance)
