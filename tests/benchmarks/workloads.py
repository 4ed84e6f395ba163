"""The models, data and losses that every contender trains, and the clock by which they take turns."""

import os
import time

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

BATCH = {"mlp": 32, "gpt": 12, "large": 1}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Turns:
    """Each line from the driver is a number of updates to make. The answer is the seconds that they took."""

    def __init__(self):
        orders, answers = map(int, os.environ["BENCH_PIPES"].split())
        self.orders, self.answers = os.fdopen(orders), os.fdopen(answers, "w", buffering=1)
        self.left, self.since = 1, time.perf_counter()

    def tick(self):
        if self.left == 0:
            if DEVICE == "cuda":
                torch.cuda.synchronize()
            print(time.perf_counter() - self.since, file=self.answers)
            self.left = int(self.orders.readline() or -1)
            self.since = time.perf_counter()
        self.left -= 1


TURNS = Turns() if "BENCH_PIPES" in os.environ else None


class Block(nn.Module):
    def __init__(self, width=128):
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(width, bias=False) for _ in range(2))
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        self.up, self.down = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)

    def forward(self, x):
        heads = self.qkv(self.norms[0](x)).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norms[1](x))))


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(65, 128), nn.Parameter(torch.zeros(64, 128))
        self.rest = nn.Sequential(
            *(Block() for _ in range(4)), nn.LayerNorm(128), nn.Linear(128, 65, bias=False)
        )

    def forward(self, tokens):
        return self.rest(self.tokens(tokens) + self.places)


def model(name):
    if name == "gpt":
        return GPT()
    mlp = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10))
    if name == "large":  # 400 MB that are saved but take no time to train
        mlp[0].ballast = nn.ParameterList(ballast())
    return mlp


def ballast():
    return [torch.ones(2_000_000) for _ in range(50)]


def dataset(name):
    if name == "gpt":
        return TensorDataset(*torch.randint(65, (2, 4800, 64)))
    return TensorDataset(torch.randn(32_000, 64), torch.randint(10, (32_000,)))


def loss(model, batch):
    TURNS.tick()
    inputs, targets = batch
    return F.cross_entropy(model(inputs).flatten(0, -2), targets.flatten())
