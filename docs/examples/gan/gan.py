"""A GAN that learns a ring of points: two networks, two optimizers, alternating updates.

From this folder: onward train experiment=gan
"""

import torch
from torch import nn
from torch.func import functional_call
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
    """The networks take turns. The one that gets no gradient is neither stepped nor decayed."""

    def before_step(self, trainer):
        # The turn follows from the step, so there is nothing to checkpoint.
        self.generator_turn = trainer.state.step % 2 == 1

    def __call__(self, model, real):
        if self.generator_turn:
            fake = model(len(real))
            # The gradient passes through the discriminator without reaching its weights.
            fixed = {name: weight.detach() for name, weight in model.discriminator.named_parameters()}
            total = F.softplus(-functional_call(model.discriminator, fixed, fake)).sum()
            return Loss(
                total,
                len(real),
                {"generator": (total, len(real)), "radius": (fake.norm(dim=1).sum(), len(real))},
            )
        with torch.no_grad():
            fake = model(len(real))
        total = (F.softplus(-model.discriminator(real)) + F.softplus(model.discriminator(fake))).sum()
        return Loss(total, len(real), {"discriminator": (total, len(real))})

    def after_step(self, trainer):
        if trainer.due("25%"):
            with trainer.evaluating():
                points = trainer.model(4096).float().cpu()
            counts = torch.histogramdd(points, bins=[96, 96], range=[-3, 3, -3, 3]).hist
            trainer.log({"points": (counts / 4).clamp(max=1)})
