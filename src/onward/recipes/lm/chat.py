"""`data=chat`: conversations under the model's own template, with the loss on the replies alone."""

import copy
import datetime
import json
import logging
import os
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from onward import Data, InputError
from onward.errors import abridge
from onward.recipes.chat_template import Template, dated, is_dated
from onward.recipes.checks import flag, number, whole
from onward.recipes.huggingface import pretrained_tokenizer
from onward.recipes.lm.chat_reader import Chat, Reader, Tokenized
from onward.recipes.lm.earlier_chats import EarlierTemplate
from onward.recipes.lm.packing import best_fit
from onward.recipes.lm.prompting import Prompts, of_chats
from onward.recipes.lm.records import Splits, find_data, find_splits, records
from onward.recipes.text_files import Record, TextFiles
from onward.recipes.tokenizers import Pretrained, as_transformers, from_json
from onward.recipes.windows import PADDING, digest

log = logging.getLogger(__name__)

CONTEXT = 1024
DAY = datetime.date(2024, 7, 26)  # what Llama 3's templates print where they have no clock


class Chats:
    """Each sample is `(inputs, targets, positions)`, for one conversation or for a pack of them."""

    prompts: Callable[[], Prompts]
    numbers: list[int]  # of each chat's record, in its files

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

    def prediction_columns(self, indices: list[int]) -> dict[str, list[int]]:
        return {"index": [self.numbers[self.packs[index][0]] for index in indices]}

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


def report(key: str, path: object, read: list[Tokenized], context: int, *, truncate: bool) -> None:
    """Tell what is cut or left out. Without `truncate`, most of the conversations must fit."""
    if not read:
        raise InputError(f"{key}={path} is empty. Name a file that has conversations in it.")
    long = [each for each in read if each.length is None or each.length > context]
    lengths = [each.length for each in long if each.length]
    too_long = f"longer than data.context={context}"
    cure = "Raise data.context, or split them."
    if long and len(lengths) == len(long):
        cure = f"data.context={max(lengths)} would keep them whole."

    def counted(found: list[Tokenized], what: str, advice: str) -> str:
        places = abridge([each.place for each in found], 3)
        return f"{len(found):,} of {len(read):,} conversations in {key} {what} ({places}). {advice}"

    if not truncate and 2 * len(long) > len(read):
        raise InputError(counted(long, f"are {too_long}", f"{cure} To cut them, set data.truncate=true."))
    cut = [each for each in long if each.chats]
    beyond = [each for each in long if not each.chats]
    silent = [each for each in read if each.length == 0]
    reports = [
        counted(found, what, advice)
        for found, what, advice in (
            (cut, f"are {too_long}, and are truncated", cure),
            (beyond, f"are {too_long}, have no reply tokens within it, and are left out", cure),
            (silent, "have no reply tokens, and are left out", "Give each a turn of the assistant."),
        )
        if found
    ]
    if not any(each.chats for each in read):
        raise InputError(" ".join(reports))
    for text in reports:
        log.warning(text, extra={"kept": True})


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


def chat_tokenizer(name: object, template: object, saved: str | None) -> Pretrained:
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
    return tokenizer


def set_date(tokenizer: Pretrained, day: datetime.date, *, replace: bool) -> None:
    for name, text in tokenizer.files.items():
        if name.endswith(".jinja") and (replace or not is_dated(text)):
            tokenizer.files[name] = dated(text, day)


def hold_out(hashes: Mapping[int, int], fraction: float) -> set[int]:
    """Records by a hash of each, so that a sorted file gives a fair sample, and copies stay on one side."""
    if len(hashes) < 2 or not fraction:
        return set()
    ranked = sorted(hashes.values())
    limit = ranked[min(max(1, round(fraction * len(ranked))), len(ranked) - 1)]
    limit = limit if limit > ranked[0] else next((each for each in ranked if each > limit), 0)
    if not limit:  # all are copies of one
        return set(list(hashes)[-max(1, int(fraction * len(ranked))) :])
    return {index for index, each in hashes.items() if each < limit}


def validation(read: list[Tokenized], fraction: float, earlier: Mapping[int, int]) -> set[int]:
    """The records to hold out. `earlier` has the hashes by which a run of an earlier release split some of them."""
    usable = {index for index, each in enumerate(read) if each.chats}
    if len(usable) < 2:
        raise InputError("data.path has too few conversations to split. Set data.val_fraction=0.")
    # Those that are too long count too, so that data.context moves no other.
    keys = {index: each.key for index, each in enumerate(read) if each.length != 0 and index not in earlier}
    held = hold_out(earlier, fraction) | hold_out(keys, fraction)
    if usable & held and usable - held:
        return held
    return hold_out({index: read[index].key for index in sorted(usable)}, fraction)


class Earlier(NamedTuple):
    """How a run of an earlier release read the data."""

    day: datetime.date
    hashes: dict[int, int]
    same: bool  # it was this very data


def read_as_before(
    tokenizer: Pretrained, given: Callable[[], Iterable[Record]], before: Mapping[str, Any]
) -> Earlier:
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
        read = list(Reader(EarlierTemplate(tokenizer), before["context"]).read(given()))
        kept = {index: each.chats[0] for index, each in enumerate(read) if each.chats}
        hashes = {index: zlib.crc32(each.ids.astype("<i4").tobytes()) for index, each in kept.items()}
        held = hold_out(hashes, before["val_fraction"])
        train = [each for index, each in kept.items() if index not in held]
        if train and Chats(train, before["context"], before["pack"]).fingerprint == before.get("fingerprint"):
            return Earlier(day, hashes, True)
        tried.append(Earlier(day, hashes, False))
    return tried[0]


def chat(
    path: str | None = None,
    tokenizer: str | None = None,
    context: int = CONTEXT,
    val_fraction: float = 0.1,
    val_path: str | None = None,
    pack: bool = True,
    template: str | None = None,
    encoding: str | None = None,
    tokenizer_json: str | None = None,
    test_path: str | None = None,
    split: str | None = None,
    date: str | None = None,
    truncate: bool = False,
) -> Data:
    arguments = dict(locals())
    context = whole("data.context", context)
    val_fraction = number("data.val_fraction", val_fraction, below=1)
    pack = flag("data.pack", pack)
    truncate = flag("data.truncate", truncate) or context != CONTEXT
    try:
        day = None if date is None else datetime.date.fromisoformat(str(date))
    except ValueError:
        raise InputError(f"data.date={date} is no date. Write it as {DAY}.") from None
    loaded = chat_tokenizer(tokenizer, template, tokenizer_json)
    files = find_splits(path, val_path, test_path, split)
    earlier = None
    if isinstance(loaded.split, dict):
        if (
            loaded.split.get("val_fraction")
            and val_path is None
            and split is None
            and files != (files.train, [], [])
        ):
            # It knew of no splits among its files, so it may have trained on those for validation and testing.
            test_files = files.test if test_path is not None else []
            whole_path = [file for file in find_data("data.path", path) if file not in test_files]
            given = partial(records, "data.path", path, encoding, whole_path)
            if read_as_before(loaded, given, {"context": context, "pack": pack, **loaded.split}).same:
                files = Splits(whole_path, [], test_files)
        before = {
            "context": context,
            "val_fraction": 0 if files.val else val_fraction,
            "pack": pack,
            **loaded.split,
        }
        earlier = read_as_before(loaded, partial(records, "data.path", path, encoding, files.train), before)
        loaded.split = {**before, "day": earlier.day.isoformat()}
    loaded.split = loaded.split or "messages"
    set_date(loaded, day or (earlier.day if earlier else DAY), replace=day is not None)
    same = bool(earlier and earlier.same)
    reader = Reader(Template(loaded, lenient=same), context)

    def read(key: str, named: object, found: list[Path]) -> dict[int, Tokenized]:
        tokenized = list(reader.read(records(key, named, encoding, found)))
        report(key, named, tokenized, context, truncate=truncate or same or found is not files.train)
        return dict(enumerate(tokenized))

    val = read("data.val_path", val_path or path, files.val) if files.val else {}
    train = read("data.path", path, files.train)
    if not files.val and val_fraction:
        held = validation(list(train.values()), val_fraction, earlier.hashes if earlier else {})
        val = {index: train.pop(index) for index in sorted(held)}
    loaded.stops = reader.stops()
    if not loaded.stops:
        log.warning(
            "The chat template ends a reply with several tokens of this vocabulary, so generation will not stop "
            "by itself. Set data.template to one that writes {{ eos_token }} there.",
            extra={"kept": True},
        )
    try:
        test = read("data.test_path", test_path or path, files.test) if files.test else {}
    except InputError as error:
        if test_path is not None:
            raise
        test = {}  # a benchmark often withholds its replies
        log.warning(f"data.path's test split is not scored. {error}", extra={"kept": True})

    def dataset(found: dict[int, Tokenized], sources: list[Path]) -> Any:
        if not found:
            return None
        chats = Chats([chat for each in found.values() for chat in each.chats], context, pack)
        chats.numbers = [index for index, each in found.items() for _ in each.chats]
        chats.prompts = partial(
            of_chats, TextFiles("data.path", path, encoding, "", sources), loaded, set(found)
        )
        return chats

    chats = dataset(train, files.train)
    replies = sum(int(chat.scored.sum()) for each in train.values() for chat in each.chats)
    filled = f" They fill {chats.tokens / len(chats) / context:.1%} of {len(chats):,} packs." if pack else ""
    count = sum(bool(each.chats) for each in train.values())
    log.info(f"{count:,} conversations have {chats.tokens:,} tokens, {replies:,} of them in replies.{filled}")
    info: dict[str, Any] = {
        "vocab_size": len(loaded),
        "context": context,
        "tokenizer": loaded,
        "packed": pack,
    }
    if reader.example:
        info["example"] = reader.example
    val_set = dataset(val, files.val or files.train)
    data = Data(chats, val_set, test=dataset(test, files.test), collate=partial(pad, packed=pack), info=info)
    if tokenizer_json is None:
        data.rebuild = partial(_with_earlier_split, arguments)  # type: ignore[attr-defined]
    return data


def _with_earlier_split(arguments: Mapping[str, Any], saved: str | None) -> Data | None:
    """For a job with a tokenizer of its own, that carries on from a run of an earlier release."""
    if saved is None or not saved.startswith('{"type": "pretrained"'):
        return None
    earlier = json.loads(saved)
    if not isinstance(split := getattr(from_json(saved), "split", None), dict):
        return None
    own = pretrained_tokenizer("data.tokenizer", arguments["tokenizer"])
    own.split = split
    if (added := earlier["tokenizer"]["added_tokens"]) != json.loads(own.backend.to_str())["added_tokens"]:
        own.split = {"added_tokens": added, **split}
    return chat(**{**arguments, "tokenizer_json": own.to_json()})
