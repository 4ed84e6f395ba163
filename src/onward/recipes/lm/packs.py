"""Batches of `(inputs, targets, positions)`, in whose rows a position of 0 begins another document."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from onward.recipes.generation import context_of, logits_of
from onward.recipes.windows import PADDING


def is_transformers(model: nn.Module) -> bool:
    """peft's wrappers pass the question on to their model."""
    return hasattr(model, "prepare_inputs_for_generation")


def packed_logits(model: nn.Module, inputs: Tensor, positions: Tensor) -> Tensor:
    # transformers looks for documents only when it has no cache.
    options: dict[str, Any] = {"use_cache": False} if is_transformers(model) else {}
    return logits_of(model(inputs, position_ids=positions, **options))


def wants_one_row(model: nn.Module) -> bool:
    """Flash attention finds the documents only in a batch of one row."""
    return "flash" in str(getattr(getattr(model, "config", None), "_attn_implementation", ""))


def keeps_apart(model: nn.Module) -> bool:
    """Whether the model, given `position_ids`, hides a document from the next. Recurrent ones cannot."""
    named = "position_ids" in inspect.signature(model.forward).parameters
    if not (named or is_transformers(model)) or (context_of(model) or 4) < 4:
        return False
    device = next(model.parameters()).device
    inputs = torch.tensor([[1, 1, 2, 1], [2, 2, 2, 1]], device=device)
    positions = torch.tensor([[0, 1, 0, 1], [0, 1, 0, 1]], device=device)
    if wants_one_row(model):
        inputs = inputs.view(1, -1)
        positions = positions.view(1, -1)
    try:
        logits = packed_logits(model, inputs, positions)
    except TypeError as error:
        if "position_ids" not in str(error):
            raise
        return False
    one, other = logits.float().reshape(2, 4, -1)
    change = (one - other).abs().amax(-1)
    # A head that starts at zero shows nothing either way. Then the model's signature is its word.
    return bool(change[2:].max() <= 1e-5 * change[:2].max()) and (named or bool(change.any()))


def unpack(inputs: Tensor, targets: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """A row for each document, padded on the right, where no causal model looks."""
    rows = (positions == 0).flatten().cumsum(0).view_as(positions) - 1
    places = rows, positions.long()
    shape = int(rows.max()) + 1, int(positions.max()) + 1
    inputs = inputs.new_zeros(shape).index_put_(places, inputs)
    targets = targets.new_full(shape, PADDING).index_put_(places, targets)
    scored = targets != PADDING
    scored[0, 0] = True  # a loss needs a gradient even if it has no targets
    length = int(scored.any(0).nonzero().max()) + 1
    return inputs[scored.any(1), :length], targets[scored.any(1), :length]
