"""The code of the run beside it. It draws no random numbers."""

import os
import signal

import torch
from torch import nn

from onward import Data, Hook


def model():
    net = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 5))
    nn.utils.vector_to_parameters((torch.arange(73) * 7 % 17 - 8) / 17, net.parameters())
    return net


def data():
    tokens = torch.arange(40) * 3 % 5
    return Data(tokens[:32], tokens[32:])


def task(model, tokens):
    return nn.functional.cross_entropy(model(tokens), (tokens + 1) % 5)


class Pause(Hook):
    def after_step(self, trainer):
        if trainer.state.step in (3, 6) and trainer.run_dir.name == "fsdp":
            os.kill(os.getpid(), signal.SIGTERM)
