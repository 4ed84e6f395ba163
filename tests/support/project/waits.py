"""`+hooks.waits._target_=waits.Waits` notes each line that waits for the device, be it CUDA or the simulated one."""

import json
import warnings
from collections import Counter

import torch

from onward import Hook


class Waits(Hook):
    """Writes `waits_RANK.json` in the run directory: for each line, its waits an update, in updates 3 and 4."""

    self_contained = True

    def after_step(self, trainer):
        if trainer.device.type == "cpu":
            return
        module = torch.get_device_module(trainer.device)
        if trainer.state.step == 2:
            self._catching = warnings.catch_warnings(record=True)
            self._warnings = self._catching.__enter__()
            warnings.simplefilter("always")
            module.set_sync_debug_mode("warn")
        if trainer.state.step == 4:
            module.set_sync_debug_mode("default")
            self._catching.__exit__(None, None, None)
            waits = [each for each in self._warnings if "called a synchronizing" in str(each.message)]
            lines = Counter(f"{each.filename}:{each.lineno}: {each.message}" for each in waits)
            counts = {line: count / 2 for line, count in lines.items()}
            (trainer.run_dir / f"waits_{trainer.rank}.json").write_text(json.dumps(counts, indent=1))
