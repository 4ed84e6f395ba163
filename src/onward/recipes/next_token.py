"""`task=next_token`: the loss of a language model."""

import logging
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from onward import Hook, InputError, Loss, Trainer
from onward.errors import RunError
from onward.recipes.checks import pair, whole
from onward.recipes.generation import context_of, generate, logits_of
from onward.recipes.windows import PADDING

log = logging.getLogger(__name__)


class NextToken(Hook):
    """Cross-entropy summed over the targets that are not -100. At the end it shows a sample."""

    perplexity = True

    def __init__(self, sample_tokens: int = 300) -> None:
        self.sample_tokens = whole("task.sample_tokens", sample_tokens, least=0)
        self._vocab_size = 0

    def before_fit(self, trainer: Trainer) -> None:
        # On a GPU an id out of range is a device assertion, so what is known is compared beforehand.
        model = trainer.model
        info = trainer.data.info
        self._vocab_size = info.get("vocab_size") or 0
        config = getattr(model, "config", None)
        size = getattr(model, "vocab_size", None) or getattr(config, "vocab_size", None)
        if isinstance(size, int) and size < self._vocab_size:
            raise small_vocabulary(size, self._vocab_size)
        if (limit := context_of(model)) and limit < (info.get("context") or 0):
            raise InputError(
                f"The data has a context of {info['context']} tokens, but the model takes {limit} at most. "
                "Lower data.context, or raise the model's."
            )

    def __call__(self, model: nn.Module, batch: Any) -> Loss:
        inputs, targets = pair("next_token", batch)
        try:
            logits = logits_of(model(inputs))
        except IndexError:
            refuse_short_tables(model, inputs)
            raise
        if logits.shape[:-1] != targets.shape:
            raise InputError(
                f"The model gave logits of shape {tuple(logits.shape)} for targets of shape "
                f"{tuple(targets.shape)}. task=next_token needs (batch, position, vocabulary)."
            )
        if (size := logits.size(-1)) < self._vocab_size:
            raise small_vocabulary(size, self._vocab_size)
        try:
            total = F.cross_entropy(logits.reshape(-1, size), targets.reshape(-1), reduction="sum")
        except IndexError:
            if targets.max() >= size:
                raise small_vocabulary(size, int(targets.max()) + 1) from None
            raise InputError(f"The data has a negative target. Mark padding with {PADDING}.") from None
        return Loss(total, (targets != PADDING).sum())

    def after_fit(self, trainer: Trainer) -> None:
        info = trainer.data.info
        tokenizer: Any = info.get("tokenizer")
        if not self.sample_tokens or not hasattr(tokenizer, "decode"):
            return
        try:
            with trainer.evaluating():
                sample = generate(
                    trainer.model, tokenizer, tokens=self.sample_tokens, context=info.get("context")
                )
        except RunError as error:
            log.warning("No sample. %s", error)
        else:
            log.info("A sample from the model:\n\n%s\n", sample.strip("\n"))


def small_vocabulary(size: int, needed: int) -> InputError:
    return InputError(
        f"The model's vocabulary has {size} tokens, but the data needs {needed}. "
        f"Set model.vocab_size to {needed} or more, or use the tokenizer that the model was made for."
    )


def refuse_short_tables(model: nn.Module, inputs: Any) -> None:
    """Explain an IndexError, if an embedding is too short for the batch's ids or positions."""
    if not isinstance(inputs, Tensor) or inputs.dtype not in (torch.int64, torch.int32):
        return
    largest = int(inputs.max())
    length = inputs.size(-1)
    for name, table in model.named_modules():
        if isinstance(table, nn.Embedding) and table.num_embeddings < max(largest + 1, length):
            raise InputError(
                f"The model does not fit the data: {name or 'it'} has {table.num_embeddings} rows, "
                f"for ids up to {largest} in sequences of {length}. Raise the model's vocab_size or context."
            ) from None
