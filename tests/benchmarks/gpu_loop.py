"""Onward's rivals, in bf16: `gpu_loop.py compiled|eager|trl BATCH`. Each runs until it is killed."""

import itertools
import math
import sys

import numpy as np
import torch
import workloads
from gpu_inputs import CONTEXT, GPT, GPT_VOCABULARY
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


def by_hand(batch_size, compiled):
    """As nanoGPT trains: whole logits, a vocabulary padded to a multiple of 64, and any kernel."""
    from onward.recipes import gpt

    torch.set_float32_matmul_precision("high")
    model = gpt.GPT(math.ceil(GPT_VOCABULARY / 64) * 64, CONTEXT, **GPT).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), 6e-4, fused=True)
    tokens = np.memmap("tokens.bin", np.uint16, "r")

    def next_batch():
        starts = np.random.randint(len(tokens) - CONTEXT, size=batch_size)
        rows = np.stack([tokens[start : start + CONTEXT + 1] for start in starts])
        rows = torch.from_numpy(rows.astype(np.int64))
        return rows.pin_memory().to(DEVICE, non_blocking=True) if DEVICE == "cuda" else rows

    @torch.compile(disable=not compiled)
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


def with_trl(batch_size):
    """Without recomputation, as in Onward. It does not pack, since that leaks between chats without flash-attn."""
    import json
    from pathlib import Path

    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    chats = Dataset.from_list([json.loads(line) for line in Path("chats.jsonl").read_text().splitlines()])
    config = SFTConfig(
        "trl",
        assistant_only_loss=True,
        max_steps=10**6,
        per_device_train_batch_size=batch_size,
        gradient_checkpointing=False,
        bf16=True,
        use_cpu=DEVICE == "cpu",
        model_init_kwargs={"dtype": torch.float32},
        report_to="none",
        save_strategy="no",
    )
    trainer = SFTTrainer("base", config, train_dataset=chats)
    tick_at_each_update()
    trainer.train()


if __name__ == "__main__":
    if sys.argv[1] == "trl":
        with_trl(int(sys.argv[2]))
    else:
        by_hand(int(sys.argv[2]), compiled=sys.argv[1] == "compiled")
