"""Pretend memory, which runs out by what a run and its neighbours hold."""

import os
from pathlib import Path

import psutil
import torch

from onward import Hook

ERRORS = {
    "gpu": lambda: torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"),
    "host": lambda: RuntimeError(
        "DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes."
    ),
}


class SharedGpu(Hook):
    """A GPU that has room for `room` samples over all the processes that use it. The run `hog` fits in none."""

    def __init__(self, room, seed, hog=None, memory="gpu"):
        self.error = ERRORS[memory]
        self.room = 0 if seed == hog else room

    def before_fit(self, trainer):
        def take(module, inputs):
            held = Path("gates", f"held_{os.getpid()}")
            held.write_text("x" * len(inputs[0]))
            files = [file for file in held.parent.glob("held_*") if psutil.pid_exists(int(file.name[5:]))]
            if trainer.state.step >= 3 and sum(file.stat().st_size for file in files) > self.room:
                raise self.error()

        trainer.model.register_forward_pre_hook(take)
