"""The models, data and losses that every contender trains, and the clock by which they take turns."""

import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

# Over all ranks. `default` is the default job's model, on random tokens.
BATCH = {"mlp": 32, "gpt": 12, "gpt_alone": 12, "gpt_slow": 12, "large": 1, "default": 32}
SHORT_EPOCH = 30  # updates, of gpt_alone and gpt_slow, unless BENCH_EPOCH gives another number
DELAY_FILE = "delay.txt"  # the seconds that a batch of gpt_slow takes to load
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def collectives():
    """How many this rank has started, from Python or C++, by the sequence numbers of all its groups."""
    total = 0
    for group in dist.distributed_c10d._world.pg_map:
        backends = {each.name(): each for each in map(group._get_backend, group._device_types)}
        total += sum(each._get_sequence_number_for_group() for each in backends.values())
    return total


class Turns:
    """Each line from the driver is a number of updates to make. The answer is the seconds that they took.

    The answer to `count` is two running totals: of collectives, and of objects pickled for them.
    """

    def __init__(self):
        orders, answers = map(int, os.environ["BENCH_PIPES"].split())
        self.orders, self.answers = os.fdopen(orders), os.fdopen(answers, "w", buffering=1)
        self.left, self.since = 1, time.perf_counter()
        self.pickling = None

    def tick(self):
        if self.left == 0:
            if DEVICE == "cuda":
                torch.cuda.synchronize()
            print(time.perf_counter() - self.since, file=self.answers)
            while (order := self.orders.readline()) == "count\n":
                print(collectives(), self.pickles(), file=self.answers)
            self.left = int(order or -1)
            self.since = time.perf_counter()
        self.left -= 1

    def pickles(self):
        if self.pickling is None:
            from unittest import mock

            self.pickling = mock.Mock(wraps=dist.distributed_c10d._object_to_tensor)
            dist.distributed_c10d._object_to_tensor = self.pickling
        return self.pickling.call_count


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
    if name == "default":
        from onward.recipes import gpt

        return gpt.GPT(65, 64, layers=2, width=64, rotary=True)
    if name.startswith("gpt"):
        return GPT()
    mlp = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10))
    if name == "large":  # 400 MB that are saved but take no time to train
        mlp[0].ballast = nn.ParameterList(ballast())
    return mlp


def ballast():
    return [torch.ones(2_000_000) for _ in range(50)]


class Slow(TensorDataset):
    """A batch takes as long to load as the driver says, by sleeping."""

    def __getitems__(self, indices):
        last = time.perf_counter()
        delay = Path(DELAY_FILE)
        left = float(delay.read_text()) if delay.exists() else 0
        samples = [self[index] for index in indices]
        while left > 0:
            time.sleep(min(left, 0.005))
            now = time.perf_counter()
            if now - last < 0.25:  # or it was suspended, and would load for free in the others' turns
                left -= now - last
            last = now
        return samples


def dataset(name):
    if name in ("gpt_alone", "gpt_slow"):
        kind = Slow if name == "gpt_slow" else TensorDataset
        updates = int(os.environ.get("BENCH_EPOCH", SHORT_EPOCH))
        return kind(*torch.randint(65, (2, updates * BATCH[name], 64)))
    if name in ("gpt", "default"):
        return TensorDataset(*torch.randint(65, (2, 4800, 64)))
    return TensorDataset(torch.randn(32_000, 64), torch.randint(10, (32_000,)))


def loss(model, batch):
    if TURNS:
        TURNS.tick()
    inputs, targets = batch
    return F.cross_entropy(model(inputs).flatten(0, -2), targets.flatten())
