"""Trains each recipe with the built-in hooks, unbroken and paused. Every rank of a test runs this."""

import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch.func import functional_call
from torch.nn.functional import softplus

from onward import Data, Hook, Trainer
from onward.hooks.early_stopping import EarlyStopping
from onward.hooks.ema import EMA
from onward.hooks.grad_norms import GradNorms
from onward.hooks.profile import Profile
from onward.hooks.samples import Samples
from onward.hooks.system import System
from onward.recipes.classifiers import CNN
from onward.recipes.classify import Classify
from onward.recipes.gpt import GPT
from onward.recipes.image_folder import Images
from onward.recipes.next_token import NextToken
from onward.recipes.orders import Weighted
from onward.recipes.text import text
from onward.recipes.windows import collate

sys.path.append(str(Path(__file__).parents[2] / "docs/examples/gan"))
import gan


class Pause(Hook):
    def __init__(self, step):
        self.step = step

    def after_step(self, trainer):
        if trainer.state.step == self.step and trainer.rank == 1:
            os.kill(os.getpid(), signal.SIGTERM)


class Alternating(gan.Adversarial):
    """One network gets a gradient in each update. A task that yields cannot be sharded."""

    def before_step(self, trainer):
        self.generator_turn = trainer.state.step % 2 == 1

    def __call__(self, model, real):
        if self.generator_turn:
            fake = model(len(real))
            fixed = {name: weight.detach() for name, weight in model.discriminator.named_parameters()}
            return softplus(-functional_call(model.discriminator, fixed, fake)).mean()
        with torch.no_grad():
            fake = model(len(real))
        return (softplus(-model.discriminator(real)) + softplus(model.discriminator(fake))).mean()


def language():
    data = text("fox.txt", context=8)
    model = GPT(data.info["vocab_size"], 8, 2, 2, 8, dropout=0.1)
    hooks = [Samples(2, "the ", 6), EarlyStopping(9), Profile(1, 1), System(2)]
    return model, data, NextToken(5), hooks, {"memory": {"blocks": ["blocks.*"]}}


def vision():
    pixels, labels = (
        np.random.default_rng(0).integers(256, size=(9, 1, 6, 6), dtype=np.uint8),
        np.arange(9) % 3,
    )
    train, val = Images(pixels, labels, flip=True, shift=1), Images(pixels, labels)
    return (
        CNN([1, 6, 6], 3, [4]),
        Data(train, val, collate=collate, order=Weighted(labels + 1)),
        Classify(),
        [],
        {},
    )


def adversarial():
    components = {name: {"match": f"{name}.*"} for name in ("generator", "discriminator")}
    return gan.GAN(2, 8), gan.ring(16), Alternating(), [], {"components": components}


def fit(recipe, strategy, name, pause=None):
    torch.manual_seed(0)
    model, data, task, hooks, settings = recipe()
    settings.update(duration=5, batch_size=4, lr=0.01, precision="fp64", device="cpu", strategy=strategy)
    settings.update(log={"every": 1}, eval={"every": 2}, mlflow={"live": False})
    hooks += [EMA(0.9), GradNorms(1), Pause(pause)]
    Trainer(model, data, task, hooks, run={"dir": f"{recipe.__name__}/{strategy}/{name}"}, **settings).fit()


for recipe in (language, vision, adversarial):
    for strategy in ("ddp", "fsdp"):
        fit(recipe, strategy, "unbroken")
        with suppress(SystemExit):
            fit(recipe, strategy, "paused", pause=3)
        fit(recipe, strategy, "paused")
