"""Tokenizers that are saved as JSON beside the weights, so that an id keeps its meaning for good.

Generation begins at a tokenizer's `start` id when there is no prompt, and stops at its `end` id, if any.
"""

import base64
import json
import tempfile
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from onward import InputError, tokenizer_json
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
        if not self._ids.keys() >= set(text):  # a terminal may type an accent apart from its letter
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
    """A `tokenizers.Tokenizer`, and the id of its end-of-text token.

    `files` are those that transformers keeps beside tokenizer.json, with the chat template.
    `chat` is true if the model is trained on chats, and `stops` are then the ids that end a reply.
    `split` tells how those chats were split, so that a run which starts from the weights holds out the same.
    """

    def __init__(
        self,
        backend: Any,
        end: int | None,
        files: Mapping[str, str] | None = None,
        stops: Iterable[int] = (),
        chat: bool = False,
        split: str | dict[str, Any] | None = None,
    ) -> None:
        backend.no_padding()
        backend.no_truncation()
        self.backend = backend
        self.end: Any = end
        self.files = dict(files or {})
        self.stops = sorted(stops)
        self.chat = chat
        self.split = split
        opening = self.encode("")
        self.start = opening[0] if opening else end or 0

    def __len__(self) -> int:
        return int(self.backend.get_vocab_size())

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        ids: list[int] = self.backend.encode(text, add_special_tokens=add_special_tokens).ids
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.backend.decode(list(ids)))

    def to_json(self) -> str:
        return tokenizer_json.of_backend(
            self.backend, self.end, files=self.files, stops=self.stops, chat=self.chat, split=self.split
        )

    def save_pretrained(self, folder: str | Path) -> None:
        """Write what `AutoTokenizer.from_pretrained` reads."""
        end = None if self.end is None else self.backend.id_to_token(self.end)
        bare = json.dumps({"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": end})
        files = {"tokenizer_config.json": bare, **self.files, "tokenizer.json": self.backend.to_str()}
        _write(folder, {name: text.encode() for name, text in files.items()})


class Slow:
    """A tokenizer of transformers that is not built on `tokenizers`, from its files."""

    stops: Sequence[int] = ()

    def __init__(self, files: Mapping[str, bytes]) -> None:
        self.files = files
        self.tokenizer = as_transformers(self)
        self.end = self.tokenizer.eos_token_id
        self.start = self.tokenizer.bos_token_id or self.end or 0

    def __len__(self) -> int:
        return len(self.tokenizer)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=add_special_tokens))

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(ids), skip_special_tokens=True))

    def save_pretrained(self, folder: str | Path) -> None:
        _write(folder, self.files)


Tokenizer = Characters | Pretrained | Slow


def _write(folder: str | Path, files: Mapping[str, bytes]) -> None:
    for name, data in files.items():
        path = Path(folder, name)
        if not path.resolve().is_relative_to(Path(folder).resolve()):
            raise InputError(f"The saved tokenizer names a file outside its folder, {name}. It is damaged.")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)


def as_transformers(tokenizer: Pretrained | Slow) -> Any:
    """The tokenizer as whoever loads an exported folder gets it."""
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        return hf_extra("transformers").AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def from_info(tokenizer: Any) -> Any:
    """The tokenizer of a dataset's `info`, with one of Hugging Face's as `onward sample` would load it."""
    text = None if hasattr(tokenizer, "to_json") else tokenizer_json.dumps(tokenizer)
    return tokenizer if text is None else from_json(text)


def from_json(text: str) -> Tokenizer:
    """The tokenizer whose `to_json()` gave `text`."""
    try:
        saved = json.loads(text)
    except ValueError:
        saved = None
    match saved:
        case {"type": "characters", "characters": str(characters)}:
            return Characters(characters)
        case {"type": "pretrained", "end": int() | None as end, "tokenizer": dict(described)}:
            backend = hf_extra("tokenizers").Tokenizer.from_str(json.dumps(described))
            split = saved.get("split", {"files": saved.get("files", {})} if "chat" in saved else None)
            return Pretrained(
                backend, end, saved.get("files"), saved.get("stops", ()), "chat" in saved, split
            )
        case {"type": "transformers", "files": dict(files)}:
            return Slow({name: base64.b64decode(data) for name, data in files.items()})
    raise InputError(
        "The saved tokenizer.json is not from one of Onward's recipes. Read it with the code that wrote it."
    )
