"""`data=corpus`: a weighted mixture of sources of any size, tokenized once and packed."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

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

UNSET = ("path", "split", "val_path", "test_path", "document", "encoding")
DEFAULTS: dict[str, Any] = {"weight": 1, "field": "text", **dict.fromkeys(UNSET)}
LABELS = {"path": "{}", "val_path": "{}'s validation files", "test_path": "{}'s test files"}


def _read_source(
    name: str, given: object, hold_out: bool, as_before: bool
) -> tuple[float, dict[str, Source]]:
    """Its weight, and those of its path, val_path and test_path that have files."""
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
    weight = number(f"{section}.weight", options.pop("weight"))
    sets = open_sets(**options, section=section)
    if as_before:
        upgrade.read_as_before(sets)
    first, *others = (file.path for file in sets["path"].files)
    if hold_out and "val_path" not in sets and not others:  # nothing can be held out of one document
        unit = options["document"] or default_unit(first)
        if unit == "file" and (options["document"] is None or first.stat().st_size > PIECE):
            for texts in sets.values():
                texts.unit = "block"
    return weight, {key: Source(texts, LABELS[key].format(name)) for key, texts in sets.items()}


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
    special_tokens: Sequence[str] = (),
) -> Data:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "onward", "corpus")
    folder = usual if cache is None else expand("data.cache", cache).absolute()
    if os.path.exists(folder) and not os.path.isdir(folder):
        raise InputError(f"data.cache={folder} is not a folder. Name one, which need not exist yet.")
    entries = sources.items() if isinstance(sources, Mapping) else ()
    if not (given := {str(name): each for name, each in entries if each is not None}):
        raise InputError("data.sources names no source. Give each a name, as in data.sources.web.path=PATH.")
    weights = {}
    sets = {}
    for name in sorted(given):  # so that the order in a config or a command does not matter
        weights[name], sets[name] = _read_source(name, given[name], val_fraction != 0, as_before)
    if not any(weights.values()):
        raise InputError("Every weight in data.sources is 0. Raise one, to have something to train on.")
    loaded = data_tokenizer(tokenizer, tokenizer_json, special_tokens)
    if loaded.end is None:
        raise InputError(
            "These weights' tokenizer has no end-of-text token. Use the data they were trained on."
        )
    info = {"vocab_size": len(loaded), "context": context, "tokenizer": loaded}
    info |= {"packed": separate, "chat": False}
    unchecked = [source for each in sets.values() for source in each.values()]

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

    def packs(source: Source, fraction: float | None = 0.0) -> tuple[Packs, Packs | None]:
        key = source.key(folder, vocabulary)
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
    for name, each in sets.items():
        train[name], held_out = packs(each["path"], 0.0 if "val_path" in each else val_fraction)
        if "val_path" in each:
            held_out, _ = packs(each["val_path"])
        if held_out is not None:
            val[name] = held_out
        if "test_path" in each:
            test[name], _ = packs(each["test_path"])
    mixture = Mixture(train, weights)
    mixture.prompts = of_packs  # type: ignore[attr-defined]
    return Data(mixture, val or None, test=test or None, collate=rows, info=info)
