"""`data=chat`: conversations under the model's own template, with the loss on the replies alone."""

import datetime
import logging
import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from onward import Data, InputError
from onward.errors import abridge
from onward.recipes.chat_template import DAY, Template, set_date
from onward.recipes.checks import Count, Fraction, checked
from onward.recipes.files import open_sets
from onward.recipes.huggingface import add_special_tokens, data_tokenizer, pretrained_tokenizer
from onward.recipes.lm import upgrade
from onward.recipes.lm.chat_tokens import Chats, Reader, Tokenized, hold_out
from onward.recipes.prompts import of_chats
from onward.recipes.text_files import RECORDS, TextFiles
from onward.recipes.tokenizers import Pretrained, as_transformers
from onward.recipes.windows import PADDING

log = logging.getLogger(__name__)

CONTEXT = 1024


def pad(samples: list[tuple[Tensor, Tensor, Tensor]], packed: bool) -> tuple[Tensor, ...]:
    """Pad on the right, where a causal model never looks. In a pack, the padding is a document of its own."""
    ids, scored, places = map(list, zip(*samples, strict=True))
    inputs = pad_sequence(ids, batch_first=True)
    targets = pad_sequence(scored, batch_first=True, padding_value=PADDING)
    positions = [torch.cat([each, torch.arange(inputs.size(1) - len(each))]) for each in places]
    return (inputs, targets, torch.stack(positions)) if packed else (inputs, targets)


def report(key: str, read: list[Tokenized], context: int, *, truncate: bool) -> None:
    """Tell what is cut or left out. Without `truncate`, most of the conversations must fit."""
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


def chat_tokenizer(
    name: object, template: object, saved: str | None, special_tokens: object = None
) -> Pretrained:
    tokenizer = data_tokenizer(name, saved)
    if not tokenizer.files and saved is not None and name is not None:  # from a run that kept no template
        named = pretrained_tokenizer("data.tokenizer", name)
        tokenizer = named if named.backend.get_vocab() == tokenizer.backend.get_vocab() else tokenizer
    add_special_tokens(tokenizer, special_tokens)
    if template is not None:
        tokenizer.files["chat_template.jinja"] = read_template(template)
    tokenizer.chat = True
    tokenizer.stops = []
    return tokenizer


def validation(read: list[Tokenized], fraction: float, earlier: Mapping[int, int]) -> set[int]:
    """The records to hold out. `earlier` has the hashes of the tokens, for those that are split by them."""
    usable = {index for index, each in enumerate(read) if each.chats}
    if len(usable) < 2:
        raise InputError("data.path has too few conversations to split. Set data.val_fraction=0.")
    # Those that are too long count too, so that data.context moves no other.
    keys = {index: each.key for index, each in enumerate(read) if each.length != 0 and index not in earlier}
    held = hold_out(earlier, fraction) | hold_out(keys, fraction)
    if usable & held and usable - held:
        return held
    return hold_out({index: read[index].key for index in sorted(usable)}, fraction)


@checked("data")
def chat(
    path: str | None = None,
    tokenizer: str | None = None,
    context: Count = CONTEXT,
    val_fraction: Fraction = 0.1,
    val_path: str | None = None,
    pack: bool = True,
    template: str | None = None,
    encoding: str | None = None,
    tokenizer_json: str | None = None,
    test_path: str | None = None,
    split: str | None = None,
    date: str | None = None,
    truncate: bool = False,
    as_before: bool = False,
    special_tokens: Sequence[str] = (),
    keep: Sequence[str] | str = (),
) -> Data:
    arguments = dict(locals())
    try:
        day = None if date is None else datetime.date.fromisoformat(str(date))
    except ValueError:
        raise InputError(f"data.date={date} is no date. Write it as {DAY}.") from None
    loaded = chat_tokenizer(tokenizer, template, tokenizer_json, special_tokens)
    sets = open_sets(path, val_path, test_path, split, encoding, field="", suffixes=RECORDS)
    if as_before:
        upgrade.read_as_before(sets)
    settings = {"context": context, "val_fraction": val_fraction, "pack": pack}
    sets, earlier_day, hashes, same = upgrade.chat_split(loaded, sets, split, settings)
    loaded.split = loaded.split or "messages"
    set_date(loaded, day or earlier_day, replace=day is not None)
    reader = Reader((upgrade.LenientTemplate if same else Template)(loaded), context)

    def read(key: str) -> dict[int, Tokenized]:
        if key not in sets:
            return {}
        if not (found := list(reader.read(sets[key].records()))):
            raise sets[key].empty("conversations")
        report(
            f"data.{key}", found, context, truncate=truncate or same or context != CONTEXT or key != "path"
        )
        return dict(enumerate(found))

    def dataset(found: dict[int, Tokenized], texts: TextFiles) -> Chats:
        chats = Chats([chat for each in found.values() for chat in each.chats], context, pack)
        chats.numbers = [index for index, each in found.items() for _ in each.chats]
        chats.prompts = partial(of_chats, texts, loaded, set(found), keep)
        return chats

    val = read("val_path")
    train = read("path")
    if not val and val_fraction:
        held = validation(list(train.values()), val_fraction, hashes)
        val = {index: train.pop(index) for index in sorted(held)}
    loaded.stops = reader.stops()
    if not loaded.stops:
        log.warning(
            "The chat template ends a reply with several tokens of this vocabulary, so generation will not stop "
            "by itself. Set data.template to one that writes {{ eos_token }} there.",
            extra={"kept": True},
        )
    try:
        test = read("test_path")
    except InputError as error:
        if test_path is not None:
            raise
        test = {}  # a benchmark often withholds its replies
        log.warning(f"data.path's test split is not scored. {error}", extra={"kept": True})

    chats = dataset(train, sets["path"])
    replies = sum(int(chat.scored.sum()) for each in train.values() for chat in each.chats)
    filled = f" They fill {chats.tokens / len(chats) / context:.1%} of {len(chats):,} packs." if pack else ""
    count = sum(bool(each.chats) for each in train.values())
    log.info(f"{count:,} conversations have {chats.tokens:,} tokens, {replies:,} of them in replies.{filled}")
    info: dict[str, Any] = {"vocab_size": len(loaded), "context": context, "tokenizer": loaded}
    info |= {"packed": pack, "chat": True}
    if reader.example:
        info["example"] = reader.example
    val_set = dataset(val, sets.get("val_path", sets["path"])) if val else None
    test_set = dataset(test, sets["test_path"]) if test else None
    data = Data(chats, val_set, test=test_set, collate=partial(pad, packed=pack), info=info)
    if tokenizer_json is None:  # a script builds its data before the trainer has found its checkpoint
        again = partial(chat, **arguments)
        data.rebuild = partial(upgrade.with_chat_split, again, tokenizer)  # type: ignore[attr-defined]
    return data
