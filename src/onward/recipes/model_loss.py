"""`task=model_loss`: the loss that a model works out itself, as Hugging Face's do."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from onward import Hook, InputError, Loss, Trainer
from onward.recipes import probes
from onward.recipes.next_token import in_eval_mode
from onward.recipes.windows import PADDING


class ModelLoss(Hook):
    """`model(**batch).loss`, with any auxiliary terms, weighted by the labels that it is the mean over.

    So the update is that of the whole batch, however it is split. A batch without integer `labels` counts by its rows.
    """

    self_contained = True

    def __init__(self) -> None:
        self._model: nn.Module | None = None  # the one that was examined
        self._options: dict[str, Any] = {}
        self._takes: frozenset[str] | None = None  # None: any name
        self._by_rows = False
        self._shifts: bool | None = None

    def before_fit(self, trainer: Trainer) -> None:
        model: Any = trainer.model
        self._examine(model)
        inner = probes.unwrapped(model)
        if type(inner).forward.__module__.startswith("transformers."):  # any other needs a real batch
            self._shifts = False
            decoder = inner.can_generate() and not inner.config.is_encoder_decoder
            if decoder and inner.main_input_name == "input_ids":
                ids = probes.tokens(model, 2)
                with trainer.evaluating():
                    self._shifts = self._skips_first_label(model, {"input_ids": ids, "labels": ids})

    def _examine(self, model: nn.Module) -> None:
        self._model = model
        self._options = probes.standing_options(model)
        self._takes = None if probes.takes(model, "") else frozenset(probes.parameters(model))
        self._by_rows = type(probes.unwrapped(model)).__name__.endswith("ForCTC")
        self._shifts = None

    def _skips_first_label(self, model: nn.Module, batch: Mapping[str, Any]) -> bool:
        """Most causal models do, but not all, and neither a class's name nor its `loss_type` tells which."""
        labels = torch.full_like(batch["labels"], PADDING)
        labels[:, 0] = 0
        loss = loss_of(self._forward(model, {**batch, "labels": labels}), batch)
        return not loss.nan_to_num().item()  # a mean over nothing

    def _forward(self, model: nn.Module, batch: Any) -> Any:
        if not isinstance(batch, Mapping):
            raise InputError(
                f"task=model_loss needs batches that are dicts of the model's arguments, but got a "
                f"{type(batch).__name__}. For (inputs, targets), use task=next_token or task=classify."
            )
        if self._model is not model:  # outside a trainer
            self._examine(model)
        given = {name: each for name, each in batch.items() if self._takes is None or name in self._takes}
        return model(**{**self._options, **given})

    def __call__(self, model: nn.Module, batch: Any) -> Loss | Tensor:
        output = self._forward(model, batch)
        loss = loss_of(output, batch)
        labels = batch.get("shift_labels", batch.get("labels"))
        if not isinstance(labels, Tensor) or labels.is_floating_point() or self._by_rows:
            return loss
        if labels.ndim == 2 and labels.size(1) > 1 and "shift_labels" not in batch:
            if self._shifts is None:
                self._shifts = torch.compiler.disable(self._try_on)(model, batch)
            labels = labels[:, 1:] if self._shifts else labels
        count = (labels != PADDING).sum()
        metrics = {}
        logits = field(output, "logits")
        if labels.ndim == 1 and isinstance(logits, Tensor) and logits.ndim == 2 and logits.size(1) > 1:
            metrics["accuracy"] = (logits.argmax(1) == labels).sum(), count
        return Loss.mean(loss, count, metrics)

    def _try_on(self, model: nn.Module, batch: Mapping[str, Any]) -> bool:
        with in_eval_mode(model):
            return self._skips_first_label(model, batch)

    def predict(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        """The model's logits, as `output`."""
        output = self._forward(model, batch)
        logits = field(output, "logits")
        return {"output": probes.logits_of(output if logits is None else logits)}


def field(output: Any, name: str) -> Any:
    return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)


def loss_of(output: Any, batch: Mapping[str, Any]) -> Tensor:
    loss = output[0] if type(output) is tuple else field(output, "loss")
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise InputError(
            f"The model returned no single .loss for a batch of {', '.join(batch)}. Give it labels under the name "
            "that it takes, usually `labels`, as the collators of transformers do, or write a task for it."
        )
    return loss.reshape(())
