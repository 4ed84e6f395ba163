"""What a user's code hands to the trainer: data, losses and hooks."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from onward.errors import InputError

if TYPE_CHECKING:
    from onward.engine.trainer import Trainer


@dataclass
class Data:
    """What to train on and evaluate on.

    `train` is a map-style dataset or a stream, and `val` is one too, or a dict of named ones. `collate` joins
    a list of samples, as in a `DataLoader`. `order(epoch, generator)` returns that epoch's indices in place
    of the shuffle. Entries of `info` go to the model's constructor where it asks for them.
    """

    train: Any
    val: Any = None
    _: KW_ONLY
    collate: Callable[[Any], Any] | None = None
    order: Callable[[int, torch.Generator], Any] | None = None
    info: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, dataset in {"train": self.train, **validation_sets(self)}.items():
            if isinstance(dataset, DataLoader):
                raise InputError(
                    f"{name} is a DataLoader, but Onward must do the batching to resume exactly. "
                    "Pass loader.dataset, with collate= and order= for its collate_fn and sampler."
                )
            if is_stream(dataset):
                if not hasattr(dataset, "__iter__") or (
                    hasattr(dataset, "__next__") and not isinstance(dataset, IterableDataset)
                ):
                    raise InputError(
                        f"{name} is a {type(dataset).__name__}, not a dataset. Give it __len__ and __getitem__, "
                        "or an __iter__ that can start again."
                    )
            elif len(dataset) == 0:
                cure = "Check its source." if name == "train" else "Give it samples, or leave it out."
                raise InputError(f"The {name} dataset is empty. {cure}")
        if self.order is not None and is_stream(self.train):
            raise InputError(
                "A stream has no indices for order= to arrange. Shuffle inside it, and leave order out."
            )


def is_stream(dataset: object) -> bool:
    return isinstance(dataset, IterableDataset) or not (
        hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    )


def validation_sets(data: Data) -> dict[str, Any]:
    """Each validation set, under the prefix of its metrics."""
    if isinstance(data.val, Mapping):
        return {f"val/{name}": dataset for name, dataset in data.val.items()}
    return {} if data.val is None else {"val": data.val}


@dataclass
class Loss:
    """A loss summed over `count` items. The trainer divides once, over all micro-batches and ranks.

    A metric is a sum over the same `count`, a `(total, count)` pair, or `(torchmetrics_object, *args)`.
    """

    total: torch.Tensor
    count: torch.Tensor | float
    metrics: Mapping[str, Any] = field(default_factory=dict)


class Hook:
    """Code that runs at points of the loop, on every rank. Every method is optional.

    A hook that has `state_dict` and `load_state_dict` is checkpointed. One hook may have `eval_weights()`,
    returning tensors under the model's keys, for evaluation and `onward export --ema` to use.
    """

    def before_fit(self, trainer: "Trainer") -> None:
        """At the start of every attempt. The model is restored by now; the hook's own state follows."""

    def before_epoch(self, trainer: "Trainer") -> None:
        """Before an epoch's first batch."""

    def before_step(self, trainer: "Trainer") -> None:
        """Before each batch, also one that is then dropped."""

    def before_update(self, trainer: "Trainer") -> None:
        """When the gradients are whole, finite and unscaled, before they are clipped."""

    def after_step(self, trainer: "Trainer") -> None:
        """After each update, which `trainer.state` already counts."""

    def after_epoch(self, trainer: "Trainer") -> None:
        """After an epoch's last batch, and any evaluation that fell on it."""

    def after_eval(self, trainer: "Trainer", metrics: dict[str, float]) -> None:
        """After a whole evaluation."""

    def after_save(self, trainer: "Trainer", path: Path) -> None:
        """Once the checkpoint at `path` is complete. Training may have moved on meanwhile."""

    def on_log(self, trainer: "Trainer", record: dict[str, Any]) -> None:
        """For each record of the journal: `step`, `time` and `metrics`."""

    def on_pause(self, trainer: "Trainer", signal: int) -> None:
        """After a signal's checkpoint is complete, before the process exits."""

    def after_fit(self, trainer: "Trainer") -> None:
        """When the run has finished and its last checkpoint is complete."""
