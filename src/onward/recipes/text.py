"""`data=text`: text as characters."""

import re
import sys
import unicodedata
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onward import Data, InputError
from onward.recipes import windows
from onward.recipes.lm.records import TEXTS, find_data, text_sets
from onward.recipes.text_files import TextFiles
from onward.recipes.tokenizers import Characters, from_json


class PythonReference:
    """The language reference that comes with Python, so that the default job needs no download."""

    name = "Python's language reference"

    def text(self) -> Iterator[str]:
        try:
            from pydoc_data.topics import topics
        except ImportError:
            raise InputError(
                "This Python was built without pydoc_data. Set data.path to a text file."
            ) from None
        # Topics repeat whole sections, which would put training text into the validation split.
        paragraphs = (part.strip("\n") for topic in topics.values() for part in topic.split("\n\n"))
        yield "\n\n".join({" ".join(part.split()): part for part in paragraphs if part.strip()}.values())


class Composed:
    """Text as weights know it that have only seen composed accents and plain line ends."""

    def __init__(self, source: "Source") -> None:
        self.name: str = source.name
        self._source = source

    def text(self) -> Iterator[str]:
        rest = ""
        for piece in chain(self._source.text(), ["\n"]):
            lines, end, rest = (rest + piece).rpartition("\n")
            yield unicodedata.normalize("NFC", re.sub("\r\n?", "\n", re.sub("[\ufeff\x1a]", "", lines + end)))


Source = TextFiles | PythonReference | Composed


def code_points(source: Source) -> Iterator[NDArray[np.uint32]]:
    """The text in pieces. It ends in exactly one newline, since editors add and remove them unasked."""
    newlines = 0
    for piece in source.text():
        if body := piece.rstrip("\n"):
            yield np.frombuffer(("\n" * newlines + body).encode("utf-32-le"), "<u4")
            newlines = 0
        newlines += len(piece) - len(body)
    yield np.array([ord("\n")], np.uint32)


def length_and_characters(source: Source) -> tuple[int, set[str]]:
    """The text's length and its characters."""
    length = 0
    seen = np.zeros(sys.maxunicode + 1, bool)
    for codes in code_points(source):
        length += len(codes)
        seen[codes] = True
    characters = {chr(code) for code in np.flatnonzero(seen)}
    if all(map(str.isspace, characters)):
        raise InputError(f"{source.name} is empty. Name a file that has text in it.")
    return length, characters


def encode(source: Source, length: int, tokenizer: Characters) -> NDArray[Any]:
    """Ids in the narrowest type. Reading the text a second time means never holding it whole."""
    table = np.full(sys.maxunicode + 1, -1, np.int32)
    table[[ord(character) for character in tokenizer.characters]] = np.arange(len(tokenizer))
    tokens = np.empty(length, np.min_scalar_type(len(tokenizer) - 1))
    filled = 0
    for codes in code_points(source):
        ids = table[codes]
        if filled + len(ids) > length or ids.min() < 0:
            break
        tokens[filled : filled + len(ids)] = ids
        filled += len(ids)
    else:
        if filled == length:
            return tokens
    raise InputError(f"{source.name} changed while it was being read. Start again once it is complete.")


def text(
    path: str | None = None,
    context: int = 64,
    stride: int | None = None,
    val_fraction: float = 0.1,
    val_path: str | None = None,
    encoding: str | None = None,
    field: str = "text",
    tokenizer_json: str | None = None,
    test_path: str | None = None,
    split: str | None = None,
) -> Data:
    sources: dict[str, Source] = {"path": PythonReference()}
    if path is not None:
        sources.update(text_sets(path, val_path, test_path, split, encoding, field))
    for key, given in (("val_path", val_path), ("test_path", test_path)):
        if given is not None and key not in sources:
            sources[key] = TextFiles(
                f"data.{key}", given, encoding, field, find_data(f"data.{key}", given, TEXTS)
            )
    lengths, alphabets = zip(*map(length_and_characters, sources.values()), strict=True)

    saved = Characters("") if tokenizer_json is None else from_json(tokenizer_json)
    if not isinstance(saved, Characters):
        raise InputError("These weights were trained on a pretrained tokenizer's ids. Use data=documents.")
    if saved.characters and not set().union(*alphabets) <= set(saved.characters):
        composed: dict[str, Source] = {key: Composed(source) for key, source in sources.items()}
        sizes, letters = zip(*map(length_and_characters, composed.values()), strict=True)
        if set().union(*letters) <= set(saved.characters):  # the embedding has no row for another
            sources, lengths, alphabets = composed, sizes, letters
    tokenizer = Characters([*saved.characters, *sorted(set().union(*alphabets))])

    tokens = {
        key: encode(sources[key], length, tokenizer) for key, length in zip(sources, lengths, strict=True)
    }
    train, val = windows.split(
        sources["path"].name, tokens["path"], tokens.get("val_path"), val_fraction, context, stride
    )
    info = {"vocab_size": len(tokenizer), "context": train.context, "tokenizer": tokenizer}
    test = windows.test_windows(tokens["test_path"], train.context) if "test_path" in tokens else None
    return Data(train, val, test=test, collate=windows.collate, info=info)
