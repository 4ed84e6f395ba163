"""A GAN that learns a ring of points, with the usual two steps on each batch.

Run it again to resume: python examples/gan.py
"""

import torch
from torch import nn
from torch.nn.functional import softplus

from onward import Data, Trainer

NOISE = 4
RADIUS = 2.0


def network(inputs, outputs, width=64):
    return nn.Sequential(
        nn.Linear(inputs, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, outputs)
    )


def task(model, real):
    fake = model.generator(torch.randn(len(real), NOISE, device=real.device))
    on_real = softplus(-model.discriminator(real)).mean()
    on_fake = softplus(model.discriminator(fake.detach())).mean()
    yield "discriminator", on_real + on_fake  # in place of zero_grad(), backward() and step()
    yield "generator", softplus(-model.discriminator(fake)).mean()


torch.manual_seed(0)
angles = torch.rand(4096) * 2 * torch.pi
ring = RADIUS * torch.stack([angles.cos(), angles.sin()], dim=1)
model = nn.ModuleDict({"generator": network(NOISE, 2), "discriminator": network(2, 1)})

Trainer(
    model,
    Data(ring),
    task,
    optimizer={"_target_": torch.optim.Adam, "betas": (0.5, 0.99)},
    components={
        "generator": {"match": "generator.*"},
        "discriminator": {"match": "discriminator.*", "lr": 1e-2},
    },
    lr=2e-3,
    duration=600,
    batch_size=64,
    log={"every": 100},
    run={"dir": "runs/gan"},
).fit()

with torch.no_grad():
    radii = model.cpu().generator(torch.randn(1000, NOISE)).norm(dim=1)
print(f"The samples lie at a radius of {radii.mean():.2f} +- {radii.std():.2f}. The ring's is {RADIUS}.")
