"""What the run costs the machine."""

import logging

import psutil
import torch

from onward import Hook, Trainer

log = logging.getLogger(__name__)


class System(Hook):
    """Logs CPU, memory and GPU use under `system/`, as rank 0 sees them."""

    self_contained = True

    def __init__(self, every: int | str | None = 10) -> None:
        self.every = every

    def before_fit(self, trainer: Trainer) -> None:
        self._process = psutil.Process()
        # Each reading covers the time since the one before.
        self._process.cpu_percent()
        psutil.cpu_percent()
        self._utilization = trainer.device.type == "cuda"
        if self._utilization:
            try:
                torch.cuda.utilization(trainer.device)
            except (ImportError, RuntimeError) as error:
                self._utilization = False
                log.warning("system/gpu_percent is left out: %s To get it, pip install nvidia-ml-py.", error)

    def after_step(self, trainer: Trainer) -> None:
        if not trainer.due(self.every):
            return
        values = {
            "cpu_percent": psutil.cpu_percent(),
            "memory_percent": psutil.virtual_memory().percent,
            "process_cpu_percent": self._process.cpu_percent(),
            "process_memory_mb": self._process.memory_info().rss / 1e6,
        }
        if self._utilization:
            values["gpu_percent"] = torch.cuda.utilization(trainer.device)
        if trainer.device.type == "cuda":
            free, total = torch.cuda.mem_get_info(trainer.device)
            values["gpu_memory_mb"] = (total - free) / 1e6
        elif trainer.device.type == "mps":
            values["gpu_memory_mb"] = torch.mps.driver_allocated_memory() / 1e6
        trainer.log({"system": values})
