"""Batches of a stream. It resumes from its own state where it has one, and by replay where it has not."""

import copy
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any, NamedTuple

import torch
from torch.utils.data import IterableDataset, get_worker_info

from onward.backend import seeds
from onward.backend.stateful import is_stateful
from onward.backend.tensors import map_tensors
from onward.data import hf_streams
from onward.data.batch import Batch, Batching, MicroBatch, add_note, collated, with_first_moved
from onward.data.dataset import Split
from onward.data.digests import Digests, digests
from onward.data.repeats import WATCHED, WATCHED_READERS, Repeats
from onward.data.workers import Workers
from onward.errors import InputError
from onward.parallel.ranks import Ranks

log = logging.getLogger(__name__)

# Batches of a stream that is scored whole. Only its length tells an endless one from a long one.
LONG = 1_000
ENDLESS = 100_000


class _Piece(NamedTuple):
    """A rank's share of a batch, and where its worker stood after making it."""

    micros: list[MicroBatch]
    worker: int
    mark: dict[str, Any]  # made, done, and the state of the `dataset` or its `iterator`
    watched: list[Digests]  # of its samples, if they are among the worker's first


@dataclass(eq=False)
class _Reader(IterableDataset[_Piece | None]):
    """Reads one worker's pieces from the cursor on. It runs in each loader process, if there are any."""

    split: Split
    batching: Batching
    cursor: dict[str, Any]
    replay: bool
    watch: bool

    def __iter__(self) -> Iterator[_Piece | None]:
        split = self.split
        dataset = split.dataset
        batching = self.batching
        share = len(range(batching.data_rank, batching.batch_size, batching.data_size))
        epoch = self.cursor["epoch"]
        info = get_worker_info() if batching.workers else None
        worker = info.id if info else 0
        mark = self.cursor["marks"][worker]
        stream = batching.seed, split.name, epoch, batching.data_rank, worker
        if worker < self.cursor["turn"]:
            yield None  # a loader always starts with worker 0, so those who have had their turn pass
        split.set_epoch(epoch, batching.seed)
        if "dataset" in mark:
            dataset.load_state_dict(copy.deepcopy(mark["dataset"]))
        if mark["done"]:
            return
        seeds.apply(seeds.derive(*stream, "start"))
        samples = iter(dataset)
        if "iterator" in mark:
            samples.load_state_dict(copy.deepcopy(mark["iterator"]))
        sources = {"dataset": dataset, "iterator": None if samples is dataset else samples}
        stateful = {key: each for key, each in sources.items() if is_stateful(each) and not self.replay}
        made = mark["made"] if stateful else 0
        done = False
        to_watch = WATCHED if self.watch and max(batching.data_rank, worker) < WATCHED_READERS else 0
        while not done:
            seeds.apply(seeds.derive(*stream, "load", position=made))
            made += 1
            try:
                chosen = list(islice(samples, share))
            except Exception as error:
                place = f"samples {(made - 1) * share} to {made * share - 1} of the {split.name} stream"
                add_note(
                    error, f"This happened while reading {place}{f' in worker {worker}' if info else ''}."
                )
                raise
            done = len(chosen) < share
            if made > mark["made"] and chosen and not (done and split.drop_last):
                states = {key: copy.deepcopy(each.state_dict()) for key, each in stateful.items()}
                watched = [digests(sample) for sample in chosen[:to_watch]]
                to_watch -= len(watched)
                micros = []
                for start in range(0, len(chosen), batching.micro_batch_size):
                    part = chosen[start : start + batching.micro_batch_size]
                    seed = seeds.derive(*stream, "forward", start, position=made)
                    micros.append(MicroBatch(collated(part, split.collate), len(part), seed, True))
                yield _Piece(micros, worker, {"made": made, "done": done, **states}, watched)


class StreamLoader:
    """Owns a stream's cursor and loader processes. An epoch ends when every rank has run dry.

    It reads one batch ahead, to know which is the epoch's last.
    """

    epoch_length = None

    def __init__(self, split: Split, batching: Batching, ranks: Ranks) -> None:
        if batching.batch_size < batching.data_size:
            raise InputError(
                f"Each rank reads its own part of a stream, so batch_size must be {batching.data_size} or more."
            )
        self._split = split
        self._batching = batching
        self._ranks = ranks
        self._replay = hf_streams.has_shuffle_buffer(split.dataset)
        self._unread_state: Any = None  # taken when it is first read
        self._watch = split.watch_for_repeats and (batching.data_size > 1 or batching.workers > 1)
        self._repeats = Repeats(split.name, batching.objections)
        self._cursor = self._start_of(0)
        self._workers: Workers | None = None
        self._ahead: _Piece | None = None

    def _start_of(self, epoch: int) -> dict[str, Any]:
        marks = [{"made": 0, "done": False}] * max(1, self._batching.workers)
        return {"epoch": epoch, "turn": 0, "divided": True, "marks": marks}

    def next(self, epoch: int, offset: int) -> Batch:
        if epoch != self._cursor["epoch"]:
            self._cursor = self._start_of(epoch)
            self.close()
        if self._workers is None:
            self._open()
        piece = self._ahead
        self._ahead = self._read()
        if piece is not None:
            marks = list(self._cursor["marks"])
            marks[piece.worker] = piece.mark
            self._cursor = {**self._cursor, "turn": (piece.worker + 1) % len(marks), "marks": marks}
        micros = piece.micros if piece else []
        reader = self._batching.data_rank, piece.worker if piece else 0
        wait = self._ranks.size > 1 and self._ahead is not None
        news = self._repeats.news(reader, piece.watched if piece else [], wait=wait)
        own = sum(micro.size for micro in micros), bool(self._ahead), bool(news)
        counts, more, watching = zip(*self._ranks.gather_numbers(own), strict=True)
        if any(watching):
            self._repeats.add(chain.from_iterable(self._ranks.gather(news)), ended=not any(more))
        if not any(watching) or not any(more):
            self._split.watch_for_repeats = False  # each evaluation has a new loader
        if not any(counts):
            raise InputError(
                f"The {self._split.name} stream gave no batch in epoch {epoch + 1}. "
                "Check its source, and that it starts again each time it is iterated."
            )
        origin = f"batch {offset + 1} of the stream's epoch {epoch + 1}"
        return Batch(self._in_step(micros, counts), int(sum(counts)), 1, not any(more), origin)

    def _in_step(self, micros: list[MicroBatch], counts: Sequence[float]) -> list[MicroBatch]:
        """This rank's micro-batches, with stand-ins up to the number that any rank has. `counts` are their samples."""
        size = self._batching.micro_batch_size
        shares = [[min(size, count - start) for start in range(0, count, size)] for count in map(int, counts)]
        stand_in = micros[0] if micros else None
        lender = next(rank for rank, sizes in enumerate(shares) if sizes)
        if not all(shares):
            lent = map_tensors(stand_in, torch.Tensor.cpu) if self._ranks.rank == lender else None
            stand_in = self._ranks.gather(lent)[lender]
        assert stand_in is not None
        micros += [stand_in._replace(real=False)] * (max(map(len, shares)) - len(micros))
        if any(sizes != shares[0] for sizes in shares):
            cure = "Give every rank a whole number of batches"
            for index, micro in enumerate(micros):
                row = [
                    sizes[index] if index < len(sizes) else (sizes or shares[lender])[0] for sizes in shares
                ]
                micros[index] = micro._replace(uneven=self._batching.describe_uneven(row, cure))
        return micros

    def read_ahead(self, put: Callable[[Any], Any]) -> None:
        """Send the next batch on its way to the device, and read the one after it."""
        if self._workers is not None and self._ahead is not None:
            self._ahead = self._ahead._replace(micros=with_first_moved(self._ahead.micros, put))
            self._workers.read_ahead()

    def rewind(self) -> None:
        """Put a stream with state back to where it stood before it was read."""
        self.close()
        if self._unread_state is not None:
            self._split.dataset.load_state_dict(copy.deepcopy(self._unread_state))

    def _has_state(self) -> bool:
        return any("dataset" in mark or "iterator" in mark for mark in self._cursor["marks"])

    def _open(self) -> None:
        self.close()
        if (made := sum(mark["made"] for mark in self._cursor["marks"])) and not self._has_state():
            log.warning(
                f"The stream's state leaves out its shuffle buffer, so it is replayed: {made} batches are read again."
                if self._replay
                else f"The stream has no state_dict, so it is replayed: {made} batches are read again. "
                "Give it state_dict and load_state_dict to resume at once."
            )
        split = self._split
        if self._unread_state is None and is_stateful(split.dataset) and not self._replay:
            self._unread_state = copy.deepcopy(hf_streams.starting_state(split.dataset))
        if split.undivided is not None and not self._cursor.get("divided"):
            split = replace(
                split, dataset=split.undivided
            )  # a stored run began this epoch on the whole stream
        watch = self._watch and not self._repeats.has_begun()
        reader = _Reader(split, self._batching, self._cursor, replay=self._replay, watch=watch)
        self._workers = Workers(reader, self._batching.workers, pin=self._batching.pin)
        self._ahead = self._read()

    def _read(self) -> _Piece | None:
        return next(filter(None, self._workers or ()), None)

    def state_dict(self) -> dict[str, Any]:
        return {
            "workers": self._batching.workers,
            "ranks": self._batching.data_size,
            "batch_size": self._batching.batch_size,
            "cursor": self._cursor,
        }

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        if state is None:
            raise InputError("This run's data was not a stream. Start a new run from it with init.path.")
        if (state["workers"], state["ranks"]) != (self._batching.workers, self._batching.data_size):
            raise InputError(
                "A stream splits itself over ranks and workers, so neither can change on resume. "
                f"Resume with workers={state['workers']} on {state['ranks']} rank(s)."
            )
        self._cursor = state["cursor"]
        if self._replay:  # a stored run may hold the state that leaves out the buffer
            marks = [{"made": mark["made"], "done": mark["done"]} for mark in self._cursor["marks"]]
            self._cursor = {**self._cursor, "marks": marks}
        if state["batch_size"] != self._batching.batch_size and not self._has_state():
            raise InputError(
                "This stream is replayed by its batches, so batch_size cannot change on resume. "
                f"Keep batch_size={state['batch_size']}, or start a new run from this one with init.path."
            )
        self.rewind()
        # At once, before a hook can change the dataset. Also when its epoch is over: a stream may prepare
        # the next one as it runs out.
        if self._has_state():
            self._open()

    def close(self) -> None:
        if self._workers is not None:
            self._workers.close()
            self._workers = None


def check_end(split: Split, batches: int) -> None:
    """Of a stream that is scored whole, and has more to give after `batches`."""
    if batches not in (LONG, ENDLESS) or hasattr(split.dataset, "__len__"):
        return
    cause = f"The {split.name} stream has not ended after {batches:,} batches"
    if batches == LONG:
        log.warning(f"{cause}. It is taken for endless at {ENDLESS:,}, unless it has a __len__.")
        return
    cure = "A test is scored whole, so make it end" if split.name.startswith("test") else "Set eval.batches"
    raise InputError(f"{cause}. {cure}. If it does end, give it a __len__, or raise batch_size.")
