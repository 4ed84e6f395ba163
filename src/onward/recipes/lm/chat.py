"""`data=chat`: conversations under the model's own template, with the loss on the replies alone."""

import copy
import logging
import os
import zlib
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from onward import Data, InputError
from onward.errors import abridge
from onward.recipes.chat_template import EXTRAS, Message, Reply, Template, TemplateError
from onward.recipes.checks import flag, number, whole
from onward.recipes.huggingface import pretrained_tokenizer
from onward.recipes.lm.conversations import Conversation, conversation
from onward.recipes.lm.packing import best_fit
from onward.recipes.lm.records import RECORDS, TESTING, TRAINING, VALIDATION, find_data, records, without
from onward.recipes.tokenizers import Pretrained, as_transformers, from_json
from onward.recipes.windows import PADDING, digest

log = logging.getLogger(__name__)

BATCH = 512  # conversations that are tokenized together


class Chat(NamedTuple):
    """A conversation's ids, and which of them the loss covers."""

    ids: NDArray[np.int32]
    scored: NDArray[np.bool_]


class Chats:
    """Each sample is `(inputs, targets, positions)`, for one conversation or for a pack of them."""

    def __init__(self, chats: Sequence[Chat], context: int, pack: bool) -> None:
        lengths = [len(chat.ids) - 1 for chat in chats]
        self.packs = [[index] for index in range(len(chats))]
        if pack:
            # Best fit gives the longest first, but `eval.batches` reads only the first few.
            self.packs = sorted(map(sorted, best_fit(lengths, context)))
        self.tokens = sum(lengths)
        self._ids = np.concatenate([chat.ids for chat in chats])
        self._scored = np.concatenate([chat.scored for chat in chats])
        self._bounds = np.cumsum([0, *(length + 1 for length in lengths)])

    @cached_property
    def fingerprint(self) -> str:
        return digest(self._ids, self._scored, self._bounds, np.concatenate(self.packs))

    def unpacked(self) -> "Chats":
        """For prediction: a sample for each conversation, in their order."""
        alone = copy.copy(self)
        alone.packs = [[index] for index in range(len(self._bounds) - 1)]
        return alone

    def __len__(self) -> int:
        return len(self.packs)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor, Tensor]:
        spans = [np.arange(self._bounds[each], self._bounds[each + 1] - 1) for each in self.packs[index]]
        places = np.concatenate(spans)
        targets = np.where(self._scored[places + 1], self._ids[places + 1], PADDING)
        positions = np.concatenate([span - span[0] for span in spans])
        return torch.tensor(self._ids[places]).long(), torch.tensor(targets).long(), torch.tensor(positions)


def pad(samples: list[tuple[Tensor, Tensor, Tensor]], packed: bool) -> tuple[Tensor, ...]:
    """Pad on the right, where a causal model never looks. In a pack, the padding is a document of its own."""
    length = max(len(sample[0]) for sample in samples)
    inputs = torch.zeros(len(samples), length, dtype=torch.int64)
    targets = torch.full_like(inputs, PADDING)
    positions = torch.empty_like(inputs)
    for row, sample in enumerate(samples):
        used = len(sample[0])
        inputs[row, :used], targets[row, :used], positions[row, :used] = sample
        positions[row, used:] = torch.arange(length - used)
    return (inputs, targets, positions) if packed else (inputs, targets)


class Reader:
    """Turns records into chats, and reports those that it cuts or leaves out."""

    def __init__(self, template: Template, tokenizer: Pretrained, context: int, encoding: str | None) -> None:
        self._template = template
        self._backend = tokenizer.backend
        self._context = context
        self._encoding = encoding
        self.example: list[Message] = []  # the opening of the conversation that was last seen to have one
        self.stops: set[int] = set()

    def read(self, key: str, path: object, files: list[Path]) -> list[Chat]:
        chats = []
        cut: list[str] = []
        beyond: list[str] = []
        silent: list[str] = []
        longest = 0
        for place, (ids, scored) in self._tokenized(key, path, files):
            if not scored.any():
                silent.append(place)
                continue
            length = int(np.flatnonzero(scored)[-1])  # what follows the last reply teaches nothing
            longest = max(longest, length)
            kept = slice(min(length, self._context) + 1)
            if not scored[kept].any():
                beyond.append(place)
                continue
            if length > self._context:
                cut.append(place)
            chats.append(Chat(ids[kept], scored[kept]))
        total = len(chats) + len(beyond) + len(silent)
        if not total:
            raise InputError(f"{key}={path} is empty. Name a file that has conversations in it.")
        too_long = f"longer than data.context={self._context}"
        cure = f"data.context={longest} would keep them whole."
        reports = [
            f"{len(places):,} of {total:,} conversations in {key} {what} ({abridge(places, 3)}). {advice}"
            for places, what, advice in (
                (cut, f"are {too_long}, and are truncated", cure),
                (beyond, f"are {too_long}, have no reply tokens within it, and are left out", cure),
                (silent, "have no reply tokens, and are left out", "Give each a turn of the assistant."),
            )
            if places
        ]
        if not chats:
            raise InputError(" ".join(reports))
        for report in reports:
            log.warning(report)
        return chats

    def _tokenized(self, key: str, path: object, files: list[Path]) -> Iterator[tuple[str, Chat]]:
        rendered = (
            (place, *self._render(conversation(record, place), place))
            for record, place in records(key, path, self._encoding, files)
        )
        while batch := list(islice(rendered, BATCH)):
            # The template writes any start token itself.
            encodings = self._backend.encode_batch([text for _, text, _ in batch], add_special_tokens=False)
            for (place, text, replies), encoding in zip(batch, encodings, strict=True):
                ids = np.array(encoding.ids, np.int32)
                starts, stops = np.array(encoding.offsets).reshape(-1, 2).T
                scored = np.zeros(len(ids), bool)
                for reply in replies:
                    # A token that begins in the heading counts, unless it takes only white space from the reply.
                    solid = reply.stop - len(text[reply.start : reply.stop].lstrip())
                    inside = (starts >= reply.start) & (stops > reply.start)
                    scored |= (inside | (stops > solid)) & (starts < reply.stop)
                    closing = ids[(stops > reply.closing) & (starts < reply.stop)]
                    self.stops.update(closing.tolist() if len(closing) == 1 else ())
                scored[:1] = False
                yield place, Chat(ids, scored)

    def _render(self, chat: Conversation, place: str) -> tuple[str, list[Reply]]:
        try:
            text, replies = self._template.replies(chat.messages, chat.options)
        except TemplateError as error:
            raise InputError(f"{place}: {error}") from None
        turns = [index for index, message in enumerate(chat.messages) if message["role"] == "assistant"]
        if not self.example and turns:
            self.example = chat.messages[: turns[0]]
        return text, [
            reply
            for turn, reply in zip(turns, replies, strict=True)
            if turn >= chat.first and _is_trained(chat.messages[turn])
        ]


def _is_trained(message: Message) -> bool:
    """An empty reply would teach the model to say nothing."""
    said = message["content"].strip() or any(message.get(name) for name in EXTRAS)
    return bool(said) and message.get("weight", 1) != 0


def read_template(name: object) -> str:
    """`data.template`: a template itself, a file that has one, or a model."""
    if isinstance(name, str) and ("{{" in name or "{%" in name):
        return name
    if not isinstance(name, str | os.PathLike):
        raise InputError(
            f"data.template={name} is no name. Give a .jinja file, or a model that has a template."
        )
    path = Path(name).expanduser()
    if path.suffix.lower() in (".jinja", ".j2", ".jinja2", ".txt") or (
        path.is_file() and path.suffix != ".json"
    ):
        try:
            return path.read_text("utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise InputError(f"data.template={name} cannot be read: {error}. Name a UTF-8 file.") from None
    other = as_transformers(pretrained_tokenizer("data.template", name))
    if not other.chat_template:
        raise InputError(f"data.template={name} has no chat template. Name an instruction-tuned model.")
    return str(other.get_chat_template())


def chat_tokenizer(name: object, template: object, saved: str | None) -> tuple[Pretrained, Template]:
    tokenizer = pretrained_tokenizer("data.tokenizer", name) if saved is None else from_json(saved)
    if not isinstance(tokenizer, Pretrained):
        raise InputError("These weights were not trained with a tokenizer.json, which data=chat needs.")
    if not tokenizer.files and saved is not None and name is not None:  # from a run that kept no template
        named = pretrained_tokenizer("data.tokenizer", name)
        tokenizer = named if named.backend.get_vocab() == tokenizer.backend.get_vocab() else tokenizer
    if template is not None:
        tokenizer.files["chat_template.jinja"] = read_template(template)
    tokenizer.chat = True
    tokenizer.stops = []
    return tokenizer, Template(tokenizer)


def hold_out(chats: list[Chat], fraction: float) -> tuple[list[Chat], list[Chat]]:
    """By a hash of each, so that a sorted file gives a fair sample, and copies stay on one side."""
    hashes = [zlib.crc32(chat.ids.astype("<i4").tobytes()) for chat in chats]
    ranked = sorted(hashes)
    limit = ranked[min(max(1, round(fraction * len(chats))), len(chats) - 1)]
    limit = limit if limit > ranked[0] else next((each for each in ranked if each > limit), 0)
    count = max(1, int(fraction * len(chats)))
    # Where all are copies of one, the last are held out.
    held = [each < limit if limit else index >= len(chats) - count for index, each in enumerate(hashes)]
    return (
        [chat for chat, out in zip(chats, held, strict=True) if not out],
        [chat for chat, out in zip(chats, held, strict=True) if out],
    )


def chat(
    path: str | None = None,
    tokenizer: str | None = None,
    context: int = 1024,
    val_fraction: float = 0.1,
    val_path: str | None = None,
    pack: bool = True,
    template: str | None = None,
    encoding: str | None = None,
    tokenizer_json: str | None = None,
    test_path: str | None = None,
) -> Data:
    context = whole("data.context", context)
    val_fraction = number("data.val_fraction", val_fraction, below=1)
    pack = flag("data.pack", pack)
    loaded, layout = chat_tokenizer(tokenizer, template, tokenizer_json)
    reader = Reader(layout, loaded, context, encoding)
    files = find_data("data.path", path, RECORDS, TRAINING)
    val_files = []
    held_out = []
    if val_path is not None:
        val_files = find_data("data.val_path", val_path, RECORDS, (*VALIDATION, *TRAINING))
        held_out = reader.read("data.val_path", val_path, val_files)
    test_files = [] if test_path is None else find_data("data.test_path", test_path, RECORDS, TESTING)
    chats = reader.read("data.path", path, without(files, [*val_files, *test_files], "data"))
    if val_path is None and val_fraction:
        if len(chats) < 2:
            raise InputError(f"data.path={path} has too few conversations to split. Set data.val_fraction=0.")
        chats, held_out = hold_out(chats, val_fraction)
    loaded.stops = sorted(reader.stops)
    if not loaded.stops:
        log.warning(
            "The chat template ends a reply with several tokens of this vocabulary, so generation will not stop "
            "by itself. Set data.template to one that writes {{ eos_token }} there."
        )

    train = Chats(chats, context, pack)
    val = Chats(held_out, context, pack) if held_out else None
    replies = sum(int(chat.scored.sum()) for chat in chats)
    filled = f" They fill {train.tokens / len(train) / context:.1%} of {len(train):,} packs." if pack else ""
    log.info(
        f"{len(chats):,} conversations have {train.tokens:,} tokens, {replies:,} of them in replies.{filled}"
    )
    info: dict[str, Any] = {
        "vocab_size": len(loaded),
        "context": context,
        "tokenizer": loaded,
        "packed": pack,
    }
    if reader.example:
        info["example"] = reader.example
    test = Chats(reader.read("data.test_path", test_path, test_files), context, pack) if test_files else None
    return Data(train, val, test=test, collate=partial(pad, packed=pack), info=info)
