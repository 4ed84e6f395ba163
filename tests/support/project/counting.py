"""A task that counts what its updates 5 to 8 cost in collectives and in waits on the device."""

import json
import os
import warnings
from pathlib import Path

import mine
import torch
import torch.distributed as dist

from onward import Hook
from onward.train import coordinator


class Counting:
    def __init__(self):
        self.calls = 0
        self.pickled = 0
        coordinator._LONG_UPDATE_SECONDS = 600  # on a busy machine, any update may be a long one

    def __call__(self, model, batch):
        self.calls += 1
        if self.calls == 5:
            self.start(batch["x"].is_cuda)
        if self.calls == 9:
            self.stop(batch["x"].is_cuda)
        return mine.task(model, batch)

    def start(self, cuda):
        original = dist.distributed_c10d._object_to_tensor

        def pickling(*arguments):
            self.pickled += 1
            return original(*arguments)

        dist.distributed_c10d._object_to_tensor = pickling
        self.profile = torch.autograd.profiler.profile()
        self.profile.__enter__()
        self.catching = warnings.catch_warnings(record=True)
        self.warnings = self.catching.__enter__()
        warnings.simplefilter("always")
        if cuda:
            torch.cuda.set_sync_debug_mode("warn")

    def stop(self, cuda):
        if cuda:
            torch.cuda.set_sync_debug_mode("default")
        self.catching.__exit__(None, None, None)
        self.profile.__exit__(None, None, None)
        names = [event.name for event in self.profile.function_events]
        counts = {
            "collectives": sum(name.startswith("c10d::") for name in names) / 4,
            "pickled": self.pickled / 4,
            "waits": sum("called a synchronizing" in str(each.message) for each in self.warnings) / 4,
        }
        Path(f"counts_{os.environ.get('RANK', 0)}.json").write_text(json.dumps(counts))


def all_used(**arguments):
    model = mine.Net(**arguments)
    del model.spare
    return model


class Looking(Hook):
    def after_step(self, trainer):
        pass
