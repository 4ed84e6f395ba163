"""A job that learns, and what goes wrong with it: poisoned samples, ruined weights and too little memory."""

import os
import resource

import psutil
import torch

from onward import Data, Hook


class Points(torch.utils.data.Dataset):
    """The targets are multiplied by `factor` in each range `[start, stop]` of `poisoned`."""

    def __init__(self, size, seed, poisoned=(), factor=1.0):
        generator = torch.Generator().manual_seed(seed)
        self.x = torch.randn(size, 6, generator=generator)
        self.y = self.x[:, :3] * 2 - self.x[:, 3:] + torch.randn(size, 3, generator=generator) / 2
        for start, stop in poisoned:
            self.y[start:stop] *= factor

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        mask = torch.arange(3) <= index % 3
        return {"x": self.x[index], "y": self.y[index], "mask": mask, "index": index}


def data(size=4096, poisoned=(), factor=100.0):
    return Data(Points(size, 0, poisoned, factor), Points(32, 1), order=lambda epoch, generator: range(size))


class Ruin(Hook):
    """Multiplies the head's weights after each of `steps`."""

    def __init__(self, steps, factor=100.0):
        self.steps, self.factor = steps, factor

    def after_step(self, trainer):
        if trainer.state.step in self.steps:
            with torch.no_grad():
                trainer.model.head.weight.mul_(self.factor)


class Cramped(Hook):
    """From step `since`, `rank` has room for `room` samples. It runs out late in a pass, when buffers have changed."""

    def __init__(self, room, since=0, rank=0, where="forward"):
        self.room, self.since, self.rank, self.where = room, since, rank, where

    def before_fit(self, trainer):
        def run_out(*_):
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

        def watch(module, inputs, output):
            if len(output) <= self.room or trainer.state.step < self.since or trainer.rank != self.rank:
                return
            if self.where == ("forward" if module.training else "evaluation"):
                run_out()
            if self.where == "backward" and inputs[0].requires_grad:
                inputs[0].register_hook(run_out)

        trainer.model.head.register_forward_hook(watch)


class Cap(Hook):
    """Leaves the process `room` bytes more of its device's memory."""

    def __init__(self, room):
        self.room = room

    def before_fit(self, trainer):
        device = trainer.model.head.weight.device
        if device.type == "cuda":
            total = torch.cuda.get_device_properties(device).total_memory
            torch.cuda.set_per_process_memory_fraction(self.room / total, device)
        else:
            most = psutil.Process().memory_info().vms + self.room
            resource.setrlimit(resource.RLIMIT_AS, (most, most))


class Greedy(Hook):
    """Really allocates `each` bytes for every sample of a pass, and does not touch them."""

    def __init__(self, each):
        self.each = each

    def before_fit(self, trainer):
        def allocate(module, inputs, output):
            torch.empty(int(self.each) * len(output), dtype=torch.uint8, device=output.device)

        trainer.model.head.register_forward_hook(allocate)


class Blows(Hook):
    """Sends `signal` to rank 0 before the attempt's batch number `BLOW_AT_BATCH`."""

    def __init__(self, signal):
        self.signal, self.left = signal, int(os.environ.get("BLOW_AT_BATCH", 0))

    def before_step(self, trainer):
        self.left -= 1
        if self.left == 0 and trainer.rank == 0:
            os.kill(os.getpid(), self.signal)


class Spoil(Hook):
    """While there is a file `spoil`, no gradient is finite after step 2, and the second such batch pauses the run."""

    def __init__(self):
        self.batches = 0

    def before_update(self, trainer):
        self.batches += 1
        if trainer.state.step >= 2 and os.path.exists("spoil"):
            trainer.model.head.weight.grad.mul_(torch.nan)
            if self.batches == 4:
                os.kill(os.getpid(), 15)

    def state_dict(self):
        return {"batches": self.batches}

    def load_state_dict(self, state):
        self.batches = state["batches"]
