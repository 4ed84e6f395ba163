"""Reads the language data of a stored run as the release that trained it did, where the run could not go on otherwise.

`run/upgrade.py` tells which runs those are. A recipe hears of it by `as_before`, or by its saved tokenizer.
"""

import copy
import datetime
import json
import logging
import re
import unicodedata
import zlib
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple

from onward import Data, InputError
from onward.recipes.chat_template import (
    DAY,
    Message,
    Row,
    Template,
    TemplateError,
    decoded,
    set_date,
    with_calls,
)
from onward.recipes.files import Found, Sets
from onward.recipes.huggingface import pretrained_tokenizer
from onward.recipes.lm.chat_tokens import Chats, Reader, hold_out
from onward.recipes.text_files import DELIMITED, RECORDS, File, TextFiles
from onward.recipes.tokenizers import Pretrained, from_json

log = logging.getLogger(__name__)

COMPRESSIONS = {
    rb"\x1f\x8b\x08": ".gz",
    rb"BZh[1-9]1AY&SY": ".bz2",
    rb"\xfd7zXZ\x00": ".xz",
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": ".zst",
}


def read_as_before(sets: Sets) -> None:
    """A file's first bytes told its compression, and a CSV that has no such column was plain text."""
    for texts in sets.values():
        texts.files = [_as_before(file, texts) for file in texts.files]


def _as_before(file: File, texts: TextFiles) -> File:
    with file._replace(compression="").unpacked() as raw:
        start = raw.read(16)
    compression = next((each for mark, each in COMPRESSIONS.items() if re.match(mark, start)), "")
    file = file._replace(
        kind=".parquet" if start.startswith(b"PAR1\x15") else file.kind, compression=compression
    )
    try:
        deque(texts.documents_in(file) if texts.field and file.kind in DELIMITED else (), maxlen=0)
    except InputError as error:
        log.warning(
            f"{file.path} is read as plain text, as when its run began. {error}", extra={"kept": True}
        )
        return file._replace(kind=".txt")
    return file


def composed(read: Callable[[], Iterator[str]]) -> Iterator[str]:
    """Text as weights know it that have only seen composed accents and plain line ends."""
    rest = ""
    for piece in chain(read(), ["\n"]):
        lines, end, rest = (rest + piece).rpartition("\n")
        yield unicodedata.normalize("NFC", re.sub("\r\n?", "\n", re.sub("[\ufeff\x1a]", "", lines + end)))


class EarlierTemplate(Template):
    """Composes accents, takes what the template makes of a reply, and passes over a chat that it refuses."""

    pauses: set[str] = set()  # noqa: RUF012
    _heading = "", ""

    def render(self, messages: list[Message], options: Mapping[str, Any], prompt: bool = False) -> str:
        return unicodedata.normalize("NFC", super().render(messages, options, prompt))

    def fitted(self, messages: list[Message], options: Mapping[str, Any]) -> list[Message]:
        text = self.render(messages, options)

        def unquoted(arguments: Any) -> Any:
            quoted = unicodedata.normalize("NFC", json.dumps(arguments, ensure_ascii=False, default=str))
            return decoded(arguments) if quoted in text else arguments

        composed = [{**each, "content": unicodedata.normalize("NFC", each["content"])} for each in messages]
        return [with_calls(each, "arguments", unquoted) for each in composed]

    def rows(self, messages: list[Message], options: Mapping[str, Any], turns: Collection[int]) -> list[Row]:
        with suppress(TemplateError):
            return super().rows(messages, options, turns)[:1]
        return []

    def _losses(self, *_: Any) -> dict[int, TemplateError]:
        return {}

    def _opening_of_next_turn(self, options: Mapping[str, Any], reply: Message) -> str:
        return super()._opening_of_next_turn(options, {})


class LenientTemplate(Template):
    """For a run that has been training on what the template leaves of a last reply, and must go on."""

    _warned = False

    def _losses(
        self, messages: list[Message], options: Mapping[str, Any], turns: list[int]
    ) -> dict[int, TemplateError]:
        faults = super()._losses(messages, options, turns)
        if (lost := faults.pop(len(messages) - 1, None)) and not self._warned:
            log.warning(f"This data is read as when its run began. {lost}", extra={"kept": True})
            self._warned = True
        return faults


class ChatSplit(NamedTuple):
    """How the weights' run split its chats. `hashes` are of the tokens, by record, if it split them by those."""

    sets: Sets
    day: datetime.date
    hashes: dict[int, int]
    same: bool  # it was this very data


def chat_split(tokenizer: Pretrained, sets: Sets, split: str | None, settings: dict[str, Any]) -> ChatSplit:
    """`settings` are this job's context, pack and val_fraction. The tokenizer keeps the answer for later runs."""
    if not isinstance(saved := tokenizer.split, dict):
        return ChatSplit(sets, DAY, {}, False)
    named = {name: texts for name, texts in sets.items() if texts.key == f"data.{name}"}
    if saved.get("val_fraction") and split is None and "val_path" not in named and len(sets) > 1:
        # It knew of no splits among its files, so it may have trained on those for validation and testing.
        train = sets["path"]
        tested = [file.path for file in named["test_path"].files] if "test_path" in named else []
        paths = [path for path in Found(train.key, train.path, RECORDS).whole() if path not in tested]
        whole = {**named, "path": TextFiles(train.key, train.path, paths, train.encoding)}
        read_as_before(whole)
        if _split_by_tokens(tokenizer, whole, {**settings, **saved}).same:
            sets = whole
    before = {**settings, **({"val_fraction": 0} if "val_path" in sets else {}), **saved}
    found = _split_by_tokens(tokenizer, sets, before)
    tokenizer.split = {**before, "day": found.day.isoformat()}
    return found


def _split_by_tokens(tokenizer: Pretrained, sets: Sets, before: Mapping[str, Any]) -> ChatSplit:
    tokenizer = copy.copy(tokenizer)
    if "added_tokens" in before:
        described = {**json.loads(tokenizer.backend.to_str()), "added_tokens": before["added_tokens"]}
        tokenizer.backend = tokenizer.backend.from_str(json.dumps(described))
    began = datetime.date.fromisoformat(before.get("day", DAY.isoformat()))
    tried = []
    # Its date was that of its own time zone, which only the fingerprint of its tokens tells.
    for days in (0, -1, 1, -2, 2) if "strftime_now" in repr(before["files"]) else (0,):
        tokenizer.files = dict(before["files"])
        set_date(tokenizer, day := began + datetime.timedelta(days), replace=False)
        read = Reader(EarlierTemplate(tokenizer), before["context"]).read(sets["path"].records())
        kept = {index: each.chats[0] for index, each in enumerate(read) if each.chats}
        hashes = {index: zlib.crc32(each.ids.astype("<i4").tobytes()) for index, each in kept.items()}
        held = hold_out(hashes, before["val_fraction"])
        train = [each for index, each in kept.items() if index not in held]
        if train and Chats(train, before["context"], before["pack"]).fingerprint == before.get("fingerprint"):
            return ChatSplit(sets, day, hashes, True)
        tried.append(ChatSplit(sets, day, hashes, False))
    return tried[0]


def with_chat_split(build: Callable[..., Data], name: object, saved: str | None) -> Data | None:
    """For a job that loads the tokenizer `name` itself. Only the `saved` one tells how its weights' run was split."""
    if saved is None or not saved.startswith('{"type": "pretrained"'):
        return None
    if not isinstance(split := getattr(from_json(saved), "split", None), dict):
        return None
    own = pretrained_tokenizer("data.tokenizer", name)
    added = json.loads(saved)["tokenizer"]["added_tokens"]
    same = added == json.loads(own.backend.to_str())["added_tokens"]
    own.split = split if same else {"added_tokens": added, **split}
    return build(tokenizer_json=own.to_json())
