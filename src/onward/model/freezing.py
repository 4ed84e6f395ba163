"""Which parameters train and which modules are in training mode, as hooks and the task leave them."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from torch import nn

from onward.errors import InputError, abridge
from onward.model import structure

log = logging.getLogger(__name__)

# An untried part is trainable, and has not been through an update. An idle one got no gradient in it.
PartMode = Literal["frozen", "untried", "idle", "trained"]
_IN_TRAINING = ("untried", "trained")


class Freezing:
    """Owns `requires_grad` and the modules' modes, wherever they differ from how the model was built."""

    def __init__(
        self, model: nn.Module, components: Mapping[str, Mapping[str, nn.Parameter]], *, keeps_modes: bool
    ) -> None:
        """`keeps_modes`: the user's code alone sets them."""
        self._keeps_modes = keeps_modes
        self._model = model
        self._components = components
        self._named = {name: each for named in components.values() for name, each in named.items()}
        self._modules = structure.modules(model)
        self.modes = PartModes(nn.Module() if keeps_modes else model)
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

    def refresh(self) -> bool:
        """Keep the statistics of frozen norms still. True if what is trainable has changed."""
        flags = self._read()
        changed = flags != self.flags
        self.flags = flags
        if changed:
            self.trainable_components = self._find_trainable()
            self._release_norms()
            self.modes.follow_freezing()
            self._norms = [] if self._keeps_modes else _frozen_norms(self._model, False)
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
            "resting": [
                name for name, each in self._modules.items() if not (each.training or each in self._norms)
            ],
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


class PartModes:
    """Owns the modes of the parts that came in eval mode, as pretrained ones do.

    Each is in train mode while any of it is trained. A mode is set only when that changes, so one that a hook or
    the task has set holds meanwhile.
    """

    def __init__(self, model: nn.Module) -> None:
        self._modules = structure.modules(model)
        as_it_came = structure.modes(model)
        parts = set(_parts_in_eval_mode(model))
        model.train()
        self._in_training = structure.modes(model)  # as any override of `train` wants them
        self.parts: dict[str, PartMode] = {}
        for name, part in self._modules.items():
            if part in parts:
                self.parts[name] = "untried" if _is_trainable(part) else "frozen"
                if self.parts[name] == "frozen":
                    structure.set_modes({each: as_it_came[each] for each in part.modules()})

    def load(self, parts: Mapping[str, PartMode]) -> None:
        self.parts = {name: mode for name, mode in parts.items() if name in self._modules}

    def follow_freezing(self) -> None:
        for name, mode in self.parts.items():
            if _is_trainable(self._modules[name]) == (mode == "frozen"):
                self._move(name, "untried" if mode == "frozen" else "frozen")

    def any_untried(self) -> bool:
        return "untried" in self.parts.values()

    def follow_gradients(self, *, complete: bool) -> bool:
        """After a backward pass. True if it used a teacher in train mode: one that only `no_grad` freezes.

        Unless the gradients are `complete`, a part that has none may yet get some in this update.
        """
        mistaken = False
        for name, mode in self.parts.items():
            if mode not in ("untried", "idle"):
                continue
            part = self._modules[name]
            if not complete or any(each.grad is not None for each in part.parameters()):
                self._move(name, "trained")
            elif mode == "untried":
                log.info(f"{name} came in eval mode and gets no gradient, so it stays in eval mode.")
                mistaken = mistaken or any(each.training for each in part.modules())
                self._move(name, "idle")
        return mistaken

    def _move(self, name: str, mode: PartMode) -> None:
        training = mode in _IN_TRAINING
        if training != (self.parts[name] in _IN_TRAINING):
            modules = self._modules[name].modules()
            structure.set_modes({each: training and self._in_training.get(each, True) for each in modules})
        self.parts[name] = mode


def _is_trainable(part: nn.Module) -> bool:
    return any(each.requires_grad for each in part.parameters())


def _parts_in_eval_mode(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost ones below `module`. One without parameters, such as a dropout, goes with its parent."""
    for child in module.children():
        if child.training:
            yield from _parts_in_eval_mode(child)
        elif any(True for _ in child.parameters()):
            yield child
