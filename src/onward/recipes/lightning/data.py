"""Takes a `LightningDataModule`'s loaders apart, since Onward must do the batching to resume exactly."""

import copy
import os
import random
import socket
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch.utils import data as torch_data
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, RandomSampler, SequentialSampler

from onward import Data, InputError
from onward.recipes.lightning.refusals import overrides
from onward.recipes.lm import cache

# All that the usual `worker_init_fn` mentions. Onward does what it does, for each micro-batch.
_SEEDING = {"torch", "np", "numpy", "random", "seed", "manual_seed", "initial_seed", "get_state", "int"}


class Loaders(NamedTuple):
    """The data, and the settings that the training loader stands for."""

    data: Data
    batch_size: int  # on one rank, before any accumulation
    drop_last: bool  # only ever for a stream: other data's order leaves the short batch out
    workers: int
    places: dict[str, int]  # each set's `dataloader_idx`, where there are several


def load(source: Any) -> Loaders:
    """Calls `prepare_data`, `setup` and the loaders of a data module, or of a module that has its own.

    Every rank must call. Several loaders' sets are named by their keys or places, in order: `val/0`, `val/1`.
    """
    prepare_data(source)
    rewind = _mark_generators()
    source.setup("fit")
    train = source.train_dataloader() if overrides(source, "train_dataloader") else None
    if train is None:
        raise InputError(
            f"{type(source).__name__} has no train_dataloader. Give it one, or name a data module as data._target_."
        )
    _check(train, "train_dataloader")
    size = _batch_size(train, "train_dataloader")
    places: dict[str, int] = {}
    sets = _held_out(source, "val", "val", places)
    if overrides(source, "test_dataloader"):
        sets |= _held_out(_set_up_apart(source, "test", rewind), "test", "test", places)
    streams = isinstance(train.dataset, IterableDataset)
    order = None if streams else _order(train, size)
    data = _data(train.dataset, sets, collate=_collate(train), order=order)
    if overrides(source, "predict_dataloader"):
        data.predict = lambda: _data(
            train.dataset, _held_out(_set_up_apart(source, "predict", rewind), "predict", "test", places)
        )
    return Loaders(data, size, streams and train.drop_last, train.num_workers, places)


def prepare_data(source: Any) -> None:
    """On one rank of each node, or of all, while the others wait. Runs that start together take turns."""
    if not overrides(source, "prepare_data"):
        return
    place = socket.gethostname() if source.prepare_data_per_node else ""
    if _of_all_ranks(place).index(place) == (dist.get_rank() if dist.is_initialized() else 0):
        name = type(source).__qualname__
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        entry = cache.Entry(home / "onward" / "prepare_data" / cache.digest(name, os.getcwd()))
        label = f"{name}.prepare_data"
        rewind = _mark_generators()
        with closing(cache.Bar(label)) as bar, entry.turn(label, bar):
            source.prepare_data()
        rewind()  # or the rank and the attempt that did the work would split the data otherwise
    _of_all_ranks(place)


def _world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def _of_all_ranks(value: str) -> list[str]:
    values = [value] * _world_size()
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def _mark_generators() -> Callable[[], None]:
    """Returns what puts the global generators back to where they are now."""
    states = torch.get_rng_state(), np.random.get_state(), random.getstate()

    def rewind() -> None:
        torch.set_rng_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])

    return rewind


def _set_up_apart(source: Any, stage: str, rewind: Callable[[], None]) -> Any:
    """A copy at a later stage, which Lightning would set up only after training.

    It draws what the first `setup` drew, so that one that splits the data anew cannot test on training samples.
    """
    staged = copy.copy(source)
    vars(staged).update(vars(source))  # a module's copy lacks its trainer
    vars(staged).update({name: dict(each) for name, each in vars(source).items() if type(each) is dict})
    restore = _mark_generators()
    rewind()
    staged.setup(stage)
    restore()
    vars(source).update({name: each for name, each in vars(staged).items() if vars(source).get(name) is None})
    return staged


class _Set(NamedTuple):
    dataset: Any
    collate: Any
    batch_size: int


def _data(train: Any, sets: Mapping[str, _Set], **arguments: Any) -> Data:
    for split in ("val", "test"):
        named = {
            name.partition("/")[2]: each.dataset for name, each in sets.items() if name.startswith(split)
        }
        arguments[split] = named.get("", named or None)
    return Data(
        train,
        val_collate={name: each.collate for name, each in sets.items()},
        val_batch_sizes={name: each.batch_size for name, each in sets.items()},
        **arguments,
    )


def _held_out(source: Any, stage: str, split: str, places: dict[str, int]) -> dict[str, _Set]:
    hook = f"{stage}_dataloader"
    given = getattr(source, hook)() if overrides(source, hook) else None
    if given is not None and getattr(given, "_mode", None) == "sequential":  # a CombinedLoader
        given = given.iterables
    if isinstance(given, list | tuple):
        given = given[0] if len(given) == 1 else dict(enumerate(given))
    if isinstance(given, Mapping):
        places.update({f"{split}/{key}": index for index, key in enumerate(given) if len(given) > 1})
        return {f"{split}/{key}": _set(each, f"{hook}()[{key!r}]") for key, each in given.items()}
    return {} if given is None else {split: _set(given, hook)}


def _set(loader: Any, name: str) -> _Set:
    """A sampler is drawn from once, so that every evaluation scores the same samples."""
    _check(loader, name)
    size = _batch_size(loader, name)
    dataset = loader.dataset
    if isinstance(dataset, IterableDataset):
        if loader.drop_last:
            raise InputError(f"{name} has drop_last, but Onward scores all of a stream. Remove drop_last.")
    elif not _reads_all(loader, size):
        restore = _mark_generators()
        torch.manual_seed(0)
        np.random.seed(0)
        random.seed(0)
        dataset = torch_data.Subset(dataset, list(_Order(loader, size, name)))
        restore()
    return _Set(dataset, _collate(loader), size)


def _check(loader: Any, name: str) -> None:
    if not isinstance(loader, DataLoader):
        raise InputError(
            f"{name} gives a {type(loader).__name__}, and not a DataLoader. Return one, over one dataset: "
            "onward.recipes.Mixture mixes several, and torch's StackDataset reads them side by side."
        )
    if type(loader).__iter__ is not DataLoader.__iter__:
        raise InputError(
            f"{name} gives a {type(loader).__name__} with its own __iter__, but Onward does the batching itself. "
            "Return a DataLoader, and do that work in its dataset or collate_fn."
        )
    init = loader.worker_init_fn
    mentioned = getattr(getattr(init, "__code__", None), "co_names", ["anything"])
    if init and loader.num_workers and not _SEEDING.issuperset(mentioned):
        raise InputError(
            f"{name} has a worker_init_fn, but Onward starts and seeds its own workers. Remove it. "
            "The dataset can ask torch's get_worker_info() which worker it is in."
        )


def _collate(loader: DataLoader[Any]) -> Any:
    if loader.batch_sampler is None:
        return partial(_collate_one, loader.collate_fn)
    return None if loader.collate_fn is torch_data.default_collate else loader.collate_fn


def _collate_one(convert: Callable[[Any], Any], samples: list[Any]) -> Any:
    """With `batch_size=None`, each of the dataset's items is a batch."""
    (sample,) = samples
    return convert(sample)


def _batch_size(loader: DataLoader[Any], name: str) -> int:
    if loader.batch_size or loader.batch_sampler is None:
        return loader.batch_size or 1
    # A batch sampler's attributes may mean anything, and drawing from the original would move it on.
    restore = _mark_generators()
    size = max(map(len, copy.deepcopy(loader.batch_sampler, {id(loader.dataset): loader.dataset})), default=0)
    restore()
    if not size:
        raise InputError(f"The batch_sampler of {name} gives no batches. Check its size and its dataset.")
    return size


def _reads_all(loader: DataLoader[Any], size: int) -> bool:
    """Whether it gives each sample once, in order or shuffled."""
    sampler = loader.sampler
    count = len(loader.dataset)  # type: ignore[arg-type]
    if (loader.batch_sampler is not None and not loader.batch_size) or (loader.drop_last and count % size):
        return False
    shuffles = type(sampler) is RandomSampler and not sampler.replacement
    return (shuffles or type(sampler) is SequentialSampler) and len(sampler) == count  # type: ignore[arg-type]


def _order(loader: DataLoader[Any], size: int) -> Any:
    """None for a plain shuffle, since Onward's own needs no list of the epoch's indices."""
    plain = type(loader.sampler) is RandomSampler and loader.sampler.generator is None
    return (
        None
        if plain and _reads_all(loader, size * _world_size())
        else _Order(loader, size, "train_dataloader")
    )


class _Order:
    """A loader's batches end to end, for all ranks together. Onward looks for generators in `sampler` too."""

    def __init__(self, loader: DataLoader[Any], size: int, name: str) -> None:
        self.generator = loader.generator
        self._size = size
        self._name = name
        self._exhausts = loader.num_workers > 0
        self._whole_rounds = loader.drop_last
        self.sampler: Any = loader.batch_sampler
        if self.sampler is None:
            self.sampler = torch_data.BatchSampler(loader.sampler, 1, drop_last=False)
        own = getattr(self.sampler, "sampler", None)
        if type(own) is DistributedSampler:  # Onward deals each batch out to the ranks itself
            self.sampler = copy.copy(self.sampler)
            self.sampler.sampler = DistributedSampler(own.dataset, 1, 0, own.shuffle, own.seed)

    def set_epoch(self, epoch: int) -> None:
        for each in (self.sampler, getattr(self.sampler, "sampler", None)):
            if each is not None and hasattr(each, "set_epoch"):
                each.set_epoch(epoch)

    def __iter__(self) -> Iterator[int]:
        # A loader's generator must move as it does under Lightning, to give the same batches in each epoch:
        # it first gives the workers' seed, and only workers read on to the sampler's end.
        if self.generator is not None:
            torch.empty((), dtype=torch.int64).random_(generator=self.generator)
        stops = not self._exhausts and isinstance(getattr(self.sampler, "sampler", None), RandomSampler)
        batches = list(islice(self.sampler, len(self.sampler) if stops else None))
        even = all(len(batch) == self._size for batch in batches[:-1])
        if not even or any(np.ndim(batch[0]) or isinstance(batch[0], str) for batch in batches[:1]):
            sampler = self.sampler.sampler if type(self.sampler) is torch_data.BatchSampler else self.sampler
            raise InputError(
                f"The {type(sampler).__name__} of {self._name} does not give batches of {self._size} indices, as all "
                "but the last must be. To group samples by length, use sampler= and a fixed batch_size."
            )
        if self._whole_rounds and self._name == "train_dataloader":
            del batches[len(batches) - len(batches) % _world_size() :]
        return (int(index) for batch in batches for index in batch)
