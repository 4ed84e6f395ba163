"""Batches of a stream. It resumes from its own state where it has one, and by replay where it has not."""

import copy
import logging
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset, default_collate, get_worker_info

from onward.engine import seeds
from onward.engine.batches import Batch, Loading, MicroBatch
from onward.engine.ranks import Ranks
from onward.engine.workers import Workers
from onward.errors import InputError

log = logging.getLogger(__name__)


def is_stateful(thing: object) -> bool:
    return hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")


class _Piece(NamedTuple):
    """A micro-batch, and where its worker stood after making it."""

    micro: MicroBatch
    worker: int
    mark: dict[str, Any]  # made, done, and the state of the `dataset` or its `iterator`


class _Reader(IterableDataset[_Piece | None]):
    """Runs in each loader process, if there are any."""

    def __init__(self, dataset: Any, loading: Loading, sizes: list[int], cursor: dict[str, Any]) -> None:
        self._dataset, self._loading, self._sizes, self._cursor = dataset, loading, sizes, cursor

    def __iter__(self) -> Iterator[_Piece | None]:
        how, dataset, epoch = self._loading, self._dataset, self._cursor["epoch"]
        info = get_worker_info() if how.workers else None
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        mark, stream = self._cursor["marks"][worker], (how.seed, how.name, epoch, how.rank, worker)
        if worker < self._cursor["turn"]:
            yield None  # a loader always starts with worker 0, so those who have had their turn pass
        if hasattr(dataset, "set_epoch"):
            dataset.set_epoch(epoch)
        if "dataset" in mark:
            dataset.load_state_dict(copy.deepcopy(mark["dataset"]))
        if mark["done"]:
            return
        seeds.apply(seeds.derive(*stream, "start"))
        samples = iter(dataset)
        if "iterator" in mark:
            samples.load_state_dict(copy.deepcopy(mark["iterator"]))
        holders = {"dataset": dataset, "iterator": None if samples is dataset else samples}
        holders = {name: holder for name, holder in holders.items() if is_stateful(holder)}
        made, done = mark["made"] if holders else 0, False
        while not done:
            size = self._sizes[(made * workers + worker) % len(self._sizes)]
            seeds.apply(seeds.derive(*stream, "load", position=made))
            chosen = list(islice(samples, size))
            made, done = made + 1, len(chosen) < size
            if made > mark["made"] and chosen and not (done and how.drop_last):
                states = {name: copy.deepcopy(holder.state_dict()) for name, holder in holders.items()}
                data, seed = (
                    (how.collate or default_collate)(chosen),
                    seeds.derive(*stream, "forward", position=made),
                )
                yield _Piece(
                    MicroBatch(data, len(chosen), seed, True), worker, {"made": made, "done": done, **states}
                )


class StreamBatches:
    """Reads one batch ahead, to know which is the epoch's last. An epoch ends when every rank has run dry."""

    epoch_length = None

    def __init__(self, dataset: Any, loading: Loading, ranks: Ranks) -> None:
        if loading.batch_size < ranks.size:
            raise InputError(
                f"Each rank reads its own part of a stream, so batch_size must be {ranks.size} or more."
            )
        share, size = len(range(ranks.rank, loading.batch_size, ranks.size)), loading.micro_batch_size
        self._sizes = [min(size, share - start) for start in range(0, share, size)]
        self._dataset, self._loading, self._ranks = dataset, loading, ranks
        self._cursor = self._start_of(0)
        self._workers: Workers | None = None
        self._ahead: list[_Piece] = []

    def _start_of(self, epoch: int) -> dict[str, Any]:
        return {
            "epoch": epoch,
            "turn": 0,
            "marks": [{"made": 0, "done": False}] * max(1, self._loading.workers),
        }

    def next(self, epoch: int, offset: int, *, once: bool = False) -> Batch:
        # Also when its epoch is over: a stream may prepare the next one as it runs out.
        if self._workers is None and (epoch == self._cursor["epoch"] or self._has_state()):
            self._open()
        if epoch != self._cursor["epoch"]:
            self._cursor = self._start_of(epoch)
            self._open()
        pieces, self._ahead = self._ahead, self._read()
        for piece in pieces:
            marks = [
                piece.mark if index == piece.worker else mark
                for index, mark in enumerate(self._cursor["marks"])
            ]
            self._cursor = {"epoch": epoch, "turn": (piece.worker + 1) % len(marks), "marks": marks}
        micros = [piece.micro for piece in pieces]
        shares = self._ranks.gather(([micro.size for micro in micros], bool(self._ahead)))
        if not any(sizes for sizes, _ in shares):
            raise InputError(
                f"The {self._loading.name} stream gave no batch in epoch {epoch + 1}. "
                "Check its source, and that it starts again each time it is iterated."
            )
        model = micros[0] if micros else None
        if not all(sizes for sizes, _ in shares):
            lender = next(rank for rank, (sizes, _) in enumerate(shares) if sizes)
            model = self._ranks.gather(model if self._ranks.rank == lender else None)[lender]
        assert model is not None
        micros += [model._replace(real=False)] * (max(len(sizes) for sizes, _ in shares) - len(micros))
        samples, last = sum(sum(sizes) for sizes, _ in shares), not any(more for _, more in shares)
        return Batch(micros, samples, 1, last, f"batch {offset + 1} of the stream's epoch {epoch + 1}")

    def _has_state(self) -> bool:
        return any("dataset" in mark or "iterator" in mark for mark in self._cursor["marks"])

    def _open(self) -> None:
        self.close()
        if (made := sum(mark["made"] for mark in self._cursor["marks"])) and not self._has_state():
            log.warning(
                f"The stream has no state_dict, so it is replayed: {made} micro-batches are read again. "
                "Give it state_dict and load_state_dict to resume at once."
            )
        reader = _Reader(self._dataset, self._loading, self._sizes, self._cursor)
        self._workers = Workers(reader, self._loading.workers, pin=self._loading.pin)
        self._ahead = self._read()

    def _read(self) -> list[_Piece]:
        return list(islice(filter(None, self._workers or ()), len(self._sizes)))

    def state_dict(self) -> dict[str, Any]:
        return {"workers": self._loading.workers, "ranks": self._ranks.size, "cursor": self._cursor}

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        if state is None:
            raise InputError("This run's data was not a stream. Start a new run from it with init.path.")
        if (state["workers"], state["ranks"]) != (self._loading.workers, self._ranks.size):
            raise InputError(
                "A stream splits itself over ranks and workers, so neither can change on resume. "
                f"Resume with workers={state['workers']} on {state['ranks']} rank(s)."
            )
        self._cursor = state["cursor"]

    def close(self) -> None:
        if self._workers is not None:
            self._workers.close()
            self._workers = None
