"""Ends a run whose validation metric has stopped improving."""

import math
from typing import Any

from onward import Hook, InputError, Trainer
from onward.errors import suggest
from onward.recipes.checks import number, whole


class EarlyStopping(Hook):
    """Stops after `patience` evaluations in a row that do not beat the best `eval.metric` by `min_delta`."""

    self_contained = True

    def __init__(self, patience: int = 3, min_delta: float = 0.0) -> None:
        self.patience = whole("hooks.early_stopping.patience", patience)
        self.min_delta = number("hooks.early_stopping.min_delta", min_delta)
        self.best: float | None = None
        self.waited = 0

    @property
    def evaluations_needed(self) -> int:
        """The fewest after which it can stop a run. The run warns at its start if it has fewer."""
        return self.patience + 1

    def before_fit(self, trainer: Trainer) -> None:
        if trainer.data.val is None or trainer.settings.eval.every is None:
            raise InputError(
                "early_stopping needs evaluations during the run. Give the data a validation set, "
                "and set eval.every."
            )

    def after_eval(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        name = trainer.settings.eval.metric
        if name not in metrics:
            raise InputError(
                f"early_stopping follows eval.metric={name}, which is missing. {suggest(name, metrics)}"
            )
        value = metrics[name]
        sign = 1 if trainer.settings.eval.mode == "max" else -1
        if math.isfinite(value) and (self.best is None or sign * (value - self.best) > self.min_delta):
            self.best = value
            self.waited = 0
            return
        self.waited += 1
        if self.waited >= self.patience:
            trainer.stop(f"{name} has not improved for {self.waited} evaluation{'s' * (self.waited > 1)}")

    def forget_scores(self) -> None:
        """Called on a resume that has changed `eval.metric` or `eval.mode`."""
        self.best = None
        self.waited = 0

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "waited": self.waited}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best = state["best"]
        self.waited = state["waited"]
