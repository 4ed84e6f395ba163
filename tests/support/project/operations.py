"""Prints what each line of its input does on an accelerator: `waits`, `queued`, or `refused`."""

import sys
import warnings

import torch

from support import simulated

if sys.argv[1] == simulated.NAME:
    simulated.install()
device = torch.device(sys.argv[1])
module = torch.get_device_module(device)
for line in sys.stdin:
    x = torch.ones(3, 3, device=device)
    ids = torch.arange(3, device=device)
    host = torch.ones(3, 3)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        module.set_sync_debug_mode("warn")
        try:
            exec(line)
        except RuntimeError as error:
            print("refused" if "same device" in str(error) else repr(error))
        else:
            print(
                "waits" if any("called a synchronizing" in str(each.message) for each in caught) else "queued"
            )
        module.set_sync_debug_mode("default")
