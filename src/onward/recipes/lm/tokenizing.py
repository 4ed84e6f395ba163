"""Tokenizes a source into the cache, on all cores and in memory that ignores its size."""

import logging
import os
import sys
import time
import zlib
from array import array
from collections import deque
from collections.abc import Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from onward.recipes.lm.cache import Entry, Writer
from onward.recipes.lm.sources import Texts
from onward.recipes.tokenizers import Pretrained

log = logging.getLogger(__name__)

BATCH = 1 << 18  # characters
DOCUMENT = np.dtype([("end", "<i8"), ("hash", "<u4")])  # where its ids end, and a hash of its text


def id_type(tokenizer: Pretrained) -> str:
    return "<u2" if len(tokenizer) <= 1 << 16 else "<u4"


class Tokens:
    """Owns a source's ids in the cache, end to end, and its list of documents.

    Parts are read and not mapped, since the pages of a mapped file count as the process's memory.
    """

    def __init__(self, folder: Path, texts: Texts, tokenizer: Pretrained) -> None:
        self._folder = folder
        self._type = np.dtype(id_type(tokenizer))
        fill = partial(_tokenize, texts, tokenizer, folder)
        state = Entry(folder).complete(f"Tokenizing {texts.label}", fill)
        self.total: int = state["tokens"]
        self.count: int = state["sizes"]["documents.bin"] // DOCUMENT.itemsize

    def documents(self, start: int, most: int) -> NDArray[Any]:
        count = min(most, self.count - start)
        return np.fromfile(self._folder / "documents.bin", DOCUMENT, count, offset=start * DOCUMENT.itemsize)

    def ids(self, start: int, stop: int) -> NDArray[Any]:
        return np.fromfile(
            self._folder / "ids.bin", self._type, stop - start, offset=start * self._type.itemsize
        )


class Place(NamedTuple):
    """Where reading goes on: a file's number, and how many of its documents are behind."""

    file: int
    documents: int


def _tokenize(texts: Texts, tokenizer: Pretrained, folder: Path, writer: Writer) -> None:
    state = writer.state
    start = Place(*state.get("place", (0, 0)))
    resumed = f", from {state['fraction']:.0%} on" if "place" in state else ""
    log.info(f"Tokenizing {texts.label} into {folder}{resumed}")
    code = np.dtype(id_type(tokenizer)).char
    began = time.monotonic()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    waiting: deque[tuple[Future[tuple[NDArray[Any], NDArray[Any]]], Place]] = deque()

    def write_oldest() -> None:
        encoded, place = waiting.popleft()
        ids, documents = encoded.result()
        documents["end"] += state.get("tokens", 0)
        writer.append("ids.bin", ids)
        writer.append("documents.bin", documents)
        state.update(place=place, tokens=int(documents["end"][-1]))
        writer.progressed(partial(texts.fraction, waiting[-1][1].file if waiting else place.file))

    # `tokenizers` lets go of the GIL, so reading goes on meanwhile, and batches of one long document overlap.
    with ThreadPoolExecutor(cores) as pool, closing(_batches(texts, start, writer)) as batches:
        for batch, place in batches:
            waiting.append((pool.submit(_encode, tokenizer, code, batch), place))
            if len(waiting) > cores + 1:
                write_oldest()
        while waiting:
            write_oldest()
    if "tokens" not in state:
        raise texts.empty()
    log.info(f"Tokenizing {texts.label}: 100%, {state['tokens']:,} tokens in {time.monotonic() - began:.1f}s")


def _batches(texts: Texts, start: Place, writer: Writer) -> Generator[tuple[list[str], Place], None, None]:
    """The documents from `start` on, each batch with the place that follows it."""
    batch = []
    size = 0
    for number in range(start.file, len(texts.files)):
        behind = start.documents if number == start.file else 0
        for count, text in enumerate(texts.documents(number), 1):
            if count <= behind:
                writer.progressed(lambda: writer.state["fraction"])
                continue
            batch.append(text)
            if (size := size + len(text)) >= BATCH:
                texts.check_unchanged(number)
                yield batch, Place(number, count)
                batch = []
                size = 0
        texts.check_unchanged(number)
    if batch:
        yield batch, Place(len(texts.files) - 1, sys.maxsize)


def _encode(tokenizer: Pretrained, code: str, batch: list[str]) -> tuple[NDArray[Any], NDArray[Any]]:
    """The ids, with each document between a start and an end token, and the documents' records."""
    ids = array(code)
    ends = []
    for encoding in tokenizer.backend.encode_batch_fast(batch):
        own = encoding.ids
        first = len(ids)
        if not own or own[0] != tokenizer.start:
            ids.append(tokenizer.start)
        ids.fromlist(own)
        if len(ids) < first + 2 or ids[-1] != tokenizer.end:
            ids.append(tokenizer.end)
        ends.append(len(ids))
    documents = np.empty(len(batch), DOCUMENT)
    documents["end"] = ends
    documents["hash"] = [zlib.crc32(text.encode()) for text in batch]
    return np.asarray(ids), documents
