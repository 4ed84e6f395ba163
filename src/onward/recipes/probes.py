"""What kind of language model it is: by what it says of itself, or by calls on a few tokens."""

import inspect
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from onward import InputError
from onward.recipes.windows import PADDING

log = logging.getLogger(__name__)

CAUSAL = "Use a decoder-only language model, or write a task for this one."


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


def uses_flash(model: nn.Module) -> bool:
    return "flash" in str(getattr(getattr(model, "config", None), "_attn_implementation", ""))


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


@contextmanager
def keeping_modes(model: nn.Module) -> Iterator[None]:
    """Each module leaves as it came, in training or in eval mode."""
    modes = {module: module.training for module in model.modules()}
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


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


def keeps_apart(model: nn.Module) -> bool:
    """Whether the model, given `position_ids`, treats each document as if it were alone. Recurrent ones cannot."""
    named = "position_ids" in parameters(model)
    ids = tokens(model, 2)
    half = ids.size(1) // 2
    if not (named or (is_transformers(model) and takes(model, "position_ids"))) or half < 2:
        return False
    one, other = ids[:, :half]

    def logits(*rows: list[Tensor], packed: bool = True) -> Tensor:
        """Of each document."""
        inputs = torch.stack([torch.cat(row) for row in rows])
        inputs = inputs.view(1, -1) if packed and uses_flash(model) else inputs
        positions = torch.arange(inputs.numel(), device=inputs.device).view_as(inputs) % half
        output = call(model, inputs, **({"position_ids": positions} if packed else {}))
        return logits_of(output).float().reshape(inputs.numel() // half, -1)

    try:
        first, second, third, fourth = logits([one, one], [other, one])
    except TypeError as error:
        if "position_ids" not in str(error):
            raise
        return False
    change = (first - third).abs().max()
    # RoBERTa's kind counts its own positions from 2.
    renumbered = logits([one]) - logits([one], packed=False)
    exact = max((second - fourth).abs().max(), renumbered.abs().max()) <= 1e-5 * change
    moved = (second - first).abs().max() > 4 * rounding(model) * change
    # A head that starts at zero shows nothing either way. Then the model's signature is its word.
    return bool(exact and not moved and (named or change))


def has_auxiliary_loss(model: nn.Module) -> bool:
    """Whether its own `.loss` adds a term to the cross-entropy, such as its routers' balancing loss."""
    if not is_transformers(model) or "labels" not in parameters(model):
        return False
    ids = tokens(model, 2)
    *shape, size = logits_of(call(model, ids)).shape
    if shape != list(ids.shape) or size <= ids.max():  # a classifier, which its first batch refuses
        return False
    output = call(model, ids, labels=ids)
    if getattr(output, "loss", None) is None:
        return False
    logits = output.logits.float().transpose(1, 2)
    term = 0.0
    if takes(model, "num_items_in_batch"):
        rest = call(model, ids, labels=torch.full_like(ids, PADDING), num_items_in_batch=1).loss
        term = float(rest.nan_to_num())  # older models take a mean, here of nothing
    # Some leave it to the caller to shift the labels.
    entropies = F.cross_entropy(logits[..., :-1], ids[:, 1:]), F.cross_entropy(logits, ids)
    if all(abs(output.loss - term - each) > rounding(model) * (each + 1) for each in entropies):
        raise InputError(
            f"The loss of {type(unwrapped(model)).__name__} is not the cross-entropy of its logits, so "
            "task=next_token would train it on another. Write a task that returns the model's .loss."
        )
    return bool(term)
