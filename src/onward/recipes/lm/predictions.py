"""What `onward predict` writes for a language model."""

import sys
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from onward import InputError
from onward.recipes import generation
from onward.recipes.checks import pair
from onward.recipes.generation import Prompt
from onward.recipes.lm.prompting import PACKED
from onward.recipes.windows import PADDING


def columns(
    model: nn.Module, batch: Any, tokenizer: Any, info: Mapping[str, Any], tokens: int | None
) -> dict[str, list[Any]]:
    context = info.get("context")
    found: dict[str, list[Any]] = {}
    if isinstance(batch, Mapping) and "prompts" in batch:
        ids = [each.tolist() for each in batch["prompts"]]
        prompts = list(map(Prompt, ids, batch.get("stops") or [None] * len(ids)))
    else:
        prompts, found = _of_rows(batch, tokenizer)
    longest = max(len(each.ids) for each in prompts), "A sample"
    length, place = longest if found else batch.get("longest", longest)
    generation.require_fit(
        model, context, length, place, chat=any(each.stops is not None for each in prompts)
    )
    vocabulary = tokenizer or range(info.get("vocab_size") or sys.maxsize)
    with generation.as_served(model):
        drawn = [
            generation.complete(model, vocabulary, each, tokens=tokens, context=context) for each in prompts
        ]
    if tokenizer is None:
        found["tokens"] = [each.ids for each in drawn]
    else:
        found["text"] = [each.text for each in drawn]
    if generation.can_generate(model) or generation.ends_of(tokenizer, None):  # or only the length ends one
        found["finish_reason"] = [each.finish_reason for each in drawn]
    return found


def _of_rows(batch: Any, tokenizer: Any) -> tuple[list[Prompt], dict[str, list[Any]]]:
    """For data that has only its tokens."""
    listed = isinstance(batch, tuple | list)
    inputs, targets = pair("next_token", batch[:2] if listed else batch)
    if listed and len(batch) == 3 and (((batch[2] == 0).cumsum(1) > 1) & (targets != PADDING)).any():
        raise InputError(PACKED)
    chat = generation.is_chat(tokenizer)
    cuts = [split_row(*row, chat=chat) for row in zip(inputs, targets, strict=True)]
    prompts = [Prompt(ids, () if chat else None) for ids, _ in cuts]
    found = {"prompt": [generation.verbatim(tokenizer, ids) if tokenizer else ids for ids, _ in cuts]}
    if chat:
        ends = generation.ends_of(tokenizer, None)
        replies = [ids[:-1] if ids[-1] in ends else ids for _, ids in cuts]
        found["reference"] = [generation.verbatim(tokenizer, ids) for ids in replies]
    return prompts, found


def split_row(inputs: Tensor, targets: Tensor, *, chat: bool) -> tuple[list[int], list[int]]:
    """A row's inputs without their padding; or of a chat, those before its last reply, and that reply."""
    scored = (targets != PADDING).tolist()
    end = max((place + 1 for place, counts in enumerate(scored) if counts), default=len(scored))
    start = end - 1
    while chat and start and scored[start - 1]:
        start -= 1
    return inputs[: start + 1].tolist(), targets[start:end].clamp(min=0).tolist()
