"""The gradient's norm for each layer."""

from collections import defaultdict

import torch
from torch import Tensor

from onward import Hook, Trainer
from onward.recipes.checks import whole


class GradNorms(Hook):
    """Logs `grad_norm/<module>`, before clipping. `depth=2` joins `blocks.0.up` and `blocks.0.down`."""

    self_contained = True

    def __init__(self, every: int | str | None = 10, depth: int | None = None) -> None:
        self.every = every
        self.depth = None if depth is None else whole("hooks.grad_norms.depth", depth)
        self._norms: dict[str, float] = {}

    def before_update(self, trainer: Trainer) -> None:
        if trainer.due(self.every):
            self._norms = layer_norms(trainer.model, self.depth)

    def after_step(self, trainer: Trainer) -> None:
        # Only now does the step count this update, as it does for train/grad_norm.
        if self._norms:
            trainer.log({"grad_norm": self._norms})
            self._norms = {}


def layer_norms(model: torch.nn.Module, depth: int | None = None) -> dict[str, float]:
    layers: dict[str, list[Tensor]] = defaultdict(list)
    for name, weight in model.named_parameters():
        if weight.grad is not None:
            module = name.replace("_orig_mod.", "").split(".")[:-1]
            layers[".".join(module[:depth]) or name].append(values(weight.grad))
    norms = [full_norm(torch.nn.utils.get_total_norm(grads)) for grads in layers.values()]
    return dict(zip(layers, torch.stack(norms).tolist(), strict=True)) if norms else {}


def values(gradient: Tensor) -> Tensor:
    """Of a sparse gradient, those that it stores."""
    if gradient.layout is torch.strided:
        return gradient
    return (gradient.coalesce() if gradient.is_sparse else gradient).values()


def full_norm(norm: Tensor) -> Tensor:
    """Under FSDP a norm is a DTensor that holds this rank's part."""
    return norm.full_tensor() if hasattr(norm, "full_tensor") else norm
