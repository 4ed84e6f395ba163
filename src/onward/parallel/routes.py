"""Which of the sharded blocks a backward pass would go through. Each one costs collectives, which the ranks pair up."""

from typing import Any

import torch
from torch import nn

from onward.backend.tensors import map_tensors
from onward.errors import InputError
from onward.parallel.strategies import graph


class Route:
    """Owns a note of each call of a block in a forward pass.

    FSDP gathers a block when a gradient reaches its output. It reduces the block's gradients when one leaves
    its input, or at the end of the pass if no input needs any.
    """

    def __init__(self) -> None:
        self._calls: list[tuple[bool, list[Any]]] | None = None  # during a pass with gradients

    def add(self, block: nn.Module) -> None:
        block.register_forward_hook(torch.compiler.disable(self._after_block), with_kwargs=True)

    def begin(self) -> None:
        self._calls = [] if torch.is_grad_enabled() else None

    def _after_block(self, _: nn.Module, arguments: Any, named: Any, output: Any) -> None:
        if self._calls is not None:
            nodes = [each.grad_fn for each in _needing_gradients(output)]
            self._calls.append((bool(_needing_gradients((arguments, named))), nodes))
            for node in filter(None, nodes):
                node.register_prehook(self._before_backward)

    def _before_backward(self, _: object) -> None:
        """The second derivative would read weights that FSDP has freed, and crash the process."""
        if self._calls is not None and torch.is_grad_enabled():
            raise InputError(
                "FSDP cannot differentiate a sharded block twice, as the task does with create_graph=True. "
                "Use strategy=ddp."
            )

    def end(self, loss: torch.Tensor | None) -> list[tuple[int, bool]]:
        """The calls that `loss` depends on, and whether each one's input needs a gradient."""
        calls = self._calls or []
        self._calls = None
        reached = graph(loss) if calls else set()
        return [(index, fed) for index, (fed, nodes) in enumerate(calls) if not reached.isdisjoint(nodes)]

    def abandon(self) -> None:
        self._calls = None


def _needing_gradients(value: Any) -> list[torch.Tensor]:
    found = []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.requires_grad:
            found.append(tensor)
        return tensor

    map_tensors(value, note)
    return found
