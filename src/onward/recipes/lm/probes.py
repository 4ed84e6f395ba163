"""Calls of a language model on a few tokens, which show what kind it is."""

import inspect
import logging
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from onward import InputError
from onward.recipes.generation import context_of, logits_of

log = logging.getLogger(__name__)

CAUSAL = "Use a decoder-only language model, or write a task for this one."


def is_transformers(model: nn.Module) -> bool:
    """peft's wrappers pass the question on to their model."""
    return hasattr(model, "prepare_inputs_for_generation") or hasattr(model, "base_model_prefix")


def unwrapped(model: Any) -> Any:
    """Without peft's wrapper."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def parameters(model: nn.Module) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(unwrapped(model).forward).parameters


def takes(model: nn.Module, name: str) -> bool:
    return any(key == name or each.kind is each.VAR_KEYWORD for key, each in parameters(model).items())


def standing_options(model: nn.Module) -> dict[str, Any]:
    """With a cache, transformers does not look for packed documents, and a recomputed layer adds to it twice."""
    return {"use_cache": False} if is_transformers(model) and takes(model, "use_cache") else {}


def call(model: nn.Module, inputs: Tensor, **options: Any) -> Any:
    return model(inputs, **standing_options(model), **options)


def vocabulary_of(model: Any) -> int | None:
    config = model.config.get_text_config() if is_transformers(model) else getattr(model, "config", None)
    size = getattr(config, "vocab_size", None) or getattr(model, "vocab_size", None)
    return size if isinstance(size, int) else None


def tokens(model: nn.Module, rows: int, vocabulary: int | None = None) -> Tensor:
    """Short rows that differ at every place. The lowest ids are often special, so they come last."""
    length = min(context_of(model) or 6, 6)
    ids = torch.arange(4, 4 + length) + torch.arange(rows)[:, None]
    return (ids % (vocabulary or vocabulary_of(model) or 3)).to(next(model.parameters()).device)


def rounding(model: nn.Module) -> float:
    """How far two ways of computing the same number may differ, relatively."""
    kind = next(model.parameters()).device.type
    types = {each.dtype for each in model.parameters() if each.is_floating_point()}
    types |= {torch.get_autocast_dtype(kind)} if torch.is_autocast_enabled(kind) else set()
    return max([1e-4, *(4 * torch.finfo(each).eps for each in types)])


def require_causal(model: nn.Module, vocabulary: int) -> None:
    """A model that sees the next token learns to copy it."""
    name = type(unwrapped(model)).__name__
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        raise InputError(f"{name} is an encoder-decoder, which task=next_token cannot train. {CAUSAL}")
    first, second = tokens(model, 2, vocabulary)
    half = len(first) // 2
    ids = torch.stack([first, first, torch.cat([first[:half], second[half:]])])
    try:
        logits = logits_of(call(model, ids)).float()
    except (RuntimeError, AssertionError, ValueError, TypeError, IndexError) as error:
        if isinstance(error, InputError):
            raise
        log.info(
            f"{name} takes no rows of {len(first)} tokens, so it is not checked for looking ahead: {error}"
        )
        return
    if not half or logits.shape[:-1] != ids.shape:
        return
    noise, change = (logits[1:] - logits[0]).abs().amax(-1)
    if change[:half].max() > max(rounding(model) * change[half:].max(), 10 * noise.max()):
        raise InputError(
            f"{name} sees the tokens that it is to predict, as an encoder does, so its loss would mean nothing. "
            + CAUSAL
        )
