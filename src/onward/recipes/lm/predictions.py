"""What `onward predict` writes for a language model."""

import sys
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from onward.recipes.checks import pair
from onward.recipes.generation import complete, is_chat
from onward.recipes.windows import PADDING


def columns(
    model: nn.Module, batch: Any, tokenizer: Any, info: Mapping[str, Any], tokens: int | None
) -> dict[str, list[Any]]:
    columns: dict[str, list[Any]] = {}
    if isinstance(batch, Mapping) and "prompts" in batch:
        prompts = [each.tolist() for each in batch["prompts"]]
    else:
        rows = zip(*pair("next_token", batch[:2] if isinstance(batch, tuple | list) else batch), strict=True)
        cuts = [split_row(inputs, targets, chat=is_chat(tokenizer)) for inputs, targets in rows]
        prompts = [prompt for prompt, _ in cuts]
        columns["prompt"] = [tokenizer.decode(each) for each in prompts] if tokenizer else prompts
        if is_chat(tokenizer):
            columns["reference"] = [tokenizer.decode(reply) for _, reply in cuts]
    vocabulary = tokenizer or range(info.get("vocab_size") or sys.maxsize)
    options: dict[str, Any] = {"tokens": tokens, "context": info.get("context")}
    drawn = [complete(model, vocabulary, prompt, **options) for prompt in prompts]
    if tokenizer is None:
        return {**columns, "tokens": drawn}
    return {**columns, "text": [tokenizer.decode(each) for each in drawn]}


def split_row(inputs: Tensor, targets: Tensor, *, chat: bool) -> tuple[list[int], list[int]]:
    """A row's inputs without their padding; or of a chat, those before its last reply, and that reply."""
    scored = (targets != PADDING).tolist()
    end = max((place + 1 for place, counts in enumerate(scored) if counts), default=len(scored))
    start = end - 1
    while chat and start and scored[start - 1]:
        start -= 1
    return inputs[: start + 1].tolist(), targets[start:end].clamp(min=0).tolist()
