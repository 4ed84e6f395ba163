"""`task=dpo`: direct preference optimization, with the sigmoid loss."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from onward import InputError, Loss, Trainer
from onward.recipes.checks import Amount, checked
from onward.recipes.chunked_loss import log_probs
from onward.recipes.next_token import NextToken
from onward.recipes.reference import Reference
from onward.recipes.windows import PADDING


class DPO(NextToken):
    """A reply's reward is `beta` times the log of how much likelier it has become since the start.

    A batch is `{"pairs": (inputs, targets)}`, in which each chosen row is followed by its rejected one.
    """

    self_contained = True
    perplexity = False
    replicated = True
    keeps_modes = True

    @checked("task", NextToken)
    def __init__(self, beta: Amount = 0.1, **options: Any) -> None:
        if not beta:
            raise InputError("With task.beta=0 DPO has no gradient. Give more than 0, such as 0.1.")
        super().__init__(**options)
        self.beta = beta
        self._reference = Reference()
        self.state_dict = self._reference.state_dict
        self.load_state_dict = self._reference.load_state_dict

    def before_fit(self, trainer: Trainer) -> None:
        trainer.model.eval()  # the noise of dropout would count as a reward
        super().before_fit(trainer)
        self._reference.before_fit(trainer)

    def __call__(self, model: nn.Module, batch: Any) -> Loss:
        if not (isinstance(batch, Mapping) and "pairs" in batch):
            raise InputError("task=dpo needs pairs of a chosen and a rejected reply. Use data=preferences.")
        inputs, targets = batch["pairs"]
        before = self._reference(model, lambda: self.log_probs(model, inputs, targets))
        logits = self.logits(model, inputs, targets)
        # Subtracting first keeps the digits that two long sums would lose.
        rewards = self.beta * (log_probs(logits, targets) - before).sum(-1)
        chosen, rejected = rewards.view(-1, 2).unbind(-1)
        margins = chosen - rejected
        real = (targets[::2] != PADDING).any(-1)  # the compiler's batches are filled up
        metrics = {
            "margin": margins.sum(),
            "accuracy": (margins > 0).sum(),
            "chosen_reward": chosen.sum(),
            "rejected_reward": rejected.sum(),
        }
        loss = Loss(torch.where(real, -F.logsigmoid(margins), 0).sum(), real.sum(), metrics)
        return self._with_auxiliary(model, loss, logits.auxiliary)

    def in_fixed_shape(self, batch: Any, rows: int) -> Any:
        if not (isinstance(batch, Mapping) and "pairs" in batch):
            return batch
        return {"pairs": super().in_fixed_shape(batch["pairs"], 2 * rows)}
