"""Packs documents into rows of one size. A corpus's are kept in the cache, so that a sample is one read."""

import mmap
import zlib
from bisect import bisect_left, insort
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from operator import truediv
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from onward import InputError
from onward.recipes.lm.cache import Entry, Writer
from onward.recipes.lm.tokenizing import Source, Tokens, id_type
from onward.recipes.mixture import Integers, scramble
from onward.recipes.tokenizers import Pretrained
from onward.recipes.windows import PADDING

WINDOW = 1 << 20  # tokens that are packed together, unless the context calls for more
SAMPLE = 1 << 18  # documents that decide which hashes are held out
VAL_TOKENS = 2_000_000  # by default, 1% is held out, or about this many tokens if that is less


def cut(starts: Integers, ends: Integers, context: int) -> tuple[Integers, Integers]:
    """Where each piece of these documents begins, and its number of inputs. Only one beyond `context` is cut."""
    counts = (ends - starts - 2) // context + 1
    firsts = np.repeat(starts, counts) + _ramps(counts) * context
    return firsts, np.minimum(np.repeat(ends, counts) - 1 - firsts, context)


def best_fit(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    """Packs of indices into `lengths`, each within `capacity`. The longest goes first, into the fullest that fits."""
    if len(lengths) and max(lengths) > capacity:
        raise ValueError(f"A length of {max(lengths)} does not fit a capacity of {capacity}.")
    packs: list[list[int]] = []
    by_room: dict[int, list[list[int]]] = {}
    rooms: list[int] = []  # the keys of `by_room`, in order
    for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        length = lengths[index]
        place = bisect_left(rooms, length)
        if place == len(rooms):
            room = capacity
            pack: list[int] = []
            packs.append(pack)
        else:
            room = rooms[place]
            pack = by_room[room].pop()
            if not by_room[room]:
                del by_room[room], rooms[place]
        pack.append(index)
        room -= length
        if room not in by_room:
            by_room[room] = []
            insort(rooms, room)
        by_room[room].append(pack)
    return packs


class Rows:
    """Owns the layout of a pack: writes documents into it, and is the `collate` that makes a batch of it.

    A row has the inputs of its pieces end to end, and then the last piece's last target. A piece that shares a
    row always ends its document, so the target before a break is the end token.
    """

    def __init__(self, tokenizer: Pretrained, context: int, separate: bool) -> None:
        self.context = context
        self._separate = separate
        self._start = tokenizer.start
        self._end = tokenizer.end
        ids = ("ids", id_type(tokenizer), (context + 1,))
        breaks = ("breaks", "u1", ((context + 31) // 32 * 4,))  # a bit for each input; keeps the ids aligned
        self.layout = np.dtype([("used", "<u4"), breaks, ids])

    def pack(self, ids: NDArray[Any], starts: Integers, ends: Integers) -> NDArray[Any]:
        """The rows for the documents that lie at `starts` to `ends` in `ids`."""
        context = self.context
        firsts, lengths = cut(starts, ends, context)
        packs = best_fit(lengths.tolist(), context)
        # They come longest first, and `eval.batches` reads only the first.
        shuffled = np.argsort(scramble(np.arange(len(packs), dtype=np.uint64)), kind="stable")
        packs = [packs[index] for index in shuffled.tolist()]
        pieces = np.fromiter(chain.from_iterable(packs), np.int64)
        firsts = firsts[pieces]
        lengths = lengths[pieces]
        sizes = np.array([len(pack) for pack in packs])
        lasts = np.cumsum(sizes) - 1
        used = np.add.reduceat(lengths, lasts + 1 - sizes)
        owners = np.repeat(np.arange(len(packs)), sizes)
        columns = np.cumsum(lengths) - lengths - (np.cumsum(used) - used)[owners]

        rows = np.zeros(len(packs), self.layout)
        rows["used"] = used
        rows["ids"] = self._end
        # In 32 bits, since one document may be all of `ids`.
        places = np.repeat((firsts - np.cumsum(lengths) + lengths).astype(np.int32), lengths)
        places += np.arange(len(places), dtype=np.int32)
        rows["ids"][np.arange(context + 1) < used[:, None]] = ids[places]
        rows["ids"][np.arange(len(packs)), used] = ids[firsts[lasts] + lengths[lasts]]
        breaks = np.zeros((len(packs), 8 * rows["breaks"].shape[1]), bool)
        breaks[owners, columns] = columns > 0
        rows["breaks"] = np.packbits(breaks, axis=1)
        return rows

    def __call__(self, samples: Sequence[bytes]) -> tuple[Tensor, ...]:
        rows = np.frombuffer(b"".join(samples), self.layout)
        inputs = rows["ids"][:, :-1].astype(np.int64)
        targets = rows["ids"][:, 1:].astype(np.int64)
        marks = np.unpackbits(rows["breaks"], axis=1, count=self.context).view(bool)
        breaks = np.flatnonzero(marks)
        targets.put(breaks - 1, self._end)
        for row, used in enumerate(rows["used"].tolist()):
            if used < self.context:
                targets[row, used:] = PADDING
        if not self._separate:
            inputs.put(breaks, self._start)  # or the rest of a long document would follow another unmarked
            return torch.from_numpy(inputs), torch.from_numpy(targets)
        marks[:, 0] = True
        positions = _ramps(np.diff(np.flatnonzero(marks), append=marks.size)).reshape(marks.shape)
        return torch.from_numpy(inputs), torch.from_numpy(targets), torch.from_numpy(positions)


def _ramps(lengths: Integers) -> Integers:
    """`range(length)` for each length, end to end."""
    ramps = np.arange(lengths.sum())
    ramps -= np.repeat(np.cumsum(lengths) - lengths, lengths)
    return ramps


class Packs:
    """A file of rows, mapped into memory. A sample is a row's bytes. A loader process gets only the path."""

    prompts: Callable[[], Any]  # its documents, for `onward predict`

    def __init__(self, file: Path, width: int, length: int, tokens: int, checksum: int) -> None:
        self._arguments = file, width, length, tokens, checksum
        self._width = width
        self._starts = range(0, length * width, width)
        self.tokens_per_sample = tokens / length
        self.fingerprint = f"{tokens}-{checksum:08x}"
        with file.open("rb") as stream:
            self._bytes = mmap.mmap(stream.fileno(), length * width, access=mmap.ACCESS_READ)

    def __reduce__(self) -> tuple[Any, ...]:
        return Packs, self._arguments

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: int) -> bytes:
        start = self._starts[index]
        return self._bytes[start : start + self._width]


def open_packs(
    folder: Path, source: Source, tokenize: Callable[[], Tokens], rows: Rows, val_fraction: float | None
) -> tuple[Packs, Packs | None]:
    """The packs that are kept, and those that are held out. `tokenize` is not called if the cache has them."""
    entry = Entry(folder)
    if not (state := entry.read())["done"]:
        tokens = tokenize()
        limit = _held_out_below(tokens, val_fraction)
        state = entry.complete(f"Packing {source.label}", partial(_pack, tokens, rows, limit))
    width = rows.layout.itemsize

    def opened(part: str) -> Packs:
        return Packs(folder / f"{part}.bin", width, state["sizes"][f"{part}.bin"] // width, *state[part])

    return opened("train"), opened("val") if "val" in state else None


def _ranks(documents: NDArray[Any], first: int) -> Integers:
    """What documents are held out by: first their text, so that copies stay together, and then their place."""
    places = np.arange(first, first + len(documents)) % (1 << 30)
    hashes = scramble(documents["hash"].astype(np.uint64)) >> np.uint64(32)
    return hashes.view(np.int64) << 30 | places


def _held_out_below(tokens: Tokens, fraction: float | None) -> int:
    if fraction is None:
        fraction = min(0.01, VAL_TOKENS / tokens.total)
    if not fraction:
        return 0
    if tokens.count < 2:
        files = tokens.source.texts
        raise InputError(
            f"{files.name} is a single document, so none can be held out. Set {files.section}.document=line "
            f"if each line is one, or else {files.section}.val_path, or data.val_fraction=0."
        )
    ranks = np.sort(_ranks(tokens.documents(0, SAMPLE), 0))
    wanted = min(max(1, round(fraction * len(ranks))), len(ranks) - 1)
    # The copies of the last one go with it, unless they are much of the source.
    past_copies = ((int(ranks[wanted - 1]) >> 30) + 1) << 30
    if np.searchsorted(ranks, past_copies) <= min(wanted + max(wanted, len(ranks) // 20), len(ranks) - 1):
        return past_copies
    return int(ranks[wanted])


def held_out_documents(tokens: Tokens, fraction: float | None) -> set[int]:
    limit = _held_out_below(tokens, fraction)
    ranks = (_ranks(tokens.documents(first, SAMPLE), first) for first in range(0, tokens.count, SAMPLE))
    return set(np.flatnonzero(np.concatenate([each < limit for each in ranks])).tolist())


def _pack(tokens: Tokens, rows: Rows, limit: int, writer: Writer) -> None:
    state = writer.state
    window = max(WINDOW, 256 * rows.context)
    first, offset = state.get("place", (0, 0))
    while first < tokens.count:
        documents = tokens.documents(first, window // 16)
        documents = documents[: np.searchsorted(documents["end"], offset + window) + 1]
        ends = documents["end"] - offset
        starts = np.append(0, ends[:-1])
        ids = tokens.ids(offset, offset + int(ends[-1]))
        held_out = _ranks(documents, first) < limit
        for part, chosen in (("train", ~held_out), ("val", held_out)):
            if chosen.any():
                packed = rows.pack(ids, starts[chosen], ends[chosen])
                writer.append(f"{part}.bin", packed)
                count, checksum = state.get(part, (0, 0))
                state[part] = count + int(packed["used"].sum()), zlib.crc32(packed.tobytes(), checksum)
        first += len(documents)
        offset += len(ids)
        state["place"] = first, offset
        writer.progressed(partial(truediv, offset, tokens.total))
