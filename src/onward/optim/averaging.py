"""Optimizers with `train()` and `eval()`, such as the schedule-free ones, which evaluate at other weights."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.optim import Optimizer

from onward.backend.stateful import Stateful
from onward.model import structure
from onward.optim.optimizers import parameters_of, with_modes
from onward.parallel.mesh import assign


class Averaging:
    """Owns the switch between the weights that such optimizers train at and those that they evaluate at."""

    def __init__(self, model: nn.Module, optimizers: Iterable[Optimizer]) -> None:
        self._optimizers = [each for each in map(with_modes, optimizers) if each is not None]
        held = {id(each) for optimizer in self._optimizers for each in parameters_of(optimizer)}
        self.parameters = {name: each for name, each in structure.aliases(model).items() if id(each) in held}
        self.training = bool(self._optimizers)

    def copies(self) -> dict[str, Any]:
        """Of the parameters as they are now. Tied ones share a copy."""
        unique = {id(each): each for each in self.parameters.values()}
        copies = {key: each.detach().clone() for key, each in unique.items()}
        return {name: copies[id(each)] for name, each in self.parameters.items()}

    def finish(self) -> None:
        """Leave the model with the weights to evaluate."""
        if self.training:
            self.training = False
            for optimizer in self._optimizers:
                optimizer.eval()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        if not self.training:
            yield
            return
        originals = self.copies()
        self.finish()
        try:
            yield
        finally:
            self.training = True
            for optimizer in self._optimizers:
                optimizer.train()
            # The way there and back rounds, so an evaluation or a save would otherwise change the run.
            for name, value in originals.items():
                assign(self.parameters[name], value)


class AveragedModelState:
    """A model's state whose weights are those to evaluate, for every reader. A resume takes `training_weights`."""

    def __init__(self, model: Stateful, averaging: Averaging) -> None:
        self._model = model
        self._averaging = averaging

    def state_dict(self) -> dict[str, Any]:
        state = {**self._model.state_dict(), "training_weights": {}}
        if self._averaging.training:
            with self._averaging.evaluating():
                averaged = self._averaging.copies()
            state["weights"] = {key: averaged.get(key, value) for key, value in state["weights"].items()}
            state["training_weights"] = self._averaging.parameters
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._model.load_state_dict(state)
        saved = state.get("training_weights", {}) if self._averaging.training else {}
        for name in saved.keys() & self._averaging.parameters.keys():
            assign(self._averaging.parameters[name], saved[name])
