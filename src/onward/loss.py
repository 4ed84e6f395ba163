"""Losses and metrics travel as totals and counts, and are divided once."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from onward.backend.device import Device
from onward.backend.tensors import map_tensors
from onward.errors import InputError

# name -> [total, count]
Sums = dict[str, list[float]]


@dataclass
class Loss:
    """A loss summed over `count` items. The trainer divides once, over all micro-batches and ranks.

    A metric is a sum over the same `count`, a `(total, count)` pair, or `(torchmetrics_object, *args)`.
    """

    total: torch.Tensor
    count: torch.Tensor | float
    metrics: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def mean(
        cls, loss: torch.Tensor, count: torch.Tensor | float, metrics: Mapping[str, Any] | None = None
    ) -> "Loss":
        """From a loss and metrics that are means over `count` items. Pairs and objects are as in `Loss`."""
        sums = {
            name: value if isinstance(value, tuple | list) else _times(value, count)
            for name, value in (metrics or {}).items()
        }
        return cls(_times(loss, count), count, sums)


def _times(mean: Any, count: Any) -> Any:
    if isinstance(mean, torch.Tensor):  # in half precision, the product would be rounded or overflow
        return (mean.float() if mean.element_size() < 4 else mean) * count
    return mean * count if hasattr(mean, "__float__") else mean


TaskOutput = torch.Tensor | Loss | None


class Term(NamedTuple):
    """One micro-batch's part of a metric. Both numbers may still be on the device."""

    name: str
    total: Any
    items: Any
    factor: int = 1  # of the total


class Feed(NamedTuple):
    """A metric object, and what one micro-batch updates it with."""

    name: str
    metric: Any
    arguments: list[Any]


def is_accumulator(value: Any) -> bool:
    """Whether a metric is `(torchmetrics_object, *args)`."""
    return isinstance(value, tuple | list) and len(value) > 0 and hasattr(value[0], "compute")


def feeds_of(result: TaskOutput) -> list[Feed]:
    """With copies of the arguments, to keep until the update is known to count."""
    return [
        Feed(name, value[0], map_tensors(list(value[1:]), _kept))
        for name, value in (result.metrics.items() if isinstance(result, Loss) else ())
        if is_accumulator(value)
    ]


def _kept(tensor: torch.Tensor) -> torch.Tensor:
    # Large ones, kept on the device for every micro-batch, would undo what micro-batches save.
    return tensor.detach().to("cpu" if tensor.numel() > 1 << 22 else tensor.device, copy=True)


def terms_of(result: torch.Tensor | Loss, size: int) -> list[Term]:
    """What a task returned for a micro-batch of `size` samples."""
    if not isinstance(result, Loss):
        return [Term("loss", result.detach(), size, size)]
    found = [Term("loss", _scalar(result.total, "Loss.total"), _scalar(result.count, "Loss.count"))]
    for name, value in result.metrics.items():
        if name in ("loss", "grad_norm"):
            raise InputError(f"Onward logs a metric named {name} itself. Give the task's another name.")
        if not is_accumulator(value):
            paired = isinstance(value, tuple | list) and len(value) == 2
            total, count = value if paired else (value, result.count)
            found.append(
                Term(name, _scalar(total, f"The metric {name}"), _scalar(count, f"The count of {name}"))
            )
    return found


def _scalar(value: Any, name: str) -> Any:
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        return value.detach()
    if isinstance(value, torch.Tensor) or not hasattr(value, "__float__"):
        cure = "Give (object, *arguments)." if hasattr(value, "compute") else "Sum it over the micro-batch."
        raise InputError(f"{name} must be one number. {cure}")
    return value


def sum_terms(device: Device, found: list[Term], *others: Any) -> tuple[Sums, list[float]]:
    """The sums of the terms, and `others` as floats, for one synchronisation with the device."""
    numbers = device.floats([*others, *(number for term in found for number in (term.total, term.items))])
    sums: Sums = {}
    for index, term in enumerate(found):
        total, count = numbers[len(others) + 2 * index : len(others) + 2 * index + 2]
        add_term(sums, term.name, total * term.factor, count)
    return sums, numbers[: len(others)]


def add_term(sums: Sums, name: str, total: float, count: float) -> None:
    pair = sums.setdefault(name, [0.0, 0.0])
    if count:  # the total of nothing may well be 0 * NaN
        pair[0] += total
        pair[1] += count


def add_sums(into: Sums, parts: Iterable[Sums]) -> Sums:
    for part in parts:
        for name, (total, count) in part.items():
            add_term(into, name, total, count)
    return into


def means(sums: Sums, prefix: str) -> dict[str, float]:
    return {f"{prefix}/{name}": total / count if count else math.nan for name, (total, count) in sums.items()}
