"""A user's small project, with every source of randomness and a hook that makes trouble on cue."""

import os
import random
import signal
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn

from onward import Data, Hook, Loss


class Net(nn.Module):
    def __init__(self, features=6, width=8, dropout=0.2, batch_norm=False):
        super().__init__()
        self.stem = nn.Linear(features, width)
        self.norm = nn.BatchNorm1d(width) if batch_norm else nn.LayerNorm(width)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Dropout(dropout)) for _ in range(2)
        )
        self.head = nn.Linear(width, 3)
        self.spare = nn.Linear(2, 2)  # never called

    def forward(self, x):
        x = self.norm(self.stem(x))
        for block in self.blocks:
            x = x + block(x)
        return self.head(x)


class Points(torch.utils.data.Dataset):
    """Three targets a sample, of which some are padding, so that samples weigh unequally."""

    def __init__(self, size, seed=0, noise=0.0, features=6):
        generator = torch.Generator().manual_seed(seed)
        self.x = torch.randn(size, features, generator=generator)
        self.y = self.x[:, :3] * 2 - self.x[:, 3:6]
        self.mask = torch.arange(3) <= (torch.arange(size) % 3)[:, None]
        self.noise = noise

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        noise = (random.random() + np.random.rand() + torch.rand(())) * self.noise
        return {"x": self.x[index] + noise, "y": self.y[index], "mask": self.mask[index], "index": index}


class Stream(torch.utils.data.IterableDataset):
    """Splits itself over ranks and workers. `shares` gives the ranks unequal numbers of samples."""

    def __init__(self, size, seed=0, noise=0.0, shares=None):
        self.points, self.shares = Points(size, seed, noise), shares

    def indices(self):
        rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        own = range(rank, len(self.points), ranks)
        if self.shares:
            own = range(sum(self.shares[:rank]), sum(self.shares[: rank + 1]))
        worker = torch.utils.data.get_worker_info()
        return own[worker.id :: worker.num_workers] if worker else own

    def __iter__(self):
        return (self.points[index] for index in self.indices())


class StatefulStream(Stream):
    position = 0

    def __iter__(self):
        indices = self.indices()
        while self.position < len(indices):
            self.position += 1
            yield self.points[indices[self.position - 1]]
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def data(size=22, val=5, noise=0.1, kind="points", shares=None, path=None):
    seed = int(Path(path).read_text()) if path else 0
    if kind == "points":
        return Data(Points(size, seed, noise), Points(val, 1) if val else None, info={"features": 6})
    stream = {"stream": Stream, "stateful": StatefulStream}[kind]
    return Data(stream(size, seed, noise, shares), stream(size if shares else val, 1, shares=shares))


def task(model, batch):
    errors = (model(batch["x"]) - batch["y"]) * batch["mask"]
    metrics = {"error": errors.abs().sum(), "index": (batch["index"].sum(), len(batch["index"]))}
    return Loss(errors.square().sum(), batch["mask"].sum(), metrics)


def once(name):
    """True the first time that it is asked in this folder, whichever attempt asks."""
    try:
        Path(f".{name}").touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


class Trouble(Hook):
    """At each step named in `at`, once, on `rank`: a signal's name, `raise`, `hang`, or `wait` for a file `go`."""

    def __init__(self, at=None, rank=0, delay=0.0, group=False):
        self.at, self.rank, self.delay, self.group = at or {}, rank, delay, group

    def after_step(self, trainer):
        time.sleep(self.delay)
        step = trainer.state.step
        action = self.at.get(f"step{step}")
        if action is None or trainer.rank != self.rank or not once(f"{trainer.run_dir.name}_{step}_{action}"):
            return
        if action == "raise":
            raise ZeroDivisionError("trouble in the user's code")
        if action in ("hang", "wait"):
            while action == "hang" or not Path("go").exists():
                time.sleep(0.02)
        else:
            os.kill(0 if self.group else os.getpid(), signal.Signals[f"SIG{action}"])
