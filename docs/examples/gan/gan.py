"""A GAN that learns a ring of points: two networks, two optimizers, a step of each on every batch.

From this folder: onward train experiment=gan
"""

import torch
from torch import nn
from torch.nn import functional as F

from onward import Data, Hook, Loss


def ring(points=8192, radius=2.0):
    angles = torch.arange(points) * (2 * torch.pi / points)
    return Data(radius * torch.stack([angles.cos(), angles.sin()], dim=1))


def network(inputs, width, outputs):
    return nn.Sequential(
        nn.Linear(inputs, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, outputs)
    )


class GAN(nn.Module):
    def __init__(self, noise, width):
        super().__init__()
        self.noise = noise
        self.generator = network(noise, width, 2)
        self.discriminator = network(2, width, 1)

    def forward(self, count):
        like = self.generator[0].weight
        return self.generator(torch.randn(count, self.noise, device=like.device, dtype=like.dtype))


class Adversarial(Hook):
    """Each yield names the component to step, and its loss. Only that component gets the gradient."""

    def __call__(self, model, real):
        fake = model(len(real))
        on_real = F.softplus(-model.discriminator(real)).mean()
        on_fake = F.softplus(model.discriminator(fake.detach())).mean()
        yield "discriminator", on_real + on_fake
        fooled = F.softplus(-model.discriminator(fake)).mean()  # the discriminator has stepped by now
        yield "generator", Loss.mean(fooled, len(real), {"radius": fake.norm(dim=1).mean()})

    def after_step(self, trainer):
        if trainer.due("25%"):
            with trainer.evaluating():
                points = trainer.model(4096).float().cpu()
            counts = torch.histogramdd(points, bins=[96, 96], range=[-3, 3, -3, 3]).hist
            trainer.log({"points": (counts / 4).clamp(max=1)})
