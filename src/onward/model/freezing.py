"""Which parameters train and which modules are in training mode, as hooks and the task leave them."""

import logging
from collections.abc import Mapping
from typing import Any

from torch import nn

from onward.backend.tensors import plain_key
from onward.errors import InputError, abridge
from onward.model.modes import PartModes

log = logging.getLogger(__name__)


class Freezing:
    """Owns `requires_grad` and the modules' modes, wherever they differ from how the model was built."""

    def __init__(self, model: nn.Module, components: Mapping[str, Mapping[str, nn.Parameter]]) -> None:
        self._model = model
        self._components = components
        self._named = {name: each for named in components.values() for name, each in named.items()}
        self._modules = {plain_key(name): module for name, module in model.named_modules()}
        self.modes = PartModes(model)
        # For each component that is outside its window, the parameters to unfreeze when it opens.
        self.held: dict[str, list[nn.Parameter]] = {}
        self.trainable_components = self._find_trainable()
        self._as_built = self._read()
        self.flags: list[bool] = []
        self._norms: list[nn.Module] = []
        # A task may freeze one network while it trains another. That holds only inside its calls, so
        # that DDP and the norms go on seeing both as trainable.
        self._frozen_by_task: list[str] = []

    def _read(self) -> list[bool]:
        return [each.requires_grad for each in self._named.values()]

    def _find_trainable(self) -> list[str]:
        """The components that train now, or would inside their window."""
        return [
            component
            for component, named in self._components.items()
            if self.held.get(component) or any(each.requires_grad for each in named.values())
        ]

    def set_window(self, component: str, inside: bool) -> None:
        if inside:
            for parameter in self.held.pop(component, ()):
                parameter.requires_grad_(True)
        elif component not in self.held:
            self.held[component] = [
                each for each in self._components[component].values() if each.requires_grad
            ]
            for parameter in self.held[component]:
                parameter.requires_grad_(False)

    def _eval_mode_modules(self) -> list[str]:
        return [name for name, module in self._modules.items() if not module.training]

    def refresh(self) -> bool:
        """Keep the statistics of frozen norms still. True if what is trainable has changed."""
        flags = self._read()
        changed = flags != self.flags
        self.flags = flags
        if changed:
            self.trainable_components = self._find_trainable()
            self._release_norms()
            self.modes.follow_freezing()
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
        flags = self._read()
        self._frozen_by_task = []
        if flags == self.flags:
            return []
        changed = {
            name: now for name, now, was in zip(self._named, flags, self.flags, strict=True) if now != was
        }
        self._frozen_by_task = [name for name, now in changed.items() if not now]
        for name in self._frozen_by_task:
            self._named[name].requires_grad_(True)
        return [name for name, now in changed.items() if now]

    def abandon_task(self) -> None:
        """A task that has raised may have left frozen what it meant to unfreeze."""
        for parameter, flag in zip(self._named.values(), self.flags, strict=True):
            parameter.requires_grad_(flag)

    def state_dict(self) -> dict[str, Any]:
        held = {id(each) for parameters in self.held.values() for each in parameters}
        built = zip(self._named.items(), self._as_built, strict=True)
        return {
            "flipped": [
                name for (name, each), flag in built if (each.requires_grad or id(each) in held) != flag
            ],
            "frozen_by_task": self._frozen_by_task,
            "resting": [name for name in self._eval_mode_modules() if self._modules[name] not in self._norms],
            **({"parts": dict(self.modes.parts)} if self.modes.parts else {}),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if unknown := {*state["flipped"], *state["frozen_by_task"]} - set(self._named):
            raise InputError(
                f"The model no longer has {abridge(unknown)}. Resume with the one that was trained."
            )
        flipped = set(state["flipped"])
        for (name, parameter), flag in zip(self._named.items(), self._as_built, strict=True):
            parameter.requires_grad_(flag != (name in flipped))
        for name, module in self._modules.items():
            module.training = name not in state["resting"]
        self._frozen_by_task = state["frozen_by_task"]
        self.modes.load(state.get("parts", {}))
        # The next `refresh` closes the windows and finds the frozen norms again.
        self.held = {}
        self.flags = []
        self._norms = []
        self.trainable_components = self._find_trainable()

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
