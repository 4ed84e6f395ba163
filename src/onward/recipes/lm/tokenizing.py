"""Tokenizes a source into the cache, on all cores and in memory that ignores its size."""

import logging
import os
import re
import sys
import time
import zlib
from array import array
from collections import deque
from collections.abc import Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from onward.recipes.lm.cache import Entry, Writer
from onward.recipes.lm.sources import Texts
from onward.recipes.tokenizers import Pretrained

log = logging.getLogger(__name__)

BATCH = 1 << 18  # characters
LONG = 1 << 17  # a longer document is tokenized in parts, since that takes hundreds of bytes a character
MARGIN = 1 << 10  # characters on either side of a cut that may bear on its tokens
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
    """The ids, and the documents' records."""
    ids, ends = encode(tokenizer, code, batch)
    documents = np.empty(len(batch), DOCUMENT)
    documents["end"] = ends
    documents["hash"] = [zlib.crc32(text.encode()) for text in batch]
    return np.asarray(ids), documents


def encode(tokenizer: Pretrained, code: str, batch: list[str]) -> tuple["array[int]", list[int]]:
    """The ids, of the type `code`, and where each document's end.

    With the start token in front, the first word is trained too, and sampling needs no prompt.
    """
    ids = array(code)
    ends = []
    short = iter(tokenizer.backend.encode_batch_fast([text for text in batch if len(text) <= LONG]))
    for text in batch:
        own = array(code, next(short).ids) if len(text) <= LONG else _in_parts(tokenizer.backend, code, text)
        first = len(ids)
        if not own or own[0] != tokenizer.start:
            ids.append(tokenizer.start)
        ids += own
        if len(ids) < first + 2 or ids[-1] != tokenizer.end:
            ids.append(tokenizer.end)
        ends.append(len(ids))
    return ids, ends


def _in_parts(backend: Any, code: str, text: str) -> "array[int]":
    """The ids of the whole. Each part is read after the text before it, and ends where a token does."""

    def span(start: int, stop: int) -> list[int]:
        part = text[max(0, start) : stop]
        return list(backend.encode_batch_fast([part], add_special_tokens=False)[0].ids)

    def parts_tokens(at: int) -> bool:
        before = span(at - MARGIN, at)
        return span(at - MARGIN, at + MARGIN)[: len(before)] == before

    marked = backend.encode("a")  # shows what the tokenizer puts around a text
    inner = [index for index, sequence in enumerate(marked.sequence_ids) if sequence is not None] or [
        len(marked)
    ]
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
