"""A small job with dropout, and a hook that holds it at chosen steps so that a test can interfere."""

import json
import os
import time
from pathlib import Path

import torch

from onward import Data, Hook, signals

VERSION = "submitted"


def model():
    return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 1))


def data(path):
    rows = torch.tensor(
        [[float(word) for word in line.split()] for line in Path(path).read_text().splitlines()]
    )
    samples = [(row[:4], row[4:]) for row in rows]
    return Data(samples[8:], samples[:8])


def task(model, batch):
    return torch.nn.functional.mse_loss(model(batch[0]), batch[1])


class Gate(Hook):
    """The first time at each of `steps`, a rank describes itself in a file and waits until that is removed.

    A signal or a stop request ends the wait too, and so takes effect at exactly that step.
    """

    def __init__(self, tag, steps, linger, failing):
        self.tag, self.steps, self.linger, self.failing = tag, steps, linger, failing
        self.rank = int(os.environ.get("RANK", os.environ.get("SLURM_PROCID", 0)))

    def after_step(self, trainer):
        step = trainer.state.step
        gate = Path(f"gates/{self.tag}_{step}_{self.rank}")
        if step in self.steps and not Path(f"{gate}.json").exists():
            about = {"pid": os.getpid(), "version": VERSION, "env": dict(os.environ), "time": time.time()}
            gate.touch()
            Path(f"{gate}.new").write_text(json.dumps(about))
            Path(f"{gate}.new").rename(f"{gate}.json")
            while gate.exists() and not signals.pending():
                time.sleep(0.02)
            time.sleep(self.linger)
        fault = Path(f"gates/fault_{os.environ.get('SLURMD_NODENAME')}")
        if step == 5 and fault.exists():
            raise RuntimeError(fault.read_text())
        if step == 5 and [self.tag, self.rank] == self.failing and VERSION != "fixed":
            raise ZeroDivisionError("the user's own [bug]")
