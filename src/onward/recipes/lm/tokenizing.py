"""Tokenizes documents on all cores, in memory that ignores their number. A corpus's ids go into the cache."""

import hashlib
import logging
import os
import re
import time
import zlib
from array import array
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from itertools import accumulate, chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
from numpy.typing import NDArray

from onward import InputError
from onward.errors import abridge
from onward.recipes.checks import unreadable
from onward.recipes.lm.cache import Entry, Writer, digest
from onward.recipes.text_files import TextFiles, changed, default_unit, in_batches, suffix
from onward.recipes.tokenizers import Pretrained

log = logging.getLogger(__name__)

BATCH = 1 << 18  # characters
LONG = 1 << 17  # a longer document is tokenized in parts, since that takes hundreds of bytes a character
MARGIN = 1 << 10  # characters on either side of a cut that may bear on its tokens
DOCUMENT = np.dtype([("end", "<i8"), ("hash", "<u4")])  # where its ids end, and a hash of its text
TRIED_FILES = 32

Place = tuple[int, int]  # a file's number, and how many of its documents are behind


class Encoded(NamedTuple):
    """A batch of documents: their ids end to end, a `DOCUMENT` for each, and the place that follows the last."""

    ids: NDArray[Any]
    documents: NDArray[Any]
    place: Place


def id_type(tokenizer: Pretrained) -> str:
    return "<u2" if len(tokenizer) <= 1 << 16 else "<u4"


def tokenize(documents: Iterable[tuple[str, Place]], tokenizer: Pretrained) -> Generator[Encoded, None, None]:
    """Batches in the order of the documents."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    waiting: deque[Future[Encoded]] = deque()
    # `tokenizers` lets go of the GIL, so reading goes on meanwhile, and batches of one long document overlap.
    with ThreadPoolExecutor(cores) as pool:
        for batch in in_batches(documents, lambda each: len(each[0]), BATCH):
            waiting.append(pool.submit(_encode, tokenizer, batch[-1][1], [text for text, _ in batch]))
            if len(waiting) > cores + 1:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()


def _encode(tokenizer: Pretrained, place: Place, batch: list[str]) -> Encoded:
    """With the start token in front, the first word is trained too, and sampling needs no prompt."""
    code = np.dtype(id_type(tokenizer)).char
    ids = array(code)
    documents = []
    short = iter(tokenizer.backend.encode_batch_fast([text for text in batch if len(text) <= LONG]))
    for text in batch:
        own = array(code, next(short).ids) if len(text) <= LONG else _in_parts(tokenizer.backend, code, text)
        first = len(ids)
        if not own or own[0] != tokenizer.start:
            ids.append(tokenizer.start)
        ids += own
        if len(ids) < first + 2 or ids[-1] != tokenizer.end:
            ids.append(tokenizer.end)
        documents.append((len(ids), zlib.crc32(text.encode())))
    return Encoded(np.asarray(ids), np.array(documents, DOCUMENT), place)


def _in_parts(backend: Any, code: str, text: str) -> "array[int]":
    """The ids of the whole. Each part is read after the text before it, and ends where a token does."""

    def span(start: int, stop: int) -> list[int]:
        part = text[max(0, start) : stop]
        return list(backend.encode_batch_fast([part], add_special_tokens=False)[0].ids)

    def parts_tokens(at: int) -> bool:
        before = span(at - MARGIN, at)
        return span(at - MARGIN, at + MARGIN)[: len(before)] == before

    marked = backend.encode("a")  # shows what the tokenizer puts around a text
    inner = [index for index, sequence in enumerate(marked.sequence_ids) if sequence is not None]
    inner = inner or [len(marked)]
    ids = array(code, marked.ids[: inner[0]])
    start = 0
    while start < len(text):
        near = start + LONG
        words = (word.end() for word in re.compile(r"\S(?=\s)").finditer(text, near, near + LONG))
        stop = next(filter(parts_tokens, chain(islice(words, 8), range(near, near + MARGIN))), len(text))
        ids.fromlist(span(start - MARGIN, stop)[len(span(start - MARGIN, start)) :])
        start = stop
    ids.fromlist(marked.ids[inner[-1] + 1 :])
    return ids


class Source:
    """Owns the files of one set of documents, as they were when it was made."""

    def __init__(self, texts: TextFiles, label: str = "") -> None:
        self.texts = texts
        self.label = label
        self._paths = [file.path for file in texts.files]
        self._stats = [_stat(path) for path in self._paths]
        self._offsets = [0, *accumulate(each.st_size for each in self._stats)]
        self._reading = 0  # a file's number

    def documents(self, first: int = 0) -> Generator[tuple[str, Place], None, None]:
        """From the file of this number on, each with the place that follows it."""
        for number in range(first, len(self._paths)):
            self._reading = number
            for count, text in enumerate(self.texts.documents_in(self.texts.files[number]), 1):
                yield text, (number, count)
            self.check_unchanged(number)

    def check(self) -> None:
        """Refuse what shows without reading much: a file that is forbidden, or starts wrong."""
        if forbidden := [path for path in self._paths if not os.access(path, os.R_OK)]:
            raise InputError(f"Cannot read {abridge(forbidden, 3)}. Check the permissions.")
        tried = self.texts.files[:: 1 + len(self._paths) // TRIED_FILES]
        found = [any(self.texts.documents_in(file)) for file in tried]
        if not any(found) and len(tried) == len(self._paths):
            raise self.texts.empty()

    def check_unchanged(self, number: int) -> None:
        before = self._stats[number]
        now = _stat(self._paths[number])
        if (now.st_size, now.st_mtime_ns) != (before.st_size, before.st_mtime_ns):
            raise changed(self._paths[number])

    def fraction(self) -> float:
        """How much has been read. Only Linux tells the place within a file."""
        path = os.path.realpath(self._paths[self._reading])
        places = [getattr(each, "position", 0) for each in psutil.Process().open_files() if each.path == path]
        return float((self._offsets[self._reading] + max(places, default=0)) / max(1, self._offsets[-1]))

    def key(self, cache: Path, vocabulary: str) -> str:
        """A hash of all that decides its ids. The files are read for it only if their names, sizes or times are new."""
        stamps = [
            (os.path.abspath(path), each.st_size, each.st_mtime_ns, each.st_ctime_ns)
            for path, each in zip(self._paths, self._stats, strict=True)
        ]
        state = Entry(cache / f"files-{digest(stamps)}").complete(f"Reading {self.label}", self._hash)
        texts = self.texts
        renamed = [number for number, file in enumerate(texts.files) if file.kind != suffix(file.path)]
        return digest(state["content"], [texts.field, texts.encoding, texts.unit, *renamed], vocabulary)

    def _hash(self, writer: Writer) -> None:
        for number in range(writer.state.get("files", 0), len(self._paths)):
            self._reading = number
            path = self._paths[number]
            content = hashlib.sha256()
            for block in _blocks(path):
                content.update(block)
                writer.progressed(self.fraction)
            self.check_unchanged(number)
            kind = suffix(path), default_unit(path)  # decide how the bytes are read
            so_far = digest(writer.state.get("content"), kind, content.hexdigest())
            writer.state.update(files=number + 1, content=so_far)


def _stat(file: Path) -> os.stat_result:
    try:
        return file.stat()
    except OSError as error:
        raise unreadable(error) from None


def _blocks(file: Path) -> Iterator[bytes]:
    try:
        with file.open("rb") as stream:
            while block := stream.read(1 << 20):
                yield block
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}. Check the file.") from error


class Tokens:
    """Owns a source's ids in the cache, end to end, and its list of documents.

    Parts are read and not mapped, since the pages of a mapped file count as the process's memory.
    """

    def __init__(self, folder: Path, source: Source, tokenizer: Pretrained) -> None:
        self.source = source
        self._folder = folder
        self._tokenizer = tokenizer
        state = Entry(folder).complete(f"Tokenizing {source.label}", self._fill)
        self.total: int = state["tokens"]
        self.count: int = state["sizes"]["documents.bin"] // DOCUMENT.itemsize

    def documents(self, start: int, most: int) -> NDArray[Any]:
        count = min(most, self.count - start)
        return np.fromfile(self._folder / "documents.bin", DOCUMENT, count, offset=start * DOCUMENT.itemsize)

    def ids(self, start: int, stop: int) -> NDArray[Any]:
        kind = np.dtype(id_type(self._tokenizer))
        return np.fromfile(self._folder / "ids.bin", kind, stop - start, offset=start * kind.itemsize)

    def _fill(self, writer: Writer) -> None:
        state = writer.state
        label = f"Tokenizing {self.source.label}"
        resumed = f", from {state['fraction']:.0%} on" if "place" in state else ""
        log.info(f"{label} into {self._folder}{resumed}")
        began = time.monotonic()
        with closing(tokenize(self._remaining(writer), self._tokenizer)) as batches:
            for ids, documents, place in batches:
                self.source.check_unchanged(place[0])
                documents["end"] += state.get("tokens", 0)
                writer.append("ids.bin", ids)
                writer.append("documents.bin", documents)
                state.update(place=place, tokens=int(documents["end"][-1]))
                writer.progressed(self.source.fraction)
        if "tokens" not in state:
            raise self.source.texts.empty()
        log.info(f"{label}: 100%, {state['tokens']:,} tokens in {time.monotonic() - began:.1f}s")

    def _remaining(self, writer: Writer) -> Iterator[tuple[str, Place]]:
        """The documents after the last commit."""
        start = tuple(writer.state.get("place", (0, 0)))
        for text, place in self.source.documents(start[0]):
            if place > start:
                yield text, place
            else:
                writer.progressed(lambda: writer.state["fraction"])
