"""Batches of `(inputs, targets, positions)`, in whose rows a position of 0 begins another document."""

import torch
from torch import Tensor, nn

from onward.recipes.generation import logits_of
from onward.recipes.lm import probes
from onward.recipes.windows import PADDING


def wants_one_row(model: nn.Module) -> bool:
    """Flash attention finds the documents only in a batch of one row."""
    return "flash" in str(getattr(getattr(model, "config", None), "_attn_implementation", ""))


def keeps_apart(model: nn.Module) -> bool:
    """Whether the model, given `position_ids`, treats each document as if it were alone. Recurrent ones cannot."""
    named = "position_ids" in probes.parameters(model)
    ids = probes.tokens(model, 2)
    half = ids.size(1) // 2
    if not (named or (probes.is_transformers(model) and probes.takes(model, "position_ids"))) or half < 2:
        return False
    one, other = ids[:, :half]

    def logits(*rows: list[Tensor], packed: bool = True) -> Tensor:
        """Of each document."""
        inputs = torch.stack([torch.cat(row) for row in rows])
        inputs = inputs.view(1, -1) if packed and wants_one_row(model) else inputs
        positions = torch.arange(inputs.numel(), device=inputs.device).view_as(inputs) % half
        output = probes.call(model, inputs, **({"position_ids": positions} if packed else {}))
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
    moved = (second - first).abs().max() > 4 * probes.rounding(model) * change
    # A head that starts at zero shows nothing either way. Then the model's signature is its word.
    return bool(exact and not moved and (named or change))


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
