"""`Data`: the datasets that a user hands to the trainer."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from onward.backend import seeds
from onward.errors import InputError, abridge, suggest


@dataclass
class Data:
    """What to train on and evaluate on.

    `train` is a map-style dataset or a stream. `val` and `test` are each one too, or a dict of named ones; `test`
    is scored once, at the end. `collate` joins a list of samples, as in a `DataLoader`, and `val_collate` takes its
    place for `val` and `test`. `order` replaces the shuffle: a sampler, or `order(epoch, generator)`, which returns
    that epoch's indices. Entries of `info` go to the model's constructor where it asks for them.

    `val_collate` may be a dict by the sets' names, such as `val` or `test/hard`. So is `val_batch_sizes`, which takes
    the place of `micro_batch_size` for them. `predict()` builds other data, for a prediction that names no split.
    """

    train: Any
    val: Any = None
    _: KW_ONLY
    test: Any = None
    collate: Callable[[Any], Any] | None = None
    val_collate: Callable[[Any], Any] | Mapping[str, Callable[[Any], Any] | None] | None = None
    val_batch_sizes: Mapping[str, int] = field(default_factory=dict)
    predict: Callable[[], "Data"] | None = None
    order: Callable[[int, torch.Generator], Any] | Iterable[Any] | None = None
    info: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.collate = _seeded_by_position(self.collate)
        self.val_collate = _seeded_by_position(self.val_collate)
        for name, dataset in {"train": self.train, **validation_sets(self), **test_sets(self)}.items():
            if isinstance(dataset, DataLoader):
                raise InputError(
                    f"{name} is a DataLoader, but Onward must do the batching to resume exactly. "
                    "Pass loader.dataset, with collate= and order= for its collate_fn and sampler."
                )
            if type(dataset).__name__ in ("dict", "DatasetDict", "IterableDatasetDict") and 0 not in dataset:
                raise InputError(
                    f"{name} is a dict of {abridge(map(repr, dataset), 4)}, not a dataset. Pass one of its values, "
                    "or join columns with torch's StackDataset."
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
        held_out = [*validation_sets(self), *test_sets(self)]
        for name in [
            *self.val_batch_sizes,
            *(self.val_collate if isinstance(self.val_collate, Mapping) else ()),
        ]:
            if name not in held_out:
                raise InputError(f"The data has no held-out set {name}. {suggest(name, held_out)}")
        if self.order is not None and is_stream(self.train):
            raise InputError(
                "A stream has no indices for order= to arrange. Shuffle inside it, and leave order out."
            )
        repeatable = isinstance(self.order, Iterable) and not isinstance(
            self.order, Iterator | str | DataLoader
        )
        if not (self.order is None or callable(self.order) or repeatable):
            raise InputError(
                f"order is a {type(self.order).__name__}. Give a sampler, a list of indices, "
                "or a function order(epoch, generator)."
            )


def _seeded_by_position(collate: Any) -> Any:
    """A masking collator of transformers that has a `seed` draws from its own generator, which a resume would reset."""
    if isinstance(collate, Mapping):
        return {name: _seeded_by_position(each) for name, each in collate.items()}
    if hasattr(collate, "create_rng") and getattr(collate, "seed", None) is not None:
        collate = copy.copy(collate)
        collate.seed = None
        collate.generator = None
    return collate


@dataclass
class Split:
    """One dataset, how its batches are made, and the epoch that it was last told of."""

    name: str  # also names its stream of randomness
    dataset: Any
    collate: Callable[[Any], Any] | None
    drop_last: bool = False
    undivided: Any = None  # the stream, if `dataset` is the share of it that Onward gave this rank
    shares_with: "Split | None" = None  # the training split, if `set_epoch` here would reach into it
    watch_for_repeats: bool = True
    epoch: int | None = None
    micro_batch_size: int | None = None  # of a held-out set that has its own
    in_shares: bool = False  # a rank's micro-batches are neighbours, and not dealt in turn

    def set_epoch(self, epoch: int, seed: int) -> None:
        # Where Onward does not tell the training set of epochs, a hook may, and that could not be undone.
        allowed = self.shares_with is None or hasattr(self.shares_with.dataset, "set_epoch")
        if allowed and hasattr(self.dataset, "set_epoch"):
            seeds.apply(seeds.derive(seed, self.name, "set_epoch", epoch))
            self.dataset.set_epoch(epoch)
            self.epoch = epoch


def parts(dataset: Any, depth: int = 4) -> Iterator[Any]:
    """A dataset and those that it wraps or joins."""
    yield dataset
    for value in getattr(dataset, "__dict__", {}).values() if depth else ():
        held = list(value.values()) if isinstance(value, dict) and len(value) <= 64 else value
        for each in held if isinstance(held, list | tuple) and len(held) <= 64 else [value]:
            sliceable = hasattr(type(each), "__getitem__") or hasattr(type(each), "__iter__")
            if sliceable and hasattr(each, "__dict__") and not isinstance(each, torch.Tensor):
                yield from parts(each, depth - 1)


def is_stream(dataset: object) -> bool:
    return isinstance(dataset, IterableDataset) or not (
        hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    )


def shuffles_itself(dataset: object) -> bool:
    """Asked of the class, since a wrapper's `__getattr__` would hand back a copy without the wrapper."""
    return hasattr(type(dataset), "shuffled_copy")


def validation_sets(data: Data) -> dict[str, Any]:
    """Each validation set, under the prefix of its metrics."""
    return _named("val", data.val)


def test_sets(data: Data) -> dict[str, Any]:
    return _named("test", data.test)


def _named(split: str, given: Any) -> dict[str, Any]:
    if isinstance(given, Mapping):
        return {f"{split}/{name}": dataset for name, dataset in given.items()}
    return {} if given is None else {split: given}
