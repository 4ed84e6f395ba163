"""`data.sources`: the settings of each source of a corpus, and the files that they name."""

import hashlib
import os
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from onward import InputError
from onward.errors import abridge, suggest
from onward.recipes.checks import number
from onward.recipes.lm.cache import Entry, Writer, digest
from onward.recipes.lm.records import TEXTS, find_splits
from onward.recipes.paths import unreadable
from onward.recipes.text_files import PIECE, TextFiles, check_document, default_unit, suffix

DEFAULTS = {
    "path": None,
    "split": None,
    "weight": 1,
    "field": "text",
    "val_path": None,
    "test_path": None,
    "document": None,
    "encoding": None,
}
PATHS = ("path", "val_path", "test_path")
TRIED_FILES = 32


def stat(file: Path) -> os.stat_result:
    try:
        return file.stat()
    except OSError as error:
        raise unreadable(error) from None


class Texts:
    """Owns the files that a source's `path` or `val_path` names, as they were when it was made."""

    def __init__(self, name: str, key: str, options: Mapping[str, Any], files: list[Path]) -> None:
        self.label = (
            name if key == "path" else f"{name}'s {'test' if key == 'test_path' else 'validation'} files"
        )
        self.section = f"data.sources.{name}"
        self.files = files
        key = "path" if options[key] is None else key
        self.reader = TextFiles(
            f"{self.section}.{key}", options[key], options["encoding"], options["field"], files, self.section
        )
        self.unit = options["document"]
        self.settings = [
            self.reader.field,
            self.reader.encoding,
            self.unit,
            *map(files.index, self.reader.prose),
        ]
        self._stats = [stat(file) for file in files]
        self._offsets = [0, *accumulate(each.st_size for each in self._stats)]

    def documents(self, index: int) -> Generator[str, None, None]:
        yield from self.reader.documents_in(self.files[index], self.unit)

    def check(self) -> None:
        """Refuse what shows without reading much: a file that is forbidden, or starts wrong."""
        if forbidden := [file for file in self.files if not os.access(file, os.R_OK)]:
            raise InputError(f"Cannot read {abridge(forbidden, 3)}. Check the permissions.")
        tried = range(0, len(self.files), 1 + len(self.files) // TRIED_FILES)
        found = False
        for index in tried:
            with closing(self.documents(index)) as documents:
                found |= any(documents)
        if not found and len(tried) == len(self.files):
            raise self.empty()

    def empty(self) -> InputError:
        return InputError(f"{self.reader.name} is empty. Name files that have text in them.")

    def check_unchanged(self, index: int) -> None:
        now = stat(self.files[index])
        if (now.st_size, now.st_mtime_ns) != (self._stats[index].st_size, self._stats[index].st_mtime_ns):
            raise InputError(
                f"{self.files[index]} changed while it was being read. Start again once it is complete."
            )

    def fraction(self, index: int) -> float:
        """How much has been read, while file `index` is being read. Only Linux tells the place within it."""
        path = os.path.realpath(self.files[index])
        places = [getattr(each, "position", 0) for each in psutil.Process().open_files() if each.path == path]
        return float((self._offsets[index] + max(places, default=0)) / max(1, self._offsets[-1]))

    def content(self, cache: Path) -> str:
        """A hash of the files' contents. They are read for it only when their names, sizes or times are new."""
        stamps = [
            (os.path.abspath(file), each.st_size, each.st_mtime_ns, each.st_ctime_ns)
            for file, each in zip(self.files, self._stats, strict=True)
        ]
        return str(
            Entry(cache / f"files-{digest(stamps)}").complete(f"Reading {self.label}", self._hash)["content"]
        )

    def _hash(self, writer: Writer) -> None:
        for index in range(writer.state.get("files", 0), len(self.files)):
            content = hashlib.sha256()
            for block in _blocks(self.files[index]):
                content.update(block)
                writer.progressed(partial(self.fraction, index))
            self.check_unchanged(index)
            kind = suffix(self.files[index]), default_unit(self.files[index])  # decide how the bytes are read
            writer.state.update(
                files=index + 1, content=digest(writer.state.get("content"), kind, content.hexdigest())
            )


def _blocks(file: Path) -> Iterator[bytes]:
    try:
        with file.open("rb") as stream:
            while block := stream.read(1 << 20):
                yield block
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}. Check the file.") from error


class Source(NamedTuple):
    """One entry of `data.sources`. `val` is None where a part of `train` is to be held out."""

    name: str
    weight: float
    train: Texts
    val: Texts | None
    test: Texts | None


def read_sources(sources: object, hold_out: bool = False) -> list[Source]:
    """In the order of their names, so that the order in a config or a command does not matter."""
    given = (
        {str(name): each for name, each in sources.items() if each is not None}
        if isinstance(sources, Mapping)
        else {}
    )
    if not given:
        raise InputError("data.sources names no source. Give each a name, as in data.sources.web.path=PATH.")
    found = [_source(name, given[name], hold_out) for name in sorted(given)]
    if not any(source.weight for source in found):
        raise InputError("Every weight in data.sources is 0. Raise one, to have something to train on.")
    return found


def _source(name: str, given: object, hold_out: bool) -> Source:
    section = f"data.sources.{name}"
    if not isinstance(given, Mapping):
        example = f"data.sources.web.{name}" if name in DEFAULTS else f"{section}.path"
        raise InputError(f"{section}={given} is not a source. Write {example}={given}.")
    for key in given:
        if key not in DEFAULTS:
            raise InputError(
                f"{section}.{key} is not a setting. {suggest(str(key), DEFAULTS, f'{section}.')}"
            )
    options = {**DEFAULTS, **{key: value for key, value in given.items() if value is not None}}
    weight = number(f"{section}.weight", options["weight"])
    check_document(f"{section}.document", options["document"])
    path, val_path, test_path = (options[key] for key in PATHS)
    found = find_splits(path, val_path, test_path, options["split"], TEXTS, str(options["field"]), section)
    first, *others = found.train
    if hold_out and not found.val and not others:  # nothing can be held out of one document
        unit = options["document"] or default_unit(first)
        if unit == "file" and (options["document"] is None or stat(first).st_size > PIECE):
            options["document"] = "block"
    val, test = (
        Texts(name, key, options, files) if files else None
        for key, files in zip(PATHS[1:], found[1:], strict=True)
    )
    return Source(name, weight, Texts(name, "path", options, found.train), val, test)
