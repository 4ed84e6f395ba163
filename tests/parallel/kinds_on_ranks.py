"""Trains each kind of tensor under DDP and FSDP, with a pause. Every rank of a test runs this."""

import os
import sys
from contextlib import suppress
from pathlib import Path

import torch
from torch.utils.data import TensorDataset

sys.path.append(str(Path(__file__).parents[1]))
from onward import Data, InputError
from onward.hooks.ema import EMA
from onward.hooks.grad_norms import GradNorms
from support.layers import Stack, mean_error, samples
from support.training import fit, pause_at

JOBS = {
    "dense": (["sliced", "strided", "tied", "two views", "weight norm", "frozen", "unused"], "fp64"),
    "complex": (["complex"], "fp64"),
    "half": (["linear", "frozen", "layer norm"], "bf16"),
    "sparse_gradient": (["sparse gradient"], "fp64"),
    "sparse": (["sparse"], "fp64"),
}


def train(run, name, strategy="ddp", pause=0):
    kinds, precision = JOBS[name]
    fit(
        run,
        Stack(kinds, torch.bfloat16 if precision == "bf16" else torch.float64),
        Data(TensorDataset(*samples(8)), TensorDataset(*samples(4, seed=1))),
        mean_error,
        [EMA(), GradNorms(1), pause_at(pause)],
        optimizer={"_target_": torch.optim.SGD, "momentum": 0.9},
        precision=precision,
        strategy=strategy,
        memory={"blocks": ["layers.0"]},
        duration=3,
        micro_batch_size=1,
        clip_norm=0.5,
        clip_value=0.1,
        eval={"every": None},
    )


if __name__ == "__main__":
    for name in JOBS:
        for strategy in ("ddp", "fsdp") if "RANK" in os.environ else ("alone",):
            run = f"{name}/{strategy}"
            try:
                with suppress(SystemExit):
                    train(run, name, strategy.replace("alone", "ddp"), pause=2)
                train(run, name, strategy.replace("alone", "ddp"))
            except InputError as error:
                Path(f"{name}_{strategy}.refused").write_text(str(error))
