"""Which parameters train and which modules are in training mode, as hooks and the task leave them."""

import logging
from collections.abc import Collection, Mapping
from typing import Any

from torch import nn

from onward.engine import modules
from onward.errors import InputError, abridge

log = logging.getLogger(__name__)


class Freezing:
    def __init__(self, model: nn.Module, named: Mapping[str, nn.Parameter]) -> None:
        self._model, self._named = model, named
        self._modules = {modules.plain(name): module for name, module in model.named_modules()}
        resting = self._resting() if model.training else []
        model.train()
        if resting := [name for name in resting if self._modules[name].training]:
            modules.set_modes({**modules.modes(model), **{self._modules[name]: False for name in resting}})
            log.warning(f"These modules are in eval mode, and stay so in training: {abridge(resting, 3)}.")
        self._as_built = self._read()
        self.flags: list[bool] = []
        self._norms: list[nn.Module] = []
        # A task may freeze one network while it trains another. That holds only inside its calls, so
        # that DDP and the norms go on seeing both as trainable.
        self._frozen_by_task: list[str] = []

    def _read(self) -> list[bool]:
        return [each.requires_grad for each in self._named.values()]

    def _resting(self) -> list[str]:
        return [name for name, module in self._modules.items() if not module.training]

    def refresh(self) -> bool:
        """Keep the statistics of frozen norms still. True if what is trainable has changed."""
        flags = self._read()
        changed, self.flags = flags != self.flags, flags
        if changed:
            self._release_norms()
            self._norms = _frozen_norms(self._model, False)
            if names := [name for name, module in self._modules.items() if module in self._norms]:
                log.info(f"These norms are frozen, and use their stored statistics: {abridge(names, 3)}.")
        for norm in self._norms:
            norm.training = False
        return changed

    def _release_norms(self) -> None:
        for norm in self._norms:
            norm.training = True

    def before_task(self) -> None:
        for name in self._frozen_by_task:
            self._named[name].requires_grad_(False)

    def after_task(self) -> list[str]:
        """Returns the frozen parameters that the task has made trainable."""
        flags, self._frozen_by_task = self._read(), []
        if flags == self.flags:
            return []
        changed = {
            name: now for name, now, was in zip(self._named, flags, self.flags, strict=True) if now != was
        }
        self._frozen_by_task = [name for name, now in changed.items() if not now]
        for name in self._frozen_by_task:
            self._named[name].requires_grad_(True)
        return [name for name, now in changed.items() if now]

    def state_dict(self, held: Collection[int]) -> dict[str, Any]:
        """`held` are the ids of the parameters that only a component's window keeps frozen."""
        built = zip(self._named.items(), self._as_built, strict=True)
        return {
            "flipped": [
                name for (name, each), flag in built if (each.requires_grad or id(each) in held) != flag
            ],
            "frozen_by_task": self._frozen_by_task,
            "resting": [name for name in self._resting() if self._modules[name] not in self._norms],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if unknown := {*state["flipped"], *state["frozen_by_task"]} - set(self._named):
            raise InputError(
                f"The model no longer has {abridge(unknown)}. Resume with the one that was trained."
            )
        flipped = set(state["flipped"])
        for (name, parameter), flag in zip(self._named.items(), self._as_built, strict=True):
            parameter.requires_grad_(flag != (name in flipped))
        self._frozen_by_task, resting = state["frozen_by_task"], set(state["resting"])
        for name, module in self._modules.items():
            module.training = name not in resting

    def close(self) -> None:
        """Leave the model as trainable as it came, so that a script can hand it to another attempt."""
        self._release_norms()
        for parameter, flag in zip(self._named.values(), self._as_built, strict=True):
            parameter.requires_grad_(flag)


def _frozen_norms(module: nn.Module, frozen: bool) -> list[nn.Module]:
    """The layers with running statistics in frozen parts. One without parameters goes with its parent."""
    if flags := [each.requires_grad for each in module.parameters()]:
        frozen = not any(flags)
    own = [module] if frozen and module.training and getattr(module, "track_running_stats", False) else []
    return own + [norm for child in module.children() for norm in _frozen_norms(child, frozen)]
