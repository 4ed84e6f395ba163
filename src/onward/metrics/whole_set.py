"""Metrics that are computed over a whole set, by objects such as those of torchmetrics."""

from collections.abc import Mapping
from typing import Any

import torch

from onward.backend.tensors import map_tensors
from onward.loss import Loss, TaskOutput, is_accumulator
from onward.metrics import metric_objects
from onward.parallel.ranks import Ranks


class WholeSetMetrics:
    """Owns the task's metric objects for one pass over one set.

    Every rank feeds its objects all ranks' arguments. Their own synchronisation hangs when a rank has had no sample.
    """

    def __init__(self, device: torch.device, ranks: Ranks) -> None:
        self._device = device
        self._ranks = ranks
        self._metrics: dict[str, Any] = {}
        self._waiting: list[tuple[str, Any]] = []  # for an object that this rank's task has not yet returned

    def arguments(self, output: TaskOutput) -> dict[str, Any]:
        """What the task wants each object to be updated with."""
        found = {}
        for key, value in output.metrics.items() if isinstance(output, Loss) else ():
            if is_accumulator(value):
                metric, *arguments = value
                if key not in self._metrics:
                    self._metrics[key] = metric_objects.ready(key, metric, self._device)
                found[key] = arguments if self._ranks.size == 1 else map_tensors(arguments, torch.Tensor.cpu)
        return found

    def update(self, of_each_rank: tuple[Mapping[str, Any], ...]) -> None:
        self._waiting += [item for each in of_each_rank for item in each.items()]
        for key, arguments in self._waiting:
            if key in self._metrics:
                self._metrics[key].update(*map_tensors(arguments, lambda tensor: tensor.to(self._device)))
        self._waiting = [item for item in self._waiting if item[0] not in self._metrics]

    def compute(self, prefix: str) -> dict[str, float]:
        own: dict[str, float] = {}
        for key, metric in self._metrics.items():
            own.update(metric_objects.compute(f"{prefix}/{key}", metric))
        # A rank may never have met an object. Those that have were all fed the same.
        return {key: value for each in self._ranks.gather(own) for key, value in each.items()}

    def close(self) -> None:
        for metric in self._metrics.values():
            metric.reset()
