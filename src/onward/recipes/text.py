"""`data=text`: text as characters."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onward import Data, InputError
from onward.recipes import windows
from onward.recipes.files import Found, open_sets
from onward.recipes.lm import upgrade
from onward.recipes.text_files import TextFiles, changed
from onward.recipes.tokenizers import Characters, from_json


def python_reference() -> Iterator[str]:
    """The language reference that comes with Python, so that the default job needs no download."""
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise InputError("This Python was built without pydoc_data. Set data.path to a text file.") from None
    # Topics repeat whole sections, which would put training text into the validation split.
    paragraphs = (part.strip("\n") for topic in topics.values() for part in topic.split("\n\n"))
    yield "\n\n".join({" ".join(part.split()): part for part in paragraphs if part.strip()}.values())


class Text:
    """A text that is read twice and never held whole: for its length and characters, and then for its ids."""

    def __init__(self, name: str, read: Callable[[], Iterator[str]]) -> None:
        self.name = name
        self.read = read
        self._length = 0
        seen = np.zeros(sys.maxunicode + 1, bool)
        for codes in self._code_points():
            self._length += len(codes)
            seen[codes] = True
        self.characters = {chr(code) for code in np.flatnonzero(seen)}
        if all(map(str.isspace, self.characters)):
            raise InputError(f"{name} is empty. Name a file that has text in it.")

    def _code_points(self) -> Iterator[NDArray[np.uint32]]:
        """The text in pieces. It ends in exactly one newline, since editors add and remove them unasked."""
        newlines = 0
        for piece in self.read():
            if body := piece.rstrip("\n"):
                yield np.frombuffer(("\n" * newlines + body).encode("utf-32-le"), "<u4")
                newlines = 0
            newlines += len(piece) - len(body)
        yield np.array([ord("\n")], np.uint32)

    def encode(self, tokenizer: Characters) -> NDArray[Any]:
        """Ids in the narrowest type."""
        table = np.full(sys.maxunicode + 1, -1, np.int32)
        table[[ord(character) for character in tokenizer.characters]] = np.arange(len(tokenizer))
        tokens = np.empty(self._length, np.min_scalar_type(len(tokenizer) - 1))
        filled = 0
        for codes in self._code_points():
            ids = table[codes]
            if filled + len(ids) > self._length or ids.min() < 0:
                raise changed(self.name)
            tokens[filled : filled + len(ids)] = ids
            filled += len(ids)
        if filled < self._length:
            raise changed(self.name)
        return tokens


def _characters(texts: dict[str, Text]) -> set[str]:
    return set().union(*(each.characters for each in texts.values()))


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
    as_before: bool = False,
) -> Data:
    sets = {} if path is None else open_sets(path, val_path, test_path, split, encoding, field)
    for name, given in (("val_path", val_path), ("test_path", test_path)):
        if path is None and given is not None:
            sets[name] = TextFiles(
                f"data.{name}", given, Found(f"data.{name}", given).whole(), encoding, field
            )
    if as_before:
        upgrade.read_as_before(sets)
    texts = {key: Text(files.name, files.text) for key, files in sets.items()}
    if path is None:
        texts["path"] = Text("Python's language reference", python_reference)

    saved = Characters("") if tokenizer_json is None else from_json(tokenizer_json)
    if not isinstance(saved, Characters):
        raise InputError("These weights were trained on a pretrained tokenizer's ids. Use data=documents.")
    if saved.characters and not _characters(texts) <= set(saved.characters):
        composed = {key: Text(each.name, partial(upgrade.composed, each.read)) for key, each in texts.items()}
        if _characters(composed) <= set(saved.characters):  # the embedding has no row for another
            texts = composed
    tokenizer = Characters([*saved.characters, *sorted(_characters(texts))])

    tokens = {key: each.encode(tokenizer) for key, each in texts.items()}
    train, val = windows.split(
        texts["path"].name, tokens["path"], tokens.get("val_path"), val_fraction, context, stride
    )
    info = {"vocab_size": len(tokenizer), "context": train.context, "tokenizer": tokenizer}
    test = windows.test_windows(tokens["test_path"], train.context) if "test_path" in tokens else None
    return Data(train, val, test=test, collate=windows.collate, info=info)
