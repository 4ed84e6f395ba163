"""Tokenizers that are saved as JSON beside the weights, so that an id keeps its meaning for good.

Generation begins at a tokenizer's `start` id when there is no prompt, and stops at its `end` id, if any.
"""

import json
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

from onward import InputError
from onward.errors import abridge
from onward.recipes.checks import hf_extra


class Characters:
    """One id for each character, in the order given."""

    end = None

    def __init__(self, characters: Iterable[str]) -> None:
        self.characters = "".join(dict.fromkeys(characters))
        self._ids = {character: index for index, character in enumerate(self.characters)}
        self.start = self._ids.get("\n", 0)

    def __len__(self) -> int:
        return len(self.characters)

    def encode(self, text: str) -> list[int]:
        text = unicodedata.normalize("NFC", text)
        if unknown := sorted(set(text) - self._ids.keys()):
            raise InputError(
                f"The training text never had {abridge(map(repr, unknown))}, so the model cannot read it. "
                "Use other characters."
            )
        return [self._ids[character] for character in text]

    def decode(self, ids: Sequence[int]) -> str:
        return "".join(self.characters[index] for index in ids)

    def to_json(self) -> str:
        return json.dumps({"type": "characters", "characters": self.characters})


class Pretrained:
    """A `tokenizers.Tokenizer`, and the id of its end-of-text token."""

    def __init__(self, backend: Any, end: int) -> None:
        backend.no_padding()
        backend.no_truncation()
        self.backend = backend
        self.end = end
        opening = self.encode("")
        self.start = opening[0] if opening else end

    def __len__(self) -> int:
        return int(self.backend.get_vocab_size())

    def encode(self, text: str) -> list[int]:
        ids: list[int] = self.backend.encode(unicodedata.normalize("NFC", text)).ids
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.backend.decode(list(ids)))

    def to_json(self) -> str:
        backend = json.loads(self.backend.to_str())
        return json.dumps({"type": "pretrained", "end": self.end, "tokenizer": backend})


Tokenizer = Characters | Pretrained


def from_json(text: str) -> Tokenizer:
    """The tokenizer whose `to_json()` gave `text`."""
    try:
        saved = json.loads(text)
    except ValueError:
        saved = None
    match saved:
        case {"type": "characters", "characters": str(characters)}:
            return Characters(characters)
        case {"type": "pretrained", "end": int(end), "tokenizer": dict(backend)}:
            return Pretrained(hf_extra("tokenizers").Tokenizer.from_str(json.dumps(backend)), end)
    raise InputError(
        "The saved tokenizer.json is not from one of Onward's recipes. Read it with the code that wrote it."
    )
