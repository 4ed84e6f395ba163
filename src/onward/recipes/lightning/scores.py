"""What a module gives `self.log`: reduced over a step, an epoch or an evaluation, and over the ranks."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from onward import InputError

_JOINS: dict[str, Callable[[Any, Any], Any]] = {
    "mean": torch.add,
    "sum": torch.add,
    "max": torch.maximum,
    "min": torch.minimum,
}
# `name` as typed, `how` it is reduced, its `value` and `weight`, and whether all ranks' are `joined`.
# In place of a value there may be the `path` of a metric object in the module.
Entry = dict[str, Any]


class Scores:
    """Owns the entries of the last `step`, of the `epoch` and of the `evaluation`, by their curves' names."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._paths: dict[int, str] = {}
        self.spans: dict[str, dict[str, Entry]] = {"step": {}, "epoch": {}, "evaluation": {}}
        self.pending: list[tuple[str, str, Entry]] = []  # until the batch is known to count
        self.evaluating = False
        self.size: int | None = None  # of the batch in hand. 0 for one that counts for nothing
        self.loader: int | None = None  # of several

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def log(self, hook: str, name: str, value: Any, *, on_step: bool, on_epoch: bool, **given: Any) -> None:
        how = str(getattr(given["reduce_fx"], "__name__", given["reduce_fx"])).lower().replace("avg", "mean")
        if how not in _JOINS or given["sync_dist_group"] is not None:
            raise InputError(
                f"self.log({name!r}) can be reduced by {', '.join(_JOINS)}, over all ranks. "
                "For anything else, log a torchmetrics object."
            )
        suffix = (
            f"/dataloader_idx_{self.loader}"
            if self.loader is not None and given["add_dataloader_idx"]
            else ""
        )
        # Onward deals the samples out in its own way, so one rank's share of a batch would say little.
        joined = given["sync_dist"] or (self.size is not None and not given["rank_zero_only"])
        weight = 1 if self.size is None else self.size and (given["batch_size"] or self.size)
        entry = {"name": name + suffix, "how": how, "weight": weight, "joined": joined}
        span = "evaluation" if self.evaluating else "epoch"
        forked = on_step and on_epoch
        if isinstance(value, nn.Module):  # it is emptied at the span's end, also if only steps show it
            entry |= {"path": self._path(value), "shown": on_epoch or self.evaluating}
            self.pending.append((span, f"{name}{'_epoch' * forked}{suffix}", entry))
            value = value._forward_cache if on_step and not self.evaluating else None
            on_epoch = False
        if value is None or not weight:
            return
        value = value.detach().to(torch.promote_types(value.dtype, torch.float32))
        entry = {"name": name + suffix, "how": how, "weight": weight, "joined": joined}
        entry["value"] = value * weight if how == "mean" else value
        if on_step and not self.evaluating:
            self.pending.append(("step", f"{name}{'_step' * forked}", entry))
        if on_epoch or self.evaluating:  # whose batches have no steps of their own on the curves
            self.pending.append((span, f"{name}{'_epoch' * forked}{suffix}", entry))

    def _path(self, metric: nn.Module) -> str:
        if id(metric) not in self._paths:
            self._paths = {id(each): path for path, each in self._module.named_modules()}
        return self._paths[id(metric)]

    def commit(self) -> None:
        for span, key, entry in self.pending:
            entries = self.spans[span]
            entries[key] = _joined(entries[key], entry) if key in entries and span != "step" else entry
        self.pending = []

    def values(self, span: str, *, of_all_ranks: bool = True) -> dict[str, tuple[str, torch.Tensor]]:
        """For each curve, the name as it was typed and the value. Every rank must call."""
        entries = self.spans[span]
        if of_all_ranks and dist.is_initialized() and dist.get_world_size() > 1:
            own = {
                key: {**each, "value": each.get("value", torch.zeros(())).cpu()}
                for key, each in entries.items()
            }
            parts: list[Any] = [None] * dist.get_world_size()
            dist.all_gather_object(parts, own)
            entries = {}
            for key, each in (item for part in parts for item in part.items()):
                if key not in entries or each["joined"]:
                    entries[key] = _joined(entries[key], each) if key in entries else each
        found = {}
        for key, each in entries.items():
            if "path" not in each:
                found[key] = each["name"], each["value"] / (each["weight"] if each["how"] == "mean" else 1)
            elif each["shown"]:
                metric: Any = self._module.get_submodule(each["path"])
                value = metric.compute()
                if not isinstance(value, torch.Tensor) or value.numel() != 1:
                    raise InputError(f"The metric {key} is not one number. Compute it, and log each part.")
                found[key] = each["name"], value.detach().clone()
        return found

    def clear(self, span: str) -> None:
        for each in self.spans[span].values():
            if "path" in each:
                metric: Any = self._module.get_submodule(each["path"])
                metric.reset()
        self.spans[span] = {}


def _joined(one: Entry, other: Entry) -> Entry:
    if "path" in one:
        return one
    value = _JOINS[one["how"]](one["value"], other["value"])
    return {**one, "value": value, "weight": one["weight"] + other["weight"]}
