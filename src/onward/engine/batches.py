"""Batches of a map-style dataset, cut into micro-batches and dealt out to the ranks."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils.data import TensorDataset, default_collate

from onward.engine import seeds
from onward.engine.order import Indices, Order
from onward.engine.workers import Workers
from onward.errors import InputError, abridge


class MicroBatch(NamedTuple):
    data: Any
    size: int
    seed: int  # for its forward pass
    real: bool  # False for a stand-in, which keeps this rank in step with the others and counts for nothing


class Batch(NamedTuple):
    """This rank's part of one update's samples. Every rank has equally many micro-batches."""

    micros: list[MicroBatch]
    samples: int  # over all ranks
    stride: int  # how far it moves the offset within the epoch
    last: bool  # of its epoch
    origin: Any  # the samples' indices, or a stream's position

    def describe(self) -> str:
        return self.origin if isinstance(self.origin, str) else f"samples {abridge(self.origin, 64)}"


@dataclass(frozen=True)
class Loading:
    """How a dataset is turned into batches."""

    name: str  # of its stream of randomness
    seed: int
    batch_size: int
    micro_batch_size: int
    rank: int
    ranks: int
    workers: int
    pin: bool
    drop_last: bool
    collate: Callable[[Any], Any] | None


class _Fetcher:
    """Runs in the loader processes, if there are any."""

    def __init__(self, dataset: Any, loading: Loading) -> None:
        self._dataset, self._loading = dataset, loading
        plain = type(dataset).__getitem__ is TensorDataset.__getitem__ and loading.collate is None
        self._tensors = dataset.tensors if plain and not hasattr(dataset, "__getitems__") else None

    def __getitem__(self, key: tuple[int, int, Indices, bool]) -> Batch:
        epoch, offset, indices, last = key
        how, size = self._loading, self._loading.micro_batch_size
        micros = []
        for first in range(0, len(indices), size * how.ranks):
            start = first + size * how.rank
            real = start < len(indices)
            # A stand-in repeats rank 0's micro-batch, so it uses no parameter that a real one does not.
            start = start if real else first
            chosen = indices[start : start + size]
            seeds.apply(seeds.derive(how.seed, how.name, "load", epoch, position=offset + start))
            seed = seeds.derive(how.seed, how.name, "forward", epoch, position=offset + start)
            micros.append(MicroBatch(self._fetch(chosen), len(chosen), seed, real))
        return Batch(micros, len(indices), len(indices), last, indices)

    def _fetch(self, indices: Indices) -> Any:
        if self._tensors is not None:
            rows = torch.from_numpy(indices)
            return [t.index_select(0, rows if t.is_cpu else rows.to(t.device)) for t in self._tensors]
        dataset, keys = self._dataset, indices.tolist()
        at_once = getattr(dataset, "__getitems__", None)
        samples = at_once(keys) if at_once else [dataset[key] for key in keys]
        return (self._loading.collate or default_collate)(samples)


class MapBatches:
    def __init__(self, dataset: Any, loading: Loading, order: Order) -> None:
        self._fetcher, self._loading, self._order = _Fetcher(dataset, loading), loading, order
        self._dataset = dataset
        self._workers: Workers | None = None
        self.epoch_length = order.length - (order.length % loading.batch_size if loading.drop_last else 0)
        if self.epoch_length == 0:
            raise InputError(
                f"drop_last leaves no batch of {loading.batch_size} in {order.length} samples. "
                "Lower batch_size, or set drop_last=false."
            )

    def next(self, epoch: int, offset: int) -> Batch:
        """The batch at this position, which follows the last one asked for."""
        if self._workers is None:
            if hasattr(self._dataset, "set_epoch"):
                self._dataset.set_epoch(epoch)
            keys = self._keys(epoch, offset)
            self._workers = Workers(self._fetcher, self._loading.workers, keys=keys, pin=self._loading.pin)
        batch: Batch = next(self._workers)
        if batch.last:  # each epoch has new workers, which see what hooks have done to the dataset
            self.close()
        return batch

    def _keys(self, epoch: int, offset: int) -> Iterator[tuple[int, int, Indices, bool]]:
        size, length = self._loading.batch_size, self.epoch_length
        for start in range(offset, length, size):
            stop = min(start + size, length)
            yield epoch, start, self._order.slice(epoch, start, stop), stop == length

    def state_dict(self) -> None:
        """The position is all the state there is."""

    def close(self) -> None:
        if self._workers is not None:
            self._workers.close()
            self._workers = None
