"""`data=corpus`: a weighted mixture of sources of any size, tokenized once and packed."""

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from onward import Data, InputError
from onward.recipes.checks import flag, number, whole
from onward.recipes.huggingface import pretrained_tokenizer
from onward.recipes.lm.cache import digest
from onward.recipes.lm.preparing import NOT_PREPARED, check_only
from onward.recipes.lm.prompting import of_documents, of_packs
from onward.recipes.lm.rows import Packs, Rows, held_out_documents, open_packs
from onward.recipes.lm.sources import Texts, read_sources
from onward.recipes.lm.tokenizing import Tokens
from onward.recipes.mixture import Mixture
from onward.recipes.paths import expand
from onward.recipes.tokenizers import Pretrained, from_json


def cache_folder(cache: str | None) -> Path:
    if cache is None:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "onward", "corpus")
    folder = expand("data.cache", cache).absolute()
    if os.path.exists(folder) and not os.path.isdir(folder):
        raise InputError(f"data.cache={cache} is not a folder. Name one, which need not exist yet.")
    return folder


def corpus(
    sources: Mapping[str, Mapping[str, Any] | None] | None = None,
    tokenizer: str | None = None,
    context: int = 1024,
    val_fraction: float | None = None,
    separate: bool = False,
    cache: str | None = None,
    tokenizer_json: str | None = None,
) -> Data:
    context = whole("data.context", context)
    val_fraction = None if val_fraction is None else number("data.val_fraction", val_fraction, below=1)
    separate = flag("data.separate", separate)
    folder = cache_folder(cache)
    chosen = read_sources(sources, hold_out=val_fraction != 0)
    loaded = (
        pretrained_tokenizer("data.tokenizer", tokenizer)
        if tokenizer_json is None
        else from_json(tokenizer_json)
    )
    if not isinstance(loaded, Pretrained) or loaded.end is None:
        raise InputError(
            "These weights have no tokenizer with an end-of-text token. Use the data they were trained on."
        )
    info = {"vocab_size": len(loaded), "context": context, "tokenizer": loaded, "packed": separate}
    unchecked = [
        texts for source in chosen for texts in (source.train, source.val, source.test) if texts is not None
    ]

    def check_all() -> None:
        while unchecked:
            unchecked.pop(0).check()

    if check_only.get():
        check_all()
        return Data(NOT_PREPARED, info=info)

    rows = Rows(loaded, context, separate)
    vocabulary = digest(loaded.backend.to_str(), loaded.start, loaded.end)

    def tokenize(texts: Texts, key: str) -> Tokens:
        check_all()  # a mistake in the last source must not wait for the first to be tokenized
        return Tokens(folder / f"tokens-{key}", texts, loaded)

    def packs(texts: Texts, fraction: float | None) -> tuple[Packs, Packs | None]:
        key = digest(texts.content(folder), texts.settings, vocabulary)
        place = folder / f"packs-{digest(key, context, fraction)}"
        kept, held_out = open_packs(place, texts, partial(tokenize, texts, key), rows, fraction)
        documents = partial(of_documents, texts.reader, texts.unit, loaded)
        kept.prompts = documents
        if held_out:
            held_out.prompts = lambda: documents(held_out_documents(tokenize(texts, key), texts, fraction))
        return kept, held_out

    train = {}
    val = {}
    for source in chosen:
        train[source.name], held_out = packs(source.train, val_fraction if source.val is None else 0.0)
        if source.val is not None:
            held_out, _ = packs(source.val, 0.0)
        if held_out is not None:
            val[source.name] = held_out
    test = {source.name: packs(source.test, 0.0)[0] for source in chosen if source.test is not None}
    mixture = Mixture(train, [source.weight for source in chosen])
    mixture.prompts = of_packs  # type: ignore[attr-defined]
    return Data(mixture, val or None, test=test or None, collate=rows, info=info)
