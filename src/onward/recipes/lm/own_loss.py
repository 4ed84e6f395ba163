"""What a model of transformers adds to the cross-entropy in its own `.loss`, such as its routers' balancing loss."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from onward import InputError
from onward.recipes.generation import logits_of
from onward.recipes.lm import probes
from onward.recipes.windows import PADDING


class Unmask:
    """A hook that keeps the mask from the layers while it is open. It stays on, or each call would compile anew.

    Padding on the right needs no mask there, and with one, transformers does not look for packed documents.
    """

    open = False

    def __call__(self, _: nn.Module, arguments: Any, options: dict[str, Any]) -> tuple[Any, Any] | None:
        return (arguments, {**options, "attention_mask": None}) if self.open else None


class AuxiliaryLoss:
    """Asks the model for its loss with no label that counts, which leaves the other terms."""

    def __init__(self, model: nn.Module) -> None:
        layers = probes.unwrapped(model).base_model
        found = [hook for hook in layers._forward_pre_hooks.values() if isinstance(hook, Unmask)]
        self._unmask = found[0] if found else Unmask()
        if not found:
            layers.register_forward_pre_hook(self._unmask, with_kwargs=True)

    @contextmanager
    def options(self, targets: Tensor, *, chunked: bool, packed: bool) -> Iterator[dict[str, Any]]:
        """For a call of the model inside. What follows a row's last target is padding."""
        mask = (targets != PADDING).flip(-1).cumsum(-1).flip(-1) > 0
        mask[0, 0] = True  # a mean over no tokens is not a number
        labels = torch.full_like(targets[:1, :1] if chunked else targets, PADDING)
        self._unmask.open = packed
        try:
            yield {"attention_mask": mask.long(), "labels": labels, "num_items_in_batch": 1}
        finally:
            self._unmask.open = False


def find_auxiliary(model: nn.Module) -> AuxiliaryLoss | None:
    """None if the model has no loss of its own, or if that is the cross-entropy alone."""
    if not probes.is_transformers(model) or "labels" not in probes.parameters(model):
        return None
    ids = probes.tokens(model, 2)
    *shape, size = logits_of(probes.call(model, ids)).shape
    if shape != list(ids.shape) or size <= ids.max():  # a classifier, which its first batch refuses
        return None
    output = probes.call(model, ids, labels=ids)
    if getattr(output, "loss", None) is None:
        return None
    logits = output.logits.float().transpose(1, 2)
    term = 0.0
    if probes.takes(model, "num_items_in_batch"):
        rest = probes.call(model, ids, labels=torch.full_like(ids, PADDING), num_items_in_batch=1).loss
        term = float(rest.nan_to_num())  # older models take a mean, here of nothing
    # Some leave it to the caller to shift the labels.
    entropies = F.cross_entropy(logits[..., :-1], ids[:, 1:]), F.cross_entropy(logits, ids)
    if all(abs(output.loss - term - each) > probes.rounding(model) * (each + 1) for each in entropies):
        raise InputError(
            f"The loss of {type(probes.unwrapped(model)).__name__} is not the cross-entropy of its logits, so "
            "task=next_token would train it on another. Write a task that returns the model's .loss."
        )
    return AuxiliaryLoss(model) if term else None
