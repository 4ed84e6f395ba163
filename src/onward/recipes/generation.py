"""Sampling text from a language model."""

import math
from collections.abc import Callable, Collection, Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from onward import InputError
from onward.errors import RunError
from onward.recipes.chat_template import Template
from onward.recipes.checks import number, whole
from onward.recipes.tokenizers import Pretrained, Slow, Tokenizer, from_info


def logits_of(output: Any) -> Tensor:
    logits = getattr(output, "logits", output)
    if not isinstance(logits, Tensor):
        raise InputError(
            f"The model returned a {type(output).__name__}, but the task needs logits. "
            "Return a tensor or an object with .logits, or write a task for this model."
        )
    return logits


def context_of(model: nn.Module) -> int | None:
    """The longest sequence that the model takes, if it says."""
    config = getattr(model, "config", None)
    limit = getattr(model, "context", None) or getattr(config, "max_position_embeddings", None)
    return limit if isinstance(limit, int) else None


def sample_token(logits: Tensor, temperature: float, top_k: int | None) -> int:
    # On the CPU, so that a seed gives the same draws on every device.
    logits = logits.cpu().double()
    if not logits.max().isfinite():
        raise RunError(
            "The model's output is not finite, so there is nothing to sample. Try an earlier checkpoint."
        )
    if temperature == 0:
        return int(logits.argmax())
    if top_k is not None and top_k < len(logits):
        logits = logits.masked_fill(logits < logits.topk(top_k).values[-1], -math.inf)
    return int(torch.multinomial(((logits - logits.max()) / temperature).softmax(-1), 1))


@torch.no_grad()
def generate(
    model: nn.Module,
    tokenizer: Tokenizer,
    prompt: str = "",
    *,
    tokens: int = 200,
    temperature: float = 0.8,
    top_k: int | None = None,
    context: int | None = None,
) -> str:
    """`prompt` and up to `tokens` more, drawn with torch's global generator. Temperature 0 is greedy.

    The model sees the last `context` tokens; by default, as many as it says that it takes.
    """
    tokenizer = from_info(tokenizer)
    ids = _opening(tokenizer, prompt)
    start = ids or [getattr(tokenizer, "start", 0)]
    return str(tokenizer.decode(ids + _draw(model, tokenizer, start, tokens, temperature, top_k, context)))


@torch.no_grad()
def reply(
    model: nn.Module,
    tokenizer: Tokenizer,
    messages: list[dict[str, Any]],
    *,
    tokens: int = 200,
    temperature: float = 0.8,
    top_k: int | None = None,
    context: int | None = None,
) -> str:
    """The assistant's next turn, under the tokenizer's chat template."""
    template = Template(from_info(tokenizer))
    ids = template.prompt(messages)
    drawn = _draw(model, template.tokenizer, ids, tokens, temperature, top_k, context, template.stops())
    return template.tokenizer.decode(drawn)


def _opening(tokenizer: Tokenizer, prompt: str) -> list[int]:
    ids = list(tokenizer.encode(prompt))
    if isinstance(tokenizer, Pretrained | Slow) and ids[-1:] == tokenizer.encode("")[-1:] == [tokenizer.end]:
        ids.pop()  # this tokenizer closes every text, but the prompt is to go on
    return ids


def prompt_encoder(tokenizer: Tokenizer) -> Callable[[str | list[dict[str, Any]]], list[int]]:
    """From a text or a chat's messages to the ids that generation starts from. After chats, a text is a question."""
    template = cache(lambda: Template(tokenizer))

    def encode(prompt: str | list[dict[str, Any]]) -> list[int]:
        if isinstance(prompt, str) and not is_chat(tokenizer):
            return _opening(tokenizer, prompt) or [getattr(tokenizer, "start", 0)]
        return template().prompt([{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt)

    return encode


@torch.no_grad()
def complete(
    model: nn.Module,
    tokenizer: Any,
    prompt: list[int],
    *,
    tokens: int | None = None,
    temperature: float = 0.0,
    context: int | None = None,
) -> list[int]:
    """The ids that follow. `tokenizer` may be the vocabulary's `range`."""
    most = usual_length(tokenizer) if tokens is None else tokens
    return _draw(model, tokenizer, prompt, most, temperature, None, context, getattr(tokenizer, "stops", ()))


def usual_length(tokenizer: Any) -> int:
    return 256 if is_chat(tokenizer) else 64


def is_chat(tokenizer: Any) -> bool:
    """Whether `data=chat` made it."""
    return getattr(tokenizer, "chat", False)


def show(model: nn.Module, tokenizer: Any, info: Mapping[str, Any], prompt: str = "", **options: Any) -> str:
    """A sample for the log. After chats it is a reply, by default to a question from the data."""
    if not is_chat(tokenizer):
        return generate(model, tokenizer, prompt, context=info.get("context"), **options)
    messages = [{"role": "user", "content": prompt}] if prompt or "example" not in info else info["example"]
    answer = reply(model, tokenizer, messages, context=info.get("context"), **options)
    turns = [*messages[-1:], {"role": "assistant", "content": answer}]
    return "\n".join(f"{turn['role']}: {turn.get('content')}" for turn in turns)


def _draw(
    model: nn.Module,
    tokenizer: Tokenizer,
    prompt: list[int],
    tokens: int,
    temperature: float,
    top_k: int | None,
    context: int | None,
    stops: Collection[int] = (),
) -> list[int]:
    """The ids that follow `prompt`, without the one that ends them."""
    tokens = whole("tokens", tokens, least=0)
    temperature = number("temperature", temperature)
    top_k = None if top_k is None else whole("top_k", top_k)
    context = context or context_of(model)
    ids = list(prompt)
    device = next(model.parameters()).device
    caches = hasattr(model, "prepare_inputs_for_generation")  # a Hugging Face model
    past: dict[str, Any] = {}
    for _ in range(tokens):
        window = ids[-context:] if context else ids
        if caches and len(window) == len(ids):
            unseen = torch.tensor([window[-1:] if past else window], device=device)
            output = model(unseen, use_cache=True, **past)
            name = "cache" if "cache" in output else "past_key_values"  # by the version of transformers
            past = {name: output[name]} if name in output else {}
        else:
            output = model(torch.tensor([window], device=device))
        # A model's vocabulary may be padded beyond the tokenizer's.
        token = sample_token(logits_of(output)[0, -1, : len(tokenizer)], temperature, top_k)
        if token == getattr(tokenizer, "end", None) or token in stops:
            break
        ids.append(token)
    return ids[len(prompt) :]
