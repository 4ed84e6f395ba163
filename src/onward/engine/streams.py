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
    """A rank's share of a batch, and where its worker stood after making it."""

    micros: list[MicroBatch]
    worker: int
    mark: dict[str, Any]  # made, done, and the state of the `dataset` or its `iterator`


class _Reader(IterableDataset[_Piece | None]):
    """Runs in each loader process, if there are any."""

    def __init__(self, dataset: Any, loading: Loading, share: int, cursor: dict[str, Any]) -> None:
        self._dataset, self._loading, self._share, self._cursor = dataset, loading, share, cursor

    def __iter__(self) -> Iterator[_Piece | None]:
        how, dataset, epoch = self._loading, self._dataset, self._cursor["epoch"]
        info = get_worker_info() if how.workers else None
        worker = info.id if info else 0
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
            seeds.apply(seeds.derive(*stream, "load", position=made))
            chosen = list(islice(samples, self._share))
            made, done = made + 1, len(chosen) < self._share
            if made > mark["made"] and chosen and not (done and how.drop_last):
                states = {name: copy.deepcopy(holder.state_dict()) for name, holder in holders.items()}
                micros = []
                for start in range(0, len(chosen), how.micro_batch_size):
                    part = chosen[start : start + how.micro_batch_size]
                    seed = seeds.derive(*stream, "forward", start, position=made)
                    micros.append(MicroBatch((how.collate or default_collate)(part), len(part), seed, True))
                yield _Piece(micros, worker, {"made": made, "done": done, **states})


class StreamBatches:
    """Reads one batch ahead, to know which is the epoch's last. An epoch ends when every rank has run dry."""

    epoch_length = None

    def __init__(self, dataset: Any, loading: Loading, ranks: Ranks) -> None:
        if loading.batch_size < ranks.size:
            raise InputError(
                f"Each rank reads its own part of a stream, so batch_size must be {ranks.size} or more."
            )
        self._share = len(range(ranks.rank, loading.batch_size, ranks.size))
        self._dataset, self._loading, self._ranks = dataset, loading, ranks
        self._cursor = self._start_of(0)
        self._workers: Workers | None = None
        self._ahead: _Piece | None = None

    def _start_of(self, epoch: int) -> dict[str, Any]:
        return {
            "epoch": epoch,
            "turn": 0,
            "marks": [{"made": 0, "done": False}] * max(1, self._loading.workers),
        }

    def next(self, epoch: int, offset: int) -> Batch:
        if self._workers is None and epoch == self._cursor["epoch"]:
            self._open()
        if epoch != self._cursor["epoch"]:
            self._cursor = self._start_of(epoch)
            self._open()
        piece, self._ahead = self._ahead, self._read()
        if piece is not None:
            marks = list(self._cursor["marks"])
            marks[piece.worker] = piece.mark
            self._cursor = {"epoch": epoch, "turn": (piece.worker + 1) % len(marks), "marks": marks}
        micros = piece.micros if piece else []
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

    def reopen(self) -> None:
        """Load the stream's state, before hooks can change it.

        Also when its epoch is over: a stream may prepare the next one as it runs out.
        """
        if self._has_state():
            self._open()

    def _has_state(self) -> bool:
        return any("dataset" in mark or "iterator" in mark for mark in self._cursor["marks"])

    def _open(self) -> None:
        self.close()
        if (made := sum(mark["made"] for mark in self._cursor["marks"])) and not self._has_state():
            log.warning(
                f"The stream has no state_dict, so it is replayed: {made} batches are read again. "
                "Give it state_dict and load_state_dict to resume at once."
            )
        reader = _Reader(self._dataset, self._loading, self._share, self._cursor)
        self._workers = Workers(reader, self._loading.workers, pin=self._loading.pin)
        self._ahead = self._read()

    def _read(self) -> _Piece | None:
        return next(filter(None, self._workers or ()), None)

    def state_dict(self) -> dict[str, Any]:
        how = self._loading
        return {
            "workers": how.workers,
            "ranks": how.ranks,
            "batch_size": how.batch_size,
            "cursor": self._cursor,
        }

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        if state is None:
            raise InputError("This run's data was not a stream. Start a new run from it with init.path.")
        if (state["workers"], state["ranks"]) != (self._loading.workers, self._ranks.size):
            raise InputError(
                "A stream splits itself over ranks and workers, so neither can change on resume. "
                f"Resume with workers={state['workers']} on {state['ranks']} rank(s)."
            )
        self._cursor = state["cursor"]
        if state["batch_size"] != self._loading.batch_size and not self._has_state():
            raise InputError(
                "A stream without a state_dict is replayed by its batches, so batch_size cannot change on resume. "
                f"Keep batch_size={state['batch_size']}, or start a new run from this one with init.path."
            )

    def close(self) -> None:
        if self._workers is not None:
            self._workers.close()
            self._workers = None
