"""A physics-informed network that solves u'' = -pi^2 sin(pi x) with u(-1) = u(1) = 0: Adam first, then L-BFGS.

Each stage is a run of its own. Run it again to resume whichever was cut short: python examples/pinn.py
"""

from functools import partial

import torch
from torch import nn

from onward import Data, Trainer


def derivative(u, x):
    return torch.autograd.grad(u.sum(), x, create_graph=True)[0]


def task(model, points):
    x = points.detach().requires_grad_()
    residual = derivative(derivative(model(x), x), x) + torch.pi**2 * torch.sin(torch.pi * x)
    boundary = model(x.new_tensor([[-1.0], [1.0]]))
    return residual.square().mean() + 100 * boundary.square().mean()


torch.manual_seed(0)
points = torch.linspace(-1, 1, 64, dtype=torch.float64)[:, None]
model = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 1))

stage = partial(Trainer, model, Data(points), task, batch_size=64, precision="fp64", scheduler="constant")
stage(optimizer="adam", lr=1e-2, duration=100, log={"every": 50}, run={"dir": "runs/pinn_adam"}).fit()
lbfgs = partial(torch.optim.LBFGS, line_search_fn="strong_wolfe")
stage(optimizer=lbfgs, lr=1, duration=15, log={"every": 5}, run={"dir": "runs/pinn_lbfgs"}).fit()

with torch.no_grad():
    error = (model.cpu()(points) - torch.sin(torch.pi * points)).abs().max()
print(f"The largest error against sin(pi x) is {error:.1e}.")
