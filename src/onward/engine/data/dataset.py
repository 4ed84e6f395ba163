"""`Data`: the datasets that a user hands to the trainer."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset

from onward.errors import InputError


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


class Split(NamedTuple):
    """One dataset, and how its batches are made."""

    name: str  # also names its stream of randomness
    dataset: Any
    collate: Callable[[Any], Any] | None
    drop_last: bool = False


def is_stream(dataset: object) -> bool:
    return isinstance(dataset, IterableDataset) or not (
        hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    )


def validation_sets(data: Data) -> dict[str, Any]:
    """Each validation set, under the prefix of its metrics."""
    if isinstance(data.val, Mapping):
        return {f"val/{name}": dataset for name, dataset in data.val.items()}
    return {} if data.val is None else {"val": data.val}
