"""The modes of a model's parts that came in eval mode, as pretrained ones do."""

import logging
from collections.abc import Iterator, Mapping
from typing import Literal

from torch import nn

from onward.backend.tensors import plain_key
from onward.model import structure

log = logging.getLogger(__name__)

# An untried part is trainable, and has not been through an update. An idle one got no gradient in it.
PartMode = Literal["frozen", "untried", "idle", "trained"]
_IN_TRAINING = ("untried", "trained")


class PartModes:
    """Keeps each such part in train mode while any of it is trained, and else in eval mode.

    A mode is set only when that changes, so one that a hook or the task has set holds meanwhile.
    """

    def __init__(self, model: nn.Module) -> None:
        self._modules = {plain_key(name): module for name, module in model.named_modules()}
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
        self.parts = {name: standing for name, standing in parts.items() if name in self._modules}

    def follow_freezing(self) -> None:
        for name, standing in self.parts.items():
            if _is_trainable(self._modules[name]) == (standing == "frozen"):
                self._move(name, "untried" if standing == "frozen" else "frozen")

    def any_untried(self) -> bool:
        return "untried" in self.parts.values()

    def follow_gradients(self, *, complete: bool) -> bool:
        """After a backward pass. True if it used a teacher in train mode: one that only `no_grad` freezes.

        Unless the gradients are `complete`, a part that has none may yet get some in this update.
        """
        mistaken = False
        for name, standing in self.parts.items():
            if standing not in ("untried", "idle"):
                continue
            part = self._modules[name]
            if not complete or any(each.grad is not None for each in part.parameters()):
                self._move(name, "trained")
            elif standing == "untried":
                log.info(f"{name} came in eval mode and gets no gradient, so it stays in eval mode.")
                mistaken = mistaken or any(each.training for each in part.modules())
                self._move(name, "idle")
        return mistaken

    def _move(self, name: str, standing: PartMode) -> None:
        training = standing in _IN_TRAINING
        if training != (self.parts[name] in _IN_TRAINING):
            modules = self._modules[name].modules()
            structure.set_modes({each: training and self._in_training.get(each, True) for each in modules})
        self.parts[name] = standing


def _is_trainable(part: nn.Module) -> bool:
    return any(each.requires_grad for each in part.parameters())


def _parts_in_eval_mode(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost ones below `module`. One without parameters, such as a dropout, goes with its parent."""
    for child in module.children():
        if child.training:
            yield from _parts_in_eval_mode(child)
        elif any(True for _ in child.parameters()):
            yield child
