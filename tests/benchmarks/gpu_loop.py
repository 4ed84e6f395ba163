"""A hand-written compiled bf16 loop: `gpu_loop.py MODEL_AS_JSON BATCH`. It runs until it is killed."""

import itertools
import json
import math
import sys

import numpy as np
import torch
import workloads
from torch.nn import functional as F
from workloads import DEVICE


def tick_at_each_update():
    """From the optimizer, since the loss is compiled."""
    from torch.optim.optimizer import register_optimizer_step_post_hook

    register_optimizer_step_post_hook(lambda *_: workloads.TURNS.tick())


class Clock:
    """The same for Onward, as a hook."""

    def before_fit(self, trainer):
        tick_at_each_update()


def main(shape, batch_size):
    from onward.recipes.gpt import GPT

    torch.set_float32_matmul_precision("high")
    model = GPT(**shape).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), 6e-4, fused=True)
    tokens = np.memmap("tokens.bin", np.uint16, "r")

    def next_batch():
        starts = np.random.randint(len(tokens) - model.context, size=batch_size)
        rows = np.stack([tokens[start : start + model.context + 1] for start in starts])
        rows = torch.from_numpy(rows.astype(np.int64))
        return rows.pin_memory().to(DEVICE, non_blocking=True) if DEVICE == "cuda" else rows

    @torch.compile
    def loss_of(rows):
        return F.cross_entropy(model(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten())

    tick_at_each_update()
    rows = next_batch()
    for step in itertools.count(1):
        optimizer.param_groups[0]["lr"] = 3e-4 * (1 + math.cos(math.pi * step / 1e6))
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = loss_of(rows)
        rows = next_batch()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0:
            print(step, loss.item())


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), int(sys.argv[2]))
