"""Keeps the ranks' passes through sharded blocks in step, since each block costs collectives that they pair up."""

import zlib
from functools import partial
from typing import Any

import torch

from onward.backend.tensors import graph, map_tensors
from onward.errors import InputError, RunError
from onward.parallel.ranks import Ranks

_DONE = -1
_SKIPPED = -2
_UNEVEN = (
    "Under FSDP every rank must call the same blocks in the same order, and these did not. "
    "Name modules that always run in memory.blocks, or use strategy=ddp."
)


class Lockstep:
    """Owns a note of the blocks that the task calls, by which the ranks tell whether their passes are alike.

    A rank that leaves a forward pass early must still serve its shards. Until a pass has shown the order of the
    blocks, and for good once it has varied, the ranks agree before each block. Otherwise they talk once a pass, and
    one that returned None before any block goes through the known order.

    In a backward pass, FSDP gathers a block when a gradient reaches its output. It reduces the block's gradients
    when one leaves its input, or at the end if no input needs any. So every rank's gradient must take one route.
    """

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._blocks: list[Any] = []
        self._orders: dict[bool, list[int] | None] = {}  # with gradients, and without. None: it varies
        self._order: list[int] | None = None
        self._called: list[int] | None = None  # during a pass
        # During a pass with gradients, for each call: whether its input needs one, and the nodes of its output.
        self._calls: list[tuple[bool, list[Any]]] | None = None
        self._outcomes: list[list[float]] = []  # of every rank's last forward pass

    def add(self, block: Any) -> None:
        hook = torch.compiler.disable(partial(self._before_block, len(self._blocks)))
        block.register_forward_pre_hook(hook, prepend=True)
        block.register_forward_hook(torch.compiler.disable(self._after_block), with_kwargs=True)
        self._blocks.append(block)

    def begin(self) -> None:
        self._order = self._orders.get(torch.is_grad_enabled())
        self._called = []
        self._calls = [] if torch.is_grad_enabled() else None

    def _before_block(self, index: int, *_: object) -> None:
        if self._called is not None:
            self._called.append(index)
            if self._order is None:
                self._agree(index)

    def _after_block(self, _: object, arguments: Any, named: Any, output: Any) -> None:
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

    def _agree(self, own: int) -> int:
        """The block that is called next, or `_DONE`."""
        wanted = {int(each) for (each,) in self._ranks.gather_numbers([own])} - {_SKIPPED}
        if len(wanted) > 1:
            raise InputError(_UNEVEN)
        return wanted.pop() if wanted else _DONE

    def end(self, loss: torch.Tensor | None, parameters: list[str]) -> None:
        """Finish a forward pass. `parameters` are those that must be the same in every rank's backward pass."""
        skipped = loss is None
        route = self._route(loss)
        called = self._called or []
        self._called = None
        if self._order is None and self._blocks:
            while (index := self._agree(_SKIPPED if skipped else _DONE)) != _DONE:
                called.append(self._serve(index))
        elif skipped and not called:
            called = [self._serve(index) for index in self._order or ()]
        able = loss is not None and loss.requires_grad
        rows = self._ranks.gather_numbers(
            [_digest(called), able, skipped, _digest(parameters), _digest(route)]
        )
        if any(row[0] != rows[0][0] for row in rows):
            raise InputError(_UNEVEN)
        mode = torch.is_grad_enabled()
        if called and self._orders.setdefault(mode, called) != called:
            self._orders[mode] = None
        self._outcomes = [row[1:] for row in rows]

    def _route(self, loss: torch.Tensor | None) -> list[tuple[int, bool]]:
        """The calls that `loss` depends on, and whether each one's input needs a gradient."""
        calls = self._calls or []
        self._calls = None
        reached = graph(loss) if calls else set()
        return [(index, fed) for index, (fed, nodes) in enumerate(calls) if not reached.isdisjoint(nodes)]

    def _serve(self, index: int) -> int:
        self._blocks[index].unshard()
        self._blocks[index].reshard()
        return index

    def all_may_differentiate(self) -> bool:
        """The backward pass is a collective, so all ranks make it or none does."""
        able, skips, reached, routes = zip(*self._outcomes, strict=True)
        if all(able):
            if len(set(reached)) > 1:
                raise InputError(
                    f"FSDP in torch {torch.__version__} needs every rank to use the same parameters, and these "
                    "did not. Use strategy=ddp, or install torch 2.13."
                )
            if len(set(routes)) > 1:
                raise InputError(
                    "Under FSDP every rank's gradient must pass through the same blocks, and these did not. Add "
                    "0 * output.sum() to the loss for a block that it leaves out, detach a block's input on all "
                    "ranks or none, or use strategy=ddp."
                )
            return True
        if any(able) and not any(skips):
            raise RunError("Under FSDP, every rank's loss needs a gradient. For an empty one, sum no items.")
        return False

    def abandon(self) -> None:
        self._called = None
        self._calls = None


def _digest(items: list[Any]) -> int:
    return zlib.crc32(repr(items).encode())


def _needing_gradients(value: Any) -> list[torch.Tensor]:
    found = []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.requires_grad:
            found.append(tensor)
        return tensor

    map_tensors(value, note)
    return found
