"""`task=classify`: one label for each sample."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from onward import Hook, InputError, Loss, Trainer
from onward.recipes.checks import Fraction, checked, pair
from onward.recipes.probes import is_transformers, logits_of
from onward.recipes.windows import PADDING


class MacroF1:
    """The mean of the classes' F1, over those that are some sample's label or prediction."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._right: Counter[int] = Counter()
        self._named: Counter[int] = Counter()

    def update(self, predicted: Tensor, labels: Tensor) -> None:
        for guess, label in zip(predicted.tolist(), labels.tolist(), strict=True):
            if label != PADDING:
                self._named.update((guess, label))
                self._right[label] += guess == label

    def compute(self) -> float:
        scores = [2 * self._right[each] / count for each, count in self._named.items()]
        return math.fsum(scores) / len(scores) if scores else math.nan


class Classify(Hook):
    """Cross-entropy and accuracy. Labels are smoothed in training only, so `val/loss` stays comparable.

    Inputs that are a dict are the arguments of a model of transformers. `f1` adds macro F1 to evaluation.
    """

    self_contained = True

    @checked("task")
    def __init__(self, label_smoothing: Fraction = 0.0, f1: bool = False) -> None:
        self.label_smoothing = label_smoothing
        self._f1 = MacroF1() if f1 else None
        self._classes: int | None = None
        self._names: Sequence[str] | None = None

    def before_fit(self, trainer: Trainer) -> None:
        self._classes = trainer.data.info.get("num_classes")
        self._names = trainer.data.info.get("class_names")

    def __call__(self, model: nn.Module, batch: Any) -> Loss:
        inputs, labels = pair("classify", batch)
        try:
            logits = classified(model, inputs)
        except RuntimeError:
            refuse_first_layer(model, inputs)
            raise
        if logits.ndim != 2 or labels.shape != logits.shape[:1]:
            raise InputError(
                f"The model gave logits of shape {tuple(logits.shape)} for labels of shape "
                f"{tuple(labels.shape)}. task=classify needs (batch, classes) and (batch,)."
            )
        if self._classes not in (None, classes := logits.size(1)):
            raise InputError(
                f"The model has {classes} classes, but the data has {self._classes}. "
                f"Set model.num_classes={self._classes}."
            )
        smoothing = self.label_smoothing if model.training else 0.0
        try:
            total = F.cross_entropy(logits, labels, reduction="sum", label_smoothing=smoothing)
        except IndexError:
            raise InputError(
                f"The data has labels from {int(labels.min())} to {int(labels.max())}, but the model has "
                f"{classes} classes. Count labels from 0, or raise model.num_classes."
            ) from None
        predicted = logits.argmax(1)
        metrics: dict[str, Any] = {"accuracy": (predicted == labels).sum()}
        if self._f1 and not model.training:
            metrics["f1"] = self._f1, predicted, labels
        return Loss(total, (labels != PADDING).sum(), metrics)

    def predict(self, model: nn.Module, batch: Any) -> dict[str, Any]:
        """The likeliest `class`, its `name` if the data has `class_names`, and all `probabilities`."""
        inputs = batch[0] if isinstance(batch, tuple | list) else batch
        probabilities = classified(model, inputs).float().softmax(-1)
        classes = probabilities.argmax(-1)
        columns: dict[str, Any] = {"class": classes}
        if self._names is not None:
            if len(self._names) != probabilities.size(-1):
                raise InputError(
                    f"The model has {probabilities.size(-1)} classes, but the data names {len(self._names)}. "
                    "Leave data.path as it was in training, and give new images as data.test_path."
                )
            columns["name"] = [self._names[each] for each in classes.tolist()]
        return {**columns, "probabilities": probabilities}


def classified(model: nn.Module, inputs: Any) -> Tensor:
    spread = isinstance(inputs, Mapping) and is_transformers(model)
    return logits_of(model(**inputs) if spread else model(inputs))


def refuse_first_layer(model: nn.Module, inputs: Any) -> None:
    """Explain a failed forward pass, if the model's first layer cannot take these inputs."""
    first = next((layer for layer in model.modules() if list(layer.parameters(recurse=False))), None)
    if not isinstance(inputs, Tensor) or inputs.ndim < 2:
        return
    if isinstance(first, nn.Linear) and first.in_features not in (inputs.size(-1), inputs[0].numel()):
        takes = f"{first.in_features} features"
    elif isinstance(first, nn.Conv2d) and first.in_channels != inputs.size(1):
        takes = f"{first.in_channels} channels"
    else:
        return
    raise InputError(
        f"The model does not fit the data: its first layer takes {takes}, "
        f"and samples have the shape {list(inputs.shape[1:])}. Change one of them."
    ) from None
