"""Batches of a map-style dataset, cut into micro-batches and dealt out to the ranks."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import StackDataset, Subset, TensorDataset

from onward.backend import seeds
from onward.data.batch import Batch, Batching, MicroBatch, add_note, collated, with_first_moved
from onward.data.dataset import Split, is_stream, shuffles_itself
from onward.data.order import Indices, Order, SamplerOrder
from onward.data.stream import StreamLoader
from onward.data.workers import Workers
from onward.errors import InputError, abridge
from onward.parallel.ranks import Ranks

# `index_select` has no kernel for some of the others.
_SELECTABLE = {
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.complex128, torch.complex64),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool),
}


class _Fetcher:
    """Reads this rank's micro-batches of a batch. It runs in the loader processes, if there are any."""

    def __init__(self, split: Split, batching: Batching) -> None:
        self._split = split
        self._batching = batching
        dataset = split.dataset
        self._at_once = _fetches_at_once(dataset)
        plain = type(dataset).__getitem__ is TensorDataset.__getitem__ and split.collate is None
        usable = plain and not self._at_once and all(map(_is_selectable, dataset.tensors))
        self._tensors = dataset.tensors if usable else None

    def __getitem__(self, key: tuple[int, int, Indices, bool]) -> Batch:
        epoch, offset, indices, last = key
        batching = self._batching
        size = batching.micro_batch_size
        stream = batching.seed, self._split.name
        micros = []
        in_shares = self._split.in_shares
        for index in range(math.ceil(len(indices) / (size * batching.data_size))):
            first = batching.start(index, 0, len(indices), in_shares)
            start = batching.start(index, batching.data_rank, len(indices), in_shares)
            real = start < len(indices)
            # A stand-in repeats rank 0's micro-batch, so it uses no parameter that a real one does not.
            start = start if real else first
            chosen = indices[start : start + size]
            seeds.apply(seeds.derive(*stream, "load", epoch, position=offset + start))
            seed = seeds.derive(*stream, "forward", epoch, position=offset + start)
            left = len(indices) - first
            uneven = self._uneven(left) if size < left < size * batching.data_size else None
            micros.append(MicroBatch(self._fetch(chosen), len(chosen), seed, real, uneven))
        return Batch(micros, len(indices), len(indices), last, indices, in_shares)

    def _fetch(self, indices: Indices) -> Any:
        """The collated samples, read in one call where that gives the same."""
        name = self._split.name
        dataset = self._split.dataset
        if self._tensors is not None and self._tensors is dataset.tensors:
            rows = torch.from_numpy(indices)
            return [t.index_select(0, rows if t.is_cpu else rows.to(t.device)) for t in self._tensors]
        keys = indices.tolist()
        suspects = keys
        try:
            if self._at_once:
                samples = dataset.__getitems__(keys)
            else:
                samples = []
                for key in keys:
                    suspects = key
                    samples.append(dataset[key])
            suspects = keys
            return collated(samples, self._split.collate)
        except Exception as error:
            which = f"samples {abridge(keys, 64)}" if suspects is keys else f"sample {suspects}"
            add_note(error, f"This happened while loading {which} of the {name} dataset.")
            raise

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
        order["arrange"] = SamplerOrder(order["arrange"], batching.seed, batching.batch_size, ranks)
    return MapLoader(split, batching, Order(len(split.dataset), batching.seed, **order))


def _is_selectable(tensor: Any) -> bool:
    plain = type(tensor) is torch.Tensor and tensor.layout is torch.strided and not tensor.is_nested
    return plain and tensor.dtype in _SELECTABLE


def _fetches_at_once(dataset: Any) -> bool:
    """Whether it has a `__getitems__` that knows of its `__getitem__`.

    One that is inherited from above an override does not, and nor does one that `__getattr__` finds elsewhere.
    """
    if not callable(getattr(dataset, "__getitems__", None)):
        return False
    for owner in (dataset, *type(dataset).__mro__):
        own = getattr(owner, "__dict__", {})
        if "__getitems__" in own:
            # These two call the `__getitems__` of what they hold.
            held = [dataset.dataset] if owner is Subset else dataset.datasets if owner is StackDataset else []
            held = held.values() if isinstance(held, dict) else held
            return all(_fetches_at_once(each) for each in held if hasattr(each, "__getitems__"))
        if "__getitem__" in own:
            break
    return False
