"""Batches of a map-style dataset, cut into micro-batches and dealt out to the ranks."""

from collections.abc import Callable, Iterator
from typing import Any

from onward.backend import seeds
from onward.data.batch import Batch, MicroBatch, with_first_moved
from onward.data.batching import Batching
from onward.data.dataset import Split, is_stream, shuffles_itself
from onward.data.fetching import Fetching
from onward.data.order import Indices, Order
from onward.data.samplers import SamplerOrder
from onward.data.stream import StreamLoader
from onward.data.workers import Workers
from onward.errors import InputError
from onward.parallel.ranks import Ranks


class _Fetcher:
    """Reads this rank's micro-batches of a batch. It runs in the loader processes, if there are any."""

    def __init__(self, split: Split, batching: Batching) -> None:
        self._split = split
        self._batching = batching
        self._fetch = Fetching(split)

    def __getitem__(self, key: tuple[int, int, Indices, bool]) -> Batch:
        epoch, offset, indices, last = key
        batching = self._batching
        size = batching.micro_batch_size
        stream = batching.seed, self._split.name
        micros = []
        for first in range(0, len(indices), size * batching.data_size):
            start = first + size * batching.data_rank
            real = start < len(indices)
            # A stand-in repeats rank 0's micro-batch, so it uses no parameter that a real one does not.
            start = start if real else first
            chosen = indices[start : start + size]
            seeds.apply(seeds.derive(*stream, "load", epoch, position=offset + start))
            seed = seeds.derive(*stream, "forward", epoch, position=offset + start)
            left = len(indices) - first
            uneven = self._uneven(left) if size < left < size * batching.data_size else None
            micros.append(MicroBatch(self._fetch(chosen), len(chosen), seed, real, uneven))
        return Batch(micros, len(indices), len(indices), last, indices)

    def _uneven(self, left: int) -> str | None:
        """`left` samples are dealt out, too few to fill every rank's micro-batch."""
        batching = self._batching
        size = batching.micro_batch_size
        starts = range(0, size * batching.data_size, size)
        name = self._split.name
        cure = f"Make the length of {name} a multiple of batch_size ({batching.batch_size})"
        return batching.describe_uneven(
            [min(size, left - start if start < left else left) for start in starts],
            "Set drop_last=true" if name == "train" else cure,
        )


class MapLoader:
    """Owns the loader processes of a map-style dataset. The position decides the batch, so it has no state."""

    def __init__(self, split: Split, batching: Batching, order: Order) -> None:
        self._split = split
        self._batching = batching
        self._order = order
        self._workers: Workers | None = None
        self.epoch_length = order.length - (order.length % batching.batch_size if split.drop_last else 0)
        if self.epoch_length == 0:
            raise InputError(
                f"drop_last leaves no batch of {batching.batch_size} in {order.length} samples. "
                "Lower batch_size, or set drop_last=false."
            )

    def next(self, epoch: int, offset: int) -> Batch:
        """The batch at this position, which follows the last one asked for."""
        if self._workers is None:
            self._split.set_epoch(epoch, self._batching.seed)
            fetcher = _Fetcher(self._split, self._batching)
            keys = self._keys(epoch, offset)
            self._workers = Workers(fetcher, self._batching.workers, keys=keys, pin=self._batching.pin)
        batch: Batch = next(self._workers)
        if batch.last:  # each epoch has new workers, which see what hooks have done to the dataset
            self.close()
        return batch

    def read_ahead(self, put: Callable[[Any], Any]) -> None:
        """Load the epoch's next batch, if it has one, and send it on its way to the device."""
        if self._workers is not None:
            self._workers.read_ahead(lambda batch: batch._replace(micros=with_first_moved(batch.micros, put)))

    def _keys(self, epoch: int, offset: int) -> Iterator[tuple[int, int, Indices, bool]]:
        size = self._batching.batch_size
        length = self.epoch_length
        for start in range(offset, length, size):
            stop = min(start + size, length)
            yield epoch, start, self._order.slice(epoch, start, stop), stop == length

    def state_dict(self) -> None:
        return None

    def load_state_dict(self, state: object) -> None:
        self.close()  # they have read ahead from another position

    def close(self) -> None:
        if self._workers is not None:
            self._workers.close()
            self._workers = None

    def rewind(self) -> None:
        """After an evaluation, which may have told the training set that it is in epoch 0."""
        self.close()
        trained = self._split.shares_with
        if trained is not None and trained.epoch is not None:
            trained.set_epoch(trained.epoch, self._batching.seed)


Loader = MapLoader | StreamLoader


def open_loader(split: Split, batching: Batching, ranks: Ranks, **order: Any) -> Loader:
    """`order` are the arguments of a map-style dataset's `Order`."""
    if is_stream(split.dataset):
        return StreamLoader(split, batching, ranks)
    if order.get("shuffle", True) and order.get("arrange") is None and shuffles_itself(split.dataset):
        split.dataset = split.dataset.shuffled_copy(seeds.derive(batching.seed, "order"))
        order["shuffle"] = False
    if order.get("arrange") is not None and not callable(order["arrange"]):
        order["arrange"] = SamplerOrder(order["arrange"], batching, ranks)
    return MapLoader(split, batching, Order(len(split.dataset), batching.seed, **order))
