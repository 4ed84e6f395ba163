"""`data=corpus`: a weighted mixture of sources of any size, tokenized once and packed."""

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from onward import Data, InputError
from onward.errors import suggest
from onward.recipes.checks import Count, Fraction, checked, number
from onward.recipes.files import expand, open_sets
from onward.recipes.huggingface import data_tokenizer
from onward.recipes.lm import upgrade
from onward.recipes.lm.cache import NOT_PREPARED, check_only, digest
from onward.recipes.lm.packing import Packs, Rows, held_out_documents, open_packs
from onward.recipes.lm.tokenizing import Source, Tokens
from onward.recipes.mixture import Mixture
from onward.recipes.prompts import of_documents, of_packs
from onward.recipes.text_files import PIECE, default_unit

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
LABELS = {"path": "{}", "val_path": "{}'s validation files", "test_path": "{}'s test files"}


class Share(NamedTuple):
    """One entry of `data.sources`. It has `sources` under those of path, val_path and test_path that have files."""

    weight: float
    encoding: str | None
    sources: dict[str, Source]


def _shares(sources: object, hold_out: bool, as_before: bool) -> dict[str, Share]:
    """In the order of their names, so that the order in a config or a command does not matter."""
    entries = sources.items() if isinstance(sources, Mapping) else ()
    if not (given := {str(name): each for name, each in entries if each is not None}):
        raise InputError("data.sources names no source. Give each a name, as in data.sources.web.path=PATH.")
    shares = {name: _share(name, given[name], hold_out, as_before) for name in sorted(given)}
    if not any(share.weight for share in shares.values()):
        raise InputError("Every weight in data.sources is 0. Raise one, to have something to train on.")
    return shares


def _share(name: str, given: object, hold_out: bool, as_before: bool) -> Share:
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
    names = "path", "val_path", "test_path", "split", "encoding", "field"
    sets = open_sets(**{each: options[each] for each in names}, unit=options["document"], section=section)
    if as_before:
        upgrade.read_as_before(sets)
    first, *others = (file.path for file in sets["path"].files)
    if hold_out and "val_path" not in sets and not others:  # nothing can be held out of one document
        unit = options["document"] or default_unit(first)
        if unit == "file" and (options["document"] is None or first.stat().st_size > PIECE):
            for texts in sets.values():
                texts.unit = "block"
    sources = {key: Source(texts, LABELS[key].format(name)) for key, texts in sets.items()}
    return Share(weight, options["encoding"], sources)


def _cache_folder(cache: str | None) -> Path:
    if cache is None:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "onward", "corpus")
    folder = expand("data.cache", cache).absolute()
    if os.path.exists(folder) and not os.path.isdir(folder):
        raise InputError(f"data.cache={cache} is not a folder. Name one, which need not exist yet.")
    return folder


@checked("data")
def corpus(
    sources: Mapping[str, Mapping[str, Any] | None] | None = None,
    tokenizer: str | None = None,
    context: Count = 1024,
    val_fraction: Fraction | None = None,
    separate: bool = False,
    cache: str | None = None,
    tokenizer_json: str | None = None,
    as_before: bool = False,
) -> Data:
    folder = _cache_folder(cache)
    shares = _shares(sources, val_fraction != 0, as_before)
    loaded = data_tokenizer(tokenizer, tokenizer_json)
    if loaded.end is None:
        raise InputError(
            "These weights' tokenizer has no end-of-text token. Use the data they were trained on."
        )
    info = {"vocab_size": len(loaded), "context": context, "tokenizer": loaded}
    info |= {"packed": separate, "chat": False}
    unchecked = [source for share in shares.values() for source in share.sources.values()]

    def check_all() -> None:
        while unchecked:
            unchecked.pop(0).check()

    if check_only.get():
        check_all()
        return Data(NOT_PREPARED, info=info)

    rows = Rows(loaded, context, separate)
    vocabulary = digest(loaded.backend.to_str(), loaded.start, loaded.end)

    def tokenize(source: Source, key: str) -> Tokens:
        check_all()  # a mistake in the last source must not wait for the first to be tokenized
        return Tokens(folder / f"tokens-{key}", source, loaded)

    def packs(share: Share, name: str, fraction: float | None = 0.0) -> tuple[Packs, Packs | None]:
        source = share.sources[name]
        key = source.key(folder, share.encoding, vocabulary)
        tokens = partial(tokenize, source, key)
        place = folder / f"packs-{digest(key, context, fraction)}"
        kept, held_out = open_packs(place, source, tokens, rows, fraction)
        kept.prompts = documents = partial(of_documents, source.texts, loaded)
        if held_out:
            held_out.prompts = lambda: documents(held_out_documents(tokens(), fraction))
        return kept, held_out

    train = {}
    val = {}
    test = {}
    for name, share in shares.items():
        train[name], held_out = packs(share, "path", 0.0 if "val_path" in share.sources else val_fraction)
        if "val_path" in share.sources:
            held_out, _ = packs(share, "val_path")
        if held_out is not None:
            val[name] = held_out
        if "test_path" in share.sources:
            test[name], _ = packs(share, "test_path")
    mixture = Mixture(train, [share.weight for share in shares.values()])
    mixture.prompts = of_packs  # type: ignore[attr-defined]
    return Data(mixture, val or None, test=test or None, collate=rows, info=info)
