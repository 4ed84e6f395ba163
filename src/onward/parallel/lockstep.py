"""Keeps the ranks' calls of sharded blocks, each of which is a collective, in step."""

import zlib
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from onward.errors import InputError
from onward.parallel.ranks import Ranks

_DONE = -1
_SKIPPED = -2
_UNEVEN = (
    "Under FSDP every rank must call the same blocks in the same order, and these did not. "
    "Name modules that always run in memory.blocks, or use strategy=ddp."
)


class Lockstep:
    """Owns the order in which the task calls the blocks, so that a rank that leaves early can still serve its shards.

    Until a pass has shown the order, and for good once it has varied, the ranks agree before each block.
    Otherwise they talk once a pass, and one that returned None before any block goes through the known order.
    """

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._blocks: list[Any] = []
        self._orders: dict[bool, list[int] | None] = {}  # with gradients, and without. None: it varies
        self._order: list[int] | None = None
        self._called: list[int] | None = None  # during a pass

    def add(self, block: Any) -> None:
        hook = torch.compiler.disable(partial(self._before_block, len(self._blocks)))
        block.register_forward_pre_hook(hook, prepend=True)
        self._blocks.append(block)

    def begin(self) -> None:
        self._order = self._orders.get(torch.is_grad_enabled())
        self._called = []

    def _before_block(self, index: int, *_: object) -> None:
        if self._called is not None:
            self._called.append(index)
            if self._order is None:
                self._agree(index)

    def _agree(self, own: int) -> int:
        """The block that is called next, or `_DONE`."""
        wanted = {int(each) for (each,) in self._ranks.gather_numbers([own])} - {_SKIPPED}
        if len(wanted) > 1:
            raise InputError(_UNEVEN)
        return wanted.pop() if wanted else _DONE

    def end(self, skipped: bool, numbers: Sequence[float]) -> list[list[float]]:
        """Finish a pass, in which this rank's task may have `skipped`. Returns every rank's `numbers`."""
        called = self._called or []
        self._called = None
        if self._order is None and self._blocks:
            while (index := self._agree(_SKIPPED if skipped else _DONE)) != _DONE:
                called.append(self._serve(index))
        elif skipped and not called:
            called = [self._serve(index) for index in self._order or ()]
        rows = self._ranks.gather_numbers([digest(called), *numbers])
        if any(row[0] != rows[0][0] for row in rows):
            raise InputError(_UNEVEN)
        mode = torch.is_grad_enabled()
        if called and self._orders.setdefault(mode, called) != called:
            self._orders[mode] = None
        return [row[1:] for row in rows]

    def _serve(self, index: int) -> int:
        self._blocks[index].unshard()
        self._blocks[index].reshard()
        return index

    def abandon(self) -> None:
        self._called = None


def digest(items: list[Any]) -> int:
    return zlib.crc32(repr(items).encode())
