"""Objects with `update`, `compute` and `reset`, such as those of torchmetrics: readying them and reading them."""

import re
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import torch
from torch import nn

from onward.errors import InputError

_MOST_VALUES = 1000
_CURVE = re.compile(r"(Binary|Multiclass|Multilabel|Retrieval)(ROC|\w+Curve)\.compute")
_CURE = "Use a summary such as AUROC, or draw it in a hook and give the figure to trainer.log."


def parts(metric: Any) -> dict[str, Any]:
    """The object and those inside it, as in a MetricCollection."""
    return dict(metric.named_modules()) if isinstance(metric, nn.Module) else {"": metric}


def ready(name: str, metric: Any, device: torch.device) -> Any:
    """`metric`, emptied and on the device. Its own synchronisation, which hangs on a rank with no sample, is off."""
    for part in (
        [metric, *metric.values()] if hasattr(metric, "values") and callable(metric.values) else [metric]
    ):
        if _CURVE.fullmatch(getattr(getattr(type(part), "compute", None), "__qualname__", "")):
            raise InputError(f"The metric {name} has a {type(part).__name__}, which gives a curve. {_CURE}")
    metric = metric.to(device) if hasattr(metric, "to") else metric
    metric.reset()
    for part in parts(metric).values():
        if hasattr(part, "distributed_available_fn"):
            part.distributed_available_fn = bool
    return metric


def compute(name: str, metric: Any) -> dict[str, float]:
    """One number for each class, member or key of the result."""
    found = dict(islice(_scalars(name, metric.compute()), _MOST_VALUES + 1))
    if len(found) > _MOST_VALUES:
        raise InputError(
            f"The metric {name} has over {_MOST_VALUES:,} values, each of which would be a curve. {_CURE}"
        )
    return found


def _scalars(name: str, value: Any) -> Iterator[tuple[str, float]]:
    if isinstance(value, torch.Tensor):
        value = value.item() if value.numel() == 1 else value.tolist()
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _scalars(f"{name}/{key}", item)
    else:
        yield name, float(value)
